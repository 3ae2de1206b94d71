import json

import pytest
from masking import assistant, call, encode, encoder, example, rows, system, tool, trained, user

from tunery.core.errors import DataError, SettingError
from tunery.core.types import Info
from tunery.data.rows import Dropped, Kept, Malformed
from tunery.data.schema.chats import is_messages
from tunery.data.schema.messages import RowError
from tunery.data.schema.shapes import Shapes
from tunery.settings.data import Reading

ASKED = [user("red\n\nblue"), assistant("cat")]


def read(record, **settings):
    shapes = Shapes(Reading(**settings))
    return shapes.detect(rows(record)), shapes.read(record)


def test_a_prompt_and_a_completion_may_be_messages_as_json_text():
    _, (chat,) = read({"prompt": json.dumps(ASKED[:1]), "completion": json.dumps(ASKED[1:])})
    assert (said(chat), chat.plain) == (ASKED, False)


@pytest.mark.parametrize("text", ['[{"name": "Ann", "role": "user"}]', '[{"from": "Rome", "value": 3}]'])
def test_json_text_that_is_no_chat_stays_text(text):
    assert not is_messages(text)
    _, (chat,) = read({"prompt": text, "completion": json.dumps(ASKED)})
    assert said(chat) == [user(text), assistant(json.dumps(ASKED))]


def said(sample):
    return [{key: value for key, value in message.items() if key != "weight"} for message in sample.messages]


@pytest.mark.parametrize(
    ("title", "record"),
    [
        ("chat messages", {"messages": ASKED}),
        ("chat messages", {"Messages ": json.dumps(ASKED)}),
        (
            "chat messages",
            {"messages": [{"Role": " USER", "Content": "red\n\nblue", "name": None}, ASKED[1]]},
        ),
        ("chat messages", {"messages": [user([{"type": "text", "text": "red\n\n"}, "blue"]), ASKED[1]]}),
        (
            "ShareGPT",
            {"conversations": [{"from": "human", "value": "red\n\nblue"}, {"from": "gpt", "value": "cat"}]},
        ),
        ("Alpaca", {"instruction": "red", "input": "blue", "output": "cat", "text": "unused"}),
        ("Alpaca", {"instruction": "red\n\nblue", "input": None, "output": "cat"}),
        ("Alpaca", {"instruction": "red", "context": "blue", "response": "cat"}),
        ("Alpaca with instances", {"instruction": "red", "instances": [{"input": "blue", "output": "cat"}]}),
        ("prompt/completion", {"prompt": "red\n\nblue", "completion": "cat"}),
        ("prompt/completion", {"prompt": ASKED[:1], "completion": ASKED[1:]}),
        ("prompt/completion", {"input": "red\n\nblue", "output": "cat"}),
        ("question/answer", {" QUESTION": "red\n\nblue", "Answer ": "cat", "id": [1]}),
    ],
)
def test_every_shape_gives_the_same_chat(title, record):
    description, (sample,) = read(record)
    assert description.startswith(title)
    assert said(sample) == ASKED


def test_columns_name_roles_and_join_several():
    record = {"A": "red", "b": "blue", "c": "cat", "messages": "other"}
    description, (sample,) = read(record, columns={"Question": ["a", "B"], "completion": "c"})
    assert said(sample) == ASKED
    assert "prompt: A + b" in description
    assert "not used: 'messages'" in description


def test_openai_legacy_and_sharegpt_tool_use_read_alike():
    schema, function = tool("find", "city"), {"name": "find", "arguments": '{"city": "Oslo"}'}
    result = {"sky": "blue"}
    records = [
        {"tools": [schema], "messages": [
            user("red"), assistant(None, tool_calls=[{"function": function}]),
            {"role": "tool", "content": result},
        ]},
        {"functions": [schema["function"]], "messages": [
            user("red"), assistant(None, function_call=function),
            {"role": "function", "content": json.dumps(result)},
        ]},
        {"tools": json.dumps([schema["function"]]), "conversations": [
            {"from": "human", "value": "red"},
            {"from": "function_call", "value": json.dumps({"name": "find", "arguments": {"city": "Oslo"}})},
            {"from": "observation", "value": json.dumps(result)},
        ]},
    ]  # fmt: skip
    for record in records:
        (sample,) = read(record)[1]
        assert sample.tools == [schema]
        assert sample.messages == [
            user("red"),
            assistant("", tool_calls=[{**call("find", city="Oslo"), "id": "call00001"}]),
            {"role": "tool", "content": '{"sky": "blue"}', "tool_call_id": "call00001"},
        ]


def test_the_system_setting_serves_only_chats_without_their_own():
    def opening(record):
        return read(record, system="ours")[1][0].messages[:2]

    assert opening({"messages": ASKED}) == [system("ours"), ASKED[0]]
    assert opening({"messages": ASKED, "system": "row"}) == [system("row"), ASKED[0]]
    assert opening({"messages": [system("own"), *ASKED]}) == [system("own"), ASKED[0]]


