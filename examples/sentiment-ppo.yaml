# Teaches distilgpt2 to continue the first words of a review in a positive way.
#   tunery train examples/sentiment-ppo.yaml
method: ppo
model: distilbert/distilgpt2
data: examples/sentiment.py:reviews
rewards:
  - {path: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
max_new_tokens: 12
lora: {rank: 8}
steps: 48
batch_size: 32
lr: 1e-3
schedule: linear
rollout: {size: 64, passes: 1}
kl: 0.08

# Evaluation reports holdout/reward, and holdout/perplexity on the held-out sentences.
eval: {holdout: 0.1, every: 24}
train_on: all
append_eos: false
