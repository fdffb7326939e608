# NOT RUN: DAPO with a 7B model on eight 80 GB GPUs, which trainer and vLLM share.
# Needs: pip install '.[datasets,math,vllm]'. Try `shardwise plan` and `shardwise check` on it first.
model:
  path: Qwen/Qwen2.5-7B-Instruct
  dtype: bfloat16
data:
  train: hf:openai/gsm8k:main:train
  val: hf:openai/gsm8k:main:test
  system: Solve the problem step by step, and put the final answer in \boxed{}.
  max_prompt_tokens: 1024
reward: math_verify
scoring:
  workers: 8
run:
  dir: runs/7b
  steps: 200
rollout:
  prompts: 256
  n: 8
  max_new_tokens: 2048
val:
  every: 10
algorithm:
  clip_high: 0.28
  mini_batches: 4
  importance: token
  filter_by: score
  overlong_buffer: 512
optim:
  lr: 1e-6
  warmup_steps: 10
trainer:
  ranks: 8
  micro_batch_tokens: 16384
generator:
  engine: vllm
  replicas: 8
  batch: 256
sync:
  mode: direct
checkpoint:
  every: 20
launch:
  colocate: true
