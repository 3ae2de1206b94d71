"""The formats. Each refuses what it cannot hold when it is made, then writes, and loads what it wrote."""

import json
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from transformers import PreTrainedModel

from tunery.core.console import warn
from tunery.core.errors import SettingError
from tunery.core.types import Tokenizer
from tunery.data.chat.new_tokens import warn_of_hidden_tokens
from tunery.data.chat.template import Chat
from tunery.devices.device import DTYPES
from tunery.exports import gguf_model, gguf_vocabulary
from tunery.exports.checking import Behaviour, Probe, compare
from tunery.exports.ollama import modelfile, refuse_unless_nameable
from tunery.exports.template_defaults import with_defaults
from tunery.methods.method import Resolved
from tunery.models.loading.locating import ModelRef, explained, locate
from tunery.models.loading.pretrained import fit_vocabulary, load_model, load_tokenizer
from tunery.models.weights.paging import paging
from tunery.storage.models import ADAPTER_CONFIG, copy_model, stream_model, write_model

_UNMERGED = "The checkpoints are intact, and `tunery export --format adapter` needs no merge."


@dataclass(frozen=True)
class Checkpoint:
    """What is exported. It is loaded in `precision`, one copy at a time."""

    ref: ModelRef
    job: Resolved
    probe: Probe
    precision: str
    paged: bool = False
    """What a sharded run has trained may not fit in one process, so it stays on disk."""

    def memory(self, target: Path) -> AbstractContextManager[None]:
        """Load it, and what is made of it, inside."""
        return paging(target) if self.paged else nullcontext()

    @property
    def outline(self) -> PreTrainedModel:
        return self.job.network.outline(self.job.config, self.ref.trust_remote_code)

    def served_tokenizer(self, llama_cpp: bool = False) -> Tokenizer:
        """Its template holds what the recipe added to every prompt."""
        arguments = self.job.recipe.template_args if self.probe.chats else {}
        return with_defaults(self.job.tokenizer, self.probe.system, arguments, llama_cpp)

    def behaviour(self, exported: bool = False) -> Behaviour:
        """As it was trained: an adapter stays beside its base, so that a faulty merge shows."""
        tokenizer = load_tokenizer(self.ref)
        model = self.job.load(self.ref.base or self.ref, DTYPES[self.precision], mapped=not self.paged)
        if self.ref.base:
            from tunery.models.loading.lora import load_adapter  # peft takes a second to import

            fit_vocabulary(model, tokenizer)
            with explained(self.ref.name):
                model = load_adapter(model, self.ref)
        return self.probe.observe(model, tokenizer, exported=exported)

    def merged(self, expected: Behaviour) -> PreTrainedModel:
        model = self.job.load(self.ref, DTYPES[self.precision], mapped=not self.paged)
        if self.ref.base:
            self.job.method.configure(self.job, model)  # an adapter holds no config.json
            # Checked before rounding, whose tolerance could hide the loss of a small update.
            found = replace(expected, logits=self.probe.logits(model))
            compare(found, expected, self.precision, "The merged model", _UNMERGED)
        return model

    def write(self, model: PreTrainedModel, stage: Path) -> None:
        (stream_model if self.paged else write_model)(model, self.job.tokenizer, stage)


class Format(ABC):
    dtypes: ClassVar[tuple[str, ...]]
    """The first is the default."""
    folder: ClassVar[bool] = True

    def __init__(self, checkpoint: Checkpoint, target: Path, dtype: str) -> None:
        self.checkpoint, self.target, self.dtype = checkpoint, target, dtype
        self.targets = [target]
        self.prepare()
        if checkpoint.probe.chats:
            warn_of_hidden_tokens(checkpoint.job.tokenizer, checkpoint.job.recipe)

    def prepare(self) -> None:  # noqa: B027
        """Do what needs no weights, and refuse what cannot work."""

    @abstractmethod
    def write(self, stages: list[Path], expected: Behaviour) -> None: ...

    @abstractmethod
    def reload(self, stage: Path) -> Behaviour: ...

    def write_template(self, folder: Path) -> None:
        served = self.checkpoint.served_tokenizer()
        if served.chat_template != self.checkpoint.job.tokenizer.chat_template:
            served.save_chat_templates(folder, {}, None, save_jinja_files=True)

    def verify(self, stage: Path, expected: Behaviour) -> str:
        coarsest = self.dtype if self.checkpoint.precision == "fp32" or self.dtype == "q8_0" else "bf16"
        return compare(self.reload(stage), expected, coarsest, "The export")


