"""Runs a command with the files of ../shared/data in the place of the hub's datasets.

    python tests/hub_stand_in.py python benchmarks/sft.py
    python tests/hub_stand_in.py tunery train examples/mrpc.yaml

In every Python process of the command, `datasets.load_dataset` reads a hub id from a temporary folder of
Parquet files, with the hub copy's configuration, splits, columns and label names. A split that has no local
file is missing. Models come from the hub as usual. TUNERY_DATA names another folder of data.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

DATA = Path(os.environ.get("TUNERY_DATA", Path(__file__).resolve().parents[2] / "shared" / "data")).absolute()
CONVERTED = "refs/convert/parquet"
"""The hub's Parquet copy of a dataset whose main branch has a loading script, which `datasets` rejects."""


def _lines(name):
    return [json.loads(line) for line in (DATA / name).read_bytes().splitlines()]


def _table(name, **dialect):
    with (DATA / name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **dialect))


def gsm8k():
    return {split: _lines(f"gsm8k/{split}.jsonl") for split in ("train", "test")}


def mrpc():
    """The hub's text has spaces around its punctuation, where BERT's tokenizer splits anyway."""
    names = ["not_equivalent", "equivalent"]
    return {
        split: [
            {
                "sentence1": row["#1 String"],
                "sentence2": row["#2 String"],
                "label": names[int(row["Quality"])],
            }
            | {"idx": number}
            for number, row in enumerate(_table(f"mrpc/{name}.tsv", delimiter="\t", quoting=csv.QUOTE_NONE))
        ]
        for split, name in {"train": "train", "validation": "dev"}.items()
    }, names


def banking77():
    splits = {
        split: [{"text": row["text"], "label": row["category"]} for row in _table(f"banking77/{split}.csv")]
        for split in ("train", "test")
    }
    return splits, sorted({row["label"] for row in splits["train"]}, key=str.lower)


def e2e():
    return {
        split: [
            {"meaning_representation": row["mr"], "human_reference": row["ref"]}
            for row in _table(f"e2e_nlg/{name}.csv")
        ]
        for split, name in {"validation": "devset", "test": "testset_w_refs"}.items()
    }


def reward_bench():
    """Only the five subsets that are LLMBar."""
    subsets = {
        "Natural": "llmbar-natural",
        "Adversarial/Neighbor": "llmbar-adver-neighbor",
        "Adversarial/GPTInst": "llmbar-adver-GPTInst",
        "Adversarial/GPTOut": "llmbar-adver-GPTOut",
        "Adversarial/Manual": "llmbar-adver-manual",
    }
    return {
        "filtered": [row | {"subset": subsets[row["subset"]]} for row in _lines("preference/llmbar.jsonl")]
    }


def shakespeare():
    text = (DATA / "tinyshakespeare/input.txt").read_text(encoding="utf-8")
    first = int(len(text) * 0.9)
    second = first + (len(text) - first) // 2
    parts = {"train": text[:first], "validation": text[first:second], "test": text[second:]}
    return {split: [{"text": part}] for split, part in parts.items()}


# By id, configuration and revision. Each function returns the splits, and any names of their `label`.
COPIES = {
    ("openai/gsm8k", "main", "main"): gsm8k,
    ("nyu-mll/glue", "mrpc", "main"): mrpc,
    ("legacy-datasets/banking77", "default", "main"): banking77,
    ("allenai/reward-bench", "default", "main"): reward_bench,
    ("tuetschek/e2e_nlg", "default", CONVERTED): e2e,
    ("karpathy/tiny_shakespeare", "default", CONVERTED): shakespeare,
}


def _write(folder, config, copy):
    import datasets
    import pyarrow
    import pyarrow.parquet

    splits, names = copy if isinstance(copy, tuple) else (copy, None)
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in splits.items():
        if names:
            rows = [row | {"label": names.index(row["label"])} for row in rows]
        table = pyarrow.Table.from_pylist(rows)
        features = datasets.Features.from_arrow_schema(table.schema)
        if names:
            features["label"] = datasets.ClassLabel(names=names)
        pyarrow.parquet.write_table(table.cast(features.arrow_schema), folder / f"{split}.parquet")
    files = [{"split": split, "path": f"{split}.parquet"} for split in splits]
    card = json.dumps([{"config_name": config, "data_files": files}])
    (folder / "README.md").write_text(f"---\nconfigs: {card}\n---\n", encoding="utf-8")


def standing_in(load_dataset, scratch):
    """`load_dataset`, reading hub ids from copies that it writes in `scratch` on first use."""
    from filelock import FileLock

    def load(path, name=None, *, revision=None, **options):
        if "/" not in path or Path(path).exists():
            return load_dataset(path, name, revision=revision, **options)
        key = (path, name or "default", revision or "main")
        if key not in COPIES:
            raise FileNotFoundError(f"{__file__} has no copy of {key}. It has {list(COPIES)}.")
        folder = Path(scratch, key[1], path)
        with FileLock(Path(scratch, "lock")):
            if not (folder / "README.md").exists():
                _write(folder, key[1], COPIES[key]())
        return load_dataset(str(folder), name, **options | {"cache_dir": str(Path(scratch, "cache"))})

    return load


def environment(scratch):
    """The variables under which a Python process gets the stand-in."""
    here = Path(__file__).resolve().parent
    paths = [str(here / "hub_stand_in_site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), "HUB_STAND_IN": str(scratch), "TUNERY_DATA": str(DATA)}


if __name__ == "__main__":
    if len(sys.argv) < 2 or not DATA.is_dir():
        sys.exit(__doc__ if DATA.is_dir() else f"{DATA} is missing. Name the folder of data in TUNERY_DATA.")
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with tempfile.TemporaryDirectory(prefix="hub-stand-in-") as scratch:
        code = subprocess.call(sys.argv[1:], env=os.environ | environment(scratch) | {"PATH": programs})
    sys.exit(code)
