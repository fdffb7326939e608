# NOT RUN: Qwen3-30B-A3B on samples of up to 64,000 tokens, with two hosts of eight 80 GB GPUs, which trainer and vLLM
# share. `shardwise plan examples/30b-moe-64k-16gpus.yaml --device-memory 80GB` says that it fits.
# Needs: pip install '.[datasets,math,vllm,ray]', and a Ray cluster; see cluster/. Try `shardwise check` on it first.
model:
  path: Qwen/Qwen3-30B-A3B-Thinking-2507  # its context is 262,144 tokens; that of Qwen/Qwen3-30B-A3B is only 40,960
  dtype: bfloat16
data:
  train: hf:openai/gsm8k:main:train  # only to show the form: it takes harder problems to need such replies
  system: Solve the problem step by step, and put the final answer in \boxed{}.
  max_prompt_tokens: 2000
reward: math_verify
scoring:
  workers: 8
run:
  dir: runs/30b
  steps: 200
rollout:
  prompts: 32
  n: 8
  max_new_tokens: 62000
algorithm:
  clip_high: 0.28
  importance: token
optim:
  lr: 1e-6
  warmup_steps: 10
trainer:
  ranks: 16
  ep: 8  # tokens travel to their experts within a host
  cp: 4  # each rank of a row has one of the four key-value heads, and 16,000 tokens
  micro_batch_tokens: 64000
  replay_routing: true
generator:
  engine: vllm
  replicas: 4
  tp: 4
  batch: 24  # so many samples of the full length fit in vLLM's 70% of a GPU
checkpoint:
  every: 20
launch:
  backend: ray
  nodes: 2
  accelerators: 8
  colocate: true
  timeout: 14400
