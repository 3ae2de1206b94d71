import numpy as np
import pyarrow as pa
import pytest

from tunery.core.errors import StorageError
from tunery.core.types import Answered, Example, Info, Labelled, Prompted, TextBlock, Tokens
from tunery.data.rows import Detected
from tunery.data.store import store as store_module
from tunery.data.store.store import Store, Writer


def write(path, examples, dropped=()):
    with Writer(path) as writer:
        for example in examples:
            writer.add(example)
        for line in dropped:
            writer.note("dropped", {"file": "a.jsonl", "line": line, "reason": "empty"})
        writer.finish(
            name="a",
            digest="d",
            detected=Detected("chat", bare_prompts=True),
            rows=len(examples) + len(dropped),
            files=["a.jsonl"],
        )
    return Store(path)


def random_examples(count):
    rng = np.random.default_rng(0)

    def part():
        size = rng.integers(1, 9)
        optional = [rng.integers(-100, 99, size, np.int32) if rng.random() < 0.3 else None for _ in range(3)]
        if rng.random() < 0.1:
            optional[0] = np.zeros(0, np.int32)  # empty is not the same as absent
        weights = (rng.integers(0, 3, size) / 2).astype(np.float32)
        return Tokens(rng.integers(0, 2**31 - 1, size, np.int32), weights, *optional)

    infos = [
        Info(),
        Labelled(label=None),
        Labelled(label={"a": True}, columns={"x": [1, None, 0.5]}),
        TextBlock(bytes=0),
        Answered(reference="привет \ud83d"),
        Prompted(prompt_length=1, line=2, continued=False, given="a"),
    ]
    return [
        Example(tuple(part() for _ in range(rng.integers(1, 4))), infos[n % len(infos)]) for n in range(count)
    ]


def plain(example):
    fields = [value for part in example.parts for value in vars(part).values()]
    return [None if value is None else (value.dtype, value.tolist()) for value in fields], example.info


@pytest.mark.parametrize("batch_entries", [1, 7, 10_000])
def test_every_field_comes_back_by_index_and_by_iterating(tmp_path, monkeypatch, batch_entries):
    monkeypatch.setattr(store_module, "_BATCH_ENTRIES", batch_entries)
    examples = random_examples(60)
    store = write(tmp_path / "s.arrow", examples, dropped=range(61, 81))
    expected = [plain(example) for example in examples]
    assert [plain(example) for example in store] == expected
    assert [plain(store[index]) for index in range(-60, 60)] == expected * 2
    assert [plain(example) for example in store[5:50:9]] == expected[5:50:9]
    assert list(store.infos(Info)) == [example.info for example in examples]
    with pytest.raises(IndexError):
        store[60]

    parts = [part for example in examples for part in example.parts]
    assert store.lengths().tolist() == [example.tokens for example in examples]
    account = store.account
    assert (account.rows, account.kept, account.examples) == (80, 60, 60)
    assert (account.shape, account.bare_prompts, account.text_pairs) == ("chat", True, False)
    assert account.tokens == sum(map(len, parts))
    assert account.trained_tokens == sum(np.count_nonzero(part.weights) for part in parts)
    assert [note["line"] for note in account.dropped] == list(range(61, 81))


def test_the_file_stands_alone_and_plain_arrow_reads_it(tmp_path):
    examples = random_examples(20)
    account = write(tmp_path / "s.arrow", examples, dropped=[21]).account
    moved = (tmp_path / "s.arrow").rename(tmp_path / "moved.arrow")
    assert Store(moved).account == account
    table = pa.ipc.open_file(moved).read_all()
    table.validate(full=True)
    assert table["parts"][3].as_py()[0]["ids"] == examples[3].parts[0].ids.tolist()


def test_changing_an_example_leaves_the_store_alone(tmp_path):
    examples = random_examples(1)
    store = write(tmp_path / "s.arrow", examples)
    store[0].parts[0].ids[:] = 0
    assert plain(store[0]) == plain(examples[0])


@pytest.mark.parametrize("keep", [0, 100, -10, None])
def test_a_damaged_or_missing_file_is_named(tmp_path, keep):
    whole = write(tmp_path / "s.arrow", random_examples(5)).path.read_bytes()
    if keep is not None:
        (tmp_path / "bad.arrow").write_bytes(whole[:keep])
    with pytest.raises(StorageError, match=r"bad\.arrow"):
        Store(tmp_path / "bad.arrow")


def test_another_format_version_is_refused(tmp_path, monkeypatch):
    path = write(tmp_path / "s.arrow", random_examples(1)).path
    monkeypatch.setattr(store_module, "FORMAT", "0")
    with pytest.raises(StorageError, match="its format is 1"):
        Store(path)
