"""Every example runs a step from a copy of examples/, with tiny models in folders of the real ones' names."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
import transformers
from harness import EXACT

import tunery
from tunery.data.readers.locate import is_hub_id
from tunery.settings.loading import make_recipe, read_yaml

EXAMPLES = Path(__file__).parents[1] / "examples"
# methods/episodes/test_tools.py runs the calculator, and test_guides.py the guides.
RECIPES = sorted(
    file
    for file in EXAMPLES.rglob("*.yaml")
    if not {"calculator", "guides"} & {*file.relative_to(EXAMPLES).parts}
)
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.fixture(autouse=True)
def _clone(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    shutil.copytree(EXAMPLES, "examples")
    for name, model in {
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny(),
        "HuggingFaceTB/SmolLM2-360M-Instruct": tiny("qwen"),
        "HuggingFaceTB/SmolVLM-256M-Instruct": tiny("smolvlm"),
        "distilbert/distilgpt2": tiny("gpt2"),
        "google-bert/bert-base-cased": tiny("bert"),
        JUDGE: tiny("bert"),
    }.items():
        shutil.copytree(model, name)
    kind = transformers.AutoModelForSequenceClassification
    kind.from_pretrained(JUDGE, id2label={0: "NEGATIVE", 1: "POSITIVE"}).save_pretrained(JUDGE)


def case(file):
    """Evaluating on real data takes seconds."""
    marks = (
        [] if file.stem.startswith(("sentiment", "kto")) or file.parent.name == "demo" else pytest.mark.slow
    )
    return pytest.param(file, id=str(file.relative_to(EXAMPLES)), marks=marks)


@pytest.mark.parametrize("file", [case(file) for file in RECIPES])
def test_a_recipe_trains_with_the_data_and_the_rewards_that_it_names(file, tiny, request):
    recipe = make_recipe(read_yaml(file))
    if any(is_hub_id(source.path) for source in recipe.sources):
        request.getfixturevalue("hub_datasets")
    if file.parent.name == "digits":
        runpy.run_path("examples/digits/make_data.py", run_name="__main__")
    longer = {"model": tiny(max_position_embeddings=512)} if file.stem == "e2e" else {}
    run = tunery.train(file, steps=1, max_new_tokens=2, **longer, **EXACT)
    (step,) = (event for event in run.metrics if event["event"] == "train")
    assert step["grad_norm"] > 0 and run.model.is_dir()
    assert sum(key.startswith("reward/") for key in step) == len(recipe.rewards)
    if file.stem == "mrpc":
        assert run.recipe["labels"] == ["not_equivalent", "equivalent"]


@pytest.mark.slow
def test_the_demo_prints_responses_before_and_after(capsys):
    runpy.run_path("examples/demo/demo.py", run_name="__main__")
    assert capsys.readouterr().out.count("  after:  ") == 3


@pytest.mark.slow
def test_the_distillation_script_scores_each_student(tiny, monkeypatch, capsys):
    # A random model would never end a response, and the script drops those that are truncated.
    teacher = tunery.train(
        model=tiny(), data=[{"prompt": f"Say {n}", "completion": "red"} for n in range(8)], epochs=30, lr=1e-2
    )
    flags = ["--teacher", str(teacher.model), "--prompts", "8", "--test-prompts", "4"]
    monkeypatch.setattr(sys, "argv", ["distill.py", *flags])
    runpy.run_path("examples/distill.py", run_name="__main__")
    assert "\ndistill on-policy " in capsys.readouterr().out
