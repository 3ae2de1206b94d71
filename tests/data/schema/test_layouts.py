"""The same conversation gives the same tokens however it is written, and no key is passed over."""

import json
import random

import pytest
from layouts import LAYOUTS, Said, Talk, dumps, openai
from masking import assistant, encode, encoder, example, tool, trained, user

from tunery.data.rows import Dropped, Kept, Malformed

# It prints all that a message holds but the ids of calls, which some layouts lack.
PRINTS_ALL = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}({{ call.function | tojson }}){% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["red", "cat", "Ünï", '"quoted"', "{x}", "[1]", "a\nb", "false", "🙂"]
END = "<|im_end|>"


@pytest.fixture(scope="module")
def read():
    using = encoder(jinja=PRINTS_ALL)

    def read(*messages, **columns):
        """The trained texts and the notices of a row, or its outcome if it is not kept."""
        (outcome,) = encode(using, ({"messages": list(messages)} if messages else {}) | columns)
        return (trained(using, outcome.example), outcome.notices) if isinstance(outcome, Kept) else outcome

    return read


def random_talk(rng):
    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 3))).join(("a ", "."))

    def calls():
        values = [text(), 0, False, None, [1.5], {"inner": text()}]
        return [
            (f"id{rng.random()}", name, {key: rng.choice(values) for key in keys}, {"text": text(), "n": 1})
            for name in rng.choices(["find", "look"], k=rng.randint(1, 2))
            for keys in [rng.sample(["name", "input", "weight", "Camel Case"], rng.randint(0, 2))]
        ]

    tools = [tool(name, "cityName")["function"] for name in ("find", "look")] * rng.randint(0, 1)
    turns = []
    for _ in range(rng.randint(1, 3)):
        turns.append(text())
        while tools and rng.random() < 0.5:
            turns.append(
                Said(rng.choice(["", text()]), rng.choice(["", text()]), calls(), rng.random() < 0.7)
            )
        turns.append(Said(text(), rng.choice(["", text()]), trained=rng.random() < 0.7))
    turns[-1].trained = True
    return Talk(rng.choice(["", text()]), tools, turns)


def tokens(outcome):
    assert isinstance(outcome, Kept) and not outcome.notices, outcome
    return [(part.ids.tolist(), part.weights.tolist()) for part in outcome.example.parts]


def test_random_conversations_give_the_same_tokens_in_every_layout():
    using, rng = encoder(jinja=PRINTS_ALL), random.Random(0)
    talks = [random_talk(rng) for _ in range(16)]
    plain = encode(using, *map(openai, talks))
    for talk, outcome in zip(talks, plain, strict=True):
        answers = [
            f"<think>{said.thought}</think>" * bool(said.thought)
            + said.text
            + "".join(f"({dumps({'name': call[1], 'arguments': call[2]})})" for call in said.calls)
            + END
            for said in talk.turns
            if isinstance(said, Said) and said.trained
        ]
        assert trained(using, outcome.example) == answers
    for layout in LAYOUTS:
        written = [layout(talk) for talk in talks]
        # In a table, lists and objects are JSON text.
        cells = [
            {k.upper(): v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in written
        ]
        for rows in (written, cells[:5]):
            found = list(map(tokens, encode(using, *rows)))
            assert found == list(map(tokens, plain[: len(rows)])), layout.__name__


def test_exchanges_are_two_messages(read):
    exchanges = [{"human": "red", "assistant": "cat", "loss": False}, {"human": "blue", "assistant": "dog"}]
    assert read(conversation=exchanges) == (["dog" + END], ())


def test_a_result_without_an_id_answers_the_call_of_its_name():
    calls = [{"functionCall": {"name": name}} for name in "ab"]
    results = [{"functionResponse": {"name": name, "response": {}}} for name in "ba"]
    contents = [{"parts": [{"text": "red"}]}, {"role": "model", "parts": calls}, {"parts": results}]
    using = encoder(jinja=PRINTS_ALL.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_call_id }}"))
    made = example(using, {"contents": [*contents, {"role": "model", "parts": [{"text": "cat"}]}]})
    text = using.chat.tokenizer.decode(made.parts[0].ids)
    assert text.index("call00002") < text.index("call00001")


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        *((key, False, True) for key in ("loss", "train", "training", "trainable", "label", "weight")),
        *((key, 0, 1) for key in ("weight", "loss_weight", "lossWeight", "loss_scale", "loss_mask")),
        ("train", "FALSE", " True"),
        ("weight", "0", "0.5"),
        ("masked", True, False),
        ("mask", True, False),
        ("mask", 0, 1),
    ],
)
def test_a_flag_keeps_an_answer_from_being_trained(read, key, off, on):
    texts, notices = read(user("a"), assistant("bad", **{key: off}), user("b"), assistant("cat", **{key: on}))
    assert texts == ["cat" + END]
    assert len(notices) == (key == "mask")


def test_a_scale_weighs_the_answer():
    made = example(encoder(), {"messages": [user("red"), assistant("cat", loss=True, loss_scale="2")]})
    assert made.parts[0].weights.max() == 2


