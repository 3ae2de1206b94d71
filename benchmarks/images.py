"""Images: rows a second for tunery and for TRL, in the first epoch and over three.

    python benchmarks/images.py

Both teach SmolVLM-256M-Instruct the digits of examples/digits, one tile of 512 pixels for each row. The
tower is frozen, and the projector and the language model train in full. TRL runs the first epoch with
several settings, and its fastest runs all three. The first step counts as a mean step of its epoch.
"""

import argparse
import json
import runpy
import tempfile
from pathlib import Path
from statistics import mean

from against_trl import run_trl, run_tunery
from sides import fastest, hardware, measure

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


def compare(job: dict) -> None:
    steps = job["steps"]

    def rates(name: str, epochs: int, **side: object) -> dict:
        result = measure(__file__, job=job | {"steps": epochs * steps}, **side)
        seconds = [mean(result["seconds"][1:steps]), *result["seconds"][1:]]
        found = [job["batch_size"] / mean(seconds[: count * steps]) for count in range(1, epochs + 1)]
        shown, losses = (" ".join(f"{x:.3g}" for x in values) for values in (found, result["loss"][:3]))
        print(
            f"{name:28} rows/s up to each epoch: {shown}  {result['peak'] / 1e9:.2f} GB  losses {losses}",
            flush=True,
        )
        return {"rates": found, "side": side}

    def trl(micro_batch: int, attention: str, epochs: int = 1) -> dict:
        return rates(
            f"TRL: micro-batch {micro_batch}, {attention}",
            epochs,
            micro_batch=micro_batch,
            attention=attention,
        )

    print(hardware())
    ours = rates("tunery", EPOCHS)["rates"]
    best = fastest(trl, lambda result: result["rates"][0], job["micro_batches"], job["attention"])
    theirs = trl(**best["side"], epochs=EPOCHS)["rates"]
    first = ours[0] / max(theirs[0], best["rates"][0])
    print(f"tunery / TRL: {first:.2f} × in the first epoch, {ours[-1] / theirs[-1]:.2f} × over {EPOCHS}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--steps", type=int, default=6, help="in an epoch")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2, 4], help="for TRL to try")
    parser.add_argument("--attention", nargs="+", default=["sdpa"], help="for TRL to try")
    parser.add_argument("--side", type=json.loads, help=argparse.SUPPRESS)
    job = vars(parser.parse_args())
    if not (side := job.pop("side")):
        with tempfile.TemporaryDirectory() as folder:
            file = DIGITS["write_digits"](
                Path(folder, "train.jsonl"), range(job["steps"] * job["batch_size"])
            )
            compare(job | {"data": str(file)})
    elif (job := side.pop("job")) and side:
        run_trl(trl_trainer, job, **side, auto_class="AutoModelForImageTextToText")
    else:
        run_tunery({"data": job["data"], "image_size": TILE}, job)
