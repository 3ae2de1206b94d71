"""How fast data is prepared, and how time and memory grow with its size.

    python benchmarks/prepare.py              # 25 MB of chat log and 50,000 chats, on one core and on all
    python benchmarks/prepare.py --scale 10   # ten times that, for a machine with many cores
    python benchmarks/prepare.py --growth     # then ten times the size again
    python benchmarks/prepare.py --only rows  # single rows that are far larger than what is kept of them

Each measurement is a process of its own. Its time runs from opening the source to holding the store, so
it leaves out importing transformers and loading the tokenizer. Its peak memory includes them, and on Linux
what its workers add.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from tunery.devices.host import usable_cores

TOKENIZERS = {"text": "distilbert/distilgpt2", "chat": "HuggingFaceTB/SmolLM2-135M-Instruct"}
ROWS = {"text": 500_000, "chat": 50_000}
# Its generation prompt opens a thought that earlier turns lack, so each answer is a sequence of its own.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


def sentences(count: int, consonants: str, vowels: str, mean_words: float) -> Iterator[str]:
    """Made-up words with the frequencies of real ones, which is what a tokenizer's word cache feels."""
    rng = np.random.default_rng(0)
    syllables = np.array([consonant + vowel for consonant in consonants for vowel in vowels])
    words = np.array(["".join(rng.choice(syllables, 1 + n % 3)) for n in range(100_000)], object)
    odds = 1 / np.arange(3, len(words) + 3)
    for start in range(0, count, 50_000):
        lengths = 1 + rng.poisson(mean_words - 1, min(50_000, count - start))
        drawn = iter(rng.choice(words, lengths.sum(), p=odds / odds.sum()))
        yield from (" ".join(islice(drawn, length)) for length in lengths)


