model:
  path: /project/model
  dtype: auto
  context: null
  packing: true
  image_options: {}
data:
  train:
  - /project/prompts.jsonl
  val:
  - /project/prompts.jsonl
  prompt_column: prompt
  answer_column: answer
  image_column: images
  source_column: data_source
  system: null
  template: model
  template_options: {}
  max_prompt_tokens: null
  overlong: refuse
  shuffle: true
  drop_last: false
reward: /project/reward.py:vowels
scoring:
  workers: 1
  concurrency: 32
  timeout: 60.0
  retries: 0
  drop_rate: 0.0
  kwargs: {}
run:
  dir: /project/run
  steps: 2
  epochs: null
  seed: 0
  dry: false
  memory_snapshot: false
  trackers: []
  project: shardwise
  name: null
rollout:
  prompts: 4
  n: 3
  max_new_tokens: 9
  temperature: 0.8
  stop: []
  ahead: 0
val:
  every: null
  at_start: true
  n: 1
  temperature: 0.0
  top_p: 1.0
  top_k: null
  max_new_tokens: null
  passing: 1.0
algorithm:
  advantage: grpo
  loss: ppo
  aggregation: null
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  kl_coef: 0.0
  kl: k3
  entropy_coef: 0.0
  mini_batches: 1
  epochs: 1
  importance: null
  importance_cap: 2.0
  importance_floor: null
  filter_by: null
  filter_rounds: 10
  filter_prompts: null
  overlong_buffer: 0
  overlong_penalty: 1.0
lora:
  rank: null
  alpha: 32.0
  targets: []
optim:
  lr: 0.003
  schedule: constant
  warmup_steps: 2
  warmup_fraction: 0.0
  final_lr_fraction: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.1
  max_grad_norm: 1.0
trainer:
  ranks: 1
  tp: 1
  replicas: 1
  micro_batch_tokens: 100
  gradient_checkpointing: true
  offload:
    optimizer: none
    optimizer_fraction: 1.0
    params: none
    reference: none
    activations: none
    parked: null
    budget: 128MiB
    dir: null
generator:
  engine: builtin
  replicas: 1
  tp: 1
  batch: null
  engine_args: {}
  python: null
sync:
  mode: staged
  budget: 256MiB
checkpoint:
  every: 50
  minutes: null
  keep: 3
  keep_best: true
  background: false
launch:
  backend: local
  address: null
  nodes: null
  colocate: null
  timeout: 3600.0
  silence: 120.0
  restarts: 3
