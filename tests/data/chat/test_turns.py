"""Long chats cost what is kept of them, and give the tokens that rendering every turn would."""

import pytest
from masking import assistant, call, encode, encoder, example, system, trained, user
from tiny_models import WORDS

from tunery.data.chat import template, turns
from tunery.data.encoders import supervised
from tunery.data.rows import Malformed

TURN = "<|im_start|>{{ m.role }}\n%s{{ m.content }}<|im_end|>\n"
ASK = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
LAST_USER = (
    "{% set n = namespace(user=0) %}{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'user' %}{% set n.user = loop.index %}{% endif %}{% endfor %}"
)


def each(inside="", of="messages"):
    return f"{{% for m in {of} %}}{TURN % inside}{{% endfor %}}"


SPOKEN = "messages if m.role != 'system'"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{% endfor %}"
TEMPLATES = {
    "adds": each() + ASK,
    "thinks": each() + ASK + "{{ '<think>\n' if add_generation_prompt }}",
    "numbers": each("{{ loop.index if m.role == 'user' }}") + ASK,
    "moves the system prompt": LAST_USER
    + each("{{ messages[0].content if loop.index == n.user }}", SPOKEN)
    + ASK,
}
THOUGHT = "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content and loop.index > n.user }}"
FORGETS = LAST_USER + each(THOUGHT + CALLS) + ASK


def chat(exchanges):
    messages = [system("Be brief")]
    for n in range(exchanges):
        messages += [user(f"{WORDS[n % 11]} {n}?"), assistant(f"{WORDS[n % 7]} {WORDS[n % 5]}")]
    return {"messages": messages}


def content(made):
    return [(part.ids.tolist(), part.weights.tolist()) for part in made.parts], made.info


@pytest.fixture
def plainly(monkeypatch):
    """An example with every turn rendered, and every text tokenized whole."""

    def run(using, row):
        with monkeypatch.context() as patch:
            patch.setattr(turns, "_FEW", 10**9)
            patch.setattr(supervised, "COUNTED", 10**9)
            return example(using, row)

    return run


@pytest.mark.parametrize("length", [150, 100_000])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_tokens_are_those_of_rendering_every_turn(name, length, plainly, monkeypatch):
    monkeypatch.setattr(supervised, "COUNTED", -length)  # so that the prompts are tokenized by what is new
    using, row = encoder(jinja=TEMPLATES[name], max_length=length), chat(30)
    assert content(example(using, row)) == content(plainly(using, row))


def test_answers_are_kept_where_dropped_reasoning_makes_room_again(plainly):
    step = [
        assistant("", reasoning_content="small cat " * 200, tool_calls=[call("f")]),
        {"role": "tool", "content": "red"},
    ]
    row = {"messages": [user("Go"), *step * 12, assistant("dog"), user("And?"), assistant("bird")]}
    using = encoder(jinja=FORGETS, max_length=300)
    made = example(using, row)
    assert trained(using, made)[-1] == "bird<|im_end|>"
    assert content(made) == content(plainly(using, row))


@pytest.mark.parametrize("name", TEMPLATES)
def test_turns_past_max_length_cost_nothing(name, work):
    using = encoder(jinja=TEMPLATES[name], max_length=256)
    example(using, chat(1))
    assert work(example, using, chat(600)) == work(example, using, chat(2000))


def test_turns_within_max_length_cost_the_same_each(work):
    using = encoder(jinja=TEMPLATES["adds"])
    few, many = (work(example, using, chat(count)) for count in (50, 200))
    assert many["rendered"] < 5 * few["rendered"] and many["tokenized"] < 5 * few["tokenized"]


def test_too_many_rewritten_turns_are_refused_before_they_are_rendered(work, monkeypatch):
    monkeypatch.setattr(turns, "MAX_REWRITTEN", 60)
    using = encoder(jinja=TEMPLATES["thinks"])
    _, refused = encode(using, chat(1), chat(61))
    assert (
        isinstance(refused, Malformed)
        and refused.line == 2
        and "limit of 60 such responses" in refused.reason
    )
    assert len(example(using, chat(60)).parts) == 60
    assert 5 * work(encode, using, chat(61))["rendered"] < work(encode, using, chat(60))["rendered"]


def test_a_prompt_of_too_many_messages_is_refused():
    (refused,) = encode(encoder(train_on="last"), chat(template.MAX_MESSAGES // 2))
    assert "limit of 10,000 messages" in refused.reason
