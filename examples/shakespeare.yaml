# An English model starts to learn Russian from a folder of prose and verse, one file of it in cp1251.
#   tunery train examples/russian.yaml
#   tunery chat runs/russian --prompt "Было восемь часов утра"
model: distilbert/distilgpt2
data: ../shared/data/russian
out: runs/russian
max_length: 256
batch_size: 8
lr: 3e-4
warmup: 5
steps: 30  # of the 508 in an epoch
eval: {holdout: 0.004, every: 10, best: perplexity}
