"""Episodes whose answers are scripted, under templates that write calls and reasoning in their own ways."""

import copy
import re
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
from masking import base_tokenizer, chat_tokenizer, recipe

from tunery.core.errors import SettingError
from tunery.data.chat.template import Chat
from tunery.data.chat.tokenizer import prepare_tokenizer
from tunery.methods.episodes.player import Player
from tunery.methods.episodes.toolbox import Toolbox
from tunery.sampling.generator import Sample
from tunery.settings.rl import EpisodeSettings

PYTHON = Path(__file__).parents[3] / "examples/calculator/template.jinja"
THINKING = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and (keep or loop.last) %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ARGUMENTS = {"city": '007 "é"\n{x}', "days": 3, "more": [1.5, {"a": True}]}
CALL = '<tool_call>{"name": "find", "arguments": {"city": "Oslo"}}</tool_call>'
CONTROL = re.compile(r"<\|\w+\|?>|<\w+\|>|<｜[^<>]+｜>|<\w+_of_turn>")


def find(city: str, days: int = 1, more: list | None = None) -> str:
    """Look a city up."""
    return f"Sunny {days}"


class Again:
    def reset(self):
        self.heard = []

    def respond(self, text):
        self.heard.append(text)
        return "And now?" if len(self.heard) == 1 else None


def chat_of(path=None, tokenizer=None, **settings):
    tokenizer = copy.deepcopy(tokenizer or chat_tokenizer())
    if tokens := path and sorted(set(CONTROL.findall(path.read_text(encoding="utf-8")))):
        tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    settings = recipe(template=path, new_tokens=tokens or [], **settings)
    return Chat(prepare_tokenizer(tokenizer, settings), settings.template_args)


def play(chat, answer, limit=10**5, **settings):
    """`answer(episode)` is the text or ids of each turn. Returns the episode, and its prompts with them."""
    player = Player(chat, EpisodeSettings(tools=[find], **settings), 999, limit)
    opening = {"messages": [{"role": "user", "content": "Weather?"}]}
    episode = player.episode(opening, Toolbox(player.toolkit, "line 1"), 0)
    script, value, turns = episode.play({}), None, []
    while True:
        try:
            wanted = script.send(value)
        except StopIteration:
            return episode, turns
        if isinstance(wanted, Future):
            value = wanted.result()
            continue
        if isinstance(ids := answer(episode), str):
            asked = chat.tokenizer.decode(wanted)
            ids = chat.codec.continuation(*chat.codec.encode([asked, asked + ids]), ids)
        turns.append((wanted.tolist(), ids))
        value = Sample(np.array(ids, np.int32), np.zeros(len(ids), np.float32), True)


def saying(*texts):
    return lambda episode: texts[len(episode.samples)]


def assert_trained_as_sampled(chat, episode, turns):
    parts = episode.context.branches
    trained = [part.ids[: at + 1].tolist() for part in parts for at in np.flatnonzero(part.weights)]
    assert trained == [prompt + ids[: n + 1] for prompt, ids in turns for n in range(len(ids))]
    places = [n for n, message in enumerate(episode.messages) if message["role"] == "assistant"]
    for (prompt, _), place in zip(turns, places, strict=True):
        rendered = chat.prompt_ids(episode.messages[:place], episode._tools)
        assert chat.tokenizer.decode(prompt) == chat.tokenizer.decode(rendered)


def assert_plays(chat, thinks=True):
    call = {"id": "call00001", "type": "function", "function": {"name": "find", "arguments": ARGUMENTS}}
    thought = {"reasoning_content": "I could call it"} if thinks else {}
    wanted = [{"content": "", "tool_calls": [call]}, {"content": "Fine.", **thought}, {"content": "Still."}]

    def answer(episode):
        message = {"role": "assistant", **wanted[len(episode.samples)]}
        return chat.turn([*episode.messages, message], episode._tools).answer

    episode, turns = play(chat, answer, environment=Again)
    assert [m["role"] for m in episode.added] == ["assistant", "tool", "assistant", "user", "assistant"]
    assert episode.added[0]["tool_calls"] == [call]
    assert (episode.added[0]["content"], episode.added[1]["content"]) == ("", "Sunny 3")
    assert episode.toolbox.environment.heard == ["Fine.", "Still."]
    assert_trained_as_sampled(chat, episode, turns)

    whole = chat.turn([episode.messages[0], {"role": "assistant", **wanted[0]}], episode._tools)
    broken = whole.answer[: whole.answer.index("007")] + whole.end
    last = chat.turn([episode.messages[0], {"role": "assistant", **wanted[2]}], episode._tools).answer
    episode, turns = play(chat, saying(broken, last))
    assert episode.counts["tool_errors/malformed"] == 1
    assert "cannot be read" in chat.tokenizer.decode(turns[1][0])
    assert_trained_as_sampled(chat, episode, turns)


