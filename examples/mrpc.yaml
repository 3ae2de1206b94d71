# Paraphrase detection on GLUE's MRPC, whose licence allows non-commercial research only.
#   WANDB_MODE=offline tunery train examples/mrpc.yaml
model: google-bert/bert-base-cased
data: ../shared/data/mrpc/train.tsv
labels: [not_equivalent, equivalent]  # the file has 0 and 1
out: runs/mrpc
max_length: 128
batch_size: 32
lr: 2e-5
schedule: linear
epochs: 2
eval: {data: {dev: ../shared/data/mrpc/dev.tsv}, every: epoch, best: dev/accuracy}
save: {every: epoch, keep: 2}
trackers: [wandb]
log_model: checkpoint
