# DAPO-style GRPO on GSM8K (OpenAI, MIT licence), for one GPU. Needs: pip install '.[datasets,math]'
# It has been tried only on a CPU, for a few steps of a smaller model.
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: hf:openai/gsm8k:main:train
  val: hf:openai/gsm8k:main:test
  system: Solve the problem step by step, and put the final answer in \boxed{}.
reward: math_verify
scoring:
  workers: 2
run:
  dir: runs/gsm8k
  epochs: 1
rollout:
  prompts: 32
  n: 8
  max_new_tokens: 512
val:
  every: 25
algorithm:
  clip_high: 0.28
  mini_batches: 2
optim:
  lr: 1e-6
