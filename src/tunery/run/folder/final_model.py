"""From a checkpoint to a model that needs nothing else: rehearsed at the start, and checked at the end."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from tunery.core.console import size, warn
from tunery.core.errors import ModelError, StorageError, in_brief
from tunery.devices import host
from tunery.devices.device import DTYPES
from tunery.exports.checking import Behaviour, Probe, compare
from tunery.exports.formats import Checkpoint
from tunery.exports.template_defaults import default_system
from tunery.loop.distributed import ShardedExecutor
from tunery.loop.executor import Executor
from tunery.models.backends import PADDED
from tunery.models.loading.dropout import with_dropout
from tunery.models.loading.locating import ModelRef, locate
from tunery.models.loading.pretrained import eos_ids, load_model, load_tokenizer
from tunery.models.loading.quantized import is_stored_in_4_bits
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.seq2seq import Seq2SeqNetwork
from tunery.run.job import Job
from tunery.run.learner.vision import probed_image
from tunery.run.pretrained.base import find_base
from tunery.storage.damage import in_parts
from tunery.storage.folder import Run
from tunery.storage.models import carried, copy_model, write_model
from tunery.storage.staging import staged, workspace

_PROBED_EXAMPLES = 3
_ADVICE = "The checkpoints are intact. Please report this, with the run's recipe.yaml."


@dataclass(frozen=True)
class Trained:
    """What the model in training does with the probe, and the precision that it can be held to."""

    logits: torch.Tensor
    stops: list[int]
    precision: str


def asks_bare(job: Job) -> bool:
    return job.recipe.bare_prompts and all(s.account.bare_prompts for s in job.stores["train"].values())


def probe_of(job: Job, served: bool = False) -> Probe:
    """A model that is `served` has to bring the run's system prompt itself."""
    store = next(iter(job.stores["train"].values()))
    sequences = [store[index].parts[-1] for index in range(min(len(store), _PROBED_EXAMPLES))]
    generates = issubclass(job.network, (CausalNetwork, Seq2SeqNetwork))
    chats = generates and not (asks_bare(job) or job.method.running_text)
    system = default_system(job.recipe.sources, job.recipe.system) if served and chats else None
    return Probe(sequences, job.tokenizer, job.recipe, chats, system, probed_image(job))


def rehearse(job: Job, executor: Executor, folder: Path) -> None:
    """Save all but the weights, load the tokenizer back, and check the free disk space."""
    probe, model = probe_of(job), executor.network.model
    with workspace(folder / "model") as hidden:
        stage = hidden / "rehearsal"
        try:
            write_model(model, job.tokenizer, stage, weights=False)
            executor.network.stock.config.save_pretrained(stage)  # as a merged model has it
        except Exception as error:
            if isinstance(error, OSError) or "os error" in str(error):
                raise
            raise ModelError(
                f"{job.recipe.model!s:.200} could be trained but not saved, so the run does not start. "
                f"Fix this in its files: {in_brief(error)}"
            ) from error
        saved = load_tokenizer(ModelRef(str(stage), None, job.recipe.trust_remote_code))
        if probe.prompts(saved) != probe.prompts(job.tokenizer):
            raise ModelError(
                f"Beside this model, the tokenizer loads as a {type(saved).__name__} that gives other ids, "
                "so the trained model would get wrong inputs. Copy the tokenizer's files into a copy of the "
                "model's folder, and train from that without --tokenizer."
            )
    _check_room(job, executor, folder)


def _check_room(job: Job, executor: Executor, folder: Path) -> None:
    recipe, everything = job.recipe, executor.network.stock.num_parameters()
    everything += sum(weight.numel() for weight in carried(executor.network.stock).weights.values())
    moments = executor.weights.count * (2 if recipe.optimizer == "adamw8bit" else 8)
    checkpoint = 4 * (executor.weights.count if recipe.lora else everything) + moments
    merged = everything * DTYPES[_precision(everything)].itemsize if recipe.lora else 0
    if isinstance(executor, ShardedExecutor):  # model/ is no link, and is checked from a copy on disk
        merged = 2 * (merged or 4 * everything)
    disk, saved = shutil.disk_usage(folder), len(list(folder.glob("checkpoints/step-*")))
    if not disk.total:  # a mounted bucket may not say
        return
    if disk.free < checkpoint + merged and saved < 1:
        raise StorageError(
            f"{folder} has {size(disk.free)} free, and a checkpoint and the model take about "
            f"{size(checkpoint + merged)}. Free some space, or give another --out."
        )
    most = (recipe.save.keep if isinstance(recipe.save.keep, int) else 2) + 1 + bool(recipe.eval.best)
    if disk.free < max(most - saved, 1) * checkpoint + merged:
        warn(
            f"{folder} has {size(disk.free)} free, and may have to hold {most} checkpoints of about "
            f"{size(checkpoint)} at once. Free some space, or lower --save.keep."
        )


