"""One tool on one job of the GPU table. `gpu.py` starts it, and sends a line when the GPU is its own."""

import inspect
import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from gpu_jobs import JOBS, LONGEST, Job
from sides import matmul_rate, report, trainer_arguments

RATE = 1e-4


class Clock:
    """Reports after the last timed step and ends the process, so that no time goes into saving."""

    def __init__(self, job: Job, rows: list[dict], more=lambda seconds: {}) -> None:
        self.job, self.more, self.times, self.losses = job, more, [time.perf_counter()], []
        self.rows = rows[job.untimed * job.batch_size :][: job.timed * job.batch_size]

    def tick(self, loss: float) -> None:
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        self.losses.append(round(float(loss), 3))
        if len(self.losses) == self.job.untimed + self.job.timed:
            seconds = self.times[-1] - self.times[self.job.untimed]
            peak = {"peak": torch.cuda.max_memory_allocated()} if torch.cuda.is_available() else {}
            rate, first = (
                sum(len(row["input_ids"]) for row in self.rows) / seconds,
                self.times[1] - self.times[0],
            )
            report(
                rate=round(rate),
                first=round(first),
                losses=self.losses[:: len(self.losses) - 1],
                **peak,
                **self.more(seconds),
            )
            os._exit(0)


def necessary_flops(job: Job, config, rows: list[dict]) -> float:
    """Of the matmuls that these steps cannot do without: shared tokens once, and nothing computed again."""
    import numpy as np
    import torch
    import transformers

    from tunery.models.batch import grow_tree

    with torch.device("meta"):
        blocks = transformers.AutoModelForCausalLM.from_config(config).model.layers
    # A token meets only its own experts. A recurrent layer's scan is left out.
    active = sum(
        p[0].numel() * config.num_experts_per_tok if ".experts." in name else p.numel() * (p.ndim == 2)
        for name, p in blocks.named_parameters()
    )
    queries = config.head_dim * config.num_attention_heads * sum(hasattr(b, "self_attn") for b in blocks)
    each, flops = 4 if job.rank else 6, 0.0  # a frozen weight needs no gradient
    for start in range(0, len(rows), job.batch_size):
        for branch in grow_tree(
            [np.array(row["input_ids"][:-1]) for row in rows[start : start + job.batch_size]]
        ):
            length, shared = len(branch.places), branch.shared
            flops += each * active * (length - shared) + 6 * queries * (length**2 - shared**2)
    targets = sum(label >= 0 for row in rows for label in row["labels"][1:])
    return flops + each * config.hidden_size * config.vocab_size * targets


def run_tunery(job: Job, model: Path, rows: list[dict], settings: dict) -> None:
    import transformers

    import tunery

    def more(seconds: float) -> dict:
        flops, most = (
            necessary_flops(job, transformers.AutoConfig.from_pretrained(model), clock.rows),
            matmul_rate(),
        )
        backend = json.loads((out / "run.json").read_text())["backend"]
        return {
            "share": round(flops / seconds / most, 3),
            "matmul_tflops": round(most / 1e12),
            "backend": backend,
        }

    clock, out = Clock(job, rows, more), Path(tempfile.mkdtemp(), "run")
    recipe = {"model": str(model), "data": rows, "batch_size": job.batch_size, "shuffle": False, "lr": RATE}
    # Runs this short would not repay compiling, which real ones do.
    recipe |= {"schedule": "constant", "max_length": LONGEST, "compile": True, "steps": 1000}
    recipe |= {"lora": {"rank": job.rank} if job.rank else None}
    tunery.train(**recipe | settings, out=out, callbacks=[lambda step: clock.tick(step.metrics["loss"])])


def unpadded_attention(layer, query, key, value, mask, scaling=None, **lengths):
    """PyTorch's own FlashAttention, for the Trainer where the flash-attn package is missing."""
    import torch

    ends, longest = lengths["cu_seq_lens_q"], int(lengths["max_length_q"])
    states = [x[0].transpose(0, 1).bfloat16() for x in (query, key, value)]
    found = torch.ops.aten._flash_attention_forward(
        *states, ends, ends, longest, longest, 0.0, True, False, scale=scaling
    )
    return found[0][None], None


