# Continued pretraining on raw text: distilgpt2 on Shakespeare's plays.
#   pip install '.[datasets]'
#   tunery train examples/shakespeare.yaml
#   tunery chat runs/shakespeare --prompt "ROMEO:" --temperature 0.8 --max-new-tokens 64
method: text
model: distilbert/distilgpt2
# The dataset's main branch has a loading script, so this reads the hub's Parquet conversion.
data: &plays {path: karpathy/tiny_shakespeare, revision: refs/convert/parquet}
out: runs/shakespeare
max_length: 256
batch_size: 8
lr: 3e-4
warmup: 5
steps: 30
eval: {data: {validation: *plays}, every: 10, best: perplexity}
