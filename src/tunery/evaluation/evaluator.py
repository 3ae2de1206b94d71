"""Scores a model on named sets, a chunk at a time, so that memory does not grow with a set."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from tunery.core.console import notice, warn
from tunery.core.errors import SettingError
from tunery.core.metric import Metric
from tunery.core.types import Answered, Event, Example, Ids, Labelled
from tunery.data.chat.template import Chat
from tunery.data.encoders.calls import earlier_calls
from tunery.data.images.showing import readable
from tunery.devices.team import Team
from tunery.evaluation.answering import answer, inputs_of, outcomes
from tunery.evaluation.best import resolve_name
from tunery.evaluation.tally import Tally, has_value
from tunery.loop.executor import Executor
from tunery.methods.episodes.rollouts import shown
from tunery.methods.method import Learner, Resolved
from tunery.metrics import NEED_REFERENCES, find_metrics
from tunery.metrics.functions import FunctionMetric, RowFunction
from tunery.models.backends import PADDED
from tunery.settings.evaluating import Eval
from tunery.settings.loading import LIVE

_CALL = 64
"""The inputs that a metric is given at a time. It is fixed, as a user's function may compare them."""
_SAMPLES = 4
_GLIMPSE = 64
"""The tokens of a sample answer that neither a metric nor the user asked for."""
_INTERNAL = ("references", "repeat", "prompt_length", "source", "given", "continued", "correct", "chat")
_FOR_REWARDS = ("opening", "completion_ids", "get_reward", "rewarded")
_OF_CALLS = "tool_call_match"
"""The metric that judges every call of a chat, and not only its last answer."""

Records = list[dict[str, Any]]


