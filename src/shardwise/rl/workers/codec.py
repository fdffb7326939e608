"""Encode the arguments and results of calls: MessagePack, with NumPy arrays as their bytes."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import msgspec
import numpy as np

_ARRAY = 1  # MessagePack's code for our one extension type


class Types(NamedTuple):
    """What a method's annotations say."""

    signature: inspect.Signature
    parameters: dict[str, Any]
    result: Any  # of each item, if it yields


@cache
def types_of(method: Callable[..., Any]) -> Types:
    hints = get_type_hints(method)
    result = hints.pop("return")
    if get_origin(result) in (Iterator, AsyncIterator):
        (result,) = get_args(result)
    return Types(inspect.signature(method), hints, result)


def encode(value: object) -> msgspec.Raw:
    """A class that msgspec does not know needs `to_wire`, and the class method `from_wire`."""
    return msgspec.Raw(msgspec.msgpack.encode(value, enc_hook=_encode_own))


def decode(data: msgspec.Raw, kind: Any) -> Any:
    return _decoder(kind).decode(data)


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, ext_hook=_decode_array, dec_hook=_decode_own)


def _encode_own(value: Any) -> object:
    if not isinstance(value, np.ndarray):
        return value.to_wire()
    header = msgspec.msgpack.encode((value.dtype.str, value.shape))
    elements = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    return msgspec.msgpack.Ext(_ARRAY, b"".join([bytes([len(header)]), header, elements.data]))


def _decode_array(code: int, data: memoryview) -> object:
    header_end = 1 + data[0]
    dtype, shape = msgspec.msgpack.decode(data[1:header_end])
    return np.frombuffer(data[header_end:], dtype).reshape(shape).copy()  # a view would keep the whole message


def _decode_own(kind: Any, value: Any) -> object:
    return value if isinstance(value, np.ndarray) else kind.from_wire(value)
