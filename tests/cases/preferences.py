from itertools import pairwise

from tiny_models import chat_rows, write_jsonl


def pair_rows(count):
    rows = chat_rows(count + 1)
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": f"no {other['completion']}"}
        for row, other in pairwise(rows)
    ]


def case(method, **settings):
    return lambda tiny, folder: {
        "method": method,
        "model": str(tiny("llama")),
        "data": str(write_jsonl(folder / "pairs.jsonl", pair_rows(11))),
        **settings,
    }


CASES = {"dpo": case("dpo"), "dpo-lora": case("dpo", lora={"rank": 4}), "reward": case("reward")}
