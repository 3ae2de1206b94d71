"""What a user is told about rows, from a file to the terminal."""

import pyarrow.parquet
import pytest
from layouts import Said, Talk, gemini, langchain, langchain_serialized
from masking import assistant, user
from tiny_models import write_jsonl

from tunery.commands.inspect import describe
from tunery.core.errors import DataError
from tunery.run.job import new_job
from tunery.settings.loading import make_recipe

CHAT = {"messages": [user("red"), assistant("cat")]}
GRPO = {"method": "grpo", "rewards": ["distinct-1"]}


@pytest.fixture
def told(tiny, tmp_path, capsys):
    def told(rows, name="rows.jsonl", **settings):
        data = str(write_jsonl(tmp_path / name, rows))
        told.job = new_job(make_recipe({"model": tiny(), "data": data} | settings))
        return [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]

    return told


def test_a_late_key_is_named_once_and_again_from_the_cache(told, monkeypatch):
    monkeypatch.setattr("tunery.data.store.prepare._CHUNK_ROWS", 2)
    late = {"messages": [user("red", mood=1), assistant("cat", mood=2)], "topic": "pets"}
    rows = [CHAT] * 4 + [late] * 2
    column, key = first = told(rows)
    assert "in 2 rows" in key and key.endswith("rows.jsonl:5: the key 'mood' of a message is not used.")
    assert "the column 'topic'" in column
    monkeypatch.setattr("tunery.data.encoders.base.RowEncoder.encode", None)
    assert told(rows) == first
    assert told(rows, "copy.jsonl") == [line.replace("rows.jsonl", "copy.jsonl") for line in first]


@pytest.mark.parametrize("layout", [gemini, langchain, langchain_serialized])
def test_a_file_of_one_chat_is_one_row(told, layout):
    assert told([layout(Talk("", [], ["red", Said("cat")]))]) == []
    assert describe(told.job, 1)["examples"][0]["trained"] == ["cat<|im_end|>"]


def test_keys_that_are_data_cannot_flood_the_terminal(told):
    warnings = told([{"messages": [user("red", **{f"k{n}": 1}), assistant("cat")]} for n in range(30)])
    assert len(warnings) == 21 and "in 10 rows" in warnings[-1]


@pytest.mark.parametrize(
    ("row", "settings", "named"),
    [
        ({"prompt": "", "completion": "cat"}, {}, "the prompt in 'prompt' is empty"),
        ({"instruction": " ", "input": "red", "output": "cat"}, {}, "the prompt in 'instruction' is empty"),
        ({"messages": [user(""), assistant("cat")]}, {}, "the prompt in 'messages' is empty"),
        ({"prompt": "", "chosen": "cat", "rejected": "dog"}, {}, "the prompt in 'prompt' is empty"),
        ({"prompt": None, "chosen": "cat", "rejected": "dog"}, {}, "the prompt in 'prompt' is empty"),
        ({"prompt": "red", "chosen": "cat", "rejected": ""}, {}, "the response in 'rejected' is empty"),
        ({"prompt": "red", "answer": ""}, GRPO, "'answer' is empty"),
        (CHAT | {"sample_weight": 2}, {}, "the column 'sample_weight' is not used"),
    ],
)
def test_an_empty_or_unused_column_is_named(told, row, settings, named):
    (warning,) = told([row] * 2, **settings)
    assert "in every row" in warning and named in warning


def test_a_system_prompt_does_not_fill_an_empty_prompt(told):
    with pytest.raises(DataError, match="the prompt is empty"):
        told([{"prompt": ""}], system="Be brief", **GRPO)


def test_labels_that_look_alike_are_named_and_can_be_merged(told):
    rows = [{"text": "red", "label": label} for label in ("good", "GOOD", "so so", "so  so", "bad")]
    (warning,) = told(rows)
    assert "'GOOD' and 'good'; 'so  so' and 'so so' differ only in case" in warning
    assert told(rows, labels=["bad", "so so", "good"]) == []


def test_inspect_shows_no_reference_as_trained(told):
    told([{"prompt": "red", "answer": "cat"}], **GRPO)
    (shown,) = describe(told.job, 1)["examples"]
    assert (shown["trained"], shown["reference"]) == ([], "cat") and shown["text"].endswith("assistant\n")
    assert "trained" not in told.job.stores["train"]["rows"].account.summary().partition("Kept")[2]


def test_inspect_shows_a_character_whose_first_byte_is_not_trained(told):
    told([{"text": "🙂 red"}])
    assert describe(told.job, 1)["examples"][0]["text"] == "🙂 red<|im_end|>"


def test_large_columns_of_a_layout_or_of_media_count_in_parquet(tiny, tmp_path):
    def job(row):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path := tmp_path / "rows.parquet")
        return new_job(make_recipe({"model": tiny(), "data": str(path)}))

    row = gemini(Talk("", [], ["red", Said("cat " * 2000)]))
    assert describe(job(row), 1)["examples"][0]["trained"][0].startswith("cat cat")
    with pytest.raises(DataError, match="'images' holds images"):
        job(CHAT | {"images": [b"x" * 9000]})
