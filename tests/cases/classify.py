from tiny_models import labelled_rows, write_jsonl


def case(family, change, **settings):
    rows = [row | change(number, row) for number, row in enumerate(labelled_rows(11))]
    return lambda tiny, folder: {
        "model": str(tiny(family)),
        "data": str(write_jsonl(folder / "labelled.jsonl", rows)),
        **settings,
    }


CASES = {
    "classify-pairs": case("bert", lambda i, row: {"text_pair": " runs" * (1 + i % 3)}),
    "classify-multi-label-lora": case(
        "bert", lambda i, row: {"label": [row["label"], "odd"][: 1 + i % 2]}, lora={"rank": 4}
    ),
    "classify-regression-decoder": case(
        "llama", lambda i, row: {"text": "red cat sings and " + row["text"], "label": i / 4}
    ),
}