def run_peer(tool: str, job: Job, folder: Path, rows: list[dict], settings: dict) -> None:
    import datasets
    import peft
    import torch
    import transformers

    class Ticking(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            clock.tick(logs["loss"])

    clock, gpu = Clock(job, rows), torch.cuda.is_available()
    micro, checkpointing = settings.get("micro", job.batch_size), settings.get("checkpointing", False)
    steps = job.untimed + job.timed + 1
    arguments = trainer_arguments(tempfile.mkdtemp(), steps, job.batch_size, micro, RATE, gpu) | {
        "gradient_checkpointing": bool(checkpointing),
        "warmup_steps": 0,
        "weight_decay": 0.0,
        "train_sampling_strategy": "sequential",
        "disable_tqdm": True,
    }
    data, lora = datasets.Dataset.from_list(rows), {"r": job.rank, "lora_alpha": 2 * job.rank} | job.layers
    if tool == "unsloth":
        import trl
        from unsloth import FastLanguageModel

        options = {"max_seq_length": LONGEST, "use_gradient_checkpointing": checkpointing}
        model, tokenizer = FastLanguageModel.from_pretrained(
            str(folder), dtype=torch.bfloat16, load_in_4bit=False, full_finetuning=not job.rank, **options
        )
        model = FastLanguageModel.get_peft_model(model, **lora, **options) if job.rank else model
        config = trl.SFTConfig(**arguments, max_length=LONGEST)
        trainer = trl.SFTTrainer(model=model, args=config, train_dataset=data, processing_class=tokenizer)
    else:
        padded = settings.get("padded")
        transformers.AttentionInterface.register("unpadded", unpadded_attention)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.bfloat16 if job.rank else torch.float32,
            device_map="cuda" if gpu else None,
            # A step of one row needs no packing, and SDPA may have a faster kernel for it.
            attn_implementation="unpadded" if gpu and job.batch_size > 1 and not padded else "sdpa",
            use_cache=False,
        )
        if job.rank:
            model = peft.get_peft_model(
                model, peft.LoraConfig("CAUSAL_LM", **{"target_modules": "all-linear"} | lora)
            )
        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=job.batch_size > 1)
        if padded:
            collator = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(folder))
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(**arguments, use_liger_kernel=gpu), collator, data
        )
    trainer.add_callback(Ticking())
    trainer.train()


def run_decoding(model: Path, rows: list[dict], repeats: int = 5, new_tokens: int = 256) -> None:
    """A rollout of GRPO: 8 answers to each of 32 prompts, at temperature 1, with reading the prompts."""
    import numpy as np
    import torch
    import transformers

    from tunery.devices.accelerators import open_device
    from tunery.run.assembly import assemble
    from tunery.run.job import new_job
    from tunery.sampling.sampler import sample
    from tunery.settings.loading import make_recipe

    prompts = [row["input_ids"][: row["labels"].count(-100)] for row in rows[:32] for _ in range(8)]

    def rate(work) -> int:
        work()
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        return round(repeats * len(prompts) * new_tokens / (time.perf_counter() - began))

    def ours(lora: dict | None) -> int:
        recipe = {"method": "grpo", "model": str(model), "lora": lora, "compile": True, "steps": 1}
        recipe |= {"data": [{"prompt": "What is 1 + 1?", "answer": "2"}] * 8, "rewards": ["exact_match"]}
        network = assemble(new_job(make_recipe(recipe)), open_device()).executor.network
        asked = [np.array(ids, np.int32) for ids in prompts]
        return rate(partial(sample, network, asked, max_new_tokens=new_tokens, stop_ids=[], temperature=1.0))

    def generate(cache: str) -> None:
        options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "cache_implementation": cache}
        assert (
            stock.generate(**inputs, max_new_tokens=new_tokens, **options).cpu().shape[1]
            == width + new_tokens
        )

    found = {"rate": ours(None), "lora": ours({"rank": 16})}
    stock = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16, device_map="auto")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(stock.device)
    width = inputs["input_ids"].shape[1]
    # With a static cache, `generate` compiles the model and replays it as a CUDA graph.
    report(**found, generate={cache: rate(partial(generate, cache)) for cache in ("dynamic", "static")})


def import_unsloth() -> None:
    """It turns FlashAttention on only where this call has `enable_gqa`, which older torch does without."""
    from torch.nn.attention import varlen

    attend = varlen.varlen_attn
    if "enable_gqa" not in inspect.signature(attend).parameters:

        def with_the_argument(*states, scale=None, window_size=(-1, -1), enable_gqa=False):
            return attend(*states, scale=scale, window_size=window_size)

        varlen.varlen_attn = with_the_argument
    import unsloth  # noqa: F401


def main(side: str, job: str, models: str, settings: dict | None = None) -> None:
    if side == "unsloth":  # it patches the other libraries, so it comes first
        import_unsloth()
    import peft  # noqa: F401
    import transformers.trainer  # noqa: F401

    input()
    name = "lora-0.6b" if side == "decode" else job
    model, rows = Path(models, JOBS[name].model), json.loads(Path(models, f"{name}.json").read_text())
    if side == "decode":
        run_decoding(model, rows)
    else:
        (run_tunery if side == "tunery" else partial(run_peer, side))(JOBS[name], model, rows, settings)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
