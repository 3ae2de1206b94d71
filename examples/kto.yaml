# KTO on the demo's café orders, each with a right or a wrong response and a thumbs up or down.
#   tunery train examples/kto.yaml
#   tunery train examples/kto.yaml --data kto_en_demo.json --max-length 256   # LLaMA-Factory's demo file
# It prints the held-out rows' loss, accuracy and margin before the first step and after the last.
method: kto
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/kto.py:rated_orders
out: runs/kto
batch_size: 8
lr: 1e-5
warmup: 2
eval: {holdout: 0.25, samples: 0}
