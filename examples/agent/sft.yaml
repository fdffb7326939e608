# The model has never called a tool, so a few steps of SFT show it the form of a call and of an answer.
# They do not show a good agent. Of every three conversations, one guesses without a call, one calls
# and then ignores the result, and one is right. Which of these pays is left for rl.yaml to find.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sft.jsonl
  template: template.jinja
  shuffle: false  # so that each step has one conversation of each kind
algorithm:
  loss: sft
sft:
  rows: 3
run:
  dir: runs/agent-sft
  steps: 12
optim:
  lr: 2e-4
  schedule: linear
trainer:
  gradient_checkpointing: false
