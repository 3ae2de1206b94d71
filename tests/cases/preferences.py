from itertools import pairwise

from tiny_models import chat_rows, write_jsonl


def pair_rows(count):
    rows = chat_rows(count + 1)
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": f"no {other['completion']}"}
        for row, other in pairwise(rows)
    ]


def rated_rows(count):
    return [row | {"label": number % 3 != 1} for number, row in enumerate(chat_rows(count))]


def case(method, rows=pair_rows, **settings):
    return lambda tiny, folder: {
        "method": method,
        "model": str(tiny("llama")),
        "data": str(write_jsonl(folder / "pairs.jsonl", rows(11))),
        **settings,
    }


CASES = {
    "dpo": case("dpo"),
    "dpo-lora": case("dpo", lora={"rank": 4}),
    "reward": case("reward"),
    # Under LoRA the harness moves the policy off its reference, which the baseline needs.
    "kto": case("kto", rated_rows, lora={"rank": 4}, undesirable_weight=1.7),
    "orpo": case("orpo"),
    "simpo": case("simpo", beta=2),
}
