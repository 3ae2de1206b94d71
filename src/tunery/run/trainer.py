"""Drives the loop: after each step it records, evaluates and saves, and at the end it publishes the model."""

import shlex
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tunery.core.console import notice, warn
from tunery.core.errors import NotFiniteError, StorageError, TrainingError, in_brief
from tunery.core.types import Event, Example, Stateful, Step
from tunery.core.users_code import Interrupted
from tunery.evaluation.best import Best
from tunery.evaluation.evaluator import Evaluator
from tunery.loop.distributed import ShardedExecutor
from tunery.loop.steps import Prefetching, train_steps
from tunery.methods.method import Learner
from tunery.models.backends import PADDED
from tunery.models.weights.finite import is_finite
from tunery.models.weights.masters import empty
from tunery.run.callbacks import LatestEvaluation, ask, load_callbacks
from tunery.run.display import Display
from tunery.run.folder.async_save import BackgroundSaves
from tunery.run.folder.checkpoints import keep_for_good, rotate
from tunery.run.folder.final_model import Trained, as_trained, publish
from tunery.run.folder.lock import Anchor
from tunery.run.folder.overwrite import delete_replaced
from tunery.run.folder.records import MetricsFile, amend
from tunery.run.job import Job
from tunery.run.plateau import early_check, warn_of_plateau
from tunery.run.resume.eval_sets import BEST_ROUND
from tunery.run.signals import Signals
from tunery.settings.loading import as_plain
from tunery.storage.folder import HANDLE, Run, checkpoint_path, record_of
from tunery.storage.holding import held
from tunery.storage.models import save_model
from tunery.storage.state import amend_state
from tunery.tracking import open_trackers
from tunery.tracking.base import Observer, Saved

_SECONDS_BETWEEN_SAVES = 600


