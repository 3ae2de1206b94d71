"""A tokenizer as GGUF's metadata, and back as llama.cpp would understand it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from tunery.core.errors import ModelError
from tunery.data.chat.codec import Codec
from tunery.exports.checking import Probe

Templates = str | dict[str, str] | None

STOPS = ("eos", "eot", "eom")
"""A file holds at most three stop tokens."""

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# A file names one of llama.cpp's built-in ways to split text. Each is its patterns, in order, and whether
# a word that is in the vocabulary skips the merges.
_SPLITTERS = {
    "gpt-2": ([_GPT2], False),
    "smollm": ([r"\p{N}", _GPT2], False),
    "qwen2": ([_QWEN2], False),
    "llama-bpe": ([_LLAMA3], True),
    "smaug-bpe": ([_LLAMA3], False),
}


def describe_tokenizer(
    tokenizer: PreTrainedTokenizerBase, templates: Templates, probe: Probe
) -> dict[str, Any]:
    """The metadata under which llama.cpp gives the training's prompt ids. Raises if there is none."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _unmatched("it has no tokenizer.json")
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    if definition["model"]["type"] != "BPE":
        raise _unmatched(f"it is {definition['model']['type']}, not BPE")
    expected = probe.prompts(tokenizer)
    bos = [tokenizer.bos_token_id]
    common: dict[str, Any] = _tokens(definition) | {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "unknown_token_id": tokenizer.unk_token_id,
        "padding_token_id": tokenizer.pad_token_id,
        # llama.cpp adds it to chats too, where in training the template alone decided.
        "add_bos_token": Codec(tokenizer).before == bos == expected[0][:1],
        "add_eos_token": False,
    }
    for own, opening in _candidates(definition, common["tokens"]):
        metadata = {_PREFIX + key: value for key, value in (common | own).items() if value is not None}
        for name, template in _by_key(templates).items():
            metadata[name] = opening + template
        if probe.prompts(read_tokenizer(metadata), as_server=True) == expected:
            return metadata
    raise _unmatched("llama.cpp would give its prompts other ids than they had in training")


def fit_to_model(metadata: Mapping[str, Any], rows: int, stops: Sequence[int]) -> dict[str, Any]:
    """Add the model's stop ids, and a token for each spare row of its embeddings."""
    fitted = {**metadata, **{f"{_PREFIX}{name}_token_id": i for name, i in zip(STOPS, stops, strict=False)}}
    spare = range(len(metadata[_PREFIX + "tokens"]), rows)
    fillers: dict[str, list[Any]] = {
        "tokens": [f"[PAD{i}]" for i in spare],
        "token_type": [_UNUSED] * len(spare),
        "scores": [0.0] * len(spare),
    }
    return fitted | {
        _PREFIX + key: fitted[_PREFIX + key] + more
        for key, more in fillers.items()
        if _PREFIX + key in fitted
    }


def read_stops(metadata: Mapping[str, Any]) -> list[int]:
    return [metadata[key] for name in STOPS if (key := f"{_PREFIX}{name}_token_id") in metadata]


def read_tokenizer(metadata: Mapping[str, Any]) -> Any:
    """A tokenizer that follows llama.cpp's rules, from the metadata alone."""
    own = {key.removeprefix(_PREFIX): value for key, value in metadata.items()}
    tokens = own["tokens"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if own["model"] == "gpt2":
        patterns, whole_words = _SPLITTERS[own["pre"]]
        merges = [tuple(merge.split(" ")) for merge in own["merges"]]
        backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=whole_words))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
    else:
        merges = generate_merges(vocabulary, dict(zip(tokens, own["scores"], strict=True)))
        backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
        # llama.cpp's space comes after every special token, as well as at the start.
        space = [normalizers.Prepend("▁")] if own["add_space_prefix"] else []
        backend.normalizer = normalizers.Sequence([*space, normalizers.Replace(" ", "▁")])
    kinds = zip(tokens, own["token_type"], strict=True)
    backend.add_tokens(
        [AddedToken(token, normalized=False) for token, kind in kinds if _UNKNOWN <= kind <= _USER_DEFINED]
    )
    named = {
        f"{name}_token": tokens[own[key]] for name in ("bos", "eos") if (key := f"{name}_token_id") in own
    }
    if own["add_bos_token"]:
        backend.post_processor = processors.TemplateProcessing(
            single="bos $A", special_tokens=[{"id": "bos", "ids": [own["bos_token_id"]], "tokens": ["bos"]}]
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=metadata.get(_TEMPLATE), **named)


def _tokens(definition: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for token, index in definition["model"]["vocab"].items():
        is_byte = definition["model"]["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", token)
        found[index] = (token, _BYTE if is_byte else _NORMAL)
    for added in definition["added_tokens"]:
        special = _UNKNOWN if added["content"] == definition["model"]["unk_token"] else _CONTROL
        found[added["id"]] = (added["content"], special if added["special"] else _USER_DEFINED)
    rows = [found.get(index, (f"[PAD{index}]", _UNUSED)) for index in range(max(found) + 1)]
    return {"tokens": [token for token, _ in rows], "token_type": [kind for _, kind in rows]}


def _candidates(definition: dict[str, Any], tokens: list[str]) -> Iterator[tuple[dict[str, Any], str]]:
    """Metadata that may stand for the tokenizer, each with what its template must print first."""
    model, steps = definition["model"], _steps(definition["pre_tokenizer"])
    changes = {step["type"] for step in _steps(definition["normalizer"])}
    allowed = {"Prepend", "Replace"} if model["byte_fallback"] else {"NFC"}  # most text is NFC already
    if changes - allowed:
        raise _unmatched(f"it normalizes text ({', '.join(sorted(changes - allowed))})")
    if not model["byte_fallback"]:
        wanted = ([pattern for step in steps for pattern in _patterns(step)], model["ignore_merges"])
        name = next((name for name, splitter in _SPLITTERS.items() if splitter == wanted), None)
        if name is None:
            raise _unmatched(f"it splits text unlike any of llama.cpp's {', '.join(_SPLITTERS)}")
        yield {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in model["merges"]]}, ""
        return
    if any(step["type"] != "Metaspace" for step in steps):
        raise _unmatched("it splits text before its SentencePiece merges")
    # llama.cpp first joins the pair that makes the piece with the best score, so ranks serve as scores.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    # It has a space before every stretch of text or before none; transformers may have one before the first.
    for everywhere, opening in ((True, ""), (False, ""), (False, "{{ ' ' }}")):
        yield {"model": "llama", "scores": scores, "add_space_prefix": everywhere}, opening


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    return [
        step for inner in part.get("pretokenizers", part.get("normalizers", [])) for step in _steps(inner)
    ]


def _patterns(step: dict[str, Any]) -> list[str | None]:
    """The patterns by which a pre-tokenizer's step splits; None where it does anything else."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return [_GPT2] if splits else []
        case {"type": "Digits", "individual_digits": True}:
            return [r"\p{N}"]
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}:
            return [pattern]
    return [None]


def _by_key(templates: Templates) -> dict[str, str]:
    named = templates or {}
    named = named if isinstance(named, dict) else {"default": named}
    return {_TEMPLATE + ("" if name == "default" else f".{name}"): text for name, text in named.items()}


def _unmatched(reason: str) -> ModelError:
    return ModelError(f"format: GGUF cannot hold this tokenizer: {reason}. Export with --format hf instead.")
