# Teach a vision-language model to read handwritten digits of 8 × 8 pixels.
#   pip install scikit-learn
#   python examples/digits/make_data.py
#   tunery train examples/digits/recipe.yaml
#   tunery chat runs/digits --image runs/digits-data/images/1400.png --prompt "Which digit is this? Answer with the digit alone."
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: runs/digits-data/train.jsonl
out: runs/digits
image_size: 512 # one tile, where the model's own setting would make 17
lora: {rank: 16}
epochs: 3
batch_size: 8
lr: 5e-4
max_new_tokens: 4
eval:
  data: {test: runs/digits-data/test.jsonl}
  metrics: [exact_match]
  answer_pattern: '\d' # so that "7." counts as right, which the model answers before training