class Evaluator:
    """Made before any weights load, so that a wrong metric is refused early."""

    def __init__(self, job: Resolved, sets: Mapping[str, Sequence[Example]]) -> None:
        self.job, self.sets, self.scores = job, sets, job.method.scores(job)
        wanted = job.recipe.eval.metrics
        if gone := [item for item in wanted if isinstance(item, str) and item.startswith(LIVE)]:
            notice(f"Continuing without {', '.join(gone)}: pass the function as a metric again to keep it.")
        self._wanted = [item for item in wanted if item not in gone]
        self._own = dict(self.scores.metrics)
        asked = self._named_metrics()
        self._measured = {
            name: self._measurable(examples, self._own | asked) for name, examples in sets.items()
        }
        labelled = [name for name, examples in sets.items() if any(map(_is_labelled, examples))]
        for metric in asked if labelled else ():
            if not any(metric in self._measured[name] for name in labelled):
                needs = "a prompt and a reference" if metric in NEED_REFERENCES else "a prompt"
                raise SettingError(
                    f"eval.metrics: {metric} needs rows with {needs}, and {', '.join(labelled)} has none "
                    f"under method {job.recipe.method}. Remove the metric, or give other data."
                )
        for key, found in (self._own | asked).items():
            if isinstance(found, FunctionMetric):
                self._check_columns(key, found.function, [n for n in labelled if key in self._measured[n]])
        self.names = [f"{name}/{metric}" for name in labelled for metric in self._measured[name]]
        self._without_value: set[str] = set()

    @property
    def settings(self) -> Eval:
        """For a new run: the recipe's, with `best` spelled in full. What can have no value is refused."""
        given, asked = self.job.recipe.eval, self._named_metrics()
        for key, metric in asked.items():
            sets = [name for name in self.sets if key in self._measured[name]]
            if sets and not any(self._can_score(name, key, metric) for name in sets):
                raise _no_value("eval.metrics", key, sets)
        if not given.best:
            return given
        best = resolve_name(given.best, self.names)
        name, key = next((n, k) for n, found in self._measured.items() for k in found if f"{n}/{k}" == best)
        if not self._can_score(name, key, (self._own | asked)[key]):
            raise _no_value("eval.best", key, [name])
        return given.changed(best=best)

    def _can_score(self, name: str, key: str, metric: Metric) -> bool:
        if key == _OF_CALLS and any(self._calls(name)):
            return True
        # Only running it can tell of a user's function, and a method's own sums always have a count.
        foreseen = (key in NEED_REFERENCES and metric.generates) or not metric.additive
        return isinstance(metric, FunctionMetric) or not foreseen or has_value(metric, self.sets[name])

    def run(
        self,
        learner: Learner,
        progress: Callable[[int, int], None],
        predicted: Callable[[str, Records], None] | None = None,
        intervals: bool = False,
    ) -> list[Event]:
        """An eval event, then any samples events, without their step.

        `progress(done, total)` may raise to stop. `predicted(set, predictions)` gets every example's result.
        """
        recipe, executor = self.job.recipe, learner.executor
        event: Event = {"event": "eval", "metrics": {}}
        events, done, total = [event], 0, sum(map(len, self.sets.values()))
        with nullcontext() if recipe.eval.packing else executor.network.taking(PADDED):
            for name, examples in self.sets.items():
                metrics = self._own | self._named_metrics()
                tallies = {
                    key: Tally(metrics[key], recipe.seed if intervals else None)
                    for key in self._measured[name]
                }
                generates = any(tally.metric.generates for tally in tallies.values())
                samples = _Samples(_SAMPLES if recipe.eval.samples is None else recipe.eval.samples)
                progress(done, total)
                for inputs in self._chunks(executor, examples, generates):
                    found = self._records(learner, name, inputs, generates, samples)
                    for start in range(0, len(inputs), _CALL):
                        called = inputs[start : start + _CALL]
                        records = [found[index] for indices in called for index in indices]
                        scores = _count(tallies, records, called, executor.team, each=predicted is not None)
                        if predicted:
                            predicted(name, list(map(_prediction, records, scores)))
                    progress(done := done + len(found), total)
                if _OF_CALLS in tallies:
                    for predictions in self._score_calls(learner, name, tallies[_OF_CALLS]):
                        if predicted:
                            predicted(name, predictions)
                        progress(done, total)
                for key, tally in tallies.items():
                    if (full := f"{name}/{key}") in self.names:
                        event["metrics"][full] = tally.value()
                        if interval := tally.interval():
                            event.setdefault("intervals", {})[full] = interval
                        for detail, value in tally.details().items():
                            event.setdefault(detail, {})[name] = value
                if samples.records:
                    events.append({"event": "samples", "set": name, "samples": samples.shown()})
        self._warn_of_missing(event["metrics"])
        return events

    def _warn_of_missing(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if math.isnan(value) and name not in self._without_value:
                self._without_value.add(name)
                watched = " Such an evaluation counts neither for eval.best nor against eval.patience."
                warn(f"{name} has no value for this model.{watched * (name == self.job.recipe.eval.best)}")

    @cached_property
    def _template(self) -> Chat:
        return Chat(self.job.tokenizer, self.job.recipe.template_args, self.job.recipe.date)

    def _calls(self, name: str) -> Iterator[tuple[int, int, Example]]:
        """The calls before each example's own answer, after its index and their place in its chat."""
        for index, example in enumerate(self.sets[name]):
            if isinstance(example.info, Answered) and example.info.chat:
                for turn, call in earlier_calls(example, self._template, self.job.recipe.max_length or 0):
                    yield index, turn, call

    def _score_calls(self, learner: Learner, name: str, tally: Tally) -> Iterator[Records]:
        """Add the earlier calls to `tally`, a chunk at a time, and yield their predictions."""
        job, executor, calls = self.job, learner.executor, self._calls(name)
        while chunk := list(islice(calls, self._chunk_size(executor))):
            prompts = dict(enumerate(call.parts[0].ids for *_, call in chunk))
            answers = answer(job, self.scores, executor, prompts, job.recipe.max_new_tokens)
            records = [
                {"index": index, "turn": turn, **call.info.as_json(), "answer": answers[place]}
                | {
                    "prompt": readable(job.tokenizer, prompts[place]),
                    "references": [call.read(Answered).reference],
                }
                for place, (index, turn, call) in enumerate(chunk)
            ]
            inputs = [[place] for place in prompts]
            scores = _count({_OF_CALLS: tally}, records, inputs, executor.team, each=True)
            yield list(map(_prediction, records, scores))

    def _prompt(self, example: Example) -> Ids | None:
        return example.prompt if self.scores.answer_text else None

    def _named_metrics(self) -> dict[str, Metric]:
        return find_metrics(self._wanted, self.job.recipe.eval.answer_pattern, reported=self._own)

    def _measurable(self, examples: Sequence[Example], metrics: Mapping[str, Metric]) -> list[str]:
        """The metrics that this set has the rows for."""
        if not any(metric.generates for metric in metrics.values()):
            return list(metrics)
        prompts = any(self._prompt(example) is not None for example in examples)
        references = prompts and any(
            isinstance(e.info, Answered) and e.info.reference is not None for e in examples
        )
        # Bare prompts, which a method with rewards takes, have no loss.
        targets = not any(m.generates for m in self._own.values()) or any(e.weight for e in examples)

        def possible(name: str) -> bool:
            if not metrics[name].generates:
                return targets
            return references if name in NEED_REFERENCES and name not in self._own else prompts

        return list(filter(possible, metrics))

    def _check_columns(self, key: str, function: RowFunction, sets: Sequence[str]) -> None:
        """A metric skips a set that lacks a column it takes. A reward cannot, being part of the total."""
        lacking = {
            name: column
            for name in sets
            for column in function.columns
            if not any(column in (example.info.columns or ()) for example in self.sets[name])
        }
        for name, column in lacking.items():
            problem = f"{function.name} takes '{column}', which no row of {name} has"
            if key in self._own:
                warn(f"The reward {problem}. It gets None for each.")
            elif len(lacking) < len(sets):
                self._measured[name].remove(key)
            else:
                columns = (each for example in self.sets[name] for each in example.info.columns or ())
                raise SettingError(f"eval.metrics: {problem}. {function.offer(columns)}")

    def _chunks(
        self, executor: Executor, examples: Sequence[Example], generates: bool
    ) -> Iterator[list[list[int]]]:
        """Enough inputs to fill the devices, in whole calls. An input is the indices of its examples."""
        inputs = inputs_of(examples) if generates else ([index] for index in range(len(examples)))
        while chunk := list(islice(inputs, self._chunk_size(executor))):
            yield chunk

    def _chunk_size(self, executor: Executor) -> int:
        return chunk_size(executor.team.size, executor.network.device.micro_batch_tokens)

    def _records(
        self, learner: Learner, name: str, inputs: list[list[int]], generates: bool, samples: "_Samples"
    ) -> dict[int, dict[str, Any]]:
        job, recipe, examples = self.job, self.job.recipe, self.sets[name]
        chunk = {index: examples[index] for indices in inputs for index in indices}
        shown = map(self.scores.shown, self.scores.answered(learner.executor, chunk))
        scores = learner.executor.map(learner.objective.records, list(shown))
        records = {
            index: {"index": index, "source": name, **example.info.as_json(), **score}
            for (index, example), score in zip(chunk.items(), scores, strict=True)
        }
        prompts: dict[int, Ids] = {}
        for first, *_ in inputs:
            prompt = self._prompt(chunk[first])
            if prompt is not None and (samples.take(prompt, records[first]) or generates):
                prompts[first] = prompt
        brief = not generates and recipe.eval.samples is None
        most = min(recipe.max_new_tokens, _GLIMPSE) if brief else recipe.max_new_tokens
        answers = outcomes(job, self.scores, learner.executor, {i: chunk[i] for i in prompts}, most)
        for indices in inputs:
            if (first := indices[0]) in prompts:
                rows, text = [records[index] for index in indices], readable(job.tokenizer, prompts[first])
                references = [str(row["reference"]) for row in rows if row.get("reference") is not None]
                for row in rows:
                    row.setdefault("prompt", text)
                    row.update(answers[first], references=references, repeat=row is not rows[0])
        return records


class _Samples:
    """The records of a set's first few distinct prompts."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.records: dict[bytes, dict[str, Any]] = {}

    def take(self, prompt: Ids, record: dict[str, Any]) -> bool:
        return len(self.records) < self.count and self.records.setdefault(prompt.tobytes(), record) is record

    def shown(self) -> Records:
        return [shown(r) | {"reference": r.get("reference")} for r in self.records.values()]


def chunk_size(processes: int, micro_batch_tokens: int) -> int:
    """The inputs that fill the devices."""
    return math.ceil(processes * micro_batch_tokens / 16 / _CALL) * _CALL


def _no_value(setting: str, metric: str, sets: Sequence[str]) -> SettingError:
    needs = {_OF_CALLS: "responses that call tools, under sft"}.get(metric, "rows with different references")
    return SettingError(
        f"{setting}: {metric} can have no value on {', '.join(sets)}, as it needs {needs}. "
        "Choose another metric, or give other data."
    )


def _is_labelled(example: Example) -> bool:
    return not isinstance(example.info, Labelled) or example.info.label is not None


def _count(
    tallies: Mapping[str, Tally], records: Records, inputs: list[list[int]], team: Team, each: bool
) -> list[dict[str, float]]:
    """Add some inputs to the tallies. With `each`, return every answer's own scores."""
    owners = [indices[0] for indices in inputs for _ in indices]
    scores: list[dict[str, float]] = [{} for _ in records]
    for name, tally in tallies.items():
        metric = tally.metric
        places = [
            place
            for place, record in enumerate(records)
            if not record.get("unlabelled") and ("references" in record or not metric.generates)
        ]
        if not places:
            continue
        measure = partial(metric.statistics, [records[place] for place in places])
        # What judges an answer may be paid for or random, so it is asked once, however many processes wait.
        rows = np.asarray(team.lead(measure) if metric.generates else measure(), np.float64)
        tally.add(rows, [owners[place] for place in places])
        if each and metric.generates and metric.additive:
            for place, row in zip(places, rows, strict=True):
                if row.any():
                    scores[place][name] = float(metric.value(row))
    return scores


def _prediction(record: dict[str, Any], scores: dict[str, float]) -> dict[str, Any]:
    hidden = (*_INTERNAL, *_FOR_REWARDS, *(() if "episode" in record else ["messages"]))
    kept = {key: value for key, value in record.items() if key not in hidden}
    return kept | ({"metrics": scores} if scores else {})
