# Restaurant descriptions from lists of facts, on the E2E NLG data.
#   pip install '.[datasets,metrics]'
#   tunery train examples/e2e.yaml
#   tunery eval runs/e2e
model: HuggingFaceTB/SmolLM2-135M-Instruct
# The dataset's main branch has a loading script, so this reads the hub's Parquet conversion.
# This short run trains on the small validation split. For a longer one, take the train split.
data: {path: tuetschek/e2e_nlg, revision: refs/convert/parquet, split: validation}
columns: {prompt: meaning_representation, completion: human_reference}
system: Describe the restaurant in one or two sentences, using every fact given.
out: runs/e2e
steps: 40 # 640 of the 4,672 rows, drawn at random
batch_size: 16
lr: 2e-4
warmup: 4
max_new_tokens: 64
eval:
  data:
    # The first 60 inputs, with all their references.
    test: {path: tuetschek/e2e_nlg, revision: refs/convert/parquet, split: test, limit: 421}
  metrics: [bleu, chrf, rougeL]
