# On-policy distillation on the quick start's prompts, small enough for two CPU cores.
# There is no reward: the model learns to answer as its teacher does.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: sums/train.jsonl
  val: sums/val.jsonl
  system: Reply with only the number.
reward: none
run:
  dir: runs/distil
  steps: 6
rollout:
  prompts: 8
  n: 3
  max_new_tokens: 12
val:
  n: 3
  temperature: 1.0
optim:
  lr: 2e-5
trainer:
  gradient_checkpointing: false
