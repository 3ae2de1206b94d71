"""`tunery plan`: whether a recipe fits and how long it takes, found without loading weights."""

import os
from dataclasses import asdict
from typing import Any

from tunery.compat.reading import read_settings
from tunery.core.console import silenced
from tunery.core.errors import SettingError, TuneryError
from tunery.devices.accelerators import open_device
from tunery.devices.described import Description, describe_device, describe_gpus
from tunery.devices.gpus import Gpu, devices_in, find_gpus
from tunery.evaluation.evaluator import Evaluator
from tunery.models.loading.quantized import is_stored_in_4_bits
from tunery.run.forecast.estimate import Estimator, count_tokens
from tunery.run.job import Job, prepare_job
from tunery.run.resolving import resolve, with_stored_quantization
from tunery.settings.loading import make_recipe
from tunery.settings.model import Lora
from tunery.settings.recipe import Training


def plan(
    recipe: str | os.PathLike[str] | None = None, /, *, on: str | None = None, **settings: Any
) -> dict[str, Any]:
    """Estimate a run's memory and time, on this machine or `on` GPUs such as "8xH100". Keywords as `train`'s.

    tunery.plan(model="HuggingFaceTB/SmolLM2-135M-Instruct", data="chats.jsonl", on="L4")["fits"]
    """
    asked = make_recipe(read_settings(recipe, settings | devices_in(on)))
    gpu = None if on is None else find_gpus(str(on), asked.devices)[0]
    job = prepare_job(with_stored_quantization(resolve(asked)))
    Evaluator(job, job.sets["eval"])  # it refuses a wrong metric, as training would
    stored_small = job.base and not job.recipe.from_scratch and is_stored_in_4_bits(job.base)

    estimate = Estimator(devices := _describe(job, gpu))
    own = asdict(estimate(job))
    tokens = count_tokens(job, estimate.stages(job).network)
    ways: dict[str, dict[str, Any]] = {}
    for name, changes in _ways(job.recipe).items():
        if all(getattr(job.recipe, key) == value for key, value in changes.items()):
            way, ways[name] = name, own
        elif stored_small:
            ways[name] = {"refused": "The model is stored in 4 bits."}
        else:
            ways[name] = _other_way(estimate, job, changes)
    return {
        **own,
        "steps": job.steps,
        **tokens,
        "method": job.recipe.method,
        "weights": job.outline.num_parameters(),
        "device": devices.name,
        "devices": devices.count,
        "precision": devices.precision,
        "rests_on": _grounds(job, devices),
        "way": way,
        "ways": ways,
    }


def _describe(job: Job, gpu: Gpu | None) -> Description:
    recipe = job.recipe
    if gpu:
        return describe_gpus(gpu, recipe.devices, recipe.precision)
    device = open_device(recipe.device, recipe.precision)
    if recipe.devices > (device.count() if device.backend else 1):
        raise SettingError(
            f"devices: this machine does not have {recipe.devices} {device.kind} devices. "
            f"To plan for another, give --on, as in --on {recipe.devices}xH100."
        )
    return describe_device(device, recipe.devices, job.outline.get_input_embeddings().weight.shape[1])


def _ways(recipe: Training) -> dict[str, dict[str, Any]]:
    """One of them is the recipe's own."""
    lora = recipe.lora or Lora(alpha=2.0 * Lora().rank)
    return {
        "all weights": {"lora": None, "quantize": None},
        "LoRA": {"lora": lora, "quantize": None},
        "QLoRA": {"lora": lora, "quantize": "4bit"},
    }


def _other_way(estimate: Estimator, job: Job, changes: dict[str, Any]) -> dict[str, Any]:
    if job.recipe.from_scratch:
        return {"refused": "LoRA would freeze random weights."}
    try:
        with silenced():
            return asdict(estimate(job.with_settings(**changes)))
    except TuneryError as error:
        return {"refused": str(error)}


def _grounds(job: Job, devices: Description) -> list[str]:
    rates = devices.rates
    flops = f"{rates.flops / 1e12:.0f} TFLOP/s" if rates.flops > 1e13 else f"{rates.flops / 1e9:.0f} GFLOP/s"
    source = (
        "as measured on this machine"
        if devices.measured
        else "the fractions of its data sheet that an H200 reached; no other card has been measured"
    )
    grounds = [f"Matmuls at {flops} and memory at {rates.memory / 1e9:.0f} GB/s on each device, {source}."]
    if devices.count > 1:
        grounds.append(f"{rates.link / 1e9:.0f} GB/s between devices, which is assumed.")
    if job.feed.generates or job.recipe.eval.metrics:
        grounds.append(
            f"Completions of {job.recipe.max_new_tokens} tokens; at the low end, of a quarter of that."
        )
    if job.recipe.rewards or job.recipe.eval.metrics:
        grounds.append("Your own functions take no time.")
    return [*grounds, "A disk of 1 GB/s, and weights that are already downloaded."]
