# NOT RUN: GRPO with a 30B mixture of experts on Megatron Core, on sixteen 80 GB GPUs of two nodes, shared with vLLM.
# Needs: pip install '.[datasets,math,megatron,ray,vllm]', and Transformer Engine for speed.
# Try `shardwise plan` and `shardwise check` on it first.
model:
  path: Qwen/Qwen3-30B-A3B
  dtype: bfloat16
data:
  train: hf:openai/gsm8k:main:train
  system: Solve the problem step by step, and put the final answer in \boxed{}.
  max_prompt_tokens: 1024
reward: math_verify
scoring:
  workers: 8
run:
  dir: runs/megatron
  steps: 200
rollout:
  prompts: 256
  n: 8
  max_new_tokens: 2048
algorithm:
  importance: token
trainer:
  backend: megatron
  ranks: 16
  pp: 2  # a stage on each node
  tp: 2
  ep: 8
  micro_batch_tokens: 8192
  replay_routing: true
generator:
  engine: vllm
  replicas: 4
  tp: 4
checkpoint:
  every: 20
launch:
  backend: ray
  nodes: 2
  colocate: true
