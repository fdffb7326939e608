"""A sync between two processes on one GPU, beside bare copies of one flat buffer that do the same work."""

from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from base import judged, medians, print_table, print_verdicts

import shardwise
from shardwise.weights import device
from tests.support import processes

ROUNDS = 15


def measure(folder: Path, rehearse: bool) -> None:
    processes.start_fresh_interpreters()
    addresses = [processes.free_address() for _ in range(3)]
    seconds = processes.run_ranks(2, on_both_sides, folder, addresses, 2 if rehearse else ROUNDS)[0]
    print_table(["Sync", "Milliseconds"], [[name, f"{1000 * each:.2f}"] for name, each in seconds.items()])
    print_verdicts(
        [
            judged("direct, in bare casts", seconds["direct"] / seconds["one cast"], "x", at_most=1.3),
            judged(
                "staged, in a bare cast and copy", seconds["staged"] / seconds["a cast and a copy"], "x", at_most=1.3
            ),
        ]
    )


def on_both_sides(folder: Path, addresses: list[str], rounds: int) -> dict[str, float]:
    """Rank 0 holds fp32 masters and publishes them; rank 1 holds the model in bf16."""
    on, trains = device.select(0), dist.get_rank() == 0
    accelerators = {on} - {device.HOST}
    config = transformers.AutoConfig.from_pretrained(folder)
    with on:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32 if trains else torch.bfloat16)
    ways = {
        "direct": {"mode": "direct"},
        "staged": {"dtype": torch.bfloat16, "slots": "device" if accelerators else "host"},
        "staged on the host": {"dtype": torch.bfloat16},
    }
    if trains:
        sides = [
            shardwise.Publisher(model, at, world_size=1, **way)
            for at, way in zip(addresses, ways.values(), strict=True)
        ]
    else:
        sides = [shardwise.Subscriber(model, address, transport="shm") for address in addresses]
    actions = {name: Sync(side) for name, side in zip(ways, sides, strict=True)}

    count = 0 if trains else sum(parameter.numel() for parameter in model.parameters())
    masters = torch.zeros(count, device=on)
    slot, weights = (torch.zeros(count, dtype=torch.bfloat16, device=on) for _ in range(2))

    def bare(*copies: tuple[torch.Tensor, torch.Tensor]) -> None:
        for target, source in copies:
            target.copy_(source)
        device.synchronize(accelerators)

    actions["one cast"] = lambda: bare((weights, masters))
    actions["a cast and a copy"] = lambda: bare((slot, masters), (weights, slot))
    seconds = medians(actions, rounds)

    sums = [None, None]
    dist.all_gather_object(sums, [each.bfloat16().sum(dtype=torch.float64).item() for each in model.parameters()])
    assert sums[0] == sums[1], "the weights did not arrive"
    if not trains:
        for side in sides:
            side.close()
    dist.barrier()
    for side in sides:
        side.close()
    return seconds


class Sync:
    """Each call syncs the next version."""

    def __init__(self, side: shardwise.Publisher | shardwise.Subscriber) -> None:
        self._side, self._version = side, 0

    def __call__(self) -> None:
        self._version += 1
        if isinstance(self._side, shardwise.Subscriber):
            self._side.pull(self._version, exact=True)
        else:
            self._side.push(self._version)
            self._side.wait(self._version)
            self._side.reclaim()
