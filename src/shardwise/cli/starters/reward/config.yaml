# GRPO on a spreadsheet, with a reward of your own. The model learns to name a capital, and then to stop.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.csv
  val: val.csv
reward: reward.py:score
run:
  dir: runs/reward
  steps: 12
rollout:
  prompts: 4
  n: 6
  max_new_tokens: 16
val:
  n: 4
  temperature: 1.0
optim:
  lr: 2e-5
  schedule: linear
trainer:
  gradient_checkpointing: false
