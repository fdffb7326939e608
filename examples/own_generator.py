"""Your own generator, following `own_trainer.py`. It needs no process group, and may start first.

python examples/own_generator.py
"""

import argparse

import torch

import shardwise

parser = argparse.ArgumentParser()
parser.add_argument("--address", default="127.0.0.1:7700", help="where the trainer's rank 0 listens")
options = parser.parse_args()

model = torch.nn.Sequential(torch.nn.Linear(64, 255), torch.nn.Linear(255, 64)).bfloat16()

with shardwise.Subscriber(model, options.address, verify=True) as subscriber:
    for step in range(1, 4):
        report = subscriber.pull(step, timeout=120)
        total = sum(parameter.double().sum() for parameter in model.parameters())
        print(f"generator: version {report.version} sums to {total:.6f}; {report.bytes} bytes over {report.transport}")
