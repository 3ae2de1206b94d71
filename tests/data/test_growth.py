"""Under every method, a huge text or column costs what is kept of it."""

import random
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from masking import assistant, call, system, user
from tiny_models import WORDS, write_jsonl
from transformers import BertTokenizer

from tunery.core.errors import DataError
from tunery.data.chat import codec, cuts
from tunery.data.readers import columnar
from tunery.run.job import new_job
from tunery.settings.recipe import Recipe

PROSE = " ".join(random.Random(0).choices(WORDS, k=2000)) + " "
TOOLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{{ m.tool_calls or '' }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FINE = {"question": "red?", "answer": "cat"}


def answered(*messages):
    return {"messages": [user("red?"), assistant("cat"), *messages, assistant("dog")]}


CASES = {
    "answer": ("llama", "sft", lambda text: {"question": "red?", "answer": text}),
    "no blank": ("llama", "sft", lambda text: {"question": "red?", "answer": text.replace(" ", "")}),
    "document": ("llama", "sft", lambda text: {"text": text}),
    "later question": ("llama", "sft", lambda text: answered(user(text))),
    "later system prompt": ("llama", "sft", lambda text: answered(system(text), user("blue?"))),
    "tool result": (
        *("llama", "sft"),
        lambda text: answered(
            user("?"), assistant("", tool_calls=[call("f")]), {"role": "tool", "content": text}
        ),
    ),
    "seq2seq": ("t5", "sft", lambda text: {"question": text, "answer": text}),
    "pair": ("llama", "dpo", lambda text: {"question": "red?", "chosen": text, "rejected": "dog " + text}),
    "seq2seq pair": ("t5", "dpo", lambda text: {"question": text, "chosen": "cat", "rejected": text}),
    "scored pair": ("bert", "reward", lambda text: {"question": "red?", "chosen": text, "rejected": "dog"}),
    "reference": ("llama", "grpo", lambda text: {"question": "red?", "answer": text}),
    "labelled": ("bert", "classify", lambda text: {"text": text}),
    "labelled pair": ("bert", "classify", lambda text: {"text": text[: len(text) // 2], "text_pair": text}),
}


@pytest.fixture
def prepared(tiny, tmp_path):
    def run(data, family="llama", method="sft", **settings):
        if isinstance(data, list):
            data = write_jsonl(tmp_path / "rows.jsonl", data)
        if method == "grpo":
            settings["rewards"] = ["exact_match"]
        recipe = Recipe(model=str(tiny(family)), data=data, method=method, **{"max_length": 48, **settings})
        (store,) = new_job(recipe).stores["train"].values()
        return store

    return run


def tokens(store):
    fields = [(part.ids, part.weights, part.context, part.types) for made in store for part in made.parts]
    return [[None if field is None else field.tolist() for field in part] for part in fields]


@pytest.mark.parametrize("name", CASES)
def test_a_huge_text_is_tokenized_only_as_far_as_it_is_kept(name, prepared, work, monkeypatch, tmp_path):
    family, method, row = CASES[name]
    (template := tmp_path / "tools.jinja").write_text(TOOLS)
    stores = []

    def run(text, **settings):
        rows = [row(text) | {"label": label} for label in "ab"] if method == "classify" else [row(text)]
        settings |= {"template": str(template)} if name == "tool result" else {}
        stores.append(prepared(rows, family, method, **settings))

    assert work(run, PROSE * 100)["tokenized"] < len(PROSE) * 100 / 6
    assert "over max_length by at least" in stores[0].account.cut[0]["reason"]
    monkeypatch.setattr(codec, "_CHARACTERS_PER_TOKEN", 10**9)  # nothing is shortened
    monkeypatch.setattr(codec.Codec, "shorten_together", lambda _, texts, limit: texts)
    run(PROSE[:2000])
    assert tokens(stores[0]) == tokens(stores[1])


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
@pytest.mark.parametrize("column", ["question", "system"])
def test_a_huge_prompt_is_dropped_unread(method, column, prepared, work):
    fine = FINE | {"chosen": "cat", "rejected": "dog"}
    stores, rows = [], [fine, fine | {column: PROSE * 100}]
    assert work(lambda: stores.append(prepared(rows, method=method)))["tokenized"] < len(PROSE) * 10
    (note,) = stores[0].account.dropped
    assert note["line"] == 2 and "max_length" in note["reason"]


def test_an_encoder_decoder_keeps_every_answer_of_a_long_chat(prepared, work):
    def chat(count):
        return [
            {
                "messages": [
                    said for n in range(count) for said in (user("red cat?"), assistant(WORDS[n % 11]))
                ]
            }
        ]

    stores = []
    few, many = (work(lambda n=n: stores.append(prepared(chat(n), "t5"))) for n in (500, 2000))
    assert few["rendered"] == many["rendered"]
    parts = tokens(stores[1])
    assert len(parts) == 2000 and parts[1999] == parts[1999 % 11 + 22] and len(parts[-1][2]) == 48


@pytest.mark.parametrize(("family", "method"), [("llama", "text"), ("bert", "mlm")])
def test_a_huge_document_reaches_the_tokenizer_a_little_at_a_time(
    family, method, prepared, work, monkeypatch
):
    monkeypatch.setattr("tunery.data.encoders.documents._BATCH_CHARACTERS", 20_000)
    text = (PROSE * 12).replace(" ", "-")
    assert work(prepared, [{"text": text}], family, method)["at once"] < len(text) / 3


@pytest.mark.parametrize("method", ["classify", "mlm"])
def test_a_text_that_the_tokenizer_cannot_divide_is_refused_by_its_line(method, prepared, monkeypatch):
    for module in (codec, cuts):
        monkeypatch.setattr(module, "MAX_UNSPLIT", 20_000)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat"]
    tokenizer = BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    rows = [{"text": "cat", "label": "a"}, {"text": "a" * 500_000, "label": "b"}]
    with pytest.raises(DataError, match=r"rows\.jsonl(:|.* line )2: .*add whitespace"):
        prepared(rows, "bert", method, tokenizer=tokenizer)


@pytest.fixture
def scans():
    columns = {"question": WORDS * 4, "scan": [str(n) * 200_000 for n in range(44)], "answer": WORDS * 4}
    return pyarrow.table(columns | {"chosen": WORDS * 4, "rejected": ["no"] * 44})


@pytest.mark.parametrize("kind", ["parquet", "saved"])
@pytest.mark.parametrize("method", [None, "sft"])
def test_a_large_unused_column_is_not_read(kind, method, scans, prepared, tmp_path, monkeypatch):
    if kind == "parquet":
        pyarrow.parquet.write_table(scans, path := tmp_path / "scans.parquet")
    else:
        pytest.importorskip("datasets").Dataset(scans).save_to_disk(path := tmp_path / "scans")
    read, strip = set(), columnar.without_padding
    for module in ("columnar", "hub"):
        monkeypatch.setattr(
            f"tunery.data.readers.{module}.without_padding", lambda row: read.update(row) or strip(row)
        )
    store = prepared(str(path), method=method)
    assert "question" in read and "scan" not in read
    assert method is None or "not used: 'scan'" in store.account.shape
    assert tokens(store) == tokens(prepared(scans.drop_columns("scan").to_pylist(), method=method))


def test_a_large_column_is_read_for_whatever_may_need_it(scans, prepared, tmp_path):
    def written(table):
        pyarrow.parquet.write_table(table, path := tmp_path / "scans.parquet")
        return str(path)

    scans = scans.slice(2, 2)
    assert prepared(written(scans), method="grpo")[0].info.columns["scan"] == "2" * 200_000
    assert prepared(written(scans), columns={"completion": "scan"})[0].info.reference == "2" * 200_000
    formatted = prepared(written(scans), format=lambda row: {"question": "?", "answer": row["scan"][:3]})
    assert formatted[0].info.reference == "222"
    assert len(prepared(written(scans.select(["scan"])))) == 2


def test_a_repeated_cell_is_unpacked_a_few_rows_at_a_time(tmp_path):
    cell = pyarrow.DictionaryArray.from_arrays([0] * 300, ["x" * 100_000])
    pyarrow.parquet.write_table(
        pyarrow.table({"a": cell}), path := tmp_path / "a.parquet", store_schema=False
    )
    tracemalloc.start()
    try:
        assert sum(len(row.fields["a"]) for row in columnar.Parquet(path).rows()) == 30_000_000
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
