"""From a recipe to `Resolved`: the model pinned, the tokenizer prepared and open settings filled in."""

import copy
import datetime
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from tunery.core.console import notice, silenced, warn
from tunery.core.errors import SettingError
from tunery.core.imports import is_reference
from tunery.core.types import Tokenizer
from tunery.data.chat.tokenizer import prepare_tokenizer
from tunery.data.images.finding import TEMPLATE_FILE, tokenizer_of, with_template_for_images
from tunery.data.readers import open_source
from tunery.methods.choosing import choose_method
from tunery.methods.method import Resolved, find_method
from tunery.methods.rewards.models import ModelReward
from tunery.methods.rewards.rewards import Rewards
from tunery.models.loading.locating import ModelRef, locate
from tunery.models.loading.pretrained import load_config, load_tokenizer, position_limit, processor_files
from tunery.models.loading.quantized import BNB4, quantization_of, stays_in_4_bits
from tunery.run.pretrained.adapter import with_adapter
from tunery.run.pretrained.base import find_base, find_model
from tunery.run.pretrained.lineage import inherited, trace
from tunery.settings.data import Source
from tunery.settings.loading import LIVE
from tunery.settings.model import ModelSource
from tunery.settings.recipe import Recipe
from tunery.storage.folder import Run, is_run

R = TypeVar("R", bound=Resolved)


def resolve(recipe: Recipe, evaluation: bool = False) -> Resolved:
    """With `evaluation`, the recipe's `data` is to be evaluated on."""
    asked = recipe
    rows = [open_source(source, evaluation=evaluation) for source in recipe.sources]
    eval_rows = {name: open_source(source, evaluation=True) for name, source in recipe.eval_sources.items()}
    base = None
    if isinstance(recipe.model, str):
        base = find_model(recipe.model, recipe.revision, recipe.trust_remote_code)
        recipe = recipe.changed(model=base.name, revision=base.revision)
    elif not isinstance(getattr(recipe.model, "config", None), PreTrainedConfig):
        raise SettingError(f"model: {recipe.model!r:.60} is not a hub id, a folder or a transformers model.")
    elif hasattr(recipe.model, "peft_config") and not evaluation:
        raise SettingError(
            "model: this live model has an adapter. Give the model without it and the `lora` setting, "
            "or to continue from a trained adapter, its folder or model.merge_and_unload()."
        )
    elif not (evaluation or recipe.lora or any(p.requires_grad for p in recipe.model.parameters())):
        raise SettingError(
            "model: all of this live model's parameters are frozen. Call model.requires_grad_()."
        )
    config = load_config(base) if base else copy.deepcopy(recipe.model.config)
    if recipe.method is None:
        rewarded = bool(recipe.rewards) or recipe.has_episodes
        chosen, reason = choose_method(rows, config, rewarded, evaluation, bool(recipe.teacher))
        notice(f"Method: {chosen}, as {reason}. For another, give --method.")
        recipe = recipe.changed(method=chosen)
    lineage = trace(recipe.model)
    recipe, sources = recipe.changed(**inherited(recipe, lineage)), [*rows, *eval_rows.values()]
    for opened in sources:
        opened.source = opened.source.with_defaults(recipe)
    tokenizer = find_tokenizer(recipe, base)
    if base and recipe.tokenizer and not getattr(tokenizer, "processor_files", None) and config.sub_configs:
        tokenizer = copy.copy(tokenizer)
        tokenizer.processor_files = processor_files(base.frozen)
    if base and config.sub_configs and not recipe.tokenizer:
        tokenizer = with_template_for_images(tokenizer, base.file(TEMPLATE_FILE), sources)
    tokenizer = prepare_tokenizer(tokenizer, recipe)
    resolved = _completed(anchored(recipe), base, config, tokenizer)
    resolved = within_positions(resolved, bool(recipe.max_length))
    job = with_adapter(replace(resolved, rows=rows, eval_rows=eval_rows, asked=asked, lineage=lineage))
    if asked.lr is None and job.recipe.lora != resolved.recipe.lora:
        with silenced():  # the default follows LoRA's scale, which is a continued adapter's own
            job = job.with_settings(lr=job.method.resolve(job.with_settings(lr=None)).recipe.lr)
    return job


def resolve_again(run: Run, recipe: Recipe) -> Resolved:
    """An existing run, from its own copies. A key that the command has cleared takes its default again."""
    base, trust = find_base(run, recipe), recipe.trust_remote_code
    latest = locate(str(run.checkpoint("last")), None, trust, base) if run.checkpoints else base
    own = latest if run.checkpoints else ModelRef(str(run.path / "tokenizer"), None, trust)
    return _completed(recipe, base, load_config(latest), load_tokenizer(own))