def generate(path: Path, kind: str, rows: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        if kind == "text":  # 50 bytes a line
            names, marks = ["Аня", "Олег", "Ира", "Макс"], ["", ".", "?", "!", ")"]
            for n, line in enumerate(sentences(rows, "бвгдзклмнпрстч", "аеиоуыя", 4.6)):
                file.write(f"{names[n % 4]}: {line}{marks[n % 5]}\n")
        else:
            texts = sentences(2 * rows, "bcdfghlmnprstw", "aeiou", 20)
            for _ in range(rows):
                turns = [{"role": role, "content": next(texts)} for role in ("user", "assistant")]
                file.write(json.dumps({"messages": turns}) + "\n")


def measure(job: str, path: Path, documents: str) -> None:
    from transformers import AutoTokenizer

    from tunery.data.encoders.supervised import SupervisedEncoder
    from tunery.data.encoders.text import TextEncoder
    from tunery.data.readers import open_source
    from tunery.data.store.prepare import prepare
    from tunery.settings.recipe import Recipe

    model = TOKENIZERS["chat" if job == "chat" else "text"]
    tokenizer = AutoTokenizer.from_pretrained(model)
    recipe = Recipe(model=model, data=path, max_length=1024, documents=documents, date="2026-01-01")
    [source] = recipe.sources
    start = time.perf_counter()
    if job == "tokenizer":
        seconds = 0.0  # of encode_batch alone: no reading, and its ids never become Python objects
        with path.open(encoding="utf-8") as file:
            while lines := list(islice(file, 10_000)):
                start = time.perf_counter()
                tokenizer.backend_tokenizer.encode_batch(lines, add_special_tokens=False)
                seconds += time.perf_counter() - start
    else:
        opened = open_source(source)
        encoder = (
            TextEncoder(tokenizer, recipe, opened)
            if job == "text"
            else SupervisedEncoder(tokenizer, recipe, source)
        )
        prepare(opened, encoder, bad_rows="fail")
        seconds = time.perf_counter() - start
    print(json.dumps([seconds, own_peak()]))


def large_rows(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Writes each case's file, and gives its settings."""
    import pyarrow.parquet

    def written(row: dict[str, Any], **settings: Any) -> dict[str, Any]:
        (folder / "row.jsonl").write_text(json.dumps(row) + "\n")
        return {"data": str(folder / "row.jsonl"), "method": "sft", "max_length": 256, **settings}

    def chat(*texts: str) -> dict[str, Any]:
        roles = cycle(("user", "assistant"))
        return {
            "messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        }

    said = list(sentences(2000, "bcdfghlmnprstw", "aeiou", 8))
    (folder / "rewriting.jinja").write_text(REWRITING)
    for template, how in ((None, ""), (str(folder / "rewriting.jinja"), ", rewritten")):
        for count, length in product((400, 1000), (256, 65_536)):
            row = written(chat(*said[: 2 * count]), max_length=length, template=template)
            yield f"{count:,} exchanges at {length:,}{how}", row
    long = " ".join(said * 250)[:20_000_000]
    yield "20 MB answer", written(chat("Why?", long))
    yield "20 MB answer, dpo", written({"prompt": "Why?", "chosen": long, "rejected": "No."}, method="dpo")
    yield "20 MB row, text", written({"text": long}, method="text")
    (folder / "unbroken.txt").write_text(long.replace(" ", "")[:10_000_000])
    yield "10 MB without a blank, text", {"data": str(folder / "unbroken.txt"), "max_length": 256}
    blobs = [np.random.default_rng(n).bytes(1_000_000) for n in range(500)]
    table = pyarrow.table({"prompt": said[:500], "completion": said[500:1000], "scan": blobs})
    pyarrow.parquet.write_table(table, folder / "scans.parquet")
    yield "Parquet, 500 MB unused", {"data": str(folder / "scans.parquet"), "max_length": 256}


def measure_row(settings: dict[str, Any]) -> None:
    from tunery.core.console import silenced
    from tunery.core.errors import DataError
    from tunery.run import job, resolving
    from tunery.settings.recipe import Recipe

    resolving.position_limit = lambda *_: None  # the tokenizer stands in for a long-context model's
    recipe = Recipe(model=TOKENIZERS["chat"], **settings)
    with silenced():
        resolving.resolve(recipe.changed(method="sft"))  # for what it imports
        start, before = time.process_time(), own_peak()
        try:
            (store,) = job.new_job(recipe).stores["train"].values()
            kept = f"{store.account.tokens:,} tokens kept"
        except DataError:
            kept = "refused"
    print(f"{time.process_time() - start:7.1f} CPU s{own_peak() - before:7.0f} MB more  {kept}")


def own_peak() -> float:
    """In MB. On Linux, `ru_maxrss` starts at that of the parent, which has made the large files."""
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def benchmark_rows(folder: Path) -> None:
    print(f"large rows, with the tokenizer of {TOKENIZERS['chat']}")
    for label, settings in large_rows(folder):
        print(f"  {label:<40}", end="", flush=True)
        command = [sys.executable, __file__, "--measure", "row", json.dumps(settings)]
        subprocess.run(command, env={**os.environ, "TUNERY_CACHE": str(folder / "cache")}, check=True)


def run(label: str, job: str, path: Path, documents: str, one_core: bool = False) -> tuple[float, float]:
    command = [sys.executable, __file__, "--measure", job, str(path), "--documents", documents]
    if one_core:
        command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), *command]
    environment = {**os.environ, "TUNERY_CACHE": str(path.parent / "cache")}
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        added = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                added = max(added, sum(worker.memory_full_info().uss for worker in process.children()))
            time.sleep(0.5)
        seconds, peak = json.load(process.stdout)
    size, peak = path.stat().st_size / 1e6, peak + added / 1e6
    print(
        f"  {label:<28}{size:8.1f} MB{seconds:9.2f} s{size / seconds:8.2f} MB/s{peak:7.0f} MB peak",
        flush=True,
    )
    return seconds, peak


def report(what: str, value: float, target: str, met: bool) -> None:
    print(f"  {what}: {value:.2f} (target: {target}; {'met' if met else 'MISSED'})", flush=True)


def benchmark(kind: str, folder: Path, scale: float, documents: str, growth: bool) -> None:
    rows, path = round(ROWS[kind] * scale), folder / ("log.txt" if kind == "text" else "chats.jsonl")
    print(f"{kind}, with the tokenizer of {TOKENIZERS[kind]}, on {usable_cores()} cores")
    generate(path, kind, rows)
    alone = 0.0
    if sys.platform == "linux":  # elsewhere a process cannot be kept to one core
        alone, _ = run(f"{rows:,} rows, 1 core", kind, path, documents, one_core=True)
        shutil.rmtree(folder / "cache")
    seconds, peak = run(f"{rows:,} rows, all cores", kind, path, documents)
    if alone:
        print(f"  all cores are {alone / seconds:.2f} times as fast as one", flush=True)
    if kind == "text":
        share = run("encode_batch alone", "tokenizer", path, documents)[0] / seconds
        report("share of the tokenizer's rate", share, "0.8 or more", share >= 0.8)
    again, _ = run("second start", kind, path, documents)
    report("seconds to find the cache", again, "under 2", again < 2)
    if growth:
        shutil.rmtree(folder / "cache")
        generate(path, kind, 10 * rows)
        more_seconds, more_peak = run(f"{10 * rows:,} rows", kind, path, documents)
        report("growth of time", more_seconds / seconds, "11 or less", more_seconds <= 11 * seconds)
        report("growth of peak memory", more_peak / peak, "1.5 or less", more_peak <= 1.5 * peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    parser.add_argument("--only", choices=[*ROWS, "rows"], help="one kind of data")
    parser.add_argument("--documents", choices=["file", "line"], default="file", help="of the chat log")
    parser.add_argument("--growth", action="store_true", help="add runs at ten times the size")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure and args.measure[0] == "row":
        measure_row(json.loads(args.measure[1]))
        return
    if args.measure:
        measure(args.measure[0], Path(args.measure[1]), args.documents)
        return
    for kind in [args.only] if args.only else ROWS:
        with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as folder:
            if kind == "rows":
                benchmark_rows(Path(folder))
            else:
                benchmark(kind, Path(folder), args.scale, args.documents, args.growth)


if __name__ == "__main__":
    main()
