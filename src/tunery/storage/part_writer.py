"""A storage for `torch.distributed.checkpoint`, which decides who writes what: safetensors and JSON.

Its default storage keeps a pickle, and its safetensors one builds each file in memory. That one's reader
opens these files too.
"""

import json
import os
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from tunery.storage.damage import PARTS, WEIGHTS
from tunery.storage.parts import Part
from tunery.storage.tensor_files import TYPE_NAMES, chunks, write_header


class PartWriter(dcp.StorageWriter):
    """The key `FOLDER/NAME` is the tensor NAME in that folder of `stage`.

    `release` is called once this process's tensors may change. With `copying`, they are first copied to
    the host's memory, so that is soon. `written` is set once this process's files are on disk.
    """

    def __init__(
        self,
        stage: Path,
        group: dist.ProcessGroup,
        conversions: list[str] | None,
        release: Callable[[], None],
        copying: bool,
    ) -> None:
        self._group, self._release = group, release
        self._stage, self._conversions, self._copying = stage, conversions, copying
        self._name, self.written = f"part-{group.rank():05}.safetensors", threading.Event()

    def save(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Every process of the group calls it. It returns when all have written, or raises on all."""
        try:
            planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
            dcp.save(dict(tensors), storage_writer=self, planner=planner, process_group=self._group)
        except dcp.CheckpointException as error:
            raise next(iter(error.failures.values()))[0] from None

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        folders: dict[str, dict[Any, torch.Tensor]] = defaultdict(dict)
        for item in plan.items:
            tensor: Any = planner.resolve_data(item)
            if tensor.numel():  # else it has fewer rows than there are processes
                folder = item.index.fqn.partition("/")[0]
                folders[folder][item.index] = tensor.to("cpu", copy=True) if self._copying else tensor
        if self._copying:
            self._release()
        results = []
        with ExitStack() as stack:
            files = [stack.enter_context((self._stage / name / self._name).open("wb")) for name in folders]
            for file, tensors in zip(files, folders.values(), strict=True):
                results += self._write(file, tensors)
            self._release()
            for file in files:  # here, as the first process cannot flush another node's cache
                file.flush()
                os.fsync(file.fileno())
        self.written.set()
        future: Future[list[WriteResult]] = Future()
        future.set_result(results)
        return future

    def _write(self, file: BinaryIO, tensors: Mapping[Any, torch.Tensor]) -> list[WriteResult]:
        indices = {index.fqn.partition("/")[2]: index for index in tensors}
        offsets = {name: {"saved_offsets": index.offset} for name, index in indices.items()}
        named = {name: tensors[index] for name, index in indices.items()}
        results = []
        for name, start in write_header(file, named, DCP_SHARDING_INFO=json.dumps(offsets)).items():
            crc32, size = 0, named[name].nbytes
            for chunk in chunks(named[name]):
                file.write(chunk)
                crc32 = zlib.crc32(chunk, crc32)
            results.append(WriteResult(indices[name], size, Part(self._name, start, size, crc32)))
        return results

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """On the first process, once all have written."""
        parts = defaultdict(list)
        for result in sorted((one for own in results for one in own), key=lambda one: one.index.offset or ()):
            parts[result.index.fqn].append(result.storage_data)
        folders: dict[str, dict[str, Any]] = defaultdict(dict)
        entry: Any
        for key, entry in metadata.state_dict_metadata.items():
            folder, _, name = key.partition("/")
            dtype = TYPE_NAMES[entry.properties.dtype]
            folders[folder][name] = {"dtype": dtype, "shape": entry.size, "parts": parts[key]}
        for folder, tensors in folders.items():
            files = sorted({part.file for tensor in tensors.values() for part in tensor["parts"]})
            index: dict[str, object] = {"files": files, "tensors": tensors}
            index |= {"conversions": self._conversions} if folder == WEIGHTS else {}
            (self._stage / folder / PARTS).write_text(json.dumps(index), encoding="utf-8")

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    def set_up_storage_writer(self, is_coordinator: bool, *args: object, **kwargs: object) -> None:
        pass

    def reset(self, checkpoint_id: object = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False
