"""A setting that does nothing brings a warning, and no other does."""

import re

import pytest
from cases.preferences import pair_rows
from cases.rl import letters
from harness import EXACT, Rig
from pydantic import BaseModel
from tiny_models import TEMPLATE, chat_rows, labelled_rows, write_jsonl, write_prose

import tunery
from tunery.methods.method import find_method
from tunery.run.job import new_job
from tunery.run.unused import NEEDS
from tunery.settings.data import Source
from tunery.settings.loading import as_plain, make_recipe
from tunery.settings.methods import FAMILIES, REWARDED
from tunery.settings.recipe import Recipe
from tunery.settings.scopes import Adjustable, Always, Needs, fields, keys

CHATS = [
    {
        "messages": [
            {"role": role, "content": text}
            for role, text in zip(("user", "assistant"), row.values(), strict=True)
        ]
    }
    for row in chat_rows(4)
]
INSTRUCTED = [{"messages": [{"role": "system", "content": "Sing"}, *row["messages"]]} for row in CHATS]
TEXTS = [{"text": row["completion"]} for row in chat_rows(4)]


def unmarked(section):
    """The keys that do not say who reads them, and are in no section that does."""
    marked = keys(section, ~Needs(0))
    return [
        key
        for key, _ in fields(section)
        if not any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in marked)
    ]


def test_every_setting_says_who_reads_it():
    class Careless(BaseModel):
        declared: Always[Adjustable[int]] = 0
        forgotten: Adjustable[int] = 0

    assert unmarked(Careless) == ["forgotten"]
    assert unmarked(Recipe) == unmarked(Source) == []
    assert {*NEEDS, Needs.NOTHING} == set(Needs)
    read = {name.partition("=")[0] for method in FAMILIES for name in find_method(method).reads}
    assert read == set(keys(Recipe, Needs.METHOD))


def warnings(capsys):
    return re.findall("Warning: (.*(?:does not use|nothing, as).*)", capsys.readouterr().err)


@pytest.fixture
def start(tiny, tmp_path, capsys):
    """The job of a method's plainest recipe with some changes, and its warnings."""

    def start(method, family=None, **changes):
        data = {"dpo": pair_rows(4), "reward": pair_rows(4), "classify": labelled_rows(4)}
        data |= dict.fromkeys(("text", "mlm"), write_prose(tmp_path / "prose.txt", 4))
        family = family or {"classify": "bert", "mlm": "bert"}.get(method, "llama")
        settings = {"method": method, "model": tiny(family), "data": data.get(method, chat_rows(4))}
        settings |= {"rewards": [letters]} if method in REWARDED else {}
        return new_job(make_recipe(settings | changes)), warnings(capsys)

    return start


@pytest.mark.parametrize(
    ("method", "family"),
    [*((name, None) for name in ("sft", "dpo", "reward", "grpo", "text", "mlm", "classify")), ("sft", "t5")],
)
def test_a_setting_of_the_tokens_either_changes_them_or_warns(start, tmp_path, method, family):
    (tmp_path / "other.jinja").write_text("Say " + TEMPLATE)
    changes = {
        "system": "red cat",
        "template": tmp_path / "other.jinja",
        "bare_prompts": True,
        "train_on": "all",
        "documents": "line",
        "append_eos": False,
    }

    def tokens(job):
        (store,) = job.stores["train"].values()
        return [(p.ids.tolist(), p.weights.tolist(), repr(p.context)) for e in store for p in e.parts]

    plain, warned = start(method, family)
    assert not warned
    for key, value in changes.items():
        job, warned = start(method, family, **{key: value})
        assert [key in line for line in warned] == [True] * (tokens(job) == tokens(plain)), key


