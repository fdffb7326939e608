"""What a CUDA graph does, on a CPU: it repeats a step's operations on the same tensors, and runs none of its Python."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwise.weights.device import graphs

_NEED_THE_HOST = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal", "_unique2"}


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket.__name__ in _NEED_THE_HOST:
            raise RuntimeError(f"{function} is not permitted while capturing")
        result = function(*arguments, **(options or {}))
        self.calls.append((function, arguments, options or {}, result))
        return result


class Recorder:
    """In place of `graphs.Recorder`."""

    recorded = replayed = 0

    def __init__(self, on):
        pass

    def record(self, step):
        with _Recording() as recording:
            step()
        Recorder.recorded += 1
        # A tensor follows its storage when that is resized, and a graph does not.
        given = [each for _, arguments, _, _ in recording.calls for each in tree_leaves(arguments)]
        addresses = [(each, each.data_ptr()) for each in given if isinstance(each, torch.nn.Parameter)]

        def replay():
            assert all(each.data_ptr() == address for each, address in addresses), "the weights have moved"
            Recorder.replayed += 1
            for function, arguments, options, result in recording.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(function(*arguments, **options)), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return replay


@contextmanager
def graphs_on_the_cpu(recorder=Recorder):
    Recorder.recorded = Recorder.replayed = 0
    with mock.patch.multiple(graphs, available=lambda on: True, Recorder=recorder):
        yield Recorder
