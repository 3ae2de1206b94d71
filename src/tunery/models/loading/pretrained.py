"""Loading configs, tokenizers and models."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.pytorch_utils import Conv1D

from tunery.core.console import warn
from tunery.core.errors import ModelError
from tunery.core.imports import require
from tunery.core.types import PreTrainedModel, Tokenizer
from tunery.devices.device import Device
from tunery.models.loading import quantized
from tunery.models.loading.locating import ModelRef, explained
from tunery.models.loading.tensors import Stored, stored_tensors, unloaded_weights
from tunery.models.loading.vocabulary import grow_vocabulary
from tunery.storage.damage import STATE, WEIGHTS
from tunery.storage.models import HEAD_CONFIG, PROCESSOR_FILES, Carried
from tunery.storage.parts import read_parts
from tunery.storage.weights import has_parts, use_conversions


def load_config(ref: ModelRef) -> PreTrainedConfig:
    """Of the model as it is trained and saved, so without a `quantization_config`."""
    config = _stored_config(ref)
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None) if ref.text_only else None
    if causal and causal.config_class is type(text := config.get_text_config()):
        text.name_or_path = config.name_or_path
        return text
    return config


def _stored_config(ref: ModelRef) -> PreTrainedConfig:
    with explained(ref.name):
        if not ref.base:
            config = AutoConfig.from_pretrained(ref.source, **ref.options)
            return _as_language_model(quantized.without_quantization(config))
        config = load_config(ref.base)
        if file := ref.file(HEAD_CONFIG):
            head = json.loads(file.read_bytes())
            config.id2label = dict(enumerate(head["labels"]))
            config.label2id = {name: index for index, name in config.id2label.items()}
            config.problem_type = head["problem_type"]
            config.architectures = ["AutoModelForSequenceClassification"]
            config.get_text_config().pad_token_id = head["pad_token_id"]
        return config


def _as_language_model(config: PreTrainedConfig) -> PreTrainedConfig:
    """`transformers` lists some multimodal models, such as Gemma 3, as causal ones, and others not."""
    kind = type(config)
    if hasattr(config, "vision_config") and not config.is_encoder_decoder:
        multimodal = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if kind in multimodal and kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            transformers.AutoModelForCausalLM.register(kind, multimodal[kind], exist_ok=True)
    return config


def published_class(auto_class: Any, config: PreTrainedConfig) -> Any:
    """Of some multimodal models, such as Qwen3.5, the causal class builds only the language model."""
    if auto_class is transformers.AutoModelForCausalLM and config.sub_configs:
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
        if whole and causal not in (None, whole) and causal.__name__ not in (config.architectures or ()):
            return transformers.AutoModelForImageTextToText
    return auto_class


def outline_of(auto_class: Any, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """The model's layers and shapes, without weights."""
    with explained(config.name_or_path), torch.device("meta"):
        kind = published_class(auto_class, config)
        return kind.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def load_tokenizer(ref: ModelRef) -> Any:
    """A multimodal model's processor rides along as `processor_files`, to be saved with the tokenizer."""
    with explained(ref.name):
        if ref.base and not ref.file("tokenizer_config.json"):
            return load_tokenizer(ref.base)
        # The config can overrule the class that the files name, and does so beside the merged model.
        foreign = ref.base and not Path(ref.name, STATE).is_dir()
        beside = {"config": load_config(ref)} if foreign else {}
        tokenizer = AutoTokenizer.from_pretrained(ref.source, **ref.options, **beside)
        files = processor_files(ref)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # made up from the config alone
        raise ModelError(f"{ref.name} has no tokenizer files. Name a tokenizer with --tokenizer.")
    tokenizer.processor_files = files
    return tokenizer


def processor_files(ref: ModelRef) -> dict[str, bytes]:
    return {name: path.read_bytes() for name in PROCESSOR_FILES if (path := ref.file(name))}


_NO_NEW_HEAD = re.compile(r"\.\d+\.|embed|^lm_head\.weight$")


