import json
import math
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest
import yaml
from tiny_models import chat_rows, write_jsonl

import tunery
from tunery.core.errors import SettingError, StorageError
from tunery.report import charts
from tunery.report.folders import Series
from tunery.report.page import write_report


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        if tag != "meta":
            self.tree.start(tag, dict(attrs))

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def report(*runs):
    parser = Parser()
    parser.feed(write_report(runs, runs[0].parent / "report.html").read_text(encoding="utf-8").strip())
    return parser.tree.close()


def text(element):
    return "".join(element.itertext()).strip()


def rows(page, section):
    return [[text(cell) for cell in row] for row in page.findall(f".//*[@id='{section}']//tr")]


def figures(page):
    return {text(figure.find(".//b")): figure for figure in page.iter("figure")}


def points(shape):
    return [tuple(map(float, pair.split(","))) for pair in shape.get("points").split()]


def make_run(folder, events=(), data=None, **settings):
    folder.mkdir(parents=True)
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"model": "tiny", "out": str(folder), **settings}))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    if data:
        (folder / "data.json").write_text(json.dumps(data))
    return folder


def train(step, loss=1.0, **more):
    return {"event": "train", "step": step, "loss": loss, "lr": 1e-4, "tokens": 300, "seconds": 2, **more}


def samples(step, *pairs):
    found = [{"prompt": prompt, "answer": answer, "reference": None} for prompt, answer in pairs]
    return {"event": "samples", "step": step, "set": "held", "samples": found}


def account(cut=(), dropped=()):
    counts = {"rows": 1000, "kept": 1000 - len(dropped), "examples": 990, "tokens": 12345}
    return {"shape": "chat", **counts, "cut": list(cut), "dropped": list(dropped)}


