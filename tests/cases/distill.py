from tiny_models import chat_rows, write_jsonl

WIDER = {"hidden_size": 48, "vocab_size": 400}
"""With the gemma family, a teacher of another width, with soft caps and a head that is padded further."""


def lesson_rows(count, bare):
    """The rows whose numbers are in `bare` have no answer."""
    return [{"prompt": row["prompt"]} if n in bare else row for n, row in enumerate(chat_rows(count))]


def case(bare, **settings):
    return lambda tiny, folder: {
        "model": str(tiny("llama")),
        "teacher": str(tiny("gemma", **WIDER)),
        "data": str(write_jsonl(folder / "lessons.jsonl", lesson_rows(11, bare))),
        "system": "red cat sings",
        "max_new_tokens": 6,
        **settings,
    }


CASES = {
    "distill": case(()),
    "distill-on-policy": case(range(11), rollout={"temperature": 0.8}),
    "distill-mixed-lora": case(range(0, 11, 2), lora={"rank": 4}),
}
