# GRPO with one tool, after sft.yaml. The model learns to look a guest up, and to answer with what it is told.
# No guest of val.jsonl is in the training data of either run.
model:
  path: runs/agent-sft
data:
  train: train.jsonl
  val: val.jsonl
  template: template.jinja
agent:
  tools: [hotel.py:room]
  max_turns: 2
reward: last_number
run:
  dir: runs/agent
  steps: 8
rollout:
  prompts: 3
  n: 8
  max_new_tokens: 32
val:
  n: 2
  temperature: 1.0
optim:
  lr: 2e-5
trainer:
  gradient_checkpointing: false
