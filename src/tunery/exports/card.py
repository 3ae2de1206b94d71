"""The model card: what an export is, how it was trained, how it did and how to use it."""

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from typing import Any

import yaml
from huggingface_hub import ModelCardData
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

from tunery.core.console import printable
from tunery.core.types import Event, Lineage
from tunery.models.loading.pretrained import published_class

_LOCAL = ("out", "callbacks", "trackers", "log_model", "save", "memory")
_PROSE = ("system", "template_args", "answer_pattern", "new_tokens", "eos_token")  # may open with a slash
_TASKS = {
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForImageTextToText": "image-text-to-text",
    "AutoModelForMaskedLM": "fill-mask",
    "AutoModelForSequenceClassification": "text-classification",
}
_IN_PEFT = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForSequenceClassification")


def loader_name(auto_class: type, config: PreTrainedConfig) -> str:
    """The class that loads the model without tunery, which teaches the causal one more multimodal models."""
    taught = (
        auto_class.__name__ == "AutoModelForCausalLM"
        and config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        and config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )
    return "AutoModelForImageTextToText" if taught else published_class(auto_class, config).__name__


@dataclass(frozen=True)
class Card:
    name: str
    """The repository, or the folder or file, that the export is loaded from."""
    format: str
    auto_class: str
    labels: Mapping[int, str]
    chats: bool
    base: str | None
    """The hub id of the model that training started from, if it has one."""
    settings: Mapping[str, Any]
    step: int
    events: Sequence[Event]
    lineage: Lineage | None = None
    continues: str | None = None
    """If the run went on with an adapter, the name of that adapter's base."""
    images: bool = False

    def render(self, verified: str, stops: Sequence[int]) -> str:
        library = {"hf": "transformers", "adapter": "peft", "gguf": "gguf"}[self.format]
        relation = "adapter" if self.format == "adapter" else "finetune"
        what = "A LoRA adapter for" if self.format == "adapter" else "A fine-tune of"
        base = self.base
        if self.settings.get("from_scratch"):
            what, base = "New weights for the architecture and tokenizer of", None
        lineage = None if self.settings.get("from_scratch") else self.lineage
        if lineage and not base:  # even an adapter is then not one for the hub's model itself
            base = lineage["origin"] if lineage["on_hub"] and not lineage["from_scratch"] else None
            relation = "finetune"
        front = ModelCardData(
            base_model=base,
            base_model_relation=relation if base else None,
            library_name=library,
            pipeline_tag="image-text-to-text" if self.images else _TASKS.get(self.auto_class),
            tags=["tunery", self.settings["method"], *(["lora"] if self.settings.get("lora") else [])],
        )
        settings = _public({key: value for key, value in self.settings.items() if key not in _LOCAL})
        start = "the model of an earlier run" if lineage else _text(settings["model"])
        if self.continues:
            source = "an earlier run" if lineage else start
            start = f"{_text(self.base or self.continues)} that continues the adapter of {source}"
        parts = [
            f"---\n{front.to_yaml()}\n---",
            f"# {_text(self.name)}",
            f"{what} {start}, trained with tunery ({settings['method']}) for "
            f"{_steps(self.step)}. The licences of that model and of the training data apply.",
            *(_stages(lineage) if lineage else ()),
            "## How to use it",
            self._usage(stops),
            "## Results",
            self._results(),
            f"Loaded again and compared with the checkpoint, it gave {verified}.",
            "## Settings",
            "Those that are not listed had their defaults.",
            _fenced(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), "yaml"),
        ]
        return "\n\n".join(parts) + "\n"

    def _usage(self, stops: Sequence[int]) -> str:
        if self.format == "gguf":
            return "Give the GGUF file to `llama-server -m`, or the Modelfile to `ollama create NAME -f`."
        if self.images:
            return self._usage_with_images(stops)
        lines = self._loading()
        if self.chats:
            if self.settings.get("system") or self.settings.get("template_args"):
                lines.append("# The template defaults to the system prompt and arguments of the training.")
            lines += [
                "messages = [{'role': 'user', 'content': 'Hello'}]",
                "inputs = tokenizer.apply_chat_template(",
                "    messages, add_generation_prompt=True, return_tensors='pt'\n)",
            ]
        else:
            lines.append("inputs = tokenizer('Hello', return_tensors='pt')")
        if self.auto_class.endswith(("CausalLM", "Seq2SeqLM", "ImageTextToText")):
            # PEFT takes the generation config from the base.
            until = f", eos_token_id={list(stops)}" if self.format == "adapter" and stops else ""
            lines.append(f"print(tokenizer.decode(model.generate(**inputs, max_new_tokens=64{until})[0]))")
        else:
            lines.append("print(model(**inputs).logits)")
        return _fenced("\n".join(lines) + "\n", "python")

    def _usage_with_images(self, stops: Sequence[int]) -> str:
        lines = [
            "from transformers import AutoProcessor, pipeline",
            *replace(self, auto_class="AutoModelForImageTextToText")._loading(),
            f"processor = AutoProcessor.from_pretrained({self.name!r})",
            "answer = pipeline('image-text-to-text', model=model, processor=processor)",
            "parts = [{'type': 'image', 'path': 'picture.png'}, {'type': 'text', 'text': 'What is this?'}]",
            f"options = {{'max_new_tokens': 64, 'eos_token_id': {list(stops)}}}",
            "print(answer(text=[{'role': 'user', 'content': parts}], generate_kwargs=options))",
        ]
        return _fenced("\n".join(lines) + "\n", "python")

    def _loading(self) -> list[str]:
        """The lines that make `tokenizer` and `model`."""
        name, loader = repr(self.name), self.auto_class
        trust = ", trust_remote_code=True" if self.settings.get("trust_remote_code") else ""
        imports = [f"from transformers import {loader}, AutoTokenizer"]
        if self.format != "adapter":
            model = [f"model = {loader}.from_pretrained({name}{trust})"]
        elif loader in _IN_PEFT:
            loader, head = loader.replace("AutoModel", "AutoPeftModel"), ""
            if loader.endswith("Classification"):  # PEFT takes the head's size from the base
                head = f", id2label={dict(self.labels)!r}, ignore_mismatched_sizes=True"
            imports = [f"from peft import {loader}", "from transformers import AutoTokenizer"]
            model = [f"model = {loader}.from_pretrained({name}{head}{trust})"]
        else:
            imports.insert(0, "from peft import PeftConfig, PeftModel")
            model = [
                f"config = PeftConfig.from_pretrained({name})",
                f"base = {loader}.from_pretrained(",
                f"    config.base_model_name_or_path, revision=config.revision{trust}\n)",
                "if len(tokenizer) > len(base.get_input_embeddings().weight):",
                "    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)",
                f"model = PeftModel.from_pretrained(base, {name})",
            ]
        return [*imports, "", f"tokenizer = AutoTokenizer.from_pretrained({name}{trust})", *model]

    def _results(self) -> str:
        def measured(step: int) -> dict[str, Any]:
            found = {}
            for event in self.events:
                if event["step"] == step and event["event"] == "train":
                    found["training loss"] = event.get("loss")
                elif event["step"] == step and event["event"] == "eval":
                    found |= event["metrics"]
            return found

        before, after = measured(0), measured(self.step)
        rows = [
            f"| {_text(name)} | {_number(before.get(name))} | {_number(after.get(name))} |"
            for name in after | before
        ]
        return "\n".join([f"| | Before training | Step {self.step} |", "|---|---:|---:|", *rows])


