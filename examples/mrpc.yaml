# Paraphrase detection on GLUE's MRPC, whose licence allows non-commercial research only.
#   pip install '.[datasets,wandb]'
#   WANDB_MODE=offline tunery train examples/mrpc.yaml
model: google-bert/bert-base-cased
data: nyu-mll/glue
config: mrpc
out: runs/mrpc
max_length: 128
batch_size: 32
lr: 2e-5
schedule: linear
epochs: 2
eval: {data: {dev: {path: nyu-mll/glue, split: validation}}, every: epoch, best: dev/accuracy}
save: {every: epoch, keep: 2}
trackers: [wandb]
log_model: checkpoint
