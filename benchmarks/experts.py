"""LoRA on fused experts beside PEFT's own, on one CPU core: CPU time and peak memory of a micro-batch.

    python benchmarks/experts.py [--tokens 512] [--dtype bfloat16]

The models have random weights. Both sides run the same `transformers` model and PEFT adapter, and differ only
in the experts' forward pass. They take turns, and the fastest of five forward and backward passes counts.
"""

import time

from sides import alternate, command_line, hardware, pause, report

_BODY = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2}
_BODY |= {"head_dim": 64, "vocab_size": 1024, "pad_token_id": 0}
SHAPES = {
    "qwen3_moe": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 192},
    "gpt_oss": {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 512},
    "llama4_text": {"num_local_experts": 16, "num_experts_per_tok": 1, "intermediate_size": 768},
}


def side(kind: str, grouped: bool, tokens: int, dtype: str) -> None:
    import peft
    import torch
    import transformers

    from tunery.models.kernels.experts import grouped_forwards
    from tunery.models.kernels.layers import install

    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_BODY, **SHAPES[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"], target_parameters=stacks)
    model = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
    for layer, forward in grouped_forwards(model).items() if grouped else ():
        install(layer, forward, traced=True)
    ids, seconds = torch.randint(1024, (tokens // 128, 128)), []
    for _ in range(6):
        began = time.process_time()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        seconds.append(time.process_time() - began)
        pause()
    report(seconds=min(seconds[1:]), loss=loss.item())


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--dtype", default="float32")
    options = vars(parser.parse_args())
    if given := options.pop("side"):
        return side(**given)
    print(hardware(), "\n| Experts | Seconds, ours and PEFT's | Speed | Peak GB |\n|---|---|---:|---|")
    for kind in SHAPES:
        ours, theirs = alternate(__file__, [options | {"kind": kind, "grouped": on} for on in (True, False)])
        assert abs(ours["loss"] - theirs["loss"]) < 0.01
        print(
            f"| {kind} | {ours['seconds']:.2f}, {theirs['seconds']:.2f} "
            f"| {theirs['seconds'] / ours['seconds']:.1f} × "
            f"| {ours['peak'] / 1e9:.2f}, {theirs['peak'] / 1e9:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
