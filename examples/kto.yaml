# KTO on LLaMA-Factory's 300 demo chats, half of them rated good and half bad. From the repository's root:
#   curl -LO https://raw.githubusercontent.com/hiyouga/LLaMA-Factory/main/data/kto_en_demo.json
#   tunery train examples/kto.yaml
# It prints the held-out rows' loss, accuracy and margin before the first step and after the last.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: kto_en_demo.json
method: kto
out: runs/kto
max_length: 256 # for a CPU: 176 rows have a prompt that leaves room for some of the answer
batch_size: 8
lr: 1e-5
warmup: 2
eval: {holdout: 0.25, samples: 0}
