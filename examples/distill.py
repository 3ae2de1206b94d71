"""Three ways to learn from a bigger model in the same time, scored by closeness to it on new prompts.

    python examples/distill.py

1. The teacher writes answers, and the student imitates them (sft). The two together set the time.
2. The student learns the teacher's distribution on those answers, in the time that sft trained for.
3. The student answers the prompts itself, and the teacher corrects each token, for the whole time.

The prompts are generated here. The test's are on topics that no student is trained on. All three use one
learning rate, which was not tuned for any of them.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import tunery

TOPICS = """
volcanoes, bees, planets, rain, bread, chess, glaciers, bicycles, magnets, libraries, owls, tides,
coffee, bridges, vaccines, jazz, deserts, maps, sleep, rainbows, whales, batteries, taxes, forests,
clocks, salt, trains, poetry, earthquakes, mushrooms, passwords, rivers, cheese, satellites, spiders,
glass, museums, snow, elections, lighthouses, penguins, paper, comets, windmills, tea, caves, mirrors,
ants, rice, submarines, wool, pianos, thunder, coral, calendars, honey, robots, islands, soap, telescopes
"""
QUESTIONS = [
    "In one short sentence, tell me a fact about {}.",
    "Explain {} to a child in one short sentence.",
    "In one short sentence, why should anyone care about {}?",
    "Write one short question that a student might ask about {}.",
]
TEST_TOPICS = 6


def prompts(topics: list[str]) -> list[dict]:
    rows = [{"prompt": question.format(topic)} for topic in topics for question in QUESTIONS]
    random.Random(0).shuffle(rows)
    return rows


def teachers_answers(rows: list[dict], file: Path) -> list[dict]:
    """Those that were cut off are left out, as they would teach sft to stop in mid-sentence."""
    tunery.predict(options.teacher, data=rows, to=file, **COMMON)
    written = map(json.loads, file.read_text(encoding="utf-8").splitlines())
    ended = (row for row in written if "prediction_note" not in row)
    return [{"prompt": row["prompt"], "completion": row["prediction"]} for row in ended]


def train(name: str, seconds: float | None = None, **settings) -> tuple[tunery.Run, int, float]:
    """For one epoch, or else for `seconds`. The run, its steps, and the time to the end of the last."""
    began, times = time.perf_counter(), []

    def watch(step):
        times.append(time.perf_counter() - began)
        return "stop" if seconds and times[-1] + step.metrics["seconds"] > seconds else None

    settings |= {"lr": options.lr, "schedule": "constant", "warmup": 2, "epochs": 100 if seconds else 1}
    run = tunery.train(
        model=options.model, batch_size=8, callbacks=[watch], out=out / name, **COMMON, **settings
    )
    return run, len(times), times[-1]


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--prompts", type=int, default=144, help="for the teacher to answer; they set the time")
parser.add_argument("--test-prompts", type=int, default=24)
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--out", type=Path, help="a folder that keeps the runs")
options = parser.parse_args()
COMMON = {"precision": "fp32", "max_new_tokens": 48}
topics = [topic.strip() for topic in TOPICS.split(",")]
rows, test = prompts(topics[:-TEST_TOPICS]), prompts(topics[-TEST_TOPICS:])[: options.test_prompts]

with tempfile.TemporaryDirectory() as scratch:
    out = options.out or Path(scratch)
    out.mkdir(parents=True, exist_ok=True)
    sets = {"teachers": teachers_answers(test, out / "test.jsonl"), "own": test}
    began = time.perf_counter()
    answers = teachers_answers(rows[: options.prompts], out / "answers.jsonl")
    writing = time.perf_counter() - began

    sft, steps, training = train("sft", data=answers)
    students = {"untrained": (options.model, 0, 0.0), "sft": (sft.path, steps, writing + training)}
    run, steps, seconds = train("answers", training, teacher=options.teacher, data=answers)
    students["distill on answers"] = run.path, steps, writing + seconds
    run, steps, seconds = train("on-policy", writing + training, teacher=options.teacher, data=rows)
    students["distill on-policy"] = run.path, steps, seconds

    shown = ["teachers/forward_kl", "teachers/agreement", "own/reverse_kl", "own/agreement"]
    lines = [f"{'':20}{'steps':>6}{'seconds':>9}" + "".join(f"{name:>21}" for name in shown)]
    for name, (model, steps, seconds) in students.items():
        (found,) = tunery.evaluate(
            model, data=sets, teacher=options.teacher, to=out / "scores" / name, **COMMON
        )
        figures = "".join(f"{found['metrics'][key]:21.3f}" for key in shown)
        lines.append(f"{name:20}{steps:6}{seconds:9.0f}{figures}")
print(f"\nThe teacher wrote {len(answers)} whole answers in {writing:.0f} s.", *lines, sep="\n")
print("teachers/ is measured on the teacher's answers to the test's prompts, and own/ on each student's own.")