def test_a_real_run_fills_the_page(tiny, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", chat_rows(4))
    run = tunery.train(
        model=tiny(), data=data, out=tmp_path / "a", steps=3, batch_size=2, eval={"data": data}
    )
    page = report(run.path)
    drawn = {title: len(points(figure.find(".//polyline"))) for title, figure in figures(page).items()}
    assert {
        "Loss": 3,
        "Learning rate": 3,
        "Throughput (tokens/s)": 3,
        "eval/loss": 2,
    }.items() <= drawn.items()
    assert rows(page, "rows")[1][2:6] == ["4", "4", "0", "0"]
    assert ["batch_size", "2"] in rows(page, "settings")
    assert [row[3] for row in rows(page, "answers")[1:]] == [row["completion"] for row in chat_rows(4)]


def test_an_empty_answer_is_told_from_a_missing_one(tmp_path):
    page = report(make_run(tmp_path / "a", [samples(1, ("one", ""))]))
    cells = page.findall(".//*[@id='answers']//td")
    assert ["blank" in cell.get("class") for cell in cells] == [False, False, True]


def test_every_number_gets_a_curve(tmp_path):
    events = [
        {"event": "eval", "step": 0, "metrics": {"held/loss": 3.0}},
        *(train(step, 4 - step, reward=step / 10, note="text") for step in (1, 2, 3)),
        {"event": "eval", "step": 3, "metrics": {"held/loss": 1.5}},
    ]
    page = report(make_run(tmp_path / "a", events))
    found = figures(page)
    assert list(found) == ["held/loss", "Reward", "Loss", "Learning rate", "Throughput (tokens/s)"]
    assert text(found["Throughput (tokens/s)"].find(".//circle")) == "step 1: 150"
    assert rows(page, "evaluation")[1] == ["held/loss", "3 → 1.5"]

    # The curve passes through the ticks that name its values.
    ticks = list(found["Loss"].iter("text"))
    ys = {text(tick): float(tick.get("y")) for tick in ticks if tick.get("text-anchor") == "end"}
    xs = {text(tick): float(tick.get("x")) for tick in ticks if tick.get("text-anchor") == "middle"}
    assert points(found["Loss"].find(".//polyline")) == [(xs[str(n)], ys[str(4 - n)]) for n in (1, 2, 3)]


def test_runs_share_charts_and_only_their_differences_are_listed(tmp_path):
    first = make_run(tmp_path / "x" / "run", [train(1)], lr=0.1, seed=0, lora=None)
    second = make_run(tmp_path / "y" / "run", [train(1, kl=0.2)], lr=0.2, seed=0, lora={"rank": 8})
    page = report(first, second, first)
    assert rows(page, "differences") == [
        ["", "x/run", "y/run"],
        ["lr", "0.1", "0.2"],
        ["lora.rank", "–", "8"],
    ]
    assert ["seed", "0"] in rows(page, "settings")
    assert [line.get("class") for line in figures(page)["Loss"].iter("g")] == ["run0", "run1"]
    assert [line.get("class") for line in figures(page)["KL"].iter("g")] == ["run1"]


def test_answers_are_paired_by_prompt(tmp_path):
    events = [
        samples(0, ("one", "first 1"), ("two", "first 2")),
        samples(5, ("one", "middle")),
        samples(9, ("two", "last 2"), ("three", "last 3")),
    ]
    assert rows(report(make_run(tmp_path / "a", events)), "answers") == [
        ["Prompt", "Untrained", "After step 9"],
        ["two", "first 2", "last 2"],
        ["three", "", "last 3"],
    ]


def test_the_row_account_groups_its_reasons(tmp_path):
    dropped = [{"file": "a.jsonl", "line": line, "reason": f"{line} tokens"} for line in range(1, 8)]
    cut = [{"file": "a.jsonl", "line": line, "reason": f"{line} tokens"} for line in range(100, 130)]
    page = report(make_run(tmp_path / "a", data={"train": {"a": account(cut, dropped)}}))
    found = rows(page, "rows")
    assert found[1] == ["train", "a", "1,000", "993", "30", "7", "990", "12,345", "chat"]
    assert found[3:] == [["7", "1 to 7 tokens", "a.jsonl:1, 2, 3, 4, 5, …"]]
    (line,) = page.findall(".//*[@id='rows']/p")
    assert text(line) == "a: 30 truncated to max_length, at a.jsonl:100, 101, 102, 103, 104, …"


@pytest.mark.parametrize("size", [2, 77])
def test_the_last_confusion_matrix_has_true_labels_in_rows(size, tmp_path):
    labels = [f"label {index}" for index in range(size)]
    counts = [[6 * (row == column) for column in range(size)] for row in range(size)]
    counts[1][0] = 2
    events = [
        {"event": "eval", "step": step, "metrics": {}, "confusion": {"held": {"labels": labels, "counts": c}}}
        for step, c in ((0, [[1] * size] * size), (5, counts))
    ]
    page = report(make_run(tmp_path / "a", events))
    assert rows(page, "confusion")[1:] == [["label 1", "label 0", "2", "25%"]]
    assert len(page.findall(".//g[@class='right']")) == size
    (wrong,) = page.findall(".//g[@class='wrong']")
    assert wrong.get("transform") == f"translate(0 {wrong.find('rect').get('height')})"


def test_text_from_the_data_stays_text_and_nothing_is_fetched(tmp_path):
    def page_with(words, name):
        place = {"file": words, "line": 1, "reason": words}
        confusion = {words: {"labels": [words, "b"], "counts": [[1, 1], [0, 0]]}}
        events = [
            train(1, **{words: 1}),
            {"event": "eval", "step": 1, "metrics": {words: 1}, "confusion": confusion},
            {**samples(1, (words, words)), "set": words},
        ]
        data = {"train": {words: account([place], [place])}}
        return report(make_run(tmp_path / name, events, data, model=words), make_run(tmp_path / f"{name}2"))

    def structure(page):
        return [(element.tag, sorted(element.attrib)) for element in page.iter()]

    words = """"'></td></svg><script>alert(1)</script><img src=x> {{ 7 * 7 }} &amp;"""
    page = page_with(words + "\x1b\u202e\ud800", "<b>")
    assert structure(page) == structure(page_with("plain", "plain"))
    assert rows(page, "answers")[1][0] == words + r"\x1b\u202e\ud800"
    assert not [element for element in page.iter() if {"src", "href"} & set(element.attrib)]
    assert not re.search(r"url\(|@import", text(page.find(".//style")))


def test_a_killed_and_resumed_run_is_drawn_as_far_as_it_got(tmp_path):
    losses = [(1, 5), (2, 9), (3, 9), (2, 4), (3, math.nan), (4, None), (5, math.inf), (6, 3)]
    run = make_run(tmp_path / "a", [train(step, loss, seconds=0, kl=None) for step, loss in losses])
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'{"event": "samples", "step": 7, "set": "\xd0')
    found = figures(report(run))
    assert [text(dot) for dot in found["Loss"].iter("circle")] == ["step 1: 5", "step 2: 4", "step 6: 3"]
    assert text(found["Loss"].find("p")).endswith(": 3")
    assert found["KL"].find(".//polyline") is None


def test_a_long_run_is_thinned_and_keeps_its_spike(tmp_path):
    page = report(make_run(tmp_path / "a", [train(n, 10 if n == 7777 else 1) for n in range(1, 20_001)]))
    loss = figures(page)["Loss"]
    assert len(points(loss.find(".//polyline"))) == charts.MOST_POINTS
    assert min(y for _, y in points(loss.find(".//polygon"))) == charts.TOP
    assert (tmp_path / "report.html").stat().st_size < 100_000


