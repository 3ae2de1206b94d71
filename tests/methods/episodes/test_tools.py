"""Tools and environments as users give them, in runs of a tiny model that has learned to call one."""

import asyncio
import json
import runpy
import shutil
import sys
import threading
from pathlib import Path

import pytest
from harness import EXACT, Rig, losses, stop_at
from tiny_models import WORDS

import tunery
from tunery.cli.main import main
from tunery.core.errors import DataError, SettingError, TrainingError
from tunery.data.schema.messages import ToolCall
from tunery.methods.episodes.toolbox import Toolbox
from tunery.methods.episodes.toolkit import Toolkit
from tunery.settings.rl import EpisodeSettings

TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<c>{{ c.function.name }}({% for k, v in c.function.arguments | items %}{{ k }}={{ v | tojson }},"
    "{% endfor %}){% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ROWS = [{"prompt": f"Say {word}", "secret": word} for word in WORDS[:4]]
FLAGS = ["--device", EXACT["device"], "--precision", "fp32"]


def look(n: int) -> str:
    """Look something up."""
    return "dog"


def used(messages, completion_ids, completions):
    assert [said[-1]["content"] for said in messages if said[-1]["content"] == "cat"] == [
        text for text in completions if text == "cat"
    ]
    return [len(said) + len(ids) / 100 for said, ids in zip(messages, completion_ids, strict=True)]


class Vault:
    async def reset(self, secret, **row):
        self.secret, self.looked = secret, False
        return "!"

    def look(self, n: int) -> str:
        """Look something up.

        Args:
            n: Which.
        """
        self.looked = True
        return self.secret

    def get_reward(self):
        return len(self.secret) * self.looked


@pytest.fixture(scope="module")
def caller(tiny, tmp_path_factory):
    """It calls look(n=1), and then says cat."""
    folder = tmp_path_factory.mktemp("caller")
    (folder / "t.jinja").write_text(TEMPLATE)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {"n": 1}}}]}
    ending = [{"role": "tool", "content": "dog"}, {"role": "assistant", "content": "cat"}]
    chats = [
        {
            "messages": [{"role": "user", "content": row["prompt"] + mark}, call, *ending],
            "tools": [{"name": "look"}],
        }
        for row in ROWS
        for mark in ("", "!")
    ]
    settings = {"model": tiny(), "template": folder / "t.jinja", "steps": 80, "lr": 1e-2, "batch_size": 8}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNERY_CACHE", str(folder / "cache"))
        return str(
            tunery.train(**EXACT, **settings, schedule="constant", data=chats, out=folder / "run").model
        )


@pytest.fixture
def job(caller):
    sizes = {"batch_size": 4, "rollout": {"group": 2}, "max_new_tokens": 16, "max_length": 100, "steps": 2}
    return {**EXACT, "model": caller, "data": ROWS, "method": "grpo", **sizes}


def trained(run):
    return [event for event in run.metrics if event["event"] == "train"]


def test_training_eval_chat_and_the_report_play_the_same_episodes(job, tmp_path, capsys):
    rollout = {"group": 2, "temperature": 0.2}
    run = tunery.train(
        **job | {"rollout": rollout}, tools=[look], rewards=[used], eval={"data": ROWS}, out=tmp_path / "run"
    )
    first = trained(run)[0]
    assert (first["turns"], first["tool_calls"], first["tool_errors"], first["unfinished"]) == (2, 1, 0, 0)
    assert first["reward"] == pytest.approx(3 + first["length"] / 100)
    assert first["sampler_gap"] < 1e-4
    assert tunery.evaluate(run.path, **EXACT)[0]["metrics"]["eval/reward"] == pytest.approx(first["reward"])

    steps = '[call] look {"n": 1}\n[tool] dog'
    assert {e["samples"][0]["answer"] for e in run.metrics if "samples" in e} == {f"{steps}\n[assistant] cat"}
    assert main(["report", str(run.path), "--to", str(tmp_path / "page.html")]) == 0
    assert "[tool] dog\n[assistant] cat" in (tmp_path / "page.html").read_text(encoding="utf-8")
    predicted = tunery.predict(run.path, ROWS[:1], tmp_path / "predicted.jsonl", **EXACT).read_text("utf-8")
    assert (json.loads(predicted)["prediction"], len(json.loads(predicted)["episode"])) == ("cat", 3)
    capsys.readouterr()
    assert main(["chat", str(run.path), "--prompt", "Say green", *FLAGS]) == 0
    shown = capsys.readouterr()
    assert (shown.out.strip(), steps in shown.err) == ("cat", True)