@pytest.mark.parametrize(
    ("method", "changes", "said"),
    [
        ("dpo", {"bare_prompts": True, "lora.dropout": 0.1}, "dpo does not use lora.dropout, bare_prompts."),
        ("dpo", {"dropout": 0, "beta": 0.2, "eval.holdout": 0}, None),
        ("trpo", {"clip": 2, "critic.clip": 1}, "trpo does not use clip, critic.clip."),
        ("sft", {"critic.clip": 1, "mask_rate": 0.3}, "sft does not use mask_rate, critic."),
        ("grpo", {"ratio_clip": 0.1}, "ratio_clip does nothing, as each rollout makes one update"),
        ("ppo", {"ratio_clip": 0.1, "critic.clip": 1}, None),
        ("grpo", {"train_on": "last"}, "grpo does not use train_on"),
        ("classify", {"max_new_tokens": 3}, "classify does not use max_new_tokens"),
        ("text", {"long_rows": "drop"}, "text does not use long_rows"),
        ("text", {"columns.text": "a"}, "running text has no columns"),
        ("text", {"data": TEXTS, "documents": "line"}, "each row is a document"),
        ("sft", {"revision": "main"}, "not from the hub"),
        ("sft", {"family": "mamba", "dropout": 0.1}, "no dropout"),
        ("sft", {"dropout": 0.1, "shard": False}, None),
        ("sft", {"shard": True}, "one process"),
        ("sft", {"freeze": "mlp", "unfreeze": {9: "mlp"}}, "ends before"),
        ("sft", {"eval.every": 2, "eval.metrics": "f1"}, "eval.every, eval.metrics do nothing"),
        ("sft", {"eval": {"holdout": 0.3, "best": "loss", "patience": 2}}, "Give --eval.every"),
        ("sft", {"eval": {"holdout": 0.3, "goal": "min"}}, "no --eval.best"),
        ("sft", {"eval": {"holdout": 0.3, "answer_pattern": "a"}}, "exact_match is not"),
        ("grpo", {"rewards": "exact_match", "eval.answer_pattern": "a"}, None),
        ("sft", {"data": TEXTS, "eval": {"holdout": 0.3, "samples": 2}}, "no row has a prompt"),
        ("sft", {"data": TEXTS, "system": "red"}, "no row goes through the chat template"),
        ("sft", {"data": TEXTS, "append_eos": False, "add_special_tokens": False}, None),
        ("sft", {"data": INSTRUCTED, "system": "Whistle"}, "system prompts of their own"),
        ("sft", {"data": INSTRUCTED + CHATS, "system": ' "red"\n'}, None),
        ("sft", {"data": CHATS, "bare_prompts": True}, "bare_prompts does nothing"),
        ("sft", {"data": [*chat_rows(2), chat_rows(1)[0] | {"system": "a"}], "bare_prompts": True}, None),
        ("sft", {"add_special_tokens": False}, "formats every row"),
        (
            "sft",
            {"template_args": {"role": 1, "enable_thinking": False}},
            "^template_args.enable_thinking does",
        ),
        ("sft", {"date": "2020-01-01"}, "prints no date"),
        ("sft", {"sheet": "a"}, "not a workbook"),
        ("sft", {"config": "a"}, "not a hub dataset"),
        ("sft", {"data.split": "train"}, "split of data does nothing"),
        ("sft", {"data.weight": 2}, "several sources"),
    ],
)
def test_what_does_nothing_is_named_with_its_reason(start, method, changes, said):
    _, warned = start(method, **changes)
    assert [bool(re.search(said, line)) for line in warned] == [True] if said else not warned


def test_freezing_what_lora_leaves_frozen_does_nothing(tiny, capsys):
    Rig(model=tiny(), data=chat_rows(2), lora=True, freeze=["embed_tokens", "layers.0"], packing=False)
    assert warnings(capsys) == ["freeze: 'embed_tokens' does nothing, as those weights do not train anyway."]


def test_a_recipes_way_of_reading_need_suit_only_one_source(start, tmp_path):
    (table := tmp_path / "a.csv").write_text("prompt;completion\nSay red;red\n")
    lines = write_jsonl(tmp_path / "b.jsonl", chat_rows(3))
    assert not start("sft", data=[{"path": table, "weight": 1}, {"path": lines, "weight": 2}], delimiter=";")[
        1
    ]
    (warned,) = start("sft", data=[table, {"path": lines, "header": 0}], encoding="utf-8")[1]
    assert warned == "header of b does nothing, as the data is not a table."


def test_an_existing_run_warns_only_of_what_the_command_adds(tiny, tmp_path, capsys):
    data = write_jsonl(tmp_path / "pairs.jsonl", pair_rows(4))
    run = tunery.train(
        model=tiny(), data=data, out=tmp_path / "run", date="2020-01-01", mask_rate=0.5, **EXACT
    )
    assert len(warnings(capsys)) == 2
    tunery.resume(run)
    tunery.export(run, tmp_path / "export")
    tunery.evaluate(run, data=data, metrics="f1", max_new_tokens=2, **EXACT)
    assert not warnings(capsys)
    new_job(make_recipe(run.recipe))
    assert warnings(capsys) == ["dpo does not use mask_rate."]
    tunery.resume(run, eval={"every": 3})
    tunery.evaluate(run, data=data, lr=1, **EXACT)
    assert [line.partition(",")[0] for line in warnings(capsys)] == [
        "eval.every does nothing",
        "lr does nothing",
    ]


def test_the_defaults_in_an_earlier_releases_recipe_were_not_asked_for(tiny, capsys):
    given = {"model": str(tiny()), "data": CHATS}
    recorded = as_plain(make_recipe(given)) | given | {"kl": 0.04, "trpo": {"max_kl": 0.01, "iterations": 10}}
    new_job(make_recipe(recorded))
    assert not warnings(capsys)
    new_job(make_recipe(recorded | {"kl": 0.1}))
    new_job(make_recipe(given | {"kl": 0.04}))
    assert warnings(capsys) == ["sft does not use kl."] * 2
