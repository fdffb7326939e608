# GRPO on an agent of your own, which gives the model a second try at a sum.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sums/train.jsonl
  val: sums/val.jsonl
agent:
  rollout: agent.py:rollout
run:
  dir: runs/rollout
  steps: 10
rollout:
  prompts: 3
  n: 6
  max_new_tokens: 12
val:
  n: 2
  temperature: 1.0
optim:
  lr: 2e-5
  schedule: linear
trainer:
  gradient_checkpointing: false