@pytest.mark.slow
def test_an_environment_rewards_its_own_rows_and_resumes(job, tmp_path):
    same = [{"prompt": "Say red", "secret": secret} for secret in ("cat", "sleeps")]
    job |= {
        "environment": f"{__file__}:Vault",
        "method": "ppo",
        "steps": 4,
        "eval": {"data": same},
        "lr": 1e-4,
    }
    job["rollout"] = {"size": 8, "temperature": 0.5}
    unbroken = tunery.train(**job, out=tmp_path / "unbroken")
    start = next(event for event in unbroken.metrics if event["event"] == "eval")
    assert start["metrics"]["eval/reward/Vault"] == 4.5
    assert "Say red!" in next(e for e in unbroken.metrics if "samples" in e)["samples"][0]["prompt"]
    stopped = tunery.train(**job, out=tmp_path / "stopped", callbacks=[stop_at(1)])
    assert losses(tunery.resume(stopped.path)) == losses(unbroken)


def test_a_reward_for_trl_reads_the_environments(job, tmp_path):
    def found(environments, secret, **kwargs):
        assert [environment.secret for environment in environments] == secret
        return [float(environment.looked) for environment in environments]

    job |= {"rollout": {"group": 2, "temperature": 0.2}, "steps": 1, "eval": {"data": ROWS[:1]}}
    run = tunery.train(**job, environment=Vault, rewards=[found], out=tmp_path / "run")
    assert trained(run)[0]["reward/found"] == 1
    assert run.recipe["environment"] == f"{__file__}:Vault"  # so that other commands can load it
    assert next(e for e in run.metrics if e["event"] == "eval")["metrics"]["eval/reward/found"] == 1


def test_a_result_that_does_not_fit_is_told_of(job, capsys):
    def look(n: int) -> str:
        """Look something up."""
        return "dog " * 100_000

    rig = Rig(**job | {"rollout": {"group": 2, "temperature": 0.2}}, tools=[look], rewards=[used])
    assert (rig.feed.metrics["turns"], rig.feed.metrics["unfinished"]) == (1, 1)
    assert "400,000" in capsys.readouterr().err


def test_a_supervised_run_predicts_with_tools(caller, tiny, tmp_path):
    to = tunery.predict(caller, ROWS[:1], tmp_path / "a.jsonl", tools=[look], **EXACT)
    assert [message["content"] for message in json.loads(to.read_text("utf-8"))["episode"]] == [
        "",
        "dog",
        "cat",
    ]
    with pytest.raises(SettingError, match="need a causal LM"):
        tunery.predict(tiny("t5"), ROWS[:1], tmp_path / "b.jsonl", tools=[look], **EXACT)


def test_a_slow_tool_holds_up_no_other_episode(job):
    others_done = threading.Semaphore(0)

    class Slow(Vault):
        async def look(self, n: int) -> str:
            """The first row's waits until the others' episodes have ended."""
            for _ in range(3 * (self.secret == "red")):
                assert await asyncio.to_thread(others_done.acquire, timeout=20)
            return "dog"

        def get_reward(self):
            others_done.release()

    job |= {"method": "a2c", "rollout": {"temperature": 0.2}}
    metrics = Rig(**job, environment=Slow).feed.metrics
    assert (metrics["tool_calls"], metrics["tool_errors"]) == (1, 0)