def load_model(
    ref: ModelRef,
    auto_class: Any,
    dtype: torch.dtype | str = torch.float32,
    four_bit: Device | None = None,
    mapped: bool = True,
    **options: Any,
) -> PreTrainedModel:
    """A plain model: an adapter is merged into its base, and quantized weights are dequantized.

    With `four_bit`, its linear layers are held in 4 bits on that device. `options` go to `from_pretrained`.
    Unless `mapped`, its files are read a tensor at a time.
    """
    ref.check()
    stored_as = quantized.quantization_of(ref)
    options["config"] = config = copy.deepcopy(options.get("config") or load_config(ref))
    if ref.base:
        from tunery.models.loading.lora import merge_adapter  # peft takes a second to import

        if ref.file(HEAD_CONFIG):
            options = {"ignore_mismatched_sizes": True, **options}
        if quantized.is_stored_in_4_bits(ref):
            four_bit = None  # model/ is merged without rounding, and must be the model that was trained
        model = load_model(ref.base, auto_class, dtype, four_bit, mapped, **options)
        fit_vocabulary(model, load_tokenizer(ref))
        with explained(ref.name):
            return merge_adapter(model, ref)
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA has no soft cap
    kind = published_class(auto_class, config)
    # Hub kernels are remote code, and transformers would fetch them unasked.
    given: dict[str, Any] = options | {"dtype": dtype, "use_kernels": False, "output_loading_info": True}
    if four_bit:
        given |= _in_4_bits(four_bit, config)
    with explained(ref.name):
        stored = _plain_tensors(ref, kind, config, stored_as) if stored_as else None
        if stored_as and four_bit and quantized.stays_in_4_bits(ref):
            compute = given.pop("quantization_config").to_dict()["bnb_4bit_compute_dtype"]
            config.quantization_config = stored_as.settings | {"bnb_4bit_compute_dtype": compute}
        if stored is not None and not getattr(config, "quantization_config", None):
            model, found = _from_tensors(ref, kind, stored, given)
        elif has_parts(Path(ref.name)):
            parts = read_parts(Path(ref.name, WEIGHTS))
            model, found = _from_tensors(ref, kind, stored := dict(parts.tensors), given)
            use_conversions(model, parts.conversions)
        elif not mapped and (in_files := stored_tensors(ref)):
            model, found = _from_tensors(ref, kind, in_files, given)
        else:
            model, found = kind.from_pretrained(ref.source, **ref.options, **given)
        _check_loaded(ref, found, bool(stored_as))
        # Under another head, the rest of the files is no part of the model.
        same = type(model).__name__ in (config.architectures or ())
        rest = unloaded_weights(model, stored or stored_tensors(ref)) if same else {}
        model.carried = Carried(rest, processor_files(ref) if config.sub_configs else {})
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # Once evaluated on a CPU, bitsandbytes would repack the layer for a kernel that has no gradient.
            layer.support_avx512bf16_for_cpu = False
            if stored_as:  # or its backward pass would round the weights otherwise than its forward pass
                layer.weight.quant_state.dtype = layer.compute_dtype
    return (model, found) if options.get("output_loading_info") else model


def _in_4_bits(device: Device, config: PreTrainedConfig) -> dict[str, Any]:
    require("bitsandbytes", "bitsandbytes")
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=device.dtype
    )
    if hasattr(config.get_text_config(), "altup_coef_clip"):  # Gemma 3n clamps these tiny layers as it trains
        nf4.llm_int8_skip_modules = ["lm_head", "prediction_coefs", "correction_coefs"]
    return {"device_map": {"": device.torch}, "quantization_config": nf4}


def _plain_tensors(
    ref: ModelRef, kind: Any, config: PreTrainedConfig, stored_as: quantized.Quantization
) -> Stored:
    layers = outline_of(kind, config, ref.trust_remote_code).named_modules()
    transposed = [f"{name}.weight" for name, layer in layers if isinstance(layer, Conv1D)]
    return quantized.dequantized(ref, stored_as, transposed)


def _from_tensors(ref: ModelRef, kind: Any, stored: Stored, options: dict[str, Any]) -> Any:
    """As `from_pretrained` on the model's folder, had that held `stored`."""
    empty = outline_of(kind, options["config"], ref.trust_remote_code)
    options = options | {"config": empty.config, "generation_config": _generation_config(ref)}
    model, found = type(empty).from_pretrained(None, state_dict=stored, **options)
    model.name_or_path = model.config.name_or_path = ref.source
    return model, found


def _generation_config(ref: ModelRef) -> GenerationConfig:
    if file := ref.file("generation_config.json"):
        return GenerationConfig.from_dict(json.loads(file.read_bytes()))
    return GenerationConfig.from_pretrained(
        ref.source, "config.json", revision=ref.revision, _from_model_config=True
    )


def _check_loaded(ref: ModelRef, found: dict[str, Any], is_quantized: bool) -> None:
    scales = sorted(filter(quantized.SCALES.search, found["unexpected_keys"]))
    if scales and not is_quantized:
        raise ModelError(
            f"{ref.name} holds quantized weights, such as {scales[0]}, but its config.json has no "
            f"quantization_config that says how to read them. {quantized.ORIGINAL}."
        )
    # A new head is expected. Any other weight that `transformers` initializes silently ruins the model.
    if lacking := sorted(key for key in found["missing_keys"] if _NO_NEW_HEAD.search(key)):
        if is_quantized:
            raise ModelError(
                f"{ref.name} was quantized with other layers than its config.json describes, and lacks "
                f"{lacking[0]}. {quantized.ORIGINAL}."
            )
        warn(
            f"{ref.name} lacks {len(lacking)} of the weights that its config.json describes, such as "
            f"{lacking[0]}. They are randomly initialized. Check that the files are complete and match."
        )


def fit_vocabulary(model: PreTrainedModel, tokenizer: Tokenizer) -> None:
    """Give added tokens their rows, starting from the mean of the others."""
    if len(tokenizer) > model.get_input_embeddings().weight.shape[0]:
        grow_vocabulary(model, len(tokenizer))


def position_limit(config: PreTrainedConfig, tokenizer: Tokenizer) -> int | None:
    """The longest sequence that the model takes, if it has a limit."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit and 0 < limit - tokenizer.model_max_length <= 2:  # RoBERTa counts two reserved positions
        return tokenizer.model_max_length
    return limit if limit and limit > 0 else None


def eos_ids(model: PreTrainedModel) -> list[int]:
    stops = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return [] if stops is None else [stops] if isinstance(stops, int) else list(stops)
