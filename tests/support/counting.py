"""Count on a CPU what would fill an accelerator's memory."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class WideTensors(TorchDispatchMode):
    """Follows the fp32 tensors that have a number for each id. `most_rows` is the most that were alive together."""

    def __init__(self, ids):
        super().__init__()
        self._ids, self._alive, self.most_rows = ids, weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        for each in tree_leaves(result):
            is_matrix = type(each) is torch.Tensor and each.ndim > 1
            if is_matrix and each.dtype == torch.float32 and each.shape[-1] in self._ids:
                self._alive.setdefault(each.untyped_storage(), each.shape[:-1].numel())
                self.most_rows = max(self.most_rows, sum(self._alive.values()))
        return result
