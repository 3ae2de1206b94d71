import json

import pytest
from cases.preferences import pair_rows
from tiny_models import make_tokenizer, write_jsonl

from tunery.core.errors import DataError
from tunery.run.job import new_job
from tunery.settings.loading import make_recipe

ASK, YES, NO = (
    {"role": r, "content": c} for r, c in [("user", "Hi"), ("assistant", "yes"), ("assistant", "no")]
)
CHAT, END = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>"


def base_tokenizer():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = None
    return tokenizer


@pytest.fixture
def read(tiny, tmp_path):
    """The store of some rows, and each sequence of its first example as (context, trained) text."""

    def read(rows, method="dpo", **settings):
        data = rows if isinstance(rows, str) else str(write_jsonl(tmp_path / "rows.jsonl", rows))
        rewards = ["distinct-1"] if method == "grpo" else []
        job = new_job(
            make_recipe({"method": method, "model": tiny(), "data": data, "rewards": rewards} | settings)
        )
        (store,) = job.stores["train"].values()
        decode = job.tokenizer.decode
        return store, [(decode(p.ids[p.weights == 0]), decode(p.ids[p.weights > 0])) for p in store[0].parts]

    return read


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": "yes", "rejected": "no"},
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": "Hi", "chosen": [ASK, YES], "rejected": [ASK, NO], "messages": [ASK, YES]},
        {
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
        {"messages": json.dumps([ASK]), "chosen": json.dumps(YES), "rejected": json.dumps(NO)},
        {"input": {"messages": [ASK]}, "preferred_output": [YES], "non_preferred_output": [NO]},
        {"messages": [ASK, YES], "rejected_response": "no"},
        {"messages": [ASK, YES], "rejected_messages": [ASK, NO]},
        {"query": "Hi", "response": "yes", "rejected_response": "no"},
        {"chosen_messages": [ASK | {"loss_weight": 0}, YES], "rejected_messages": [ASK, NO]},
        {
            "contents": [{"role": "user", "parts": [{"text": "Hi"}]}],
            "completions": [
                {"score": score, "completion": {"role": "model", "parts": [{"text": text}]}}
                for score, text in [(0.0, "no"), (1.0, "yes")]
            ],
        },
        {
            "messages": [
                ASK,
                {
                    "role": "assistant",
                    "candidates": [
                        {"content": [{"text": text}], "preferenceLabel": label}
                        for text, label in [("no", "non-preferred"), ("yes", "preferred")]
                    ],
                },
            ]
        },
    ],
)
def test_every_layout_of_a_chat_pair_gives_the_same_tokens(read, row):
    assert read([row], method=None)[1] == [(CHAT, "yes" + END), (CHAT, "no" + END)]


def test_a_history_comes_before_the_prompt(read):
    row = {"instruction": "Hi", "history": [["Hi", "so"]], "chosen": "yes", "rejected": "no"}
    assert read([row])[1][0] == (f"{CHAT}so{END}\n{CHAT}", "yes" + END)


def test_plain_pairs_are_joined_as_they_are(read):
    expected = [("A red", " cat runs" + END), ("A red", " car" + END)]
    assert read([{"chosen": "A red cat runs", "rejected": "A red car"}])[1] == expected
    assert (
        read([{"prompt": "A red", "chosen": " cat runs", "rejected": " car"}], tokenizer=base_tokenizer())[1]
        == expected
    )


def test_pairs_that_may_be_evaluated_keep_their_columns_for_metrics(read):
    rows = [{**row, "level": 3} for row in pair_rows(2)]
    assert read(rows)[0][0].info.columns is None
    assert read(rows, eval={"holdout": 0.5})[0][0].info.columns == rows[0]


def test_pairs_that_teach_nothing_are_dropped_and_long_ones_cut(read):
    rows = [
        {"prompt": "Hi", "chosen": "yes " * 50, "rejected": "no"},
        {"prompt": "Hi", "chosen": "same", "rejected": "same"},
        {"prompt": "Hi " * 50, "chosen": "yes", "rejected": "no"},
    ]
    account = read(rows, max_length=32)[0].account
    assert [note["line"] for note in account.cut] == [1]
    assert [(note["line"], note["reason"]) for note in account.dropped] == [
        (2, "the chosen and the rejected response are the same"),
        (3, "the responses differ only past max_length (32)"),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hi", "good": "yes", "bad": "no"}, "--columns.chosen"),
        ({"prompt": "Hi", "chosen": "yes", "rejected": None}, r"rows.jsonl:1: 'rejected' is missing"),
        ({"chosen": [ASK, YES, ASK, YES], "rejected": [ASK, NO]}, "differ only in that one"),
        ({"prompt": "Hi", "chosen": "yes", "rejected": "no", "images": ["a.png"]}, "holds images"),
        ({"chosen": [YES], "rejected": [NO]}, "no prompt"),
    ],
)
def test_a_row_that_is_no_pair_is_explained(read, row, message):
    with pytest.raises(DataError, match=message):
        read([row])


@pytest.mark.parametrize(("name", "rows"), [("llmbar.jsonl", 419), ("dpo_en_demo.json", 300)])
def test_real_preference_files_are_read_whole(read, shared, tiny, name, rows):
    store, parts = read(
        str(shared / "preference" / name), model=tiny(max_position_embeddings=2**15), max_length=2**15
    )
    assert store.account.rows == rows and not store.account.cut
    assert all("are the same" in note["reason"] for note in store.account.dropped)
    assert len(store) > 0.98 * rows
    assert parts[0][0] == parts[1][0] and parts[0][0].endswith("assistant\n")


@pytest.mark.parametrize(
    ("row", "framed", "given", "reference"),
    [
        ({"prompt": "Hi", "answer": ["a test"]}, (CHAT, ""), "Hi", None),
        ({"question": "Hi", "answer": 4}, (CHAT, "4" + END), "Hi", "4"),
        ({"messages": [ASK, YES]}, (CHAT, "yes" + END), [ASK], "yes"),
        ({"prompt": "Hi", "completion": "no", "label": False}, (CHAT, ""), "Hi", None),
        ({"prompt": "Hi", "answer": [{"input": "1", "output": "2"}]}, (CHAT, ""), "Hi", None),
        ({"text": "Once upon"}, ("Once upon", ""), "Once upon", None),
    ],
)
def test_a_prompt_keeps_its_columns_and_its_answer_for_rewards(read, row, framed, given, reference):
    store, parts = read([row], "grpo")
    info = store[0].info
    assert (parts, info.given, info.reference, info.columns) == ([framed], given, reference, row)


def test_a_prompt_that_leaves_no_room_is_dropped_and_counted(read):
    store, _ = read([{"prompt": "Hi"}, {"prompt": "Hi " * 50}], "grpo", max_length=32)
    assert [note["line"] for note in store.account.dropped] == [2]
