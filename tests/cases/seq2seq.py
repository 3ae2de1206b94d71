from tiny_models import chat_rows, write_jsonl

CASES = {
    "seq2seq": lambda tiny, folder: {
        "model": str(tiny("t5")),
        "data": str(write_jsonl(folder / "pairs.jsonl", chat_rows(11))),
    }
}
