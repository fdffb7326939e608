# PPO with a critic on the quick start's task, small enough for two CPU cores.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sums/train.jsonl
  val: sums/val.jsonl
  system: Reply with only the number.
reward: last_number
run:
  dir: runs/ppo
  steps: 16
rollout:
  prompts: 6
  n: 4
  max_new_tokens: 12
val:
  n: 4
  temperature: 1.0
algorithm:
  advantage: gae
critic:
  lr: 1e-4
optim:
  lr: 2e-5
trainer:
  gradient_checkpointing: false
