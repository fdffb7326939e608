model: {path: model}
data: {train: prompts.jsonl, val: prompts.jsonl}
reward: reward.py:vowels
run: {steps: 4}
rollout: {prompts: 4, n: 3, max_new_tokens: 9, temperature: 0.8}
optim: {lr: 3e-3, warmup_steps: 2, weight_decay: 0.1}
trainer: {micro_batch_tokens: 100}
