# After sft.yaml: the model learns from rewards alone to use its calculator every time.
method: grpo
model: runs/calculator-sft
data: runs/calculator-data/train.jsonl
tools: examples/calculator/calculator.py:calculate
rewards: examples/calculator/calculator.py:correct
max_turns: 2
max_new_tokens: 20
max_length: 160
lora: {rank: 16}
lr: 3e-4
schedule: constant
batch_size: 32
rollout: {group: 4}
steps: 20
eval: {data: runs/calculator-data/dev.jsonl, every: 10}
out: runs/calculator
