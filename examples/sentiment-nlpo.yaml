# Teaches distilgpt2 to continue the first words of a review in a positive way. Run it from the repository's root.
# The data is the UCI Sentiment Labelled Sentences (Kotzias et al., 2015); its labels are not used.
method: nlpo
model: distilbert/distilgpt2
data: ../shared/data/sentiment
header: [sentence, label]
delimiter: tab
quoting: false
format: examples/sentiment.py:first_words
rewards:
  - {path: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
max_new_tokens: 12
lora: {rank: 8}
steps: 48
batch_size: 32
lr: 1e-3
schedule: linear
rollout: {size: 64, passes: 1}
kl: 0.1
nlpo: {top_p: 0.95}

# Evaluation reports holdout/reward, and holdout/perplexity on the held-out sentences, whole and as written.
eval: {holdout: 0.1, every: 24}
train_on: all
append_eos: false
