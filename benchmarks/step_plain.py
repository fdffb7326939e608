"""GRPO in plain transformers, on the arguments of `shardwise train`: the peer where TRL is not installed.

It samples a step in one batch from a bf16 copy, and trains fp32 weights under autocast, with a fused optimizer.
"""

import copy
import json
import sys
import time
from pathlib import Path

import torch
import transformers

from shardwise.base import plugins
from shardwise.config.parsing import parse
from shardwise.weights import device

MICRO_BATCH = 8  # samples


def main() -> None:
    config, on = parse(sys.argv[1:]), device.select(0)
    dtype, rollout = device.compute_dtype(config.model.dtype, on), config.rollout
    reward = plugins.load("reward", config.reward)
    rows = [json.loads(line) for line in Path(config.data.train[0]).read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model.path, dtype=torch.float32).to(on)
    sampler = copy.deepcopy(model).to(dtype).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), config.optim.lr, fused=True)

    for step in range(config.run.steps):
        started = time.perf_counter()
        chosen = [row for row in rows[step * rollout.prompts :][: rollout.prompts] for _ in range(rollout.n)]
        chats = [[{"role": "user", "content": row["prompt"]}] for row in chosen]
        prompts = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(on)
        tokens = sampler.generate(**prompts, max_new_tokens=rollout.max_new_tokens, do_sample=True, top_k=0)
        responses = tokens[:, prompts["input_ids"].shape[1] :]
        texts = tokenizer.batch_decode(responses, skip_special_tokens=True)
        rewards = torch.tensor(list(map(reward, texts, chosen)), device=on).view(-1, rollout.n)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).view(-1, 1)

        ended = (responses == tokenizer.eos_token_id).long()
        trained = (ended.cumsum(1) - ended) == 0
        mask = torch.cat([prompts["attention_mask"], trained], 1)
        for part in torch.arange(len(tokens), device=on).split(MICRO_BATCH):
            with torch.autocast(on.type, dtype, enabled=dtype != torch.float32):
                logits = model(tokens[part], mask[part], logits_to_keep=responses.shape[1] + 1, use_cache=False).logits
                surprises = torch.nn.functional.cross_entropy(
                    logits[:, :-1].flatten(0, 1), responses[part].flatten(), reduction="none"
                )
            (surprises.view(len(part), -1) * advantages[part] * trained[part]).sum().div(trained.sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_copy_(list(sampler.parameters()), list(model.parameters()))
        device.synchronize({on} - {device.HOST})
        with Path(config.run.dir, "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"time/step": time.perf_counter() - started}) + "\n")


if __name__ == "__main__":
    main()