@pytest.mark.parametrize(
    "values", [[0], [-3, -3], [1, 1 + 1e-15], [0, 5e-324], [1e-9, 3e-9], [-1e299, 1e299]]
)
def test_any_finite_values_fall_inside_the_chart(values):
    series = Series()
    for step, value in enumerate(values):
        series.add(step, value)
    chart = charts.line_chart("", {0: series})
    assert [charts.TOP <= y <= charts.BOTTOM for _, y, _ in chart.lines[0].dots] == [True] * len(values)
    assert 2 <= len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) <= 7


def test_a_run_that_has_only_its_recipe_gets_a_page(tmp_path):
    run = make_run(tmp_path / "a")
    (run / "metrics.jsonl").unlink()
    assert "No step has finished" in text(report(run))


def test_mistakes_name_the_path(tmp_path):
    with pytest.raises(StorageError, match="nowhere is not a run folder"):
        report(tmp_path / "nowhere")
    run = make_run(tmp_path / "a")
    with pytest.raises(SettingError, match="is a folder"):
        write_report([run], run)
    with pytest.raises(SettingError, match=r"metrics\.jsonl would be replaced"):
        write_report([run], run / "metrics.jsonl")
    (run / "data.json").write_text("{")
    with pytest.raises(StorageError, match=r"data\.json"):
        report(run)


def test_the_report_does_not_import_torch():
    script = "import sys, tunery.report.page; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_credential_in_the_recipe_is_hidden(tmp_path):
    page = report(make_run(tmp_path / "a", template_args={"api_key": "hunter2"}))
    assert "(hidden)" in text(page) and "hunter2" not in text(page)


def scored(*values, name="held/loss", **more):
    return [
        {"event": "eval", "step": step, "metrics": {"held/loss": 9 - step, name: value}, **more}
        for step, value in enumerate(values)
    ]


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("held/loss", {}, [["b best", "3"], ["a", "4"]]),
        ("held/loss", {"best": "held/loss"}, [["a best", "2"], ["b", "3"]]),
        ("held/exact_match", {}, [["a best", "4"], ["b", "3"]]),
        ("held/errors", {"best": "held/errors", "goal": "min"}, [["a best", "2"], ["b", "3"]]),
    ],
)
def test_the_score_of_the_published_model_leads_and_the_best_run_is_marked(
    tmp_path, name, settings, expected
):
    curves = {"diverged": (1, math.nan), "unstarted": (1,), "a": (1, 2, 4), "b": (1, 5, 3)}
    runs = [
        make_run(tmp_path / key, scored(*curve, name=name), eval=settings) for key, curve in curves.items()
    ]
    page = report(*runs)
    assert [row[:2] for row in rows(page, "runs")] == [
        ["Run", name],
        *expected,
        ["diverged", "–"],
        ["unstarted", "–"],
    ]
    sections = [section.get("id") for section in page.iter("section")]
    assert sections[:3] == ["score", "evaluation", "training"]
    assert f"{expected[0][1]} from 1 untrained" in text(page.find(".//*[@id='score']"))


def test_runs_that_come_ranked_keep_their_order(tmp_path):
    runs = [
        make_run(tmp_path / name, scored(0, value, name="held/f1")) for name, value in (("a", 1), ("b", 2))
    ]
    page = write_report(runs, tmp_path / "page.html", ranked_by="held/f1").read_text()
    assert re.findall(r'(\w) <span class="best">', page) == ["a", "a"]


def test_the_loss_breaks_a_tie(tmp_path):
    runs = [make_run(tmp_path / name, scored(*[0] * n, name="held/f1")) for name, n in (("a", 2), ("b", 3))]
    assert [row[0] for row in rows(report(*runs), "runs")] == ["Run", "b best", "a"]


def test_one_run_has_its_interval_and_classes_and_is_not_called_best(tmp_path):
    classes = {"held": {"cat": {"precision": None, "recall": 0, "f1": 0, "rows": 3}}}
    events = scored(0, 0, name="held/accuracy", intervals={"held/accuracy": [0, 0.5615]}, classes=classes)
    page = report(make_run(tmp_path / "a", events))
    assert "0 to 0.561" in text(page.find(".//*[@id='score']"))
    assert rows(page, "runs")[1][0] == "a"
    assert rows(page, "classes")[1] == ["cat", "–", "0.000", "0.000", "3"]


@pytest.mark.parametrize("opening", ["Be kind. " * 900 + "\n", "Be kind. " * 20 + "\n", "Be kind. " * 900])
def test_a_long_prompt_shows_its_question(tmp_path, opening):
    questions = ["What is red?", "What is blue?"]
    page = report(make_run(tmp_path / "a", [samples(1, *((opening + text, "") for text in questions))]))
    shown = [folded.tail for folded in page.findall(".//*[@id='answers']//td/details")]
    assert [text.rpartition(". ")[2] for text in shown] == questions
    assert max(map(len, shown)) <= (14 if opening.endswith("\n") else 500)