def _completed(
    recipe: Recipe, base: ModelRef | None, config: PreTrainedConfig, tokenizer: Tokenizer
) -> Resolved:
    method = find_method(str(recipe.method))
    if recipe.loss and "loss" not in method.reads:
        raise SettingError(
            f"loss: {recipe.method} has a loss of its own, and cannot take yours. "
            "Leave it out, or give --method sft, text or mlm."
        )
    network = method.network(config)
    job = Resolved(
        method=method, recipe=recipe, base=base, config=config, tokenizer=tokenizer, network=network
    )
    job = method.resolve(job).with_defaults(
        date=today(), max_length=4096, schedule="cosine", epochs=None if recipe.steps else 1
    )
    if (lora := job.recipe.lora) and lora.alpha is None:
        job = job.with_settings(lora=lora.changed(alpha=2.0 * lora.rank))
    return with_rewards(job)


def with_rewards(job: R) -> R:
    if not (recipe := job.recipe).rewards:
        return job
    models = partial(ModelReward, trust_remote_code=recipe.trust_remote_code, settings=recipe)
    rewards = Rewards(recipe.rewards, recipe.eval.answer_pattern, models, bool(recipe.environment))
    return replace(job, rewards=rewards)


def today() -> str:
    return datetime.date.today().isoformat()


def within_positions(job: R, asked: bool) -> R:
    """`max_length` is capped by the model's limit, with a warning if it was `asked` for."""
    limit, length = position_limit(job.config, job.tokenizer), job.recipe.max_length or 0
    if not limit or length <= limit:
        return job
    if asked:
        warn(f"max_length is {length}, but the model has {limit} positions. Using {limit}.")
    return job.with_settings(max_length=limit)


def find_tokenizer(recipe: ModelSource, base: ModelRef | None) -> Tokenizer:
    name = recipe.tokenizer
    if name is None and base:
        return load_tokenizer(base)
    if name is None and not (name := recipe.model.name_or_path):
        raise SettingError(
            "tokenizer: this live model was not loaded from anywhere, so give its tokenizer too."
        )
    if isinstance(name, str):
        folder = Path(name).expanduser()
        only_files = folder.is_dir() and not is_run(folder)
        trust = recipe.trust_remote_code
        return load_tokenizer(
            ModelRef(str(folder), None, trust) if only_files else find_model(name, None, trust)
        )
    tokenizer = tokenizer_of(name) if hasattr(name, "image_processor") else getattr(name, "tokenizer", name)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise SettingError(f"tokenizer: {name!r:.60} is not a hub id, a folder or a transformers tokenizer.")
    return tokenizer


def anchored(value: Any, key: str = "") -> Any:
    """Settings whose paths do not depend on the working directory."""
    if hasattr(value, "model_copy"):
        skipped = {"path"} if isinstance(value, Source) and not isinstance(value.path, str) else set()
        return value.model_copy(
            update={name: anchored(item, name) for name, item in value if name not in skipped}
        )
    if isinstance(value, list):
        return [anchored(item, key) for item in value]
    if isinstance(value, dict) and key == "data":
        return {name: anchored(item) for name, item in value.items()}
    if isinstance(value, str) and not value.startswith(LIVE):
        file, name = value.rsplit(":", 1) if is_reference(value) else (value, None)
        if (name or key in ("path", "template", "tokenizer", "teacher")) and Path(file).expanduser().exists():
            return str(Path(file).expanduser().absolute()) + (f":{name}" if name else "")
    return value


def with_stored_quantization(job: Resolved) -> Resolved:
    """Refuse what cannot train, and say what becomes of the weights. 4 bits make the run QLoRA."""
    recipe = job.recipe
    if job.base is None:
        if getattr(job.config, "quantization_config", None):
            raise SettingError(
                "model: this live model is quantized, so it could not take the trained weights back. "
                "Give its name or folder instead, and for QLoRA add lora=True, quantize='4bit'."
            )
        return job
    if recipe.from_scratch or not (stored := quantization_of(job.base)):
        return job
    if stored.kind == BNB4 and not recipe.lora:
        raise SettingError(
            f"model: {job.base.name} is stored in 4 bits, which train only under an adapter (QLoRA). "
            f"Add --lora, or for full fine-tuning, give the model that it was made from."
        )
    if stays_in_4_bits(job.base.frozen):
        notice("The model is stored in 4 bits, so this is QLoRA. model/ will be merged and unquantized.")
        return job.with_settings(quantize="4bit")
    notice(f"The model is stored in {stored.kind}. It is dequantized to train, and saved unquantized.")
    return job
