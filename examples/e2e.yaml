# Restaurant descriptions from lists of facts, on the E2E NLG data. From the repository's root:
#   tunery train examples/e2e.yaml
#   tunery eval runs/e2e
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: ../shared/data/e2e_nlg/devset.csv
columns: {prompt: mr, completion: ref}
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
    test: {path: ../shared/data/e2e_nlg/testset_w_refs.csv, limit: 421}
  metrics: [bleu, chrf, rougeL]
