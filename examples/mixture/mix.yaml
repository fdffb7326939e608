# GRPO on two tasks at once, small enough for two CPU cores. Three prompts in four are sums.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
sources:
  sums:
    weight: 3
    data:
      train: ../sums/train.jsonl
      val: ../sums/val.jsonl
      system: Reply with only the number.
    reward: last_number
  capitals:
    data:
      train: capitals.csv
      prompt_column: question
      answer_column: city
    reward: [contains, rewards.py:brevity]
    scoring:
      weights: [1, 0.5]
data:
  retire_after: 2
run:
  dir: runs/mixture
  steps: 12
rollout:
  prompts: 4
  n: 6
  max_new_tokens: 12
val:
  n: 4
  temperature: 1.0
optim:
  lr: 2e-5
trainer:
  gradient_checkpointing: false