class Merged(Format):
    dtypes = ("fp32", "bf16", "fp16")

    def write(self, stages: list[Path], expected: Behaviour) -> None:
        source = self.checkpoint
        if source.ref.base or self.dtype != "fp32":
            source.write(source.merged(expected).to(DTYPES[self.dtype]), stages[0])
        else:
            copy_model(Path(source.ref.name), stages[0], source.outline)
        self.write_template(stages[0])

    def reload(self, stage: Path) -> Behaviour:
        source = self.checkpoint
        ref = locate(str(stage), None, source.ref.trust_remote_code)
        model = load_model(
            ref, source.job.network.auto_class, DTYPES[source.precision], mapped=not source.paged
        )
        return source.probe.observe(model, load_tokenizer(ref), exported=True)


class Adapter(Format):
    dtypes = ("fp32",)

    def prepare(self) -> None:
        base = self.checkpoint.ref.base
        if base is None:
            raise SettingError("format: this run did not use LoRA, so it has no adapter. Use --format hf.")
        if base.base:
            raise SettingError(
                "format: this adapter was trained on top of another, so PEFT cannot load it. Use --format hf."
            )
        self.base = base

    def write(self, stages: list[Path], expected: Behaviour) -> None:
        copy_model(Path(self.checkpoint.ref.name), stages[0])
        self.write_template(stages[0])
        file = stages[0] / ADAPTER_CONFIG
        # A base that the run keeps has moved with it.
        pinned = {"base_model_name_or_path": self.base.name, "revision": self.base.revision}
        file.write_text(json.dumps(json.loads(file.read_bytes()) | pinned, indent=2), encoding="utf-8")
        if self.base.revision is None:
            warn(f"The adapter needs its base, the folder {self.base.name}. --format hf stands alone.")

    def reload(self, stage: Path) -> Behaviour:
        ref = locate(str(stage), None, self.base.trust_remote_code)
        return replace(self.checkpoint, ref=ref).behaviour(exported=True)


class Gguf(Format):
    dtypes = ("fp16", "q8_0", "bf16", "fp32")
    folder = False

    def prepare(self) -> None:
        job = self.checkpoint.job
        refuse_unless_nameable(self.target.name)
        gguf_model.refuse_unless_supported(job.config, job.network.auto_class)
        templates = self.checkpoint.served_tokenizer(llama_cpp=True).chat_template
        self.metadata = gguf_vocabulary.describe_tokenizer(job.tokenizer, templates, self.checkpoint.probe)
        self.targets.append(self.target.with_name(self.target.name.removesuffix(".gguf") + ".Modelfile"))

    def write(self, stages: list[Path], expected: Behaviour) -> None:
        source = self.checkpoint
        tokenizer, recipe = source.job.tokenizer, source.job.recipe
        gguf_model.write_gguf(source.merged(expected), self.metadata, stages[0], self.dtype, self.target.stem)
        stops = [tokenizer.decode([stop]) for stop in expected.stops]
        if left_out := stops[len(gguf_vocabulary.STOPS) :]:
            warn(f"GGUF holds three stop tokens, so only the Modelfile has {', '.join(left_out)}.")
        chat = Chat(tokenizer, recipe.template_args, recipe.date) if source.probe.chats else None
        bos = tokenizer.bos_token if self.metadata["tokenizer.ggml.add_bos_token"] else ""
        # As bytes, or Windows would change the line breaks of the system prompt.
        stages[1].write_bytes(modelfile(self.target.name, chat, source.probe.system, stops, bos).encode())

    def reload(self, stage: Path) -> Behaviour:
        with explained(str(self.target)):
            model, tokenizer = gguf_model.read_gguf(stage, DTYPES[self.checkpoint.precision])
        return self.checkpoint.probe.observe(model, tokenizer, as_server=True)

    def verify(self, stage: Path, expected: Behaviour) -> str:
        return super().verify(stage, replace(expected, stops=expected.stops[: len(gguf_vocabulary.STOPS)]))


FORMATS: dict[str, type[Format]] = {"hf": Merged, "adapter": Adapter, "gguf": Gguf}
