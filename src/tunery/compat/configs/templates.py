"""The chat templates that these tools know by name.

Nearly always the name is that of the model's own, which is then used as it is. The few that people put on
other models are written here.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from tunery.compat.configs.config import BARE, Wanted
from tunery.compat.rules import Keys
from tunery.core.errors import SettingError
from tunery.core.types import Tokenizer
from tunery.data.chat.codec import added_around
from tunery.data.chat.tokenizer import has_own_template
from tunery.data.store.cache import cache_folder
from tunery.storage.staging import staged


@dataclass(frozen=True)
class _Turns:
    """`mark` tells it from other templates. `frames` holds each role's turn, with {} for the text."""

    mark: str
    frames: dict[str, str]
    start: str = ""
    system: str = ""

    def jinja(self) -> str:
        def printed(text: str) -> str:
            for name, value in (("{}", "message.content"), ("<eos>", "eos_token"), ("<bos>", "bos_token")):
                text = text.replace(name, f"\0{value}\0")
            parts = enumerate(text.split("\0"))
            return "{{ " + " ~ ".join(part if i % 2 else json.dumps(part) for i, part in parts) + " }}"

        opening = self.frames["assistant"].partition("{}")[0]
        turns = "".join(
            f"{{% if message.role == '{role}' %}}{printed(frame)}{{% endif %}}"
            for role, frame in self.frames.items()
        )
        turns += (
            f"{{% if message.role not in {list(self.frames)} %}}"
            "{{ raise_exception('This template has no role ' ~ message.role) }}{% endif %}"
        )
        return (
            f"{printed(self.start)}{{% if messages[0].role != 'system' %}}{printed(self.system)}{{% endif %}}"
            f"{{% for message in messages %}}{turns}{{% endfor %}}"
            f"{{% if add_generation_prompt %}}{printed(opening)}{{% endif %}}"
        )


def _alike(frame: str) -> dict[str, str]:
    return {role: frame.replace("ROLE", role) for role in ("system", "user", "assistant", "tool")}


_CHATML = _Turns("<|im_start|>", _alike("<|im_start|>ROLE\n{}<|im_end|>\n"))
_LLAMA = _Turns("<|eot_id|>", _alike("<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>"), "<bos>")
_GEMMA = _Turns(
    "<end_of_turn>",
    {
        "user": "<start_of_turn>user\n{}<end_of_turn>\n",
        "assistant": "<start_of_turn>model\n{}<end_of_turn>\n",
    },
    "<bos>",
)
_GEMMA4 = _Turns(
    "<turn|>", _alike("<|turn>ROLE\n{}<turn|>\n") | {"assistant": "<|turn>model\n{}<turn|>\n"}, "<bos>"
)
_ALPACA = {"user": "### Instruction:\n{}\n\n", "assistant": "### Response:\n{}<eos>\n\n"}
_TASK = (
    "Below is an instruction that describes a task. "
    "Write a response that appropriately completes the request."
)
_PLAIN = {"system": "System: {}<eos>\n", "user": "Human: {}<eos>\n", "assistant": "Assistant:{}<eos>\n"}
_WRITTEN = {
    r"chatml|qwen.*": _CHATML,
    r"llama3.*": _LLAMA,
    r"gemma[23]?n?": _GEMMA,
    r"gemma4.*": _GEMMA4,
    r"Axolotl alpaca": _Turns("### Response:", _ALPACA | {"system": "{}\n\n"}, "<bos>"),
    r"LLaMA-Factory alpaca": _Turns("### Response:", _ALPACA | {"system": "{}"}, system=f"{_TASK}\n\n"),
    r"default": _Turns("Human:", _PLAIN),
}
_NO_MODELS = ("empty", "vicuna", "fewshot", "metharme")
"""Names of templates that a model seldom ships, and that are not written here."""


def template_keys(wanted: Wanted, tokenizer: Tokenizer, new_tokens: list[str]) -> Keys:
    if wanted.jinja:
        return {"template": str(_kept(wanted.jinja)) if "{" in wanted.jinja else wanted.jinja}
    if wanted.template == BARE:
        wanted.config.notices.append(
            "As in Axolotl, these texts are joined without the chat template. The trained model's template "
            "does the same. To use a template, give --template FILE, or null for the model's own."
        )
        start = "<bos>" * (tokenizer.bos_token_id in added_around(tokenizer)[0])
        return {"template": str(_kept(_Turns("", {"user": "{}", "assistant": "{}<eos>"}, start).jinja()))}
    own = str(tokenizer.chat_template) if has_own_template(tokenizer) else ""
    name = wanted.template.removeprefix("_fallback_")
    if not name or (own and name != wanted.template):
        return {}
    said, names = f"The template '{name}'", (name, f"{wanted.tool} {name}")
    turns = next((t for key, t in _WRITTEN.items() if any(re.fullmatch(key, n) for n in names)), None)
    known = [*tokenizer.get_added_vocab(), *new_tokens]
    if turns and turns.mark not in own and (turns.mark in known or turns.mark[0] != "<" or not own):
        wanted.config.notices.append(f"{said} is not the model's own, so it is written to a Jinja file.")
        return {"template": str(_kept(turns.jinja()))}
    if not own or name in _NO_MODELS:
        raise SettingError(
            f"{said} is not the model's own, and is not supported. Give it as --template FILE."
        )
    if turns and turns.mark not in own:
        said = f"Warning: the template '{name}' needs the token {turns.mark}, which this model lacks, and"
    wanted.config.notices.append(
        f"{said} is taken to mean the model's own. For another, give --template FILE."
    )
    if name.endswith("_nothink") and "enable_thinking" in own:
        return {"template_args": {"enable_thinking": False} | wanted.keys.get("template_args", {})}
    return {}


def _kept(template: str) -> Path:
    """A recipe names a template by its file. The run's tokenizer gets a copy."""
    content = template.encode(errors="backslashreplace")
    file = cache_folder() / "templates" / f"{hashlib.sha256(content).hexdigest()[:16]}.jinja"
    if not file.is_file():
        with staged(file) as stage:
            stage.write_bytes(content)
    return file