@pytest.mark.parametrize(("first", "second"), [("mr", "ref"), ("text", "category"), ("my text", "answer")])
def test_an_unknown_table_is_refused_with_the_flags_to_give(first, second):
    with pytest.raises(DataError) as caught:
        read({first: "red", second: "cat"})
    quoted = f"'{first}'" if " " in first else first
    assert f"'{first}', '{second}'" in str(caught.value)
    assert f"--columns.prompt {quoted} --columns.completion {second}" in str(caught.value)


def test_a_text_column_says_what_it_leaves_unused():
    assert read({"text": "red", "url": "u"}) == ("text (text: text; not used: 'url')", ["red"])
    assert read({"text": "red", "label": "u"}, columns={"text": "text"})[1] == ["red"]
    assert read({"poem": "red"})[1] == ["red"]


def test_mistakes_in_columns_are_named():
    with pytest.raises(SettingError, match="Did you mean prompt"):
        read({"a": "red"}, columns={"promt": "a"})
    with pytest.raises(DataError, match=r"names 'c'.*'a', 'b'"):
        read({"a": "red", "b": "cat"}, columns={"prompt": "a", "completion": "c"})


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"question": "red", "answer": ["cat"]}, "'answer' must be text"),
        ({"question": True, "answer": "cat"}, "'question' must be text"),
        ({"question": "red", "answer": float("nan")}, "'answer' must be text"),
        ({"question": "red", "answer": None}, "'answer' is missing"),
        ({"messages": "red"}, "'messages' must be a list"),
        ({"messages": [user(None)]}, r"messages\[0\].content"),
        ({"messages": [{"role": "narrator", "content": "red"}]}, "narrator"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "cat.png"}}])]}, "reads no images"),
        ({"messages": [assistant("cat", weight=-1)]}, "weight"),
        ({"messages": [assistant("", function_call={"name": "f", "arguments": "{"})]}, "arguments"),
        ({"messages": ASKED, "tools": [{"type": "function"}]}, r"tools\[0\]"),
        ({"input_ids": [1, 2.5]}, "input_ids"),
        ({"input_ids": [1, 2], "labels": [1]}, "labels"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "unshifted"),
    ],
)
def test_a_wrong_value_names_its_field(record, named):
    with pytest.raises(RowError, match=named):
        read(record)


def test_a_broken_row_is_reported_and_its_neighbours_are_kept():
    good = {"question": 7, "answer": 1.5}
    broken = [{"question": "red", "text": "red"}, {"question": "red", "answer": "\ud83d"}]
    using = encoder()
    first, missing, half, last = encode(using, good, *broken, good)
    assert missing == Malformed("rows.jsonl", 2, "'answer' is missing or null. Give it a value.")
    assert isinstance(half, Malformed)
    assert trained(using, first.example) == trained(using, last.example) == ["1.5<|im_end|>"]


def test_a_format_function_can_reshape_drop_or_fail():
    def reshape(row):
        row["n"] += 1  # must not happen twice to the rows that detection reads
        return [{"q": "red", "a": row["n"]}, "a text", None, ASKED, 5][row["n"]]

    using = encoder(format=reshape)
    chat, text, dropped, other, wrong, raised = encode(using, *({"n": n} for n in range(-1, 5)))
    assert trained(using, chat.example) == ["0<|im_end|>"]
    assert isinstance(text, Kept)
    assert isinstance(dropped, Dropped)
    assert trained(using, other.example) == ["cat<|im_end|>"]
    assert "returned int" in wrong.reason
    assert "raised IndexError" in raised.reason


def test_each_instance_and_each_answer_of_a_history_is_trained():
    using = encoder()
    instances = {"instruction": "red", "instances": [{"output": "cat"}, {"input": "blue", "output": "dog"}]}
    history = {"instruction": "red", "output": "dog", "history": [["blue", "cat"]]}
    for record in (instances, history):
        assert trained(using, example(using, record)) == ["cat<|im_end|>", "dog<|im_end|>"]


def test_answers_inside_a_prompt_are_context():
    using = encoder()
    record = {"prompt": [*ASKED, user("red")], "completion": [assistant("dog")]}
    assert trained(using, example(using, record)) == ["dog<|im_end|>"]


@pytest.mark.parametrize(
    ("extra", "weights"),
    [
        ({}, [0, 1, 1, 1]),
        ({"labels": [-100, -100, 7, 8]}, [0, 0, 1, 1]),
        ({"completion_mask": [0, 0, 0, 1]}, [0, 0, 0, 1]),
        ({"attention_mask": [1, 1, 1, 0]}, [0, 1, 1]),
    ],
)
def test_ready_made_ids_keep_their_mask_and_lose_their_padding(extra, weights):
    made = example(encoder(), {"input_ids": [5, 6, 7, 8], **extra})
    assert made.parts[0].ids.tolist() == [5, 6, 7, 8][: len(weights)]
    assert made.parts[0].weights.tolist() == weights
    assert made.info == Info()


def test_ids_of_another_vocabulary_are_refused():
    assert "holds 50000" in encode(encoder(), {"input_ids": [5, 50000]})[0].reason
