# Supervised fine-tuning: the model learns to give each row's answer as its reply, with nothing around it.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sums/train.jsonl
  val: sums/val.jsonl
algorithm:
  loss: sft
sft:
  rows: 8
run:
  dir: runs/sft
  steps: 16
optim:
  lr: 1e-4
  schedule: linear
trainer:
  gradient_checkpointing: false