def test_failures_become_results():
    release = threading.Event()

    def hang() -> str:
        """Never ends."""
        release.wait()

    async def doze() -> str:
        """Never ends."""
        await asyncio.sleep(1000)

    def leave() -> str:
        """Exits."""
        sys.exit(3)

    async def divide(n: int) -> dict:
        """Divides."""
        return {"é": 6 // n}

    toolkit = Toolkit(EpisodeSettings(tools=[hang, doze, leave, divide], tool_timeout=1000))
    toolbox = Toolbox(toolkit, "line 1")

    def call(name, timeout=1000, **arguments):
        toolkit.timeout = timeout
        return tuple(toolbox.call(ToolCall(name, arguments), toolkit.functions).result())

    assert call("hang", 0.01) == ("Error: hang timed out after 0.01 seconds.", "timeout")
    worker = toolbox._worker
    assert call("doze", 0.01)[1] == "timeout"
    assert toolbox._worker is worker  # what `reset` opened on its thread stays usable
    assert call("leave") == ("Error: SystemExit: 3", "exception")
    assert call("divide", n=0)[0].startswith("Error: ZeroDivisionError")
    assert call("divide", n=2) == ('{"é": 3}', "")
    release.set()


def test_an_environment_may_write_the_whole_prompt(job):
    rig = Rig(**job | {"data": [{"secret": "red"}, {"secret": "cat"}]}, environment=Vault)
    assert rig.job.tokenizer.decode(rig.examples[0].parts[0].ids).startswith(
        "look <|im_start|>user\n!<|im_end|>"
    )


@pytest.mark.parametrize("plain", [True, False], ids=["plain", "async"])
@pytest.mark.parametrize("method", ["reset", "respond", "get_reward"])
def test_an_environment_that_hangs_times_out(method, plain):
    release = threading.Event()

    async def doze(*_):
        await asyncio.sleep(1000)

    game = type("Game", (), {method: (lambda *_: release.wait()) if plain else doze})
    toolbox = Toolbox(Toolkit(EpisodeSettings(environment=game, tool_timeout=0.01)), "line 7")
    toolbox.environment = game()
    with pytest.raises(
        TrainingError, match=f"{method} timed out after 0.01 seconds, on line 7.*tool-timeout"
    ):
        (toolbox.reset({}) if method == "reset" else toolbox.ask(method)).result(20)
    release.set()


def test_a_fault_of_the_environment_names_its_row(job):
    class Faulty(Vault):
        def get_reward(self):
            return 1 / (self.secret != "green")

    with pytest.raises(TrainingError, match=r"get_reward raised ZeroDivisionError.* on line 2"):
        Rig(**job | {"batch_size": 8}, environment=Faulty)


def test_a_reward_for_trl_is_shown_the_word_to_change(job):
    def theirs(completions, **kwargs):
        return [len(completion[0]["content"]) for completion in completions]

    def ours(messages, **kwargs):
        return [len(completion[0]["content"]) for completion in messages]

    with pytest.raises(TrainingError, match="change the word `completions` to `messages`"):
        Rig(**job, rewards=[theirs])
    assert Rig(**job, rewards=[ours]).feed.metrics["reward"] > 0
    chats = [{"messages": [{"role": "user", "content": "four"}]}]
    assert Rig(**job | {"data": chats}, rewards=[ours]).feed.metrics["reward"] == 4  # the row's own column


@pytest.mark.slow
def test_the_calculator_example_runs_from_start_to_end(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(Path(__file__).parents[3] / "examples")
    runpy.run_path("examples/calculator/calculator.py", run_name="__main__")
    tunery.train("examples/calculator/sft.yaml", model=tiny(), steps=1, **EXACT)
    run = tunery.train("examples/calculator/grpo.yaml", steps=1, max_new_tokens=2, max_length=200, **EXACT)
    assert "reward/correct" in trained(run)[0]


def untyped(n):
    """No types."""


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"tools": [untyped]}, SettingError, "untyped cannot be described"),
        ({"tools": [look], "environment": Vault}, SettingError, "two are called 'look'"),
        ({"tools": [look], "method": "sft", "rewards": []}, SettingError, "sft runs no tools"),
        ({"tools": [look], "method": None, "rewards": []}, SettingError, "--rewards"),
        ({"tools": [look], "method": None, "teacher": "any"}, SettingError, "a teacher means distill"),
        ({"environment": object, "rewards": []}, SettingError, "Nothing scores"),
        ({"environment": look}, SettingError, "must work without arguments"),
        (
            {"tools": [look], "data": [{"prompt": "Hi", "tools": json.dumps([{"name": "x"}])}]},
            DataError,
            "'x'",
        ),
    ],
    ids=range(8),
)
def test_what_cannot_work_is_refused_before_weights_load(job, tmp_path, no_weights, settings, error, message):
    with pytest.raises(error, match=message):
        tunery.train(**job | {"rewards": [used], "out": tmp_path / "run"} | settings)


def test_eval_gives_tools_to_a_run_that_trained_without_any(caller, tmp_path):
    settings = {**EXACT, "rollout": {"temperature": 0.01}, "max_new_tokens": 16, "to": tmp_path}
    rows, run = [row | {"completion": "cat"} for row in ROWS], Path(caller).parent
    for target in (run, shutil.copytree(caller, tmp_path / "plain")):
        (found,) = tunery.evaluate(target, data=rows, tools=[look], metrics=["exact_match"], **settings)
        scores = {name.partition("/")[2]: value for name, value in found["metrics"].items()}
        assert (scores["turns"], scores["tool_errors"], scores["exact_match"]) == (2, 0, 1)
    (found,) = tunery.evaluate(run, data=rows[:1], environment=Vault, rewards=[used], **settings)
    scores = {name.partition("/")[2]: value for name, value in found["metrics"].items()}
    assert scores["reward/Vault"] == len(ROWS[0]["secret"]) and scores["reward/used"] > 3
    with pytest.raises(SettingError, match="Give --data too"):
        tunery.evaluate(run, tools=[look], **settings)
