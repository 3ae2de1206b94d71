"""Loading a job's teacher. It takes the fastest backend that passes the guard, as the student does."""

from dataclasses import replace
from itertools import chain, islice

import torch

from tunery.core.console import notice, size
from tunery.core.errors import ModelError, SettingError, TrainingError
from tunery.devices.device import Device
from tunery.loop.plan import ceiling
from tunery.models.causality import refuse_unless_causal
from tunery.models.loading.quantized import stays_in_4_bits
from tunery.models.loading.shards import Shards
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.frozen import load_frozen
from tunery.models.networks.teacher import Teacher
from tunery.models.weights.finite import first_not_finite
from tunery.models.weights.masters import Weights
from tunery.run.job import Job
from tunery.run.learner.backends import Stages
from tunery.run.pretrained.teacher import FoundTeacher, about_teacher, find_teacher

_SAMPLED = 8
"""The examples from which the guard takes its probes."""


def teacher_bytes(found: FoundTeacher, device: Device) -> float:
    """What its weights take."""
    count = CausalNetwork.outline(found.config, found.ref.trust_remote_code).num_parameters()
    return count * (0.7 if stays_in_4_bits(found.ref) else device.dtype.itemsize)


def with_teacher(job: Job, device: Device, shards: Shards | None = None) -> Job:
    recipe = job.recipe
    if not recipe.teacher:
        return job
    if device.fixed_shapes:
        raise SettingError(f"device: distill does not run on {device.kind}. Choose another --device.")
    found = find_teacher(job)
    if found.positions and found.positions < (recipe.max_length or 0):
        raise SettingError(
            f"teacher: {recipe.teacher} has {found.positions} positions, and the run's rows may have "
            f"{recipe.max_length}. Give rows with --data, and --max-length {found.positions}."
        )
    need = teacher_bytes(found, device) / (shards.count if shards else 1)
    room = ceiling(recipe, device) - device.used_memory()
    if need > room:
        raise TrainingError(
            f"teacher: its weights take {size(need)}, and {size(max(0, room))} are free. Use a smaller "
            "teacher or one stored in 4 bits, or more memory."
        )
    notice(f"Loading the teacher, {recipe.teacher}: {size(need)}{' in each process' * bool(shards)}.")
    sets = job.sets["train"] or job.sets["eval"]
    sample = list(islice(chain.from_iterable(sets.values()), _SAMPLED))
    with about_teacher():
        network = load_frozen(found.ref, CausalNetwork, device, job.tokenizer, shards)
        if spoilt := next(filter(None, device.team.gather(first_not_finite(network))), None):
            raise ModelError(f"its weight {spoilt} is not finite. Download it again, or choose another.")
        refuse_unless_causal(network, sample)
    network.share_prefixes = recipe.share_prefixes
    stages = Stages(network, Weights(torch.nn.Module(), device), sample, compiling=False)
    stages.choose_backend(recipe.packing, None, recipe.max_length)
    if shards:  # its head is read after its pass, so the root stays gathered, and the plan must find it so
        network.unshard()  # type: ignore[operator]
    return replace(job, teacher=Teacher(network))
