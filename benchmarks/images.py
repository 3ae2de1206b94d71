"""Images: rows a second for tunery and for TRL, in the first epoch and over three.

    python benchmarks/images.py

Both teach SmolVLM-256M-Instruct the digits of examples/digits, one tile of 512 pixels for each row. The
vision encoder is frozen, and the projector and the language model train in full. TRL tries several settings,
and then takes its steps in turn with tunery, at the fastest. The first step counts as its epoch's mean.
"""

import json
import runpy
import tempfile
from pathlib import Path
from statistics import mean

from against_trl import add_options, compare, run_side
from sides import command_line

DIGITS = runpy.run_path(str(Path(__file__).parents[1] / "examples/digits/make_data.py"))
TILE, EPOCHS = 512, 3


def trl_trainer(job: dict, model, arguments: dict):
    import datasets
    import transformers
    import trl

    model.model.vision_model.requires_grad_(False)
    processor = transformers.AutoProcessor.from_pretrained(job["model"])
    processor.image_processor.size = {"longest_edge": TILE}
    file = Path(job["data"])
    rows = [
        {
            "prompt": [{"role": "user", "content": row["prompt"].removeprefix("<image>")}],
            "completion": [{"role": "assistant", "content": row["completion"]}],
            "images": [str(file.parent / name) for name in row["images"]],
        }
        for row in map(json.loads, file.read_bytes().splitlines())
    ]
    data = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    settings = trl.SFTConfig(**arguments, max_length=None, train_sampling_strategy="sequential")
    return trl.SFTTrainer(model, settings, train_dataset=data, processing_class=processor)


def recipe(job: dict) -> dict:
    return {"data": job["data"], "image_size": TILE}


def main() -> None:
    parser = command_line(__doc__)
    add_options(parser, batch_size=4, micro_batches=[1, 2, 4])
    parser.set_defaults(model="HuggingFaceTB/SmolVLM-256M-Instruct", attention=["sdpa"], steps=6 * EPOCHS)
    job = vars(parser.parse_args())
    if side := job.pop("side"):
        return run_side(side, recipe, trl_trainer, "AutoModelForImageTextToText")
    if (epoch := job["steps"] // EPOCHS) < 2 or job["steps"] % EPOCHS:
        parser.error(f"--steps must be a multiple of {EPOCHS}, with two or more in an epoch")
    with tempfile.TemporaryDirectory() as folder:
        file = DIGITS["write_digits"](Path(folder, "train.jsonl"), range(epoch * job["batch_size"]))
        results = compare(__file__, job | {"data": str(file)}, "rows")
    for label, steps in {"The first epoch": epoch, f"{EPOCHS} epochs": job["steps"]}.items():
        ours, theirs = (
            job["batch_size"] / mean([mean(found["seconds"][1:epoch]), *found["seconds"][1:steps]])
            for found in results
        )
        print(f"{label}: {ours:.3f} and {theirs:.3f} rows/s, {ours / theirs:.2f} ×")


if __name__ == "__main__":
    main()
