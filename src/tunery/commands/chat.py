"""`tunery chat`: talking to a model with the prompt format that it was trained on."""

import os
import sys
from collections.abc import Mapping, Sequence
from itertools import dropwhile
from typing import Any

import numpy as np

from tunery.core.console import notice
from tunery.core.errors import DataError, ModelError, SettingError, TrainingError
from tunery.core.types import Tokenizer
from tunery.data.chat.template import Chat
from tunery.data.chat.tokenizer import has_own_template, prepare_tokenizer, with_plain_template
from tunery.data.encoders.seq2seq import with_source_template
from tunery.data.images.attaching import Attached
from tunery.data.images.finding import TEMPLATE_FILE, with_template_for_images
from tunery.data.images.sizing import cap_images
from tunery.data.schema.messages import Message, RowError, Tool
from tunery.devices.accelerators import open_device
from tunery.methods.episodes.episode import transcript
from tunery.methods.episodes.player import Player
from tunery.methods.episodes.toolbox import Toolbox
from tunery.methods.method import find_method
from tunery.models.loading.pretrained import load_config, load_tokenizer, position_limit
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.classifier import ClassifierNetwork, has_head
from tunery.models.networks.encoder import is_encoder
from tunery.models.networks.frozen import load_frozen
from tunery.models.networks.network import Network
from tunery.models.networks.seq2seq import Seq2SeqNetwork
from tunery.run.inference.targets import find_run, run_reading
from tunery.run.learner.vision import attach_album
from tunery.run.pretrained.base import find_model
from tunery.sampling.generator import Rules
from tunery.sampling.sampler import answer_text, sample, stop_tokens
from tunery.settings.loading import make_settings, merge
from tunery.settings.recipe import Chatting
from tunery.settings.scopes import Scope, keys
from tunery.settings.tokenizing import Tokenizing
from tunery.storage.folder import read_json


