"""The sampler against `model.generate`: the same model, precision and GSM8K prompts.

    python benchmarks/sampling.py
    python benchmarks/sampling.py --precision fp32 --new-tokens 64 --caches dynamic

A step generates every completion once. The sides take their steps in turn, and the first is not timed. Tokens
count up to and with each end token, and the time includes the prefill. `generate` gets one left-padded batch,
SDPA and tunery's allocator settings, and is credited with the faster of its KV caches.
"""

import time
from functools import partial

import numpy as np
import torch
from corpora import chat, gsm8k
from sides import MODEL, alternate, command_line, hardware, pause, report

from tunery.devices.accelerators import open_device
from tunery.models.backends import Blockwise
from tunery.models.loading.locating import locate
from tunery.models.loading.pretrained import load_model, load_tokenizer
from tunery.models.networks.causal import CausalNetwork
from tunery.sampling.sampler import sample

CASES = {"32 prompts, greedy": (32, 1, 0.0, 1.5), "8 samples of 4 prompts": (4, 8, 1.0, 2.5)}
"""Prompts, samples of each, temperature, and the speed-up to reach."""


def ours(network, tokenizer, prompts, group, temperature, limit):
    rows = [np.array(prompt, np.int32) for prompt in prompts for _ in range(group)]
    options = {"stop_ids": [tokenizer.eos_token_id], "temperature": temperature, "seeds": range(len(rows))}
    with network.taking(Blockwise()):
        return sum(len(found.ids) for found in sample(network, rows, max_new_tokens=limit, **options))


def generate(cache, network, tokenizer, prompts, group, temperature, limit):
    inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    sampling = {"temperature": temperature, "top_k": 0, "num_return_sequences": group} if temperature else {}
    torch.manual_seed(0)
    with torch.inference_mode():
        ids = network.stock.generate(
            **inputs.to(network.device.torch),
            max_new_tokens=limit,
            do_sample=bool(temperature),
            cache_implementation=cache,
            **sampling,
        )
    ends = ids[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id
    return int((ends.cumsum(1) - ends.long() == 0).sum())


def run_side(case, cache, model, device, precision, new_tokens, steps):
    """tunery's side has no `cache`."""
    device, ref = open_device(device, precision), locate(model)
    tokenizer = load_tokenizer(ref)
    loaded = load_model(ref, CausalNetwork.auto_class, device.dtype).to(device.torch)
    network = CausalNetwork(loaded, device).eval()
    count, group, temperature, _ = CASES[case]
    chats = [chat(user=row["question"]) for row in gsm8k(count, "test")]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    side, tokens, seconds = partial(generate, cache) if cache else ours, [], []
    for _ in range(steps):
        start = time.perf_counter()
        tokens.append(side(network, tokenizer, prompts, group, temperature, new_tokens))
        seconds.append(time.perf_counter() - start)
        pause()
    report(tokens=tokens[-1], rate=sum(tokens[1:]) / sum(seconds[1:]))


def main():
    parser = command_line(__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--caches", nargs="*", default=["dynamic", "static"], help="for generate to try")
    parser.add_argument("--steps", type=int, default=6)
    job = vars(parser.parse_args())
    if side := job.pop("side"):
        return run_side(**side)
    caches = [None, *job.pop("caches")]
    print(f"{hardware()}\n{job['model']}, up to {job['new_tokens']} new tokens")
    for case, (*_, target) in CASES.items():
        results = alternate(__file__, [job | {"case": case, "cache": cache} for cache in caches])
        for cache, found in zip(caches, results, strict=True):
            name = f"generate, {cache} cache" if cache else "tunery"
            print(f"{case:24}{name:26}{found['tokens']:6} tokens {found['rate']:7.0f} tokens/s", flush=True)
        rate, *theirs = (found["rate"] for found in results)
        if theirs:
            print(f"{case:24}{rate / max(theirs):.2f} × the speed (the target is {target})")


if __name__ == "__main__":
    main()
