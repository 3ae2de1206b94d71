import contextlib
import errno
import gc
import io
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
from filelock import FileLock
from rich.console import Console

from tunery.core.errors import DataError, SettingError, StorageError
from tunery.core.types import Example, Tokens
from tunery.data.encoders.base import RowEncoder
from tunery.data.rows import Detected, Dropped, Kept, Malformed, Row
from tunery.data.store import cache
from tunery.data.store import prepare as prepare_module
from tunery.data.store.prepare import prepare
from tunery.data.store.store import Store
from tunery.settings.data import Reading


@dataclass
class Lines:
    texts: list
    name: str = "train"
    files: tuple = ("train.jsonl",)
    read: int = 0
    source: Reading = field(default_factory=Reading)

    def digest(self):
        return json.dumps(self.texts)

    def rows(self, unused=None):
        for text in self.texts:
            self.read += 1
            place = self.files[0], self.read
            yield Malformed(*place, "not JSON") if text is None else Row(*place, {"text": text})


@dataclass
class Letters(RowEncoder):
    max_length: int = 5
    calls: list = field(default_factory=list)
    parallel = False  # its calls are counted in this process

    def fingerprint(self):
        return str(self.max_length)

    def detect(self, rows):
        self.calls.append("detect")
        return Detected("letters")

    def receive(self, files, folder):
        return None

    def encode(self, rows, images=None):
        self.calls.append("encode")
        return [
            self.outcome(row.file, row.line, row.fields.get("text")) if isinstance(row, Row) else row
            for row in rows
        ]

    def outcome(self, file, line, text):
        if not isinstance(text, str):
            return Malformed(file, line, "text is a number")
        if text.isspace():
            return Dropped(file, line, f"its prompt of {len(text)} tokens fills max_length")
        ids = np.frombuffer(text.encode()[: self.max_length], np.uint8).astype(np.int32)
        weights = (np.arange(len(ids)) > 0).astype(np.float32)
        return Kept(file, line, Example((Tokens(ids, weights),)), len(text) - len(ids))


def texts_of(store):
    return [bytes(example.parts[0].ids.tolist()).decode() for example in store]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(prepare_module, "_CHUNK_ROWS", 3)


def test_examples_keep_their_order_across_chunks():
    texts, encoder = [str(n) for n in range(200)], Letters()
    assert texts_of(prepare(Lines(texts), encoder, bad_rows="fail")) == texts
    assert encoder.calls == ["detect"] + ["encode"] * 67


def test_reading_stays_a_few_chunks_ahead_of_encoding():
    opened, ahead = Lines(["ab"] * 300), []

    class Watching(Letters):
        def encode(self, rows, images=None):
            ahead.append(opened.read - rows[0].line)
            return super().encode(rows)

    prepare(opened, Watching(), bad_rows="fail")
    assert max(ahead) < 12


def test_the_account_has_every_row_with_exact_counts():
    texts = ["ab", "too long", "ab", " ", "longer still", None, "ab", "sixsix", 7, "  "]
    account = prepare(Lines(texts), Letters(), bad_rows="skip").account
    assert (account.rows, account.kept, account.tokens, account.trained_tokens) == (10, 6, 21, 15)
    assert account.cut[0] == {"file": "train.jsonl", "line": 2, "reason": "over max_length by 3 tokens"}
    assert [note["line"] for note in account.cut] == [2, 5, 8]
    assert [note["line"] for note in account.dropped] == [4, 6, 9, 10]
    assert json.loads(json.dumps(vars(account)))["dropped"] == account.dropped
    assert account.summary().splitlines() == [
        "train: letters. Kept 6 of 10 rows: 6 examples, 21 tokens, 15 of them trained.",
        "Truncated 3 rows to max_length, the first at train.jsonl:2.",
        "Dropped 4 rows, 2 of them like train.jsonl:4: its prompt of 1 tokens fills max_length",
    ]


@pytest.mark.parametrize(("bad", "reason"), [([None, 7], "not JSON"), ([7, None], "text is a number")])
def test_the_first_malformed_row_stops_the_run(bad, reason):
    with pytest.raises(DataError, match=rf"(?s)^train\.jsonl:9: {reason}.*--bad-rows skip"):
        prepare(Lines(["ab"] * 8 + bad + ["ab"] * 20), Letters(), bad_rows="fail")
    assert not list(cache.cache_folder().rglob("*.arrow*"))