class Conversation:
    """`settings` are recipe keys, and win over the run's."""

    def __init__(
        self,
        target: str,
        checkpoint: str | None,
        temperature: float,
        settings: Mapping[str, Any],
        images: Sequence[str] = (),
    ) -> None:
        run, which = find_run(target, checkpoint)
        saved: dict[str, Any] = {}
        method = None
        if run:
            trained = run.recipe
            method = trained["method"]
            saved = {key: trained[key] for key in keys(Chatting, Scope.CHAT) if key in trained} | {
                "system": run_reading(trained)["system"]
            }
            accounts = read_json(run.path / "data.json")["train"].values()
            saved["bare_prompts"] = trained["bare_prompts"] and all(a["bare_prompts"] for a in accounts)
            target = os.fspath(run.checkpoint(which) if run.checkpoints or checkpoint else run.model)
        self.recipe = recipe = make_settings(Chatting, merge(saved, settings) | {"model": target})
        try:
            ref = find_model(target, recipe.revision, recipe.trust_remote_code)
        except ModelError:  # an adapter's base may be gone, which the merged model does not need
            if not (run and which == "best" and (run.path / "model").is_dir()):
                raise
            notice(f"The checkpoint's base cannot be loaded, so this is a chat with {run.model}.")
            ref = find_model(str(run.model), None, recipe.trust_remote_code)
        config = load_config(ref)
        if is_encoder(config) or (
            find_method(method).network(config) is ClassifierNetwork if method else has_head(config)
        ):
            raise ModelError(
                f"{target} does not generate text, so it cannot chat. Score it with `tunery eval`."
            )

        tokenizer = with_template_for_images(
            load_tokenizer(ref), ref.file(TEMPLATE_FILE) if images else None, None
        )
        self.tokenizer = tokenizer = _with_template(tokenizer, recipe, method, config.is_encoder_decoder)
        self.chat = Chat(self.tokenizer, recipe.template_args, recipe.date)
        sees = hasattr(config, "vision_config")
        self.images = Attached(images, self.chat.codec.processor if sees else None, recipe.image_urls)
        self.limit = position_limit(config, tokenizer)
        self.temperature, self.turns = temperature, 0
        self.history: list[Message] = []

        device = open_device(recipe.device, recipe.precision)
        kind: type[Network] = Seq2SeqNetwork if config.is_encoder_decoder else CausalNetwork
        self.network = load_frozen(ref, kind, device, tokenizer)
        if self.images.album:
            attach_album(self.network, self.images.album, recipe.memory)
        self.stop_ids = stop_tokens(self.network.stock, tokenizer) | set(
            () if config.is_encoder_decoder else self.chat.stop_ids()
        )
        self.player = self.toolbox = None
        if recipe.has_episodes:
            if images:
                raise SettingError("--image cannot go with tools. Add --tools null --environment null.")
            self.player = Player(self.chat, recipe, recipe.max_new_tokens, self.limit or sys.maxsize)
            self.toolbox = Toolbox(self.player.toolkit, "this chat")
            if names := ", ".join(tool["function"]["name"] for tool in self.player.toolkit.schemas):
                notice(f"The model may call {names}, with your rights.")

    def reply(self, text: str) -> str:
        question = {"role": "user", "content": text if self.history else self.images.to(text)}
        try:
            if self.player and self.toolbox:
                return self._play(self.player, self.toolbox, question)
            prompt, remembers = self._prompt(question), self._has_roles()
        except RowError as error:
            raise DataError(f"Cannot ask this: {error}") from error
        self.turns += 1
        (found,) = sample(
            self.network,
            [np.array(prompt, np.int32)],
            max_new_tokens=self.recipe.max_new_tokens,
            stop_ids=self.stop_ids,
            temperature=self.temperature,
            seeds=[self.recipe.seed << 32 | self.turns],
        )
        if len(found.ids) == self.recipe.max_new_tokens and not found.stopped:
            notice(f"The answer is truncated at {len(found.ids)} tokens. For more, raise --max-new-tokens.")
        answer = answer_text(self.tokenizer, found)
        if remembers:
            self.history += [question, {"role": "assistant", "content": answer}]
        return answer

    def _play(self, player: Player, toolbox: Toolbox, question: Message) -> str:
        """Until the model answers without a call. The user responds, in the environment's place."""
        system, first = self._system(), not self.history
        self._prompt(question, player.toolkit.schemas)  # which forgets the turns that no longer fit
        self.turns += 1
        opening = {"messages": [*system, *self.history, question]}
        episode = player.episode(opening, toolbox, self.recipe.seed << 32 | self.turns)
        rules = Rules(frozenset(self.stop_ids), self.temperature, None)
        try:
            player.run(self.network, rules, {episode: episode.answer(reset=first)})
        except TrainingError as error:
            raise TrainingError(
                f"{error} A chat has no row to give it. Or pass --environment null."
            ) from error
        self.history = episode.messages[len(system) :]
        if steps := transcript(episode.added[:-1]):
            notice(steps)
        if episode.counts["unfinished"]:
            notice("The model had not finished. For more, raise --max-turns or --max-new-tokens.")
        return episode.said

    def _system(self) -> list[Message]:
        return [{"role": "system", "content": self.recipe.system}] if self.recipe.system else []

    def _prompt(self, question: Message, tools: list[Tool] | None = None) -> list[int]:
        """The chat so far, less its oldest turns where they would leave too few positions for the answer."""
        system = self._system()
        alone = self.chat.prompt_ids([*system, question], tools)
        if not alone:
            raise DataError("The prompt is empty, and this model needs some text to continue.")
        if self.limit and len(alone) >= self.limit:
            raise DataError(
                f"The prompt has {len(alone)} tokens, and the model takes {self.limit}. Shorten it."
            )
        while self.history:
            ids = self.chat.prompt_ids([*system, *self.history, question], tools)
            if not self.limit or len(ids) + min(self.recipe.max_new_tokens, self.limit // 2) <= self.limit:
                return ids
            self.history = list(dropwhile(lambda message: message["role"] != "user", self.history[1:]))
            notice("The chat is too long for the model, which forgets its oldest turn.")
        return alone

    def _has_roles(self) -> bool:
        """A model whose prompt is the bare text has learned no turns, so each of its prompts stands alone."""
        text = self.chat.render([{"role": "user", "content": "?"}])
        for token in (self.tokenizer.bos_token, self.tokenizer.eos_token):
            text = text.replace(token or "", "")
        return text.strip() != "?"


def _with_template(
    tokenizer: Tokenizer, recipe: Tokenizing, method: str | None, encoder_decoder: bool
) -> Tokenizer:
    """The saved template. A model that has never seen a chat gets the bare text."""
    if recipe.bare_prompts:
        tokenizer.chat_template = None
    if tokenizer.chat_template and (has_own_template(tokenizer) or method != "text"):
        if recipe.image_size:
            cap_images(tokenizer, recipe.image_size)
        return tokenizer
    tokenizer = prepare_tokenizer(tokenizer, recipe)
    if encoder_decoder:
        return with_source_template(tokenizer, recipe)
    return with_plain_template(tokenizer)
