"""What the ranks of a save and a restore tell each other does not grow with their number."""

import random
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist

from shardwise import Shard, restore, save
from shardwise.weights.checkpoint import peers
from tests.support.processes import run_ranks

EXTRA = {"noise": random.Random(0).randbytes(50_000).hex()}


class CountingStore:
    def __init__(self, store, counts):
        self._store, self._counts = store, counts

    def __getattr__(self, name):
        def counted(*arguments):
            result = getattr(self._store, name)(*arguments)
            if name in ("get", "multi_get"):
                values = [result] if name == "get" else result
                self._counts.update(messages=len(values), received=sum(map(len, values)))
            elif name in ("set", "multi_set"):
                self._counts.update(sent=sum(map(len, [arguments[1]] if name == "set" else arguments[1])))
            return result

        return counted


def count_in_groups(folder):
    """For a group of two, and then for all four."""
    counts, real = [], peers.PrefixStore
    for size, group in ((2, dist.new_group([0, 1])), (4, None)):
        counts.append(counted := Counter())
        if dist.get_rank() >= size:
            continue
        state = {f"w{number}": Shard(torch.ones(1), [size], [dist.get_rank()]) for number in range(100)}
        with mock.patch.object(peers, "PrefixStore", lambda *given, to=counted: CountingStore(real(*given), to)):
            save(folder / str(size), state=state, extra=EXTRA, group=group)
            assert restore(folder / str(size), state=state, group=group) == EXTRA
    return counts


def test_a_rank_hears_only_its_own_answers_and_equal_values_do_not_travel(tmp_path):
    (_, leader), (of_two, of_four), *_ = by_rank = run_ranks(4, count_in_groups, tmp_path)
    assert of_two["messages"] == of_four["messages"] == 4
    assert of_four["received"] < 1.1 * of_two["received"] < 1000
    assert leader["messages"] == 3 * 4
    assert sum(counts["sent"] for _, counts in by_rank) < 10_000
