"""The rest of a config's translation: what depends on the model, the data or the launcher."""

from transformers import AutoModelForCausalLM, PreTrainedModel

from tunery.compat import streaming
from tunery.compat.configs import layers
from tunery.compat.configs.config import Wanted
from tunery.compat.configs.templates import template_keys
from tunery.compat.inferring import batch_size, finish, usual_targets
from tunery.compat.rules import Keys, refusal
from tunery.compat.scripts import Inputs, built_in_balancing
from tunery.compat.translation import drafted
from tunery.core.console import silenced
from tunery.core.errors import SettingError
from tunery.data.readers import open_source
from tunery.data.rows import Row
from tunery.data.schema.formatting import Format
from tunery.models.loading.pretrained import outline_of
from tunery.run.job import new_job
from tunery.settings.data import Source, as_sources, by_name
from tunery.settings.loading import make_settings


def settle_config(wanted: Wanted) -> Keys:
    """The whole recipe, which is printed with the config's notices."""
    config, keys = wanted.config, wanted.keys
    with silenced():  # the run says all this again
        _sources(wanted)
        if streaming.is_on(config):
            keys |= streaming.first_limits(config, keys, drafted(config, keys))
        inputs = Inputs(drafted(config, keys))
        keys |= _tokenizer(wanted, inputs) | _layers(wanted, inputs)
        keys |= wanted.images if _sees(inputs) else {}
        keys |= _held_out(wanted)
        method, scoring = (draft := drafted(config, keys)).method, draft.eval
        if not (scoring.data or scoring.holdout):
            keys.pop("eval.every", None)
        if "eval.best" in keys and len(scoring.data) > 1 and "/" not in keys["eval.best"]:
            keys["eval.best"] = f"{next(iter(scoring.data))}/{keys['eval.best']}"
            config.notices.append(f"Of several evaluation sets, the first decides: {keys['eval.best']}.")
        if method in ("sft", "text") and "balancing_loss" not in keys:
            keys |= built_in_balancing(config, inputs)
        if "batch_size" not in config.ours:
            packed = config.on("packing")
            keys["batch_size"] = batch_size(
                config, keys, packed and method == "sft", not packed and method == "text"
            )
        most = wanted.longest_warmup
        if most and keys["warmup"] * new_job(drafted(config, keys)).steps > most:
            keys["warmup"] = most
    return finish(config, keys, f"config as a recipe, with the defaults of {wanted.tool}")


def _sources(wanted: Wanted) -> None:
    config, keys = wanted.config, wanted.keys
    if "data" in config.ours:
        keys["data"] = [_swapped(dict(source), wanted) for source in as_sources(config.ours.pop("data"))]
        if not any("format" in source for source in keys["data"]):
            keys.pop("bare_prompts", None)
    if "eval.data" in config.ours:
        keys["eval.data"] = []
    for source, share in wanted.shares:
        if "data.path" in config.ours and any(source is each for each in keys["data"]):
            source["path"] = config.ours["data.path"]
        if "data.limit" not in config.ours and any(
            source is each for each in keys["data"] + keys["eval.data"]
        ):
            rows = sum(1 for _ in open_source(make_settings(Source, source)).rows())
            source["limit"] = max(1, round(rows * share))
    keys["eval.data"] = by_name(keys["eval.data"]) if keys["eval.data"] else {}


def _swapped(source: Keys, wanted: Wanted) -> Keys:
    """Rows from --data are read as one of the config's data sets is, if they have its columns."""
    source = {key: value for key, value in source.items() if value is not None}
    theirs, ours = wanted.keys["data"], wanted.config.ours
    if wanted.config.given.get("max_samples"):
        source = {"limit": wanted.config.count("max_samples")} | source
    if any(key.removeprefix("data.").startswith(("columns", "format")) for key in (*ours, *source)):
        return source
    given = {key[5:]: value for key, value in ours.items() if key.startswith("data.")}
    row = next(iter(open_source(make_settings(Source, source | given)).rows()), None)
    for reading in (
        {key: each[key] for key in ("format", "columns", "system") if key in each} for each in theirs
    ):
        if reading and isinstance(row, Row) and _fits(make_settings(Source, source | reading), row):
            return source | reading
    wanted.config.notices.append(
        "--data has other columns than the config's data, so their roles are detected."
    )
    return source


def _fits(source: Source, row: Row) -> bool:
    named = map(str, (source.columns or {}).values())
    return bool(Format(source).sample([row])) and all(column in row.fields for column in named)


def _tokenizer(wanted: Wanted, inputs: Inputs) -> Keys:
    for key, token in wanted.tokens.items():
        if getattr(inputs.tokenizer, key.rpartition(".")[2]) != token:
            raise SettingError(refusal(f"{key} {token}", "Give a --tokenizer that has it in that role."))
    if "template" in wanted.config.ours:
        return {}
    return template_keys(wanted, inputs.tokenizer, [*inputs.draft.new_tokens, inputs.draft.eos_token or ""])


def _layers(wanted: Wanted, inputs: Inputs) -> Keys:
    def outline() -> PreTrainedModel:
        return outline_of(AutoModelForCausalLM, inputs.config, inputs.draft.trust_remote_code)

    spared = wanted.language_only and _sees(inputs)
    if wanted.trains:
        return {"freeze": layers.frozen(outline(), wanted.trains)}
    if spared and not inputs.draft.lora and inputs.draft.method != "reward":
        return {"freeze": layers.beside_language(outline())}
    if not (lora := wanted.keys.get("lora")) or not inputs.draft.lora:
        return {}
    if wanted.embeddings:  # a reward model has no head for tokens
        lora = lora | {"train": layers.embeddings(outline())[: 1 if inputs.draft.method == "reward" else 2]}
    if "lora.targets" in wanted.config.ours:
        return {"lora": lora}
    if wanted.targets:
        targets: list[str] | None = layers.matching(outline(), wanted.targets)
    elif not wanted.all_linear:
        targets = lora["targets"] if "targets" in lora else usual_targets(inputs.config)
    elif lora.get("targets") or spared or _has_experts(inputs):  # a recipe's default adapts more
        targets = list(dict.fromkeys(layers.linear(outline()) + (lora.get("targets") or [])))
    else:
        targets = None
    return {"lora": lora | {"targets": targets}}


def _sees(inputs: Inputs) -> bool:
    return getattr(inputs.config, "vision_config", None) is not None


def _has_experts(inputs: Inputs) -> bool:
    return bool(getattr(inputs.config.get_text_config(), "num_experts_per_tok", None))


def _held_out(wanted: Wanted) -> Keys:
    config, keys, amount = wanted.config, wanted.keys, wanted.held_out
    if config.ours.keys() & {"eval.data", "eval.holdout"} or not amount:
        return {"eval.holdout": 0} if keys["method"] == "text" else {}
    if amount >= 1:
        examples = sum(map(len, new_job(drafted(config, keys)).stores["train"].values()))
        if amount >= examples:
            raise SettingError(
                f"The config holds out {amount} examples of {examples}. Give --eval.holdout 0.1."
            )
        amount /= examples
    return {"eval.holdout": amount}
