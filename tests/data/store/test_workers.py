"""Worker processes give what one process gives, and end with it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from itertools import count

import psutil
import pytest
from tiny_models import write_jsonl
from vision_models import picture

from tunery.core.errors import DataError
from tunery.data.store import prepare, workers
from tunery.data.store.cache import cache_folder
from tunery.data.store.workers import Workers, most_workers
from tunery.run.job import new_job
from tunery.run.launch import refuse_unless_alike
from tunery.settings.loading import make_recipe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forks")


@pytest.fixture
def build(tiny, tmp_path, monkeypatch):
    """Prepares rows afresh with so many workers. `build.answers` counts the chunks that they encoded."""
    monkeypatch.setattr(prepare, "_CHUNK_ROWS", 3)
    result = Workers._result

    def counted(self, here, item, answer):
        build.answers += bool(answer)
        return result(self, here, item, answer)

    def build(most, rows, family="llama", **settings):
        monkeypatch.setattr("tunery.data.encoders.spreading.most_workers", lambda: most)
        shutil.rmtree(cache_folder() / "data", ignore_errors=True)
        build.answers, before = 0, psutil.Process().children()
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        try:
            return new_job(make_recipe({"model": str(tiny(family)), "data": str(data), **settings}))
        finally:
            assert psutil.Process().children() == before

    monkeypatch.setattr(Workers, "_result", counted)
    return build


def file_of(job):
    (store,) = job.stores["train"].values()
    return store.path.read_bytes()


def chats(size=60):
    rows = [{"prompt": f"Say {n}", "completion": "cat " * (n % 7) ** 2} for n in range(size)]
    rows[40]["rare"] = "a column that earns a notice"
    rows[50] = {"prompt": ["no", "text"]}
    return rows


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (chats(), {"max_length": 48}),
        ([*chats()[:55], *[{"prompt": "Say"}] * 5], {"method": "distill"}),
        ([{"prompt": f"Say {n}", "chosen": "cat", "rejected": "dog" * (n % 3)} for n in range(60)], {}),
        ([{"text": f"Say {n}", "label": "ab"[n % 2]} for n in range(60)], {"method": "classify"}),
        (chats(), {"method": "grpo", "rewards": [lambda completions, **_: [0.0] * len(completions)]}),
    ],
)
def test_the_store_is_the_same_byte_for_byte(build, tiny, rows, settings):
    settings = settings | ({"teacher": str(tiny("llama"))} if settings.get("method") == "distill" else {})
    alone = file_of(build(0, rows, bad_rows="skip", **settings))
    assert file_of(build(3, rows, bad_rows="skip", **settings)) == alone
    assert build.answers == 16


def test_workers_wait_for_the_shape(build):
    rows = [7] * 30 + [{"text": f"Say {n}", "label": "ab"[n % 2]} for n in range(30)]
    alone = file_of(build(0, rows, method="classify", bad_rows="skip"))
    assert file_of(build(3, rows, method="classify", bad_rows="skip")) == alone
    assert build.answers == 6


def test_a_live_format_function_runs_in_this_process_alone(build):
    here, lock = os.getpid(), threading.Lock()

    def format(row):
        with lock:  # which no pickle could carry
            assert os.getpid() == here
        number = int(row["n"])
        return None if number % 11 == 5 else {"prompt": f"Say {number}", "completion": str(1 / (number - 40))}

    rows = [{"n": n} for n in range(60)]
    alone = file_of(build(0, rows, format=format, bad_rows="skip"))
    assert file_of(build(3, rows, format=format, bad_rows="skip")) == alone
    assert build.answers == 16 and b"ZeroDivisionError" in alone


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, r"rows\.jsonl:51: "), ({"long_rows": "fail", "max_length": 200}, "line 31: ")],
)
def test_the_first_error_is_told(build, settings, message):
    rows = chats()
    rows[30]["completion"] = rows[33]["completion"] = "cat dog " * 200
    with pytest.raises(DataError, match=message):
        build(3, rows, **settings)
    assert build.answers


def test_images_that_come_late_are_taken_in_and_machines_compare_them(build, tmp_path):
    class Two:
        def gather(self, value):
            seen.append(value)
            return [seen[0], value]

    seen, rows = [], [{"prompt": f"Say {n}", "completion": "cat"} for n in range(60)]
    for n in (30, 35, 58):
        picture(n).save(tmp_path / f"{n}.png")
        rows[n]["prompt"] = [{"role": "user", "content": [{"type": "image", "path": f"{n}.png"}]}]
    refuse_unless_alike(job := build(0, rows, "qwen3_vl"), Two())
    alone = file_of(job)
    refuse_unless_alike(job := build(3, rows, "qwen3_vl"), Two())
    assert file_of(job) == alone and build.answers and job.stores["train"]["rows"].account.images == 3
    picture(1).save(tmp_path / "35.png")
    with pytest.raises(DataError, match="Process 1 has other data"):
        refuse_unless_alike(build(0, rows, "qwen3_vl"), Two())


def test_what_workers_cannot_do_is_done_here_in_order(monkeypatch):
    def there(item):
        if item in (20, 30):
            os.kill(os.getpid(), signal.SIGKILL)
        return item + 0  # which raises for a text

    def forbidden():
        raise BlockingIOError

    items = [*range(5), "text", threading.Lock(), b"0" * 2**23, *range(5, 40)]
    assert list(Workers(there, lambda item: item, 2).map(lambda item: item, iter(items))) == items
    monkeypatch.setattr(os, "fork", forbidden)
    assert list(Workers(there, lambda item: item, 2).map(lambda item: item, iter(items))) == items


def test_reading_stays_one_item_ahead_of_each_worker():
    read = count()
    results = Workers(lambda item: time.sleep(0.01), lambda item: item, 3).map(None, read)
    for _ in range(10):
        next(results)
    results.close()
    assert next(read) <= 13


@pytest.mark.parametrize(
    ("cores", "free", "threads", "most"),
    [(8, 2**40, "", 8), (1, 2**40, "", 0), (8, 2**31, "0", 4), (8, 2**40, "3", 3), (8, 2**40, "1", 0)],
)
def test_cores_memory_and_the_user_limit_the_workers(monkeypatch, cores, free, threads, most):
    monkeypatch.setattr(workers, "usable_cores", lambda: cores)
    monkeypatch.setattr(workers, "free_memory", lambda: free)
    monkeypatch.setenv("RAYON_NUM_THREADS", threads)
    assert most_workers() == most


STUCK = """
import os, time
from tunery.data.store.workers import Workers

def work(item):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)

try:
    list(Workers(work, int, 2).map(work, iter(range(9))))
except KeyboardInterrupt:
    pass
"""


@pytest.mark.slow
@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)])
def test_no_worker_outlives_ctrl_c_or_a_kill(send, number):
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + STUCK
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as process:
        assert len({json.loads(process.stdout.readline()) for _ in range(2)} - {process.pid}) == 2
        send(process.pid, number)
        assert process.communicate(timeout=30) == (b"", b"")  # the pipes close with their last holder
