import pytest
from tiny_models import chat_rows, labelled_rows, write_jsonl, write_prose

from tunery.core.errors import SettingError
from tunery.run.job import new_job
from tunery.settings.loading import make_recipe


def job(model, data, **settings):
    return new_job(make_recipe({"model": str(model), "data": data, **settings}))


@pytest.mark.parametrize(
    ("family", "rows", "settings", "method"),
    [
        ("gpt2", None, {}, "text"),
        ("bert", None, {}, "mlm"),
        ("bert", [{"text": "red cat"}], {}, "mlm"),
        ("gpt2", [{"text": "red cat"}], {}, "sft"),
        ("gpt2", labelled_rows(3), {}, "classify"),
        ("gpt2", labelled_rows(3), {"columns": {"prompt": "text", "completion": "label"}}, "sft"),
        ("gpt2", [row | {"category": "animals"} for row in chat_rows(2)], {}, "sft"),
        ("gpt2", [{"a": "x", "b": "1"}, {"a": "y", "b": "2"}], {"columns": {"label": "b"}}, "classify"),
        ("bert", [{"tweet": f"cat {i}", "mood": i % 2} for i in range(4)], {}, "classify"),
        ("gpt2", [{"prompt": "Say", "chosen": "cat", "rejected": "dog"}], {}, "dpo"),
        ("bert", [{"prompt": "Say", "chosen": "cat", "rejected": "dog"}], {}, "reward"),
        ("gpt2", chat_rows(2), {"rewards": [lambda prompts, completions, **_: [0.0] * len(prompts)]}, "grpo"),
    ],
)
def test_the_method_follows_from_the_data_and_the_model(
    family, rows, settings, method, tiny, tmp_path, capsys
):
    data = write_jsonl(tmp_path / "a.jsonl", rows) if rows else write_prose(tmp_path / "a.txt", 3)
    assert job(tiny(family), data, **settings).recipe.method == method
    assert f"Method: {method}, as " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "method", "way_out"),
    [
        ("bert", "text", "--method mlm"),
        ("bert", "sft", "--method classify"),
        ("gpt2", "mlm", "--method text"),
        ("t5", "text", "prompts and targets"),
        ("t5", "classify", "--method sft"),
    ],
)
def test_a_method_that_does_not_suit_the_model_is_refused(family, method, way_out, tiny):
    with pytest.raises(SettingError, match=way_out):
        job(tiny(family), chat_rows(2), method=method)