@pytest.mark.parametrize("key", ["arguments", "args", "input", "parameters", "Arguments"])
@pytest.mark.parametrize("shape", ["flat", "nested", "beside"])
def test_a_call_keeps_its_arguments(read, key, shape):
    given = {key: '{"city": "Oslo"}'}
    calls = {"flat": {"name": "f", **given}, "nested": {"function": {"name": "f", **given}}}
    call = calls.get(shape, {"function": {"name": "f"}, **given})
    expected = '({"name": "f", "arguments": {"city": "Oslo"}})' + END
    assert read(user("red"), assistant(None, tool_calls=[call])) == ([expected], ())


CALL = {"name": "f", "arguments": {"x": 1}}
TEXT = {"type": "text", "text": "cat"}


@pytest.mark.parametrize(
    ("answer", "named"),
    [
        ([assistant("cat", mood="glad", id="7", refusal=None)], "'mood' of a message"),
        ([assistant([TEXT | {"lang": "en"}])], "'lang' of a part"),
        ([assistant("cat", tool_calls=[CALL | {"server": "s"}])], "'server' of a tool call"),
        ([assistant("cat", value="dog")], "'value' of a message"),
        ([assistant("cat", finish_reason="length")], "'finish_reason'"),
        ([assistant([{"type": "redacted_thinking", "data": "x"}, TEXT])], "encrypted"),
        ([{"type": "ai", "data": {"content": "cat", "additional_kwargs": {"mood": 1}}}], "'mood'"),
        ([user("blue", train=True), assistant("cat")], "user message is marked to be trained"),
        ([user([{"type": "tool_result", "content": "x", "is_error": True}]), assistant("cat")], "'is_error'"),
        ([assistant("cat"), assistant("dog")], "two responses in a row"),
    ],
)
def test_what_is_not_used_is_named(read, answer, named):
    (notice,) = read(user("red"), *answer)[1]
    assert named in notice


@pytest.mark.parametrize(
    ("answer", "named"),
    [
        ([assistant("", tool_calls=[{"name": "f", "city": "Oslo"}])], "'city', which may hold arguments"),
        ([assistant("", tool_calls=[CALL | {"args": {"y": 2}}])], "'args', which may hold arguments"),
        ([assistant("", tool_calls=[CALL | {"arguments": 0}])], "must be a JSON object"),
        ([assistant("", tool_calls=[CALL], function_call={"name": "g"})], "both"),
        ([assistant([{"text": None}])], "text' must be text"),
        ([assistant("cat", train="maybe")], "train' must be true or false"),
        ([assistant("cat", weight=2, loss_scale=3)], "different weights"),
        (
            [assistant("cat", train_detail=[{"begin_offset": 0}])],
            "train_detail' seems to say what is trained",
        ),
        ([assistant("cat", skip_loss=True)], "skip_loss"),
        ([assistant([TEXT | {"train": False}, TEXT])], "different weights"),
        ([assistant("cat", loss=False), {"role": "tool_call", "content": dumps(CALL)}], "different weights"),
        ([{"type": "ai", "content": "", "invalid_tool_calls": [{"name": "f"}]}], "invalid_tool_calls"),
        ([user("blue", images=["a.png"]), assistant("cat")], "images, audio or video"),
        ([{"parts": [{"inlineData": {"data": "x"}}]}, assistant("cat")], "reads no images"),
        ([{"parts": [{"inlineData": {"mimeType": "audio/wav"}}]}, assistant("cat")], "'audio/wav'"),
        ([{"parts": [{"text": "a", "fileData": {"fileUri": "x"}}]}, assistant("cat")], "'file_data'"),
        (
            [user([{"toolResult": {"content": [{"image": {"source": {}}}]}}]), assistant("cat")],
            "holds images",
        ),
    ],
)
def test_what_could_change_the_learning_is_refused(read, answer, named):
    outcome = read(user("red"), *answer)
    assert isinstance(outcome, Malformed) and named in outcome.reason


def test_a_tools_own_records_stay_json():
    using, records = encoder(), [{"text": "red"}, {"text": "blue"}]
    made = example(using, {"messages": [user("a"), {"role": "tool", "content": records}, assistant("cat")]})
    assert dumps(records) in using.chat.tokenizer.decode(made.parts[0].ids)


@pytest.mark.parametrize("column", ["images", "Image", "audios", "videos", "image_path"])
def test_a_row_with_media_is_refused(read, column):
    chat = user("<image>What is it?"), assistant("cat")
    assert f"'{column}' holds images" in read(*chat, **{column: ["a.png"]}).reason
    assert read(*chat, **{column: "[]"})[0] == ["cat" + END]


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("label", "TRUE", "false"),
        ("label", 1, 0),
        ("label", "n/a", "False"),
        ("kto_tag", True, False),
    ],
)
def test_an_answer_that_is_marked_bad_is_not_imitated(column, good, bad):
    outcomes = encode(encoder(), *({"prompt": "a", "completion": "b", column: mark} for mark in (good, bad)))
    assert [type(outcome) for outcome in outcomes] == [Kept, Dropped]
    assert f"'{column}' marks the response as bad" in outcomes[1].reason


def test_a_label_that_is_a_class_drops_nothing():
    outcomes = encode(encoder(), *({"prompt": "a", "completion": "b", "label": n} for n in range(3)))
    assert [type(outcome) for outcome in outcomes] == [Kept] * 3


def test_a_text_column_named_contents_is_still_text(read):
    assert read(contents="red cat")[0] == [" cat" + END]