@pytest.mark.parametrize(
    ("second", "remedy"),
    [
        ("body\nab\n", r"b\.csv:2: .*columns 'body', and .*a\.csv has 'text', 'id'\. .*separate sources"),
        ("text\nab\n", None),
        ("text,id\nab\ncd,1\nef,2\n", r"b\.csv:2: .*--bad-rows skip"),
    ],
)
def test_a_file_of_another_shape_is_told_from_a_bad_row(tmp_path, second, remedy):
    # Imported here, as the child processes below load this file and need neither.
    from tunery.data.readers import open_source
    from tunery.settings.data import Source

    (tmp_path / "a.csv").write_text("text,id\n" + "ab,1\n" * 4)
    (tmp_path / "b.csv").write_text(second)
    with pytest.raises(DataError, match=f"(?s){remedy}") if remedy else contextlib.nullcontext():
        assert len(prepare(open_source(Source(path=tmp_path)), Letters(), bad_rows="fail")) == 5


def test_the_shape_is_detected_after_a_run_of_skipped_rows():
    store = prepare(Lines([None] * 7 + ["ab"]), Letters(), bad_rows="skip")
    assert (store.account.shape, texts_of(store)) == ("letters", ["ab"])


def test_when_nothing_is_left_the_commonest_reason_is_given():
    with pytest.raises(DataError, match=r"No example is left in train: 3 of 3 .*jsonl:2: .*max_length"):
        prepare(Lines([None, " ", "  "]), Letters(), bad_rows="skip")
    with pytest.raises(DataError, match="train is empty"):
        prepare(Lines([]), Letters(), bad_rows="fail")


def test_a_second_start_reads_no_rows():
    first = prepare(Lines(["ab", " "]), Letters(), bad_rows="fail")
    opened, encoder = Lines(["ab", " "]), Letters()
    second = prepare(opened, encoder, bad_rows="fail")
    assert (opened.read, encoder.calls) == (0, [])
    assert (second.path, second.account) == (first.path, first.account)


def test_content_encoder_bad_rows_and_code_each_rebuild(monkeypatch):
    def encoded(texts, max_length, bad_rows):
        encoder = Letters(max_length)
        prepare(Lines(texts), encoder, bad_rows=bad_rows)
        return bool(encoder.calls)

    assert encoded(["ab"], 5, "fail") and not encoded(["ab"], 5, "fail")
    assert encoded(["ac"], 5, "fail") and encoded(["ab"], 4, "fail") and encoded(["ab"], 5, "skip")
    monkeypatch.setattr(cache, "_code_digest", lambda: "upgraded")
    assert encoded(["ab"], 5, "fail")


def test_moved_content_is_neither_encoded_nor_copied_and_its_link_has_the_new_names(tmp_path):
    texts, encoder = ["too long", " ", "ab"], Letters()
    old = prepare(Lines(texts), Letters(), bad_rows="fail")
    prepare(Lines(texts, "moved", ("new/moved.jsonl",)), encoder, bad_rows="fail").link(tmp_path / "a.arrow")
    new = Store(tmp_path / "a.arrow")
    assert not encoder.calls and new.path.samefile(old.path)
    assert texts_of(new) == texts_of(old)
    assert new.account.name == "moved"
    assert [note["file"] for note in new.account.cut + new.account.dropped] == ["new/moved.jsonl"] * 2
    assert Store(old.path).account.cut[0]["file"] == "train.jsonl"
    old.link(new.path)
    assert Store(new.path).account == old.account


