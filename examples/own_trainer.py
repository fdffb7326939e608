"""Your own FSDP2 trainer, publishing its weights after each step. `own_generator.py` follows it.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/own_trainer.py
"""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import shardwise

parser = argparse.ArgumentParser()
parser.add_argument("--address", default="127.0.0.1:7700", help="where rank 0 listens")
parser.add_argument("--readers", type=int, default=1)
options = parser.parse_args()

if torch.accelerator.is_available():
    torch.accelerator.set_device_index(dist.get_node_local_rank())
dist.init_process_group()
torch.manual_seed(0)
model = fully_shard(torch.nn.Sequential(torch.nn.Linear(64, 255), torch.nn.Linear(255, 64)))
optimizer = torch.optim.AdamW(model.parameters())

with shardwise.Publisher(model, options.address, dtype=torch.bfloat16) as publisher:
    for step in range(1, 4):
        model(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        publisher.push(step)
        publisher.wait(step, readers=options.readers)

total = sum(parameter.full_tensor().bfloat16().double().sum() for parameter in model.parameters())
print(f"trainer: version {step} sums to {total:.6f}")
dist.destroy_process_group()
