"""The manual's snippets run, with tiny models in folders that have the real ones' names."""

import ast
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import transformers
from harness import EXACT
from tiny_models import chat_rows, labelled_rows, write_jsonl, write_prose
from vision_models import image_rows, picture, write_image_rows

import tunery
from tunery.cli.flags import recipe_values
from tunery.cli.main import _parser, main
from tunery.settings.loading import make_recipe, merge, parse_yaml

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
"""test_guides.py runs their snippets."""
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = {"train": "--steps 2 --max-new-tokens 4", "resume": "--steps 3", "eval": "--max-new-tokens 4"}
ONLY_PARSED = re.compile("doctor|sweep|A3B|--devices|--push|examples/")
"""These start processes, reach the Hub or need real data. Other tests run them."""


def snippets(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def write_csv(path, header, rows, delimiter=","):
    path.write_text("".join(delimiter.join(row) + "\n" for row in [header, *rows]), encoding="utf-8")


@pytest.fixture(scope="module")
def home(tiny, tmp_path_factory):
    """A folder with all that the snippets name and do not make themselves."""
    folder = tmp_path_factory.mktemp("home")
    labels = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
    for name, model in {
        CHAT: tiny(),
        "HuggingFaceTB/SmolLM2-360M-Instruct": tiny("qwen"),
        "HuggingFaceTB/SmolVLM-256M-Instruct": tiny("smolvlm"),
        "distilbert/distilgpt2": tiny("gpt2", n_layer=6),
        "google-bert/bert-base-cased": tiny("bert"),
        "google-t5/t5-small": tiny("t5"),
    }.items():
        shutil.copytree(model, folder / name)
    for name, more in {
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": labels,
        "judge": {"num_labels": 1},
    }.items():
        shutil.copytree(tiny("bert"), folder / name)
        kind = transformers.AutoModelForSequenceClassification
        kind.from_pretrained(tiny("bert"), **more).save_pretrained(folder / name)
    chats = chat_rows(60)
    pairs = [[*row.values()] for row in chats]
    (folder / "gsm8k").mkdir()
    sums = [{"question": question, "answer": f"{answer} #### 1"} for question, answer in pairs[:8]]
    for name in ("gsm8k/train", "gsm8k/test", "test", "new"):
        write_jsonl(folder / f"{name}.jsonl", sums)
    write_jsonl(folder / "chats.jsonl", chats)
    write_image_rows(folder / "receipts.jsonl", image_rows(4))
    picture(0).save(folder / "new.jpg")
    write_jsonl(folder / "prompts.jsonl", [{"prompt": prompt} for prompt, _ in pairs])
    write_jsonl(folder / "pairs.jsonl", [{"prompt": p, "chosen": c, "rejected": "no"} for p, c in pairs])
    rated = [row | {"label": number % 2 == 0} for number, row in enumerate(chats[:20])]
    write_jsonl(folder / "thumbs.jsonl", rated)
    (folder / "kto_en_demo.json").write_text(json.dumps(rated))
    for name, header in {"faq": ["Q", "A"], "e2e": ["mr", "ref"], "e2e-test": ["mr", "ref"]}.items():
        write_csv(folder / f"{name}.csv", header, pairs[:8] if "test" in name else pairs)
    write_csv(folder / "survey.csv", ["Survey\n\nprompt", "completion"], pairs, ";")
    write_csv(folder / "reviews.csv", ["text", "label"], [[*row.values()] for row in labelled_rows(30)])
    write_csv(folder / "new.csv", ["text"], [["cat red"]])
    write_prose(folder / "chat.log", 20)
    (folder / "recipe.yaml").write_text(f"model: {CHAT}\ndata: chats.jsonl\n")
    (folder / "axolotl.yml").write_text(
        f"base_model: {CHAT}\nlearning_rate: 1e-4\ndatasets: [{{path: chats.jsonl, type: {{"
        "field_instruction: prompt, field_output: completion}}]\n"
    )
    (folder / "llamafactory.yaml").write_text(f"model_name_or_path: {CHAT}\ndataset: a\ndataset_dir: .\n")
    entry = {"file_name": "chats.jsonl", "columns": {"prompt": "prompt", "response": "completion"}}
    (folder / "dataset_info.json").write_text(json.dumps({"a": entry}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNERY_CACHE", str(folder / "cache"))
        settings = {"model": folder / CHAT, "data": sums, "eval": {"data": sums[:2]}, "max_new_tokens": 4}
        tunery.train(**EXACT, **settings, lora={"rank": 2}, steps=2, out=folder / "trained")
    return folder


@pytest.fixture
def at_home(home, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    pairs = [
        {"sentence1": row["text"], "sentence2": "red", "label": n % 2}
        for n, row in enumerate(labelled_rows(6))
    ]
    hub = {"nyu-mll/glue": pairs, "openai/gsm8k": chat_rows(6)}

    def load(name, *_, **__):
        return datasets.DatasetDict(
            dict.fromkeys(("train", "validation"), datasets.Dataset.from_list(hub[name]))
        )

    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr("sys.stdin", write_prose(tmp_path / "typed", 1).open())
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "home"))


def provide_runs(text):
    """Runs that a snippet uses and no earlier one has made."""
    for name in re.findall(r"(?<!--out )(?<!--output_dir )\b(runs/\w+)", text):
        if not Path(name).exists():
            shutil.copytree("judge" if name == "runs/judge" else "trained", name)


def run_command(line):
    words = shlex.split(line.partition(" > ")[0], comments=True)[1:]
    if words[0] in ("--schema", "--completion"):
        with pytest.raises(SystemExit, match="0"):
            main(words)
    elif ONLY_PARSED.search(line):
        # The parser takes any flag as a recipe key, and leaves it to the recipe to refuse.
        options = _parser(words).parse_args(words)
        make_recipe(merge({"model": "m", "data": "d"}, recipe_values(options)))
        for name in re.findall(r"examples/\S+", line):
            assert (ROOT / name).exists(), name
    else:
        provide_runs(line)
        assert main([*words, *SHORT.get(words[0], "").split()]) == 0, line


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_a_pages_snippets_run_in_order(page, at_home):
    for language, text in snippets(page):
        if language == "python":
            provide_runs(text)
            if named := re.search(r"# .*?(\w+\.py)", text):
                Path(named[1]).write_text(text)
            exec(text, {})
        elif language == "yaml":
            provide_runs(text)
            data = "gsm8k/train.jsonl" if "rewards" in text else "chats.jsonl"
            usual = {"model": "distilbert/distilgpt2", "data": data, "eval": {"holdout": 0.2}}
            assert tunery.train(
                **merge(merge(usual, parse_yaml(text)), {"steps": 1, "max_new_tokens": 4})
            ).model
        elif language == "json":
            assert all(map(json.loads, text.splitlines()))
        else:
            for line in re.findall(r"^tunery .*", text.replace("\\\n", ""), re.M):
                run_command(line)


def test_the_files_that_pages_name_exist():
    text = " ".join(page.read_text(encoding="utf-8") for page in PAGES + GUIDES)
    named = re.findall(r"(?<![\w/])(?:examples|benchmarks|tests)/[\w/-]+\.\w+", text)
    assert named and not [name for name in named if not (ROOT / name).exists()]


def test_the_generated_tables_are_current():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()
    assert {"recipe.md", "their-keys.md"} <= {path.name for path in pages}
    for path, text in pages.items():
        assert path.read_text(encoding="utf-8") == text, "run `make docs`"


@pytest.mark.parametrize("page", PAGES + GUIDES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_index_links_to_every_page():
    index = ROOT / "docs/README.md"
    linked = {index.parent / file for file in re.findall(r"\]\(([^)#]*)", index.read_text(encoding="utf-8"))}
    assert {*PAGES, *GUIDES} - linked == {index, ROOT / "README.md"}


def source_texts(mentioning=""):
    """The strings and keyword names in the source files that match `mentioning`."""
    for file in (ROOT / "src").rglob("*.py"):
        if re.search(mentioning, code := file.read_text(encoding="utf-8")):
            for node in ast.walk(ast.parse(code)):
                text = node.arg if isinstance(node, ast.keyword) else getattr(node, "value", None)
                if isinstance(text, str):
                    yield text


def test_troubleshooting_quotes_real_messages():
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8").partition("## Environment")[0]
    parts = [part.strip() for quote in re.findall(r"^\| `(.*?)` \|", page, re.M) for part in quote.split("…")]
    source = "\n".join(source_texts())
    assert parts and [part for part in parts if part not in source] == []


CAPITALS = "[A-Z][A-Z0-9_]{3,}"
NOT_VARIABLES = {
    "INVALID_PARAMETER_VALUE",
    "RESOURCE_DOES_NOT_EXIST",
    "RUNNING",
    "FAILED",
    "FINISHED",
    "FAILS",
    "MADV_DONTNEED",
}


def test_troubleshooting_lists_exactly_the_environment_variables_of_the_source():
    texts = source_texts(r"environ\b|own_environment|getenv|_variables?\b")
    used = {text for text in texts if re.fullmatch(CAPITALS, text)}
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    ours = page.partition("## Environment")[2].partition("### Read by libraries")[0]
    assert set(re.findall(f"`({CAPITALS})`", ours)) == used - NOT_VARIABLES
