"""Where rows come from: paths, Python objects, functions and data sets; and their digests."""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pyarrow
import pytest

from tunery.core.errors import DataError
from tunery.data.readers import open_source
from tunery.data.rows import Malformed
from tunery.settings.data import Source

TOOLS = [{"tools": [{"properties": {name: {"type": "string"}}}]} for name in ("city", "day")]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    return module


def opened(path, evaluation=False, **settings):
    return open_source(Source(path=path, **settings), evaluation=evaluation)


def fields(*args, **settings):
    return [row.fields for row in opened(*args, **settings).rows()]


def write(*names):
    """Each file gets one row that holds its name."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(json.dumps({"text": name}) + "\n")


def test_a_folder_is_read_in_order_without_its_clutter(capsys):
    write("d/b.jsonl", "d/a.json", "d/more/c.jsonl", "d/README.md", "d/.a.jsonl", "d/.git/x.json", "d/a.png")
    assert [row["text"] for row in fields("d")] == ["d/a.json", "d/b.jsonl", "d/more/c.jsonl"]
    assert ".a.jsonl, .git, README.md, a.png" in capsys.readouterr().err
    assert opened("d").name == "d"


def test_globs_match_files_and_a_real_name_with_brackets_is_no_glob():
    write("d/a.jsonl", "d/e/b.jsonl", "d/c.json", "[x].jsonl")
    assert opened("d/**/*.jsonl").files == [Path("d/a.jsonl"), Path("d/e/b.jsonl")]
    assert fields("[x].jsonl") == [{"text": "[x].jsonl"}]
    with pytest.raises(DataError, match="No file matches"):
        opened("d/*.csv")


def texts(*args, **settings):
    return [row["text"] for row in fields(*args, **settings)]


@pytest.mark.parametrize(
    ("train", "test", "validation"),
    [
        ("train-01", "test", "dev"),
        ("trainset", "testset_w_refs", "devset"),
        ("train/unit_test", "test/train_times", "valid/a"),
        ("Sums.Training", "Sums.Test", "Sums.Eval"),
    ],
)
def test_a_folders_training_and_test_files_are_kept_apart(capsys, train, test, validation):
    train, test, validation, more = (f"d/{name}.jsonl" for name in (train, test, validation, "z_latest"))
    write(train, test, more)
    assert texts("d") == [train, more]
    assert "--eval.data d" in " ".join(capsys.readouterr().err.split())
    assert texts("d", evaluation=True) == [test]
    write(validation)
    assert texts("d", evaluation=True) == texts("d", split="validation") == [validation]
    assert texts("d") == [train, more]


@pytest.mark.parametrize(
    ("names", "path", "evaluation", "warned"),
    [
        (["train", "test"], "d/*", False, True),
        (["train", "test"], "d/*", True, True),
        (["valid", "test"], "d", False, True),
        (["rows", "test"], "d", False, True),
        (["valid", "test"], "d", True, False),
        (["train-1", "train-2"], "d", True, True),
        (["train", "contest"], "d", False, False),
    ],
)
def test_otherwise_all_files_are_read_and_a_likely_misuse_warns(capsys, names, path, evaluation, warned):
    write(*(f"d/{name}.jsonl" for name in names))
    assert len(fields(path, evaluation=evaluation)) == 2
    assert ("Warning" in capsys.readouterr().err) == warned


def test_a_split_chooses_files_by_a_word_of_their_names():
    write("d/train-easy.jsonl", "d/train-hard.jsonl", "d/test.jsonl")
    assert texts("d", split="hard") == ["d/train-hard.jsonl"]
    assert texts("d", split="test") == ["d/test.jsonl"]
    with pytest.raises(DataError, match=r"no file named for the split 'dev': test\.jsonl"):
        opened("d", split="dev")


def test_many_tables_named_like_prose_get_one_notice(capsys):
    for name in "abc":
        Path(f"{name}.txt").write_text("text\tlabel\nred\t1\n")
    assert len(fields(".")) == 3
    assert capsys.readouterr().err.count("is read as a table") == 1


def test_a_folder_of_prose_and_records_is_refused():
    write("d/a.jsonl")
    Path("d/notes.txt").write_text("Some notes.\n")
    with pytest.raises(DataError, match=r"raw text \(notes.txt\).*d/\*.jsonl"):
        opened("d")


@pytest.mark.parametrize("typed", ["data/trian.jsonl", "data/train", "dat/train.jsonl", "data/train.jsnl"])
def test_a_misspelt_path_gets_the_nearest_name(typed):
    write("data/train.jsonl")
    with pytest.raises(DataError, match=r"no such file.*Did you mean data/train.jsonl\?"):
        opened(typed)


def test_a_text_given_in_place_of_a_path_is_refused_plainly():
    with pytest.raises(DataError, match="Cannot read"):
        opened("word " * 200)


def test_a_file_is_named_by_its_stem_unless_named_by_the_user():
    write("maths.jsonl.gz")
    assert (opened("maths.jsonl.gz").name, opened("maths.jsonl.gz", name="sums").name) == ("maths", "sums")


def test_a_files_digest_follows_its_content_and_reading_settings():
    Path("a.csv").write_text("text\nabc\n")
    Path("b.csv").write_text("text\nabc\n")
    before = opened("a.csv").digest()
    assert opened("b.csv", weight=2, name="b", evaluation=True).digest() == before
    changes = {
        "limit": 1,
        "encoding": "cp1251",
        "delimiter": ";",
        "quoting": False,
        "header": 0,
        "sheet": "x",
    }
    digests = {opened("a.csv", **{key: value}).digest() for key, value in changes.items()}
    Path("a.csv").write_text("text\nabd\n")
    assert len(digests | {before, opened("a.csv").digest()}) == len(changes) + 2


def test_the_limit_spans_files_and_rows_can_be_read_again():
    write("d/a.jsonl", "d/b.jsonl", "d/c.jsonl")
    source = opened("d", limit=2)
    assert (
        [row.file for row in source.rows()]
        == [row.file for row in source.rows()]
        == ["d/a.jsonl", "d/b.jsonl"]
    )


def test_a_list_may_hold_dicts_and_strings():
    first, second, third = opened([{"a": 1}, "words", None]).rows()
    assert (first.fields, second.fields) == ({"a": 1}, {"text": "words"})
    assert isinstance(third, Malformed) and third.line == 3


def test_a_lists_digest_sees_the_middle_of_an_array():
    ids, other = np.zeros(5000, int), np.zeros(5000, int)
    assert opened([{"ids": ids}]).digest() == opened([{"ids": other}]).digest()
    other[2500] = 1
    assert opened([{"ids": ids}]).digest() != opened([{"ids": other}]).digest()


def test_a_random_endless_generator_gives_the_same_rows_at_each_reading():
    def rows():
        row = {}
        for number in itertools.count():
            row.update(number=number, noise=random.random())
            yield row

    source = opened(rows(), limit=3)
    pairs = list(zip(source.rows(), source.rows(), strict=True))
    assert [a.fields["number"] for a, b in pairs if a == b] == [0, 1, 2]
    assert source.digest() == source.digest() != opened(rows, limit=3).digest()


def test_a_function_is_named_in_a_recipe_and_its_failure_is_placed():
    Path("make.py").write_text("def good():\n    yield 'a'\ndef bad():\n    yield 'a'\n    yield 1 / 0\n")
    assert (opened("make.py:good").name, fields("make.py:good")) == ("good", [{"text": "a"}])
    with pytest.raises(DataError, match="bad failed at row 2: ZeroDivisionError"):
        fields("make.py:bad")
    with pytest.raises(DataError, match="NoneType is not a series of rows"):
        fields(lambda: None)


def test_a_data_frame_gives_rows_and_not_columns():
    table = pyarrow.Table.from_pylist(TOOLS)
    assert fields(table) == fields(lambda: table) == TOOLS


def test_data_sets_of_every_kind_give_unpadded_rows(datasets):
    data = datasets.Dataset(pyarrow.Table.from_pylist(TOOLS))
    for kind in (data, data.with_format("numpy"), data.to_iterable_dataset(), lambda: data):
        assert fields(kind) == TOOLS
        assert fields(kind, limit=1) == TOOLS[:1]
    assert (
        fields(data.with_transform(lambda batch: {"text": ["x"] * len(batch["tools"])}))
        == [{"text": "x"}] * 2
    )


def test_a_data_sets_digest_follows_its_rows(datasets):
    data = datasets.Dataset.from_dict({"text": ["a", "b"]})
    assert opened(data).digest() == opened(datasets.Dataset.from_dict({"text": ["a", "b"]})).digest()
    assert len({opened(data.select(order)).digest() for order in ([0, 1], [1, 0], [0], [1])}) == 4


def test_training_and_evaluation_take_their_own_splits(datasets):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test", "validation")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    for data in (datasets.DatasetDict(splits), "saved"):
        found = fields(data) + fields(data, evaluation=True) + fields(data, split="test")
        assert [row["text"] for row in found] == ["train", "validation", "test"]
    with pytest.raises(DataError, match=r"no split 'validation' or 'test'\. It has: train"):
        opened(datasets.DatasetDict(train=splits["train"]), evaluation=True)


def test_a_hub_id_is_loaded_with_its_config_and_revision(datasets, monkeypatch):
    write("copy/easy.jsonl", "copy/hard.jsonl")
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in ("easy", "hard"))
    Path("copy/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    assert fields("copy", config="easy") == [{"text": "copy/easy.jsonl"}]

    load, asked = datasets.load_dataset, []

    def from_copy(name, config, revision, **rest):
        asked.append((name, revision))
        return load("copy", config, **rest)

    monkeypatch.setattr(datasets, "load_dataset", from_copy)
    source = opened("someone/sums-1.5", config="hard", revision="v2")
    assert (source.name, source.files, asked) == ("someone/sums-1.5", [], [("someone/sums-1.5", "v2")])
    assert [row.fields for row in source.rows()] == [{"text": "copy/hard.jsonl"}]
    assert fields("hf://datasets/copy", config="hard", limit=1) == [{"text": "copy/hard.jsonl"}]
    with pytest.raises(DataError, match=r"(?s)no such file or folder, and as a hub dataset.*easy"):
        opened("someone/sums", config="medium")