@pytest.mark.slow
def test_calls_are_read_in_every_real_templates_format(shared, subtests):
    for path in sorted((shared / "templates").iterdir()):
        with subtests.test(path.stem):
            if re.search("SmolLM3|gemma-2|Phi-3.5", path.stem):
                with pytest.raises(SettingError, match=r"tools: the chat template .*`template`"):
                    play(chat_of(path), None)
            else:
                assert_plays(chat_of(path))


def test_calls_in_python_and_in_our_own_template():
    assert_plays(chat_of(PYTHON))
    assert_plays(chat_of(None, _bare()), thinks=False)


def _bare():
    tokenizer = copy.deepcopy(chat_tokenizer())
    tokenizer.chat_template = None
    return tokenizer


@pytest.fixture
def thinking(tmp_path):
    (tmp_path / "t.jinja").write_text(THINKING)
    return lambda keep=True, **more: chat_of(tmp_path / "t.jinja", template_args={"keep": keep}, **more)


@pytest.mark.parametrize(("keep", "branches"), [(True, 1), (False, 3)])
def test_a_template_that_strips_reasoning_makes_branches(thinking, keep, branches):
    chat, calling = thinking(keep), f"<think>red cat</think>{CALL}<|im_end|>"
    episode, turns = play(chat, saying(calling, calling, "<think>dog</think>Fine<|im_end|>"))
    assert len(episode.context.branches) == branches
    assert ("red cat" in chat.tokenizer.decode(turns[2][0])) == keep
    assert_trained_as_sampled(chat, episode, turns)


def test_ids_that_the_tokenizer_would_not_choose_stay_in_later_prompts(thinking):
    chat = thinking()
    letters = [ids[0] for ids in chat.codec.encode(list(f"red{CALL}"))] + chat.codec.encode(["<|im_end|>"])[0]
    assert letters != chat.codec.encode([f"red{CALL}<|im_end|>"])[0]
    episode, turns = play(chat, saying(letters, "Fine<|im_end|>"))
    assert len(episode.context.branches) == 1
    assert_trained_as_sampled(chat, episode, turns)


def test_a_tokenizer_that_adds_a_blank_to_a_text_adds_none_between_turns():
    chat = chat_of(None, base_tokenizer())
    calling = '\nCall: {"name": "find", "arguments": {"city": "red"}}</s>'
    episode, turns = play(chat, saying(calling, " cat</s>"))
    assert (len(turns), len(episode.context.branches), episode.said) == (2, 1, "cat")
    assert_trained_as_sampled(chat, episode, turns)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (CALL.replace("find", "lose"), "unknown"),
        (CALL.replace("city", "town"), "malformed"),
        (CALL.replace('"Oslo"', "NaN"), "malformed"),
        (CALL.replace("Oslo", r"\ud800"), "malformed"),
        (CALL.replace('"find"', "[]"), "malformed"),
        ("<tool_call>" + '{"a":' * 10**4, "malformed"),
        ("<tool_call>find</tool_call>", "malformed"),
        (f"<think>{CALL}</think>No", None),
    ],
    ids=range(8),
)
def test_what_is_no_good_call_goes_back_to_the_model(thinking, text, kind):
    episode, turns = play(thinking(), saying(text + "<|im_end|>", "Sorry<|im_end|>"))
    assert len(turns) == 1 + bool(kind)
    assert (episode.counts["tool_errors"], episode.counts[f"tool_errors/{kind}"]) == (bool(kind),) * 2
    assert not kind or episode.added[1]["content"].startswith("Error: ")


def test_an_episode_ends_at_max_turns_or_max_length(thinking):
    episode, turns = play(thinking(), lambda _: CALL + "<|im_end|>", max_turns=3)
    assert (len(turns), episode.counts["tool_calls"], episode.counts["unfinished"]) == (3, 3, 1)
    episode, turns = play(thinking(), lambda _: CALL + "<|im_end|>", limit=len(turns[2][0]))
    assert (len(turns), episode.counts["unfinished"], episode.added[-1]["role"]) == (2, 1, "assistant")