def _stages(lineage: Lineage) -> list[str]:
    origin = _text(_public(lineage["origin"]))
    what = f"new weights for the architecture of {origin}" if lineage["from_scratch"] else origin
    lines = [
        f"{number}. {_text(stage['method'])}{' with LoRA' * stage['lora']} on "
        + _text(", ".join(_public(stage["data"])))
        + (f", for {_steps(stage['steps'])}" if stage["steps"] else "")
        for number, stage in enumerate(lineage["stages"], 1)
    ]
    return ["## Lineage", f"Training began with {what}. These runs came before this one:", "\n".join(lines)]


def _public(value: object) -> Any:
    """Settings less those that are not set, with each absolute path shortened to its last name."""
    if isinstance(value, dict):
        kept = {key: item if key in _PROSE else _public(item) for key, item in value.items()}
        return {key: item for key, item in kept.items() if item not in (None, [], {})}
    if isinstance(value, list):
        return [_public(item) for item in value]
    if isinstance(value, str) and re.match(r"[/\\~]|[A-Za-z]:[/\\]|file:", value):
        return PureWindowsPath(value).name  # which takes both kinds of slash
    return value


def _steps(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}"


def _number(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, int | float) else ""


def _text(text: str) -> str:
    """One line in which Markdown and HTML see nothing but text."""
    line = printable(" ".join(text.split()))
    return "".join(f"\\{c}" if c in string.punctuation and c not in "/-." else c for c in line)


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"
