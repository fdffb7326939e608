# GRPO in an environment of two turns. The model learns to give the password at the first.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  val: val.jsonl
agent:
  environment: gate.py:PasswordGate
run:
  dir: runs/environment
  steps: 10
rollout:
  prompts: 3
  n: 6
  max_new_tokens: 10
val:
  n: 4
  temperature: 1.0
optim:
  lr: 2e-5
  schedule: linear
trainer:
  gradient_checkpointing: false
