"""Saving a sharded run: each process writes its own rows in a thread, while the next step runs.

The threads read the live weights and optimizer state, so a save takes no memory. Only the optimizer changes
those, and it waits until they have been read.
"""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tunery.core.errors import StorageError, TuneryError, in_brief
from tunery.core.types import Tokenizer
from tunery.devices import host
from tunery.loop.executor import Executor
from tunery.models.weights.masters import holding
from tunery.storage.damage import STATE, WEIGHTS
from tunery.storage.models import carried_weights, own_weights, saving_model
from tunery.storage.staging import workspace
from tunery.storage.state import is_sharded, sharded_tensors
from tunery.storage.weights import conversions_of


class BackgroundSaves:
    """All processes call each method together. One checkpoint is written at a time."""

    def __init__(self, executor: Executor, tokenizer: Tokenizer, base_digest: str | None) -> None:
        self._weights, self._team, self._model = executor.weights, executor.team, executor.network.model
        self._tokenizer, self._base_digest = tokenizer, base_digest
        self._thread: threading.Thread | None = None
        self._failure: str | None = None
        self._written = threading.Event()
        # The threads' exchanges must not mix with those of training.
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(days=1))

    def refuse_unless_writable(self, run: Path) -> None:
        problem = None
        try:
            with workspace(run / "part"):
                pass
        except StorageError as error:
            problem = f"process {self._team.rank} cannot: {error.__cause__}"
        if problem := next(filter(None, self._team.gather(problem)), None):
            raise StorageError(
                f"Every process of a sharded run writes to {run}, and {problem}. Give an --out that all "
                "nodes can write to, or --no-shard."
            )

    def start(self, folder: Path, state: Mapping[str, Any], then: Callable[[], None]) -> None:
        """Only the first process calls `then`, once the checkpoint is whole."""
        from tunery.storage.part_writer import PartWriter  # its library takes a second to import

        model, adapter = self._model, hasattr(self._model, "peft_config")
        tensors = {f"{STATE}/{path}": tensor for path, tensor in sharded_tensors(state).items()}
        live = model.state_dict()  # this also reshards what an aborted forward pass has left gathered
        shapes = {p: torch.empty(p.shape, dtype=p.dtype, device="meta") for p in model.parameters()}
        with ExitStack() as stack:
            # An adapter is small, and is gathered to be one that PEFT loads.
            with self._weights.in_float32() if adapter else holding(model, shapes):
                if not adapter:
                    tensors |= self._own({name: live[name] for name in own_weights(model)})
                stage = self._team.lead(lambda: self._open(stack, folder, state, in_parts=not adapter))
            saved, copying = threading.Event(), self._has_room_on_the_host(tensors)
            writer = PartWriter(stage, self._group, conversions_of(model), saved.set, copying)
            self._written = writer.written
            arguments = (partial(writer.save, tensors), saved, stack.pop_all(), then)
            self._thread = threading.Thread(target=self._write, args=arguments, daemon=True)
            self._thread.start()
            self._weights.saved = saved

    def _open(self, stack: ExitStack, folder: Path, state: Mapping[str, Any], in_parts: bool) -> Path:
        saving = saving_model(self._model, self._tokenizer, folder, state, self._base_digest, in_parts)
        return stack.enter_context(saving)

    def _own(self, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The first process also writes what is whole. Buffers are copied, as a pass may change them."""
        own = {name: weight for name, weight in weights.items() if is_sharded(weight)}
        if self._team.leads:
            own |= {name: weight.clone() for name, weight in weights.items() if name not in own}
            own |= carried_weights(self._model)
        return {f"{WEIGHTS}/{name}": weight for name, weight in own.items()}

    def _has_room_on_the_host(self, tensors: Mapping[str, Any]) -> bool:
        """An accelerator's step is over long before a disk has its share, so it had better not wait."""
        share = sum(tensor.to_local().nbytes for tensor in tensors.values() if is_sharded(tensor))
        return self._weights.device.kind != "cpu" and 2 * share * self._team.neighbours < host.free_memory()

    def _write(
        self, save: Callable[[], None], saved: threading.Event, staging: ExitStack, then: Callable[[], None]
    ) -> None:
        try:
            with staging:
                save()
            if self._team.leads:
                then()
        except Exception as error:
            self._failure = str(error) if isinstance(error, TuneryError) else in_brief(error)
        finally:
            saved.set()
            self._written.set()

    def is_over(self) -> bool:
        """Whether `wait` would return at once."""
        return not any(self._team.gather(bool(self._thread and self._thread.is_alive())))

    def wait(self) -> str | None:
        """Why the latest checkpoint could not be written, if so."""
        if self._thread:
            self._written.wait()
            self._team.gather(None)  # unlike the threads' exchanges, this names a process whose disk hangs
            self._thread.join()
        failure, self._failure, self._thread = self._failure, None, None
        return next(filter(None, self._team.gather(failure)), None)

    def close(self) -> None:
        """A process may call this alone: the other threads go on, whatever their processes are doing."""
        if self._thread:
            self._thread.join()
        dist.destroy_process_group(self._group)
