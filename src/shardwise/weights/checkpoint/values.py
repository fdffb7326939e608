"""Plain Python values as JSON, and back with their types: what optimizers and schedulers keep besides tensors."""

import math
from collections import Counter
from typing import Any

import numpy as np
import torch

from shardwise.errors import CheckpointError, InputError
from shardwise.weights import device

_TAG = "__type__"


def encode(value: Any, where: str) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return _tagged("float", repr(value))
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return _tagged("int", str(value))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [encode(item, f"{where}[{index}]") for index, item in enumerate(value)]
        return items if isinstance(value, list) else _tagged("tuple", items)
    if isinstance(value, dict):
        pairs = [[encode(key, where), encode(item, f"{where}[{key!r}]")] for key, item in value.items()]
        if isinstance(value, Counter):
            return _tagged("counter", pairs)
        return dict(pairs) if all(isinstance(key, str) and key != _TAG for key in value) else _tagged("dict", pairs)
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return _tagged("tensor", [device.dtype_name(value.dtype), list(value.shape), encode(value.tolist(), where)])
    raise InputError(f"cannot save {where}: a {type(value).__name__} is not plain data, and nothing is pickled")


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: decode(item) for key, item in value.items()}
    content = decode(value["value"])
    match value[_TAG]:
        case "float":
            return float(content)
        case "int":
            return int(content)
        case "tuple":
            return tuple(content)
        case "dict":
            return dict(content)
        case "counter":
            return Counter(dict(content))
        case "tensor":
            return torch.tensor(content[2], dtype=device.dtype_named(content[0])).reshape(content[1])
    raise CheckpointError(f"the manifest holds a value of the unknown type {value[_TAG]!r}")


def _tagged(kind: str, content: object) -> dict[str, object]:
    return {_TAG: kind, "value": content}
