"""An exponential Golomb code for rows of unsigned 64-bit numbers, with no loop over the numbers.

Each row has an order k. A number below 2**k has class 0 and a field of k bits. Any other has the class of its
length in bits less k, and its field is its bits without the leading one. All classes come first, in unary, and then
all fields. On gaps and steps this is within half a bit of their entropy, and it needs no table, which in a tile
with a few hundred changes would cost more than it saves.
"""

import numpy as np

from shardwise.errors import SyncError
from shardwise.weights.transport.host import Array

_ONE, _WORD_BITS = np.uint64(1), np.uint64(64)
_ORDERS, _LENGTHS = np.arange(64)[:, None], np.arange(65)
_COSTS = np.maximum(_LENGTHS - _ORDERS, 0) + np.maximum(_LENGTHS - 1, _ORDERS)  # by order, then by bit length
_SIZE_BYTES = 2  # of the classes' size. With the best orders that holds two rows of 4,096 numbers.


def encode(rows: Array) -> bytes:
    """Each row's order, the size of the classes, the classes and the fields."""
    lengths = _bit_lengths(rows)
    orders = np.array([[(_COSTS @ np.bincount(row, minlength=65)).argmin()] for row in lengths])
    classes = np.maximum(lengths - orders, 0)

    ends = np.cumsum(classes + 1)
    marks = np.zeros(ends[-1], np.uint8)
    marks[ends - 1] = 1
    unary = np.packbits(marks, bitorder="little").tobytes()

    widths = _widths(classes, orders)
    fields = rows.ravel() & ((_ONE << widths) - _ONE)
    word, shift, nbytes = _positions(widths)
    words = np.zeros(nbytes // 8 + 2, "<u8")
    np.add.at(words, word, fields << shift)
    np.add.at(words, word + 1, fields >> (_WORD_BITS - shift))
    header = orders.astype(np.uint8).tobytes() + len(unary).to_bytes(_SIZE_BYTES, "little")
    return bytes(header + unary + words.tobytes()[:nbytes])


def decode(data: Array, height: int, length: int) -> tuple[Array, Array]:
    """The `height` rows of `length` numbers at the start of these bytes, and the bytes that follow them."""
    start = height + _SIZE_BYTES
    stop = start + int.from_bytes(data[height:start].tobytes(), "little")
    marks = np.unpackbits(data[start:stop], bitorder="little").view(bool)
    if stop > len(data) or np.count_nonzero(marks) != height * length:
        raise SyncError("malformed delta: it does not have a class for each number")
    orders = data[:height, None].astype(np.int64)
    classes = (np.diff(np.flatnonzero(marks), prepend=-1) - 1).reshape(height, length)

    widths = _widths(classes, orders)
    word, shift, nbytes = _positions(widths)
    if widths.max() >= _WORD_BITS or stop + nbytes > len(data):
        raise SyncError("malformed delta: its fields do not fit")
    words = np.zeros(nbytes // 8 + 2, "<u8")
    words.view(np.uint8)[:nbytes] = data[stop : stop + nbytes]
    leading = _ONE << widths
    fields = ((words[word] >> shift) | (words[word + 1] << (_WORD_BITS - shift))) & (leading - _ONE)
    numbers = fields | (leading * (classes.ravel() > 0))
    return numbers.reshape(height, length), data[stop + nbytes :]


def _bit_lengths(numbers: Array) -> Array:
    high = numbers >> np.uint64(32)
    if high.any():  # a float does not hold all 64 bits
        return np.where(high > 0, np.frexp(high)[1] + 32, np.frexp(numbers)[1])
    lengths: Array = np.frexp(numbers)[1]
    return lengths


def _widths(classes: Array, orders: Array) -> Array:
    widths: Array = (orders + np.maximum(classes - 1, 0)).ravel().astype(np.uint64)
    return widths


def _positions(widths: Array) -> tuple[Array, Array, int]:
    """The word and the bit at which each field starts, and the bytes that all take."""
    ends = np.cumsum(widths)
    starts = ends - widths
    return (starts >> np.uint64(6)).view(np.int64), starts & np.uint64(63), -(-int(ends[-1]) // 8)
