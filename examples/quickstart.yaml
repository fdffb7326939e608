# GRPO on sums of two digits, small enough for two CPU cores.
# The model learns to write "3 + 5 = 8" and stop. It does not learn arithmetic.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sums/train.jsonl
  val: sums/val.jsonl
  system: Reply with only the number.
reward: last_number
run:
  dir: runs/quickstart
  steps: 20
rollout:
  prompts: 4
  n: 6
  max_new_tokens: 12
val:
  n: 4
  temperature: 1.0
optim:
  lr: 2e-5
  schedule: linear  # at a constant rate, one late step can undo what was learnt
trainer:
  gradient_checkpointing: false
