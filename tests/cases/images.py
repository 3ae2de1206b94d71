from vision_models import VISION, image_rows, write_image_rows

from cases import rl


def case(family, rows=None, **settings):
    return lambda tiny, folder: {
        "model": str(tiny(family)),
        "data": str(write_image_rows(folder / "rows.jsonl", rows or image_rows(6))),
        **settings,
    }


PAIRS = [
    {"prompt": row["prompt"], "images": row["images"], "chosen": row["completion"], "rejected": "no"}
    for row in image_rows(6)
]
CASES = {
    **{f"images-{family}": case(family) for family in VISION},
    "images-lora-tower": case("qwen3_vl", lora={"rank": 4}, train_vision=True),
    "images-dpo": case("smolvlm", PAIRS),
    "images-dpo-lora": case("gemma3_vl", PAIRS, lora={"rank": 4}),
    "images-grpo": lambda *given: rl.case("grpo")(*given) | case("qwen3_vl")(*given),
}