class Trainer:
    """Every process takes each step here together. Only the first has observers and writes the folder.

    If the weights are sharded, each also writes its part of a checkpoint.
    """

    def __init__(self, run: Run, job: Job, learner: Learner, evaluator: Evaluator) -> None:
        self.run, self.job, self.recipe, self.evaluator = run, job, job.recipe, evaluator
        self.learner, self.executor, self.team = learner, learner.executor, learner.executor.team
        self.callbacks = load_callbacks(job.recipe.callbacks if self.team.leads else [])
        self.feed, state = job.feed.start(learner.objective, self.executor, job.steps)
        self.update = job.method.update(job, learner.objective, self.executor, job.steps)
        self.best = Best(job.recipe.eval)
        self.stateful: dict[str, Stateful] = {"update": self.update, "best": self.best, **state}
        self.step = self.saved_step = 0
        self.evaluated_step = self.scored_step = -1
        """The last step that counted for the best, and the last that has scores on the present sets."""
        self.best_round, self.new_sets = 0, False
        self.saved_at = time.monotonic()
        self.updating = False
        self.signals = Signals(self.team, self._stop)
        self.anchor: Anchor | None = None
        self.observers: list[Observer] = []
        self.display: Display | None = None
        self.latest = LatestEvaluation()
        self.base_digest = job.base.frozen.digest if job.base else None
        self.background: BackgroundSaves | None = None
        self.writing = False
        """Whether the checkpoint of `saved_step` is not yet known to be complete."""
        self.kept = self.saved_step, self.best.state_dict()
        """The last one that is, and the best as of then."""

    def restore(self, state: dict[str, Any], new_sets: bool = False) -> None:
        self.step = self.saved_step = state["step"]
        self.evaluated_step = state["evaluated_step"]
        for name, part in self.stateful.items():
            part.load_state_dict(state[name])
        if self.best.step and self.best.step not in self.team.lead(lambda: self.run.checkpoints):
            warn(f"The best checkpoint, of step {self.best.step}, is gone. The best is chosen from here on.")
            self.best.step, self.best.misses, self.evaluated_step = None, 0, -1
        self.kept = self.saved_step, self.best.state_dict()
        self.new_sets, self.scored_step = new_sets, -1 if new_sets else self.evaluated_step
        # Free memory drifts. Splitting the steps as before keeps the rounding, and dropout, as before.
        plan, before = self.executor.plan, state["micro_batch_tokens"]
        if not self.recipe.micro_batch_tokens and 0.8 < before / plan.micro_batch_tokens < 1.2:
            self.executor.plan = replace(plan, micro_batch_tokens=before)

    def finish(self, pause: int | None = None) -> None:
        """Train to the end, or until something stops the run. Every finished step is saved either way.

        After step `pause`, the run is evaluated and left without a model, to be resumed.
        """
        with self.signals, ExitStack() as stack:
            stack.push(self._close)
            self.team.lead(self._open)
            if isinstance(self.executor, ShardedExecutor):
                self.background = saves = BackgroundSaves(self.executor, self.job.tokenizer, self.base_digest)
                stack.callback(lambda: None if self.signals.forced else saves.close())
                saves.refuse_unless_writable(self.run.path)
            with suppress(OSError):  # the base may be a checkpoint of a run that is still training
                stack.enter_context(held(Path(self.job.base.name if self.job.base else "", HANDLE)))
            try:
                with self.signals.abandoning():
                    ended = self._train(pause)
            except BaseException as error:
                self._stop(error)
                raise
            self._save()
            self._await_save()
            if ended:
                self._judge_progress()
                trained = as_trained(self.job, self.executor) if self.best.step in (None, self.step) else None
                self._let_go()
                self.team.lead(lambda: self._publish(trained))
            self._obey_signals()  # or a sweep or a script would go on to its next run

    def _open(self) -> None:
        self.anchor = Anchor(self.run)
        self.best_round = record_of(self.run).get(BEST_ROUND, 0)
        self.display = Display(self.step, self.job.steps)
        self.observers = [self.display]
        self.observers.append(MetricsFile(self.run, self.step))
        self.latest = LatestEvaluation(self.run.metrics)
        self.observers.append(self.latest)
        self.observers += open_trackers(self.recipe, self.run.path, as_plain(self.recipe), self.step)

    def _stop(self, error: BaseException) -> None:
        """Save the finished steps, unless an update was interrupted on some process, or saving has failed."""
        if isinstance(error, StorageError | NotFiniteError) or self.signals.forced:
            return
        at_rest = isinstance(error, TrainingError | Interrupted) or not self.updating
        if not (at_rest or error is self.team.agreed) or not self.team.agree_on(error):
            return
        if all(self.team.gather(at_rest)):
            try:
                self._save()
                self._await_save()
            except Exception as failure:
                warn(f"Step {self.step} could not be saved. {in_brief(failure)}")
                self.team.agreed = error
            else:
                command = shlex.join(["tunery", "resume", str(self.run.path)])
                notice(f"Stopped after step {self.step}. To continue: {command}")

    def _learn(self, step: int, examples: Sequence[Example]) -> dict[str, float]:
        self.updating = True
        return self.update(step, examples)

    def _train(self, pause: int | None) -> bool:
        self._evaluate_if(self.step == 0 or self._is_due(self.recipe.eval.every))
        if self.new_sets:
            self._score()
        feed = self.feed
        if not self.job.feed.generates:
            feed = Prefetching(feed, self.executor, self.job.steps)
        steps = train_steps(
            feed,
            self._learn,
            seed=self.recipe.seed,
            done=self.step,
            total=self.job.steps,
            rank=self.team.rank,
        )
        while not self.best.out_of_patience and self.step < self.job.steps:
            if self.step == pause:
                self._score()
                return False
            if "stop" in self._after(next(steps)):
                notice(f"A callback stopped the run after step {self.step}.")
                return True
        if self.best.out_of_patience:
            notice(f"Stopping early: {self.best.name} has not improved since step {self.best.step}.")
        return True

    def _after(self, step: Step) -> set[str]:
        self.step, self.updating = step.number, False
        single = len(self.job.sets["train"]) == 1
        metrics = {
            key: value for key, value in step.metrics.items() if not (single and key.startswith("loss/"))
        }
        self._record({"event": "train", **metrics, "memory": self.executor.network.device.used_memory()})
        if samples := getattr(self.feed, "samples", None):
            self._record({"event": "samples", "set": "rollout", "samples": list(samples)})
            samples.clear()
        if self.writing and self.background and self.background.is_over():
            self._await_save()
        self._evaluate_if(self._is_due(self.recipe.eval.every))
        if self.step == early_check(self.recipe, self.job.steps) < self.job.steps:
            self._judge_progress()
        requests = self.team.lead(lambda: ask(self.callbacks, self.latest.added_to(step)))
        self._evaluate_if("evaluate" in requests)
        overdue = not self.recipe.save.every and time.monotonic() - self.saved_at > _SECONDS_BETWEEN_SAVES
        if "save" in requests or any(self.team.gather(overdue)) or self._is_due(self.recipe.save.every):
            self._save()
        self._obey_signals()
        return requests

    def _judge_progress(self) -> None:
        self.team.lead(lambda: warn_of_plateau(self.job, self.run.metrics))

    def _is_due(self, every: int | str | None) -> bool:
        period = self.feed.steps_per_epoch if isinstance(every, str) else every
        return self.step == self.job.steps or bool(period and self.step % period == 0)

    def _obey_signals(self) -> None:
        if number := max(self.team.gather(self.signals.received)):
            self.team.agreed = Interrupted(number)
            raise self.team.agreed

    def _score(self) -> None:
        """An evaluation that the recipe did not ask for counts neither for the best nor against patience."""
        if self.evaluator.sets and self.scored_step != self.step:
            self._evaluate()

    def _evaluate(self) -> dict[str, float]:
        def progress(done: int, total: int) -> None:
            self._obey_signals()
            if self.display:
                self.display.evaluated(done, total)

        events = self.evaluator.run(self.learner, progress)
        for event in events:
            self._record(event)
        self.scored_step = self.step
        return events[0]["metrics"]

    def _evaluate_if(self, wanted: bool) -> None:
        if not wanted or not self.evaluator.sets or self.evaluated_step == self.step:
            return
        metrics = self._evaluate()
        if self.best.name or self.step == self.saved_step:  # the best must be a checkpoint that is there
            self._await_save()
        self.evaluated_step = self.step
        if self.step:
            self.best.update(self.step, metrics)
            if self.step == self.saved_step:  # as when a signal forced the checkpoint before this evaluation
                self.team.lead(self._amend)
                self.kept = self.step, self.best.state_dict()
            elif self.step == self.best.step:
                self._save()

    def _record(self, event: Event) -> None:
        event = {
            "event": event["event"],
            "step": self.step,
            "epoch": round(self._epoch(self.step), 6),
        } | event
        self._folder()
        for observer in self.observers:
            observer.record(event)

    def _epoch(self, step: int) -> float:
        return step / self.feed.steps_per_epoch

    def _folder(self) -> Path:
        if self.anchor:
            self.anchor.follow()
        return self.run.path

    def _save(self) -> None:
        if self.saved_step != self.step:
            self._await_save()
        if self.saved_step == self.step:
            return
        if not all(self.team.gather(is_finite(self.executor.weights.pieces.values()))):
            raise NotFiniteError(
                f"After step {self.step} some weights are not finite, so they are not saved, and the earlier "
                "checkpoints stay. Try a lower --lr."
            )
        state = {
            "step": self.step,
            "evaluated_step": self.evaluated_step,
            BEST_ROUND: self.best_round,
            "micro_batch_tokens": self.executor.plan.micro_batch_tokens,
            **{name: part.state_dict() for name, part in self.stateful.items()},
        }
        if self.background:
            folder = self.team.lead(lambda: checkpoint_path(self._folder(), self.step))
            self.background.start(
                folder, state, partial(rotate, self.run, self.recipe.save.keep, self.best.step)
            )
            self.writing = True
        else:
            with self.executor.weights.in_float32():
                self.team.lead(lambda: self._write(state))
        self.saved_step, self.saved_at = self.step, time.monotonic()

    def _await_save(self, may_fail: bool = True) -> None:
        """If the one in the background has failed, the present step is saved in its place."""
        if not (self.writing and self.background):
            return
        failure, step, self.writing = self.background.wait(), self.saved_step, False
        if not failure:
            self.kept = step, self.best.state_dict()
            self.team.lead(lambda: self._announce(step))
            return
        self.saved_step, best = self.kept
        if not may_fail:
            raise StorageError(failure)
        warn(f"Step {step} could not be saved, so step {self.step} is saved now. {failure}")
        if self.best.step == step != self.step:
            warn(f"Step {step} was the best so far. The best is chosen among the others.")
            self.best.step = None
            self.best.load_state_dict(best)
        self._save()
        self._await_save(may_fail=False)

    def _amend(self) -> None:
        changes = {"evaluated_step": self.step, "best": self.best.state_dict()}
        amend_state(checkpoint_path(self._folder(), self.step), changes)

    def _write(self, state: dict[str, Any]) -> None:
        folder = checkpoint_path(self._folder(), self.step)
        save_model(self.executor.network.model, self.job.tokenizer, folder, state, self.base_digest)
        self._announce(self.step)
        rotate(self.run, self.recipe.save.keep, self.best.step)

    def _announce(self, step: int) -> None:
        outline = self.job.outline if self.background else None
        for observer in self.observers:
            observer.saved(
                Saved(checkpoint_path(self._folder(), step), step, self._epoch(step), outline=outline)
            )

    def _let_go(self) -> None:
        """Merging an adapter loads the base again, so free memory first."""
        network = self.executor.network
        self.stateful.clear()
        del self.update
        self.executor.weights.release()
        network.graphs = None
        network.take(PADDED)
        network.checkpoint_layers(0)
        if network.stock is not self.recipe.model:
            empty(network)
        network.device.release_memory()

    def _publish(self, trained: Trained | None) -> None:
        self._folder()
        step = self.best.step or self.step
        keep_for_good(self.run, {step, self.step})
        publish(self.run, step, self.job, trained)
        amend(self.run, ended=self.step == self.job.steps or self.best.out_of_patience)
        delete_replaced(self.run)
        for observer in self.observers:
            observer.saved(Saved(self.run.model, step, self._epoch(step), final=True))

    def _close(self, kind: type[BaseException] | None, *_: object) -> None:
        if self.anchor:
            self.anchor.close()
        for observer in self.observers:
            observer.close(failed=kind is not None and issubclass(kind, Exception))
