"""`tunery doctor`: what is installed, what is here to train on, whether the laws hold on it, and how fast."""

import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tunery.commands.resume import resume
from tunery.commands.train import train
from tunery.core.console import say, silenced, size
from tunery.core.errors import TrainingError, in_brief
from tunery.core.imports import versions
from tunery.devices.accelerators import DEVICE_TYPES, open_device
from tunery.devices.device import Device
from tunery.devices.distributed.launch import on_every_process
from tunery.devices.team import Team
from tunery.methods.method import Learner
from tunery.models.loading.locating import explained
from tunery.run.assembly import assemble
from tunery.run.job import Job, new_job
from tunery.run.learner.benchmark import stage_speeds
from tunery.settings.loading import make_recipe

Settings = dict[str, Any]
_TOLERANCE = 1e-5
_UPGRADE = "Upgrade torch and the device's driver, or train with --device cpu."


def examine(kind: str = "auto") -> None:
    """Print the findings. It raises, with the ways out, if a law does not hold."""
    installed = ", ".join(f"{name} {version}" for name, version in versions().items())
    software = f"{platform.system()} {platform.machine()}; {installed}"
    say(software)
    for name, device_type in DEVICE_TYPES.items():
        if not device_type.present():
            say(f"{name}: none found. If there is one: {device_type.remedy}")
        elif name != "cpu":
            say(f"{name}: {device_type.count()} visible")
    device = open_device(kind)
    say(f"Training would use {device}, with {size(device.free_memory())} free.")
    say(f"Precisions at full speed: {', '.join(device.native_precisions())}.")
    if not device.can_compile() and not device.fixed_shapes:
        say("torch.compile cannot run, so long runs are slower. It needs Triton, or on a CPU a C++ compiler.")
    say(f"The disk here has {size(shutil.disk_usage('.').free)} free.")

    with _scratch() as folder:
        settings = _tiny_job(folder) | {"device": device.kind}
        broken = {
            law: remedy for law, check, remedy in _laws(device, folder) if not _holds(law, check, settings)
        }
        stages = [] if device.fixed_shapes else list(_stages(device))
    laws = f"Broken laws: {'; '.join(broken) or 'none'}"
    say(
        "\n".join(["\nFor a bug report:\n```", software, f"{device}{device.details()}", laws, *stages, "```"])
    )
    remedies = broken.values()
    if remedies:
        raise TrainingError(f"Not every law holds on {device.name()}. {' '.join(dict.fromkeys(remedies))}")


def _stages(device: Device) -> Iterator[str]:
    say("The stages of a step, on a small random model:")
    try:
        for stage, found in stage_speeds(device):
            say(f"  {stage}: {found}")
            yield f"{stage}: {found}"
    except Exception as error:  # the report is needed most just then
        say(failure := f"The next stage fails with {in_brief(error)}")
        yield failure


def _laws(device: Device, folder: Path) -> Iterator[tuple[str, Callable[[Settings], float], str]]:
    """Each law, what measures how far it is off, and the way out if it fails."""
    yield "any split into micro-batches = one batch", partial(_change, {"micro_batch_tokens": 1}), _UPGRADE
    if device.fixed_shapes:
        say("packed = one example at a time: not checked, as this device always runs plain transformers")
    else:
        yield "packed = one example at a time through plain transformers", _packed, "Train with --no-packing."
    if device.backend and device.count() > 1 and sys.platform != "win32":
        yield "two processes, replicated or sharded = one", _two_processes, "Train with --devices 1."
    else:
        say("N processes = one: not checked, as only one process can train here")
    yield "stopped and resumed = unbroken", partial(_resumed, folder), _UPGRADE


def _holds(law: str, check: Callable[[Settings], float], settings: Settings) -> bool:
    try:
        gap = check(settings)
    except Exception as error:
        say(f"{law}: FAILS with {type(error).__name__}: {error}")
        return False
    say(f"{law}: {'holds' if gap <= _TOLERANCE else 'FAILS'} (off by {gap:.1e})")
    return gap <= _TOLERANCE


def _change(change: Settings, settings: Settings) -> float:
    return _gap(_gradient(settings | change, Team()), _gradient(settings, Team()))


def _packed(settings: Settings) -> float:
    if not _assembled(settings, Team())[1].executor.network.backend.packed:
        raise TrainingError("the start-up check rejected the fast path, so runs would be correct but slower")
    return _change({"micro_batch_tokens": 1, "packing": False}, settings)


def _two_processes(settings: Settings) -> float:
    found = on_every_process(partial(_both_layouts, settings), settings["device"], 2)
    alone = _gradient(settings, Team())
    return float(torch.tensor([_gap(gradient, alone) for gradient in found]).max())  # max() would drop a NaN


def _both_layouts(settings: Settings, team: Team) -> list[torch.Tensor]:
    return [_gradient(settings | {"shard": shard}, team) for shard in (False, True)]


def _resumed(folder: Path, settings: Settings) -> float:
    unbroken = train(**settings, out=folder / "unbroken")
    resumed = resume(train(**settings, out=folder / "resumed", callbacks=[lambda step: "stop"]))
    found, expected = (load_file(run.model / "model.safetensors").values() for run in (resumed, unbroken))
    return _gap(*(torch.cat([tensor.flatten() for tensor in tensors]) for tensors in (found, expected)))


def _assembled(settings: Settings, team: Team) -> tuple[Job, Learner]:
    job = new_job(make_recipe(settings))
    return job, assemble(job, open_device(job.recipe.device, "fp32", team))


def _gradient(settings: Settings, team: Team) -> torch.Tensor:
    job, learner = _assembled(settings, team)
    executor = learner.executor
    executor.plan = replace(executor.plan, micro_batch_tokens=job.recipe.micro_batch_tokens or 10**6)
    executor.backward(learner.objective, job.data.examples(1))
    weights = executor.weights
    whole = [weights.whole(name, p.grad) for name, p in weights.pieces.items() if p.grad is not None]
    return torch.cat([tensor.flatten() for tensor in whole]).cpu() if team.leads else torch.empty(0)


def _gap(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def _tiny_job(folder: Path) -> Settings:
    """A random model over bytes, and a few rows of unequal lengths that start alike."""
    alphabet = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: place for place, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(alphabet), bos_token_id=None, eos_token_id=0, **shape)
    with explained("a tiny model"):
        transformers.LlamaForCausalLM(config).save_pretrained(folder / "tiny")
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(
            folder / "tiny"
        )
    rows = [{"prompt": f"Count to {n}:", "completion": " ".join(map(str, range(n)))} for n in range(1, 11)]
    return {"model": str(folder / "tiny"), "data": rows, "batch_size": 5, "steps": 3, "precision": "fp32"}


@contextmanager
def _scratch() -> Iterator[Path]:
    """A folder for the tiny runs, which say nothing and leave nothing in the user's cache."""
    cache = os.environ.get("TUNERY_CACHE")
    with tempfile.TemporaryDirectory() as folder, silenced():
        os.environ["TUNERY_CACHE"] = folder
        try:
            yield Path(folder)
        finally:
            del os.environ["TUNERY_CACHE"]
            os.environ.update({"TUNERY_CACHE": cache} if cache else {})
