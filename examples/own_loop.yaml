# What own_loop.py trains on: the quick start's task.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sums/train.jsonl
  system: Reply with only the number.
reward: last_number
run:
  dir: runs/own-loop
rollout:
  n: 6
  max_new_tokens: 12
optim:
  lr: 1e-5
trainer:
  gradient_checkpointing: false