def as_trained(job: Job, executor: Executor) -> Trained | None:
    """All processes call it. None on an XLA device, or where a quantized base is not what is saved."""
    network, sharded = executor.network, isinstance(executor, ShardedExecutor)
    device = network.device
    rounded = job.recipe.quantize and not (job.base and is_stored_in_4_bits(job.base))
    if rounded or device.fixed_shapes or not (sharded or executor.team.leads):
        return None
    with network.taking(PADDED), network.without_dropout(), executor.weights.as_in_a_pass():
        logits = probe_of(job).logits(network.model)
    # An accelerator's kernels round differently from the CPU's, on which the saved model is run.
    exact = "fp32" if device.kind == "cpu" else "fp16"
    precision = exact if device.precision == "fp32" else "mixed precision"
    return Trained(logits, eos_ids(network.stock), precision)


def publish(run: Run, step: int, job: Job, trained: Trained | None) -> None:
    """`model/` appears only once it has been loaded again, and does what the trained model did."""
    recipe, probe = job.recipe, probe_of(job)
    live = None if isinstance(recipe.model, str) else type(recipe.model)
    copied = live and not (job.base and job.base.revision)
    base = find_base(run, recipe) if copied else job.base  # it has moved if the run's folder has
    ref = locate(str(run.checkpoint(step)), None, recipe.trust_remote_code, base)
    precision = _precision((recipe.model if live else job.outline).num_parameters())
    as_saved = replace(job, config=with_dropout(job.config, recipe.dropout))
    source = Checkpoint(ref, as_saved, probe, precision, paged=in_parts(Path(ref.name)))
    with staged(run.path / "model") as stage, source.memory(run.path / "model"):
        # What is linked is the checkpoint itself. What is merged or put together has to be compared.
        expected = source.behaviour() if ref.base or (source.paged and not trained) else None
        if ref.base and expected:
            source.write(source.merged(expected), stage)
        else:
            copy_model(Path(ref.name), stage, job.outline)
        saved = ModelRef(str(stage), None, recipe.trust_remote_code)
        tokenizer = load_tokenizer(saved)

        def observe(kind: Any, **options: Any) -> Behaviour:
            return probe.observe(load_model(saved, kind, DTYPES[precision], **options), tokenizer)

        found = observe(job.network.auto_class, mapped=not source.paged) if expected or not live else None
        if found and expected:
            compare(found, expected, precision, "The saved model", _ADVICE)
        if live:  # its class may be the user's own
            found = observe(live, config=recipe.model.config_class.from_pretrained(stage))
        if found and trained:
            expected = Behaviour(trained.logits, probe.prompts(job.tokenizer), trained.stops)
            coarsest = trained.precision if precision == "fp32" else "mixed precision"
            compare(found, expected, coarsest, "The saved model", _ADVICE)


def _precision(parameters: int) -> str:
    # A 16-bit type rounds away much of a small update, so it is only for models too big for float32.
    return "fp32" if 5 * parameters < host.free_memory() else "bf16"


def hand_back(live: PreTrainedModel, adapted: PreTrainedModel, folder: Path) -> None:
    """Leave the caller's live model a plain one, with the weights that were published in `folder`."""
    if adapted is not live:
        adapted.unload()
    final = type(live).from_pretrained(folder, dtype=torch.float32).to(live.device)
    if (rows := len(final.get_input_embeddings().weight)) != len(live.get_input_embeddings().weight):
        live.resize_token_embeddings(rows, mean_resizing=False)  # it was not the one that trained
    live.load_state_dict({name: value.clone() for name, value in final.state_dict().items()}, assign=True)
    live.config.tie_word_embeddings = getattr(final.config, "tie_word_embeddings", False)
    live.tie_weights()
    live.requires_grad_().eval()
