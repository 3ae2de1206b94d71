model: <live LlamaForCausalLM>
revision: null
trust_remote_code: false
tokenizer: <live TokenizersBackend>
data:
- path: <live list>
out: simpo
resume: false
overwrite: false
teacher: null
teacher_revision: null
on_policy: false
method: simpo
lora: null
quantize: null
from_scratch: false
dropout: 0.0
save:
  every: null
  keep: 2
callbacks:
- <live <lambda>>
max_length: null
long_rows: truncate
bad_rows: fail
train_on: answers
template: null
template_args: {}
bare_prompts: false
date: '2026-12-29'
new_tokens: []
eos_token: null
add_special_tokens: true
append_eos: true
image_size: null
image_urls: false
documents: file
join_documents: false
seed: 0
steps: 4
epochs: null
batch_size: 4
shuffle: true
lr: 0.01
schedule: cosine
warmup: 0
weight_decay: 0
betas:
- 0.9
- 0.999
eps: 1.0e-08
clip: 1.0
optimizer: adamw
loss: null
balancing_loss: 0
train_vision: false
freeze: []
unfreeze: {}
max_new_tokens: 4
eval:
  data: {}
  holdout: 0.2
  holdout_seed: null
  every: null
  metrics: []
  answer_pattern: null
  samples: null
  best: null
  goal: null
  patience: null
  packing: true
trackers: []
log_model: null
columns: null
format: null
system: null
encoding: null
delimiter: null
quoting: null
header: null
sheet: null
config: null
mask_rate: 0.15
task: null
labels: null
tools: []
environment: null
max_turns: 8
tool_timeout: 60.0
beta: 0.1
desirable_weight: 1.0
undesirable_weight: 1.0
simpo_gamma: 0.5
rewards: []
rollout:
  size: null
  group: null
  passes: null
  temperature: 1.0
  resample: 0
kl:
  coefficient: 0.04
  target: null
ratio_clip: 0.2
advantage: normalized
critic:
  weight: 0.5
  clip: 0.2
  gamma: 1.0
  lam: 0.95
nlpo:
  top_p: 0.9
  min_tokens: 100
  refresh: 5
trpo:
  max_kl: 0.01
  iterations: 10
  damping: 0.1
device: cpu
devices: 1
shard: null
precision: fp32
memory: null
packing: true
share_prefixes: true
micro_batch_tokens: null
compile: null
