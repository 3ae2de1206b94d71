"""Finished runs, each trained once and shared. Tests must leave them as they are."""

import functools
import json

import pytest
import torch
import transformers
from tiny_models import DECODER, TEMPLATE, WORDS, chat_rows, make_tokenizer, write_jsonl
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

import tunery

LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CORPUS = [" ".join(WORDS), "system user assistant Say", "It's 12345.6,\n\n  I'LL say:\n\n 12345"] * 2
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"]


def learn(pre_tokenizer, size, **options):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def byte_level():
    """Its merges cross words and digits, so that each way of splitting gives other ids."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    unsplit = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return learn(unsplit, 330, special_tokens=SPECIAL, initial_alphabet=alphabet)


def qwen_tokenizer():
    tokenizer = transformers.Qwen2Tokenizer(*byte_level(), eos_token="<|im_end|>", chat_template=TEMPLATE)
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def split_tokenizer(*steps, ignore_merges=False):
    backend = Tokenizer(models.BPE(*byte_level(), ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    backend.decoder = make_tokenizer().backend_tokenizer.decoder
    backend.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def llama3_tokenizer():
    tokenizer = split_tokenizer(
        pre_tokenizers.Split(Regex(LLAMA3_SPLIT), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ignore_merges=True,
    )
    tokenizer.add_bos_token = True
    tokenizer.chat_template = "{{ bos_token }}" + TEMPLATE
    return tokenizer


def sentencepiece_tokenizer(opening="{{ bos_token }}", legacy=False):
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    template = opening + (
        "{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    vocabulary, merges = learn(pre_tokenizers.Metaspace(), 350, special_tokens=reserved)
    tokenizer = transformers.LlamaTokenizer(
        vocabulary, merges, legacy=legacy, add_bos_token=True, chat_template=template
    )
    tokenizer.init_kwargs["legacy"] = legacy  # or transformers would not save it
    return tokenizer


ROPE = {"rope_theta": 100.0, "factor": 4.0}
SHORT = {"original_max_position_embeddings": 64}
LLAMA3_ROPE = {**ROPE, **SHORT, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
BASES = {
    "llama": ("llama", make_tokenizer, {"tie_word_embeddings": True}),
    "llama3": ("llama", llama3_tokenizer, {"rope_parameters": LLAMA3_ROPE}),
    "smollm": (
        "llama",
        lambda: split_tokenizer(pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)),
        {"attention_bias": True, "mlp_bias": True, "intermediate_size": 48},
    ),
    "llama2": ("llama", sentencepiece_tokenizer, {"rope_parameters": {**ROPE, "rope_type": "linear"}}),
    "llama2-legacy": ("llama", lambda: sentencepiece_tokenizer(legacy=True), {}),
    "llama2-no-bos": ("llama", lambda: sentencepiece_tokenizer(opening=""), {}),
    "qwen2": ("qwen2", qwen_tokenizer, {"vocab_size": 352, "tie_word_embeddings": True}),
    "qwen3": (
        "qwen3",
        qwen_tokenizer,
        {"head_dim": 16, "rope_parameters": {**ROPE, **SHORT, "rope_type": "yarn"}},
    ),
    "odd-split": (
        "llama",
        lambda: split_tokenizer(pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel(False)),
        {},
    ),
    "dynamic-rope": ("llama", make_tokenizer, {"rope_parameters": {**ROPE, "rope_type": "dynamic"}}),
}


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """`base("qwen2")` is the folder of a random model with that family's kind of tokenizer."""

    @functools.cache
    def folder(name):
        family, make, settings = BASES[name]
        tokenizer, path = make(), tmp_path_factory.mktemp(name)
        ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
        config = transformers.AutoConfig.for_model(family, **DECODER | ids | settings)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases start at 0 and norms at 1, which would hide their loss
                parameter.data += torch.randn_like(parameter) / 5
        model.save_pretrained(path)
        tokenizer.save_pretrained(path)
        return path

    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """`trained(model, **settings)` is a run on `chat_rows(2)`."""
    runs = {}

    def run(model, **settings):
        key = repr((model, settings))
        if key not in runs:
            folder = tmp_path_factory.mktemp("run")
            data = write_jsonl(folder / "rows.jsonl", chat_rows(2))
            usual = {
                "data": data,
                "steps": 2,
                "batch_size": 2,
                "lr": 1e-2,
                "device": "cpu",
                "precision": "fp32",
            }
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("TUNERY_CACHE", str(folder / "cache"))
                runs[key] = tunery.train(model=model, out=folder / "run", **usual | settings)
        return runs[key]

    return run


@pytest.fixture(scope="session")
def lora_run(trained, base):
    return trained(base("llama"), lora={"rank": 4})


@pytest.fixture(scope="session")
def new_end(tmp_path_factory):
    """Settings that teach "Say one" the answer "cat", ended by a token that the base does not have."""
    folder = tmp_path_factory.mktemp("new-end")
    (folder / "chat.jinja").write_text(TEMPLATE.replace("<|im_end|>", "<|done|>"))
    return {
        "data": write_jsonl(folder / "rows.jsonl", [{"prompt": "Say one", "completion": "cat"}]),
        "eos_token": "<|done|>",
        "template": folder / "chat.jinja",
        "steps": 30,
        "lr": 1e-2,
        "schedule": "constant",
    }