def test_a_link_from_another_file_system_is_a_copy_that_outlasts_the_cache(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    store = prepare(Lines(["ab"]), Letters(), bad_rows="fail")
    monkeypatch.setattr(os, "link", refuse)
    store.link(tmp_path / "a.arrow")
    store.path.unlink()
    assert texts_of(Store(tmp_path / "a.arrow")) == ["ab"]


def test_a_damaged_cache_file_is_built_again():
    prepare(Lines(["ab"]), Letters(), bad_rows="fail").path.write_bytes(b"ARROW1")
    assert texts_of(prepare(Lines(["ab"]), Letters(), bad_rows="fail")) == ["ab"]


def test_an_unwritable_cache_names_the_variable_to_set(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TUNERY_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(StorageError, match="Set TUNERY_CACHE"):
        prepare(Lines(["ab"]), Letters(), bad_rows="fail")


def built(text, days_ago=0):
    path = prepare(Lines([text]), Letters(), bad_rows="fail").path
    for file in path.parent.iterdir() if days_ago else ():
        os.utime(file, (time.time() - days_ago * 86400,) * 2)
    return path


def test_the_least_recently_used_stores_go_until_the_cache_fits(tmp_path, monkeypatch):
    paths = [built(text, days) for text, days in [("aa", 9), ("bb", 8), ("cc", 7), ("dd", 6)]]
    os.link(paths[1], tmp_path / "run.arrow")
    monkeypatch.setenv("TUNERY_CACHE_LIMIT", str(3 * paths[0].stat().st_size))
    built("aa")
    paths.append(built("ee"))
    assert [path.parent.exists() for path in paths] == [True, False, False, True, True]
    assert texts_of(Store(tmp_path / "run.arrow")) == texts_of(Store(built("bb"))) == ["bb"]


def test_what_is_recent_open_being_built_or_not_ours_is_never_evicted(monkeypatch):
    held = prepare(Lines(["open"]), Letters(), bad_rows="fail")
    recent, building, idle = built("new", 0.9), built("slow", 5), built("idle", 5)
    assert built("open", 5) == held.path
    foreign = idle.parent.with_name("mine") / "notes.txt"
    foreign.parent.mkdir()
    foreign.write_text("mine")
    os.utime(foreign, (0, 0))
    monkeypatch.setenv("TUNERY_CACHE_LIMIT", "0")
    with FileLock(building.with_name("lock")):
        last = built("last")
    assert all(path.exists() for path in (recent, held.path, building, foreign, last))
    assert not idle.exists()


def test_a_limit_that_is_no_size_is_refused(monkeypatch):
    monkeypatch.setenv("TUNERY_CACHE_LIMIT", "plenty")
    with pytest.raises(SettingError, match="TUNERY_CACHE_LIMIT: 'plenty'"):
        built("ab")


def test_the_garbage_collector_is_left_as_it_was_even_after_an_error(request):
    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(701)  # or it would be whatever an earlier test's `prepare` had left behind
    before = gc.get_threshold()
    with pytest.raises(DataError, match="not JSON"):
        prepare(Lines([None]), Letters(), bad_rows="fail")
    assert gc.get_threshold() == before


def test_a_terminal_shows_progress(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(prepare_module, "console", Console(file=screen, force_terminal=True, width=100))
    prepare(Lines(["ab"] * 10, name="[/odd]"), Letters(), bad_rows="fail")
    assert "Preparing [/odd]" in screen.getvalue()
    assert "10 rows" in screen.getvalue()


MANY = [str(n) for n in range(9000)]  # more than one chunk and one record batch


def start_child(action, *arguments):
    code = f"import runpy; runpy.run_path({__file__!r})['{action}'](*{arguments!r})"
    return subprocess.Popen([sys.executable, "-c", code], stdout=-1, text=True)


def prepare_together(count):
    """Forks, so that the imports are paid for once. Nothing is open or cached yet for them to share."""
    context = multiprocessing.get_context("fork")
    cue, reports = context.Barrier(count), context.SimpleQueue()

    def work():
        encoder = Letters()
        cue.wait()
        store = prepare(Lines(MANY), encoder, bad_rows="fail")
        reports.put({"encoded": bool(encoder.calls), "right": texts_of(store) == MANY})

    processes = [context.Process(target=work) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    print(json.dumps([reports.get() for process in processes if process.exitcode == 0]))


def die_half_way():
    class Dying(Lines):
        def rows(self, unused=None):
            yield from super().rows()
            os.kill(os.getpid(), signal.SIGKILL)

    prepare(Dying(MANY), Letters(), bad_rows="fail")


def test_four_processes_on_an_empty_cache_build_it_once():
    reports = json.loads(start_child("prepare_together", 4).communicate()[0])
    assert [report["right"] for report in reports] == [True] * 4
    assert sum(report["encoded"] for report in reports) == 1


def test_a_kill_half_way_leaves_nothing_in_the_way(monkeypatch):
    child = start_child("die_half_way")
    child.communicate()
    assert child.returncode == -signal.SIGKILL
    [left] = cache.cache_folder().rglob("*.staged-*")
    monkeypatch.setattr(prepare_module, "_CHUNK_ROWS", 4096)
    store = prepare(Lines(MANY), Letters(), bad_rows="fail")
    assert texts_of(store) == MANY
    assert store.path.parent == left.parent and not left.exists()
