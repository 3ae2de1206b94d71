# A short start for grpo.yaml: the model learns how a call is written, and mostly guesses. First write the data:
#   python examples/calculator/calculator.py
model: HuggingFaceTB/SmolLM2-135M-Instruct
template: examples/calculator/template.jinja
data: runs/calculator-data/chats.jsonl
lora: {rank: 16}
lr: 1e-3
batch_size: 8
out: runs/calculator-sft
