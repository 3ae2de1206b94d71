# Café orders as JSON. The rows are model-written, from a few sentence patterns.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/demo/train.jsonl
epochs: 2
batch_size: 16
lr: 1e-4
save: {keep: 1}
