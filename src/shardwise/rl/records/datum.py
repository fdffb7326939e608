"""One sequence to train on, with a value for each token in each of its columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwise.errors import InputError
from shardwise.rl.records.arrays import Ids, Reals
from shardwise.rl.records.choices import Choices, Nuclei


class ColumnParts(list[NDArray[Any]]):
    """A column as the arrays that it is joined from. Those are a trajectory's own, so it costs no further memory."""


def repeated(value: float, length: int) -> Reals:
    """A read-only array of one value, which takes the memory of one."""
    return np.ndarray(length, np.float32, np.float32(value).tobytes(), strides=(0,))


def is_repeated(array: NDArray[Any]) -> bool:
    """Whether it is such an array as `repeated` makes."""
    return array.strides == (0,) and array.dtype == np.float32 and len(array) > 0


class Datum:
    """A sequence of token ids, the weight of each in the loss, and any further columns.

    Entry i of every column is token i's: its log-probability is predicted from the tokens before it. So the first
    token's weight is 0. Each column is an attribute, and may be changed or added as one, or as `datum["name"]`.

    Args:
        tokens: the ids.
        weights: how much each token's loss counts; 0 for those that are only read.
        images: the files of the images that the tokens have places for, in order.
        choices: the generator's nuclei and experts, as `Trajectory.data` gives them. The trainer follows them.
        columns: arrays as long as `tokens`, such as `advantages`. A number stands for every token.
    """

    tokens: Ids
    weights: Reals
    images: tuple[bytes, ...]
    choices: tuple[Choices, ...]
    _columns: dict[str, NDArray[Any] | ColumnParts]

    def __init__(
        self,
        tokens: ArrayLike,
        weights: ArrayLike,
        *,
        images: Sequence[bytes] = (),
        choices: Sequence[Choices] = (),
        **columns: ArrayLike,
    ) -> None:
        vars(self).update(_columns={}, images=tuple(images), choices=tuple(choices))
        for name, values in {"tokens": tokens, "weights": weights, **columns}.items():
            self[name] = values

    def __len__(self) -> int:
        tokens = self._columns["tokens"]
        return sum(map(len, tokens)) if isinstance(tokens, ColumnParts) else len(tokens)

    @property
    def columns(self) -> dict[str, NDArray[Any]]:
        """The columns beyond `tokens` and `weights`."""
        return {name: self[name] for name in self.names if name not in ("tokens", "weights")}

    @property
    def names(self) -> list[str]:
        """Those of all its columns."""
        return list(self._columns)

    def read(self, name: str) -> NDArray[Any]:
        """A column that the caller will not change, so the datum need not keep the joined array."""
        column = self._columns[name]
        return np.concatenate(column) if isinstance(column, ColumnParts) else column

    def pieces(self, name: str) -> list[NDArray[Any]]:
        """A column as the arrays that `read` would join."""
        column = self._columns[name]
        return column if isinstance(column, ColumnParts) else [column]

    def only(self, names: Sequence[str]) -> "Datum":
        """With no images, and no further columns but these. It shares its arrays with this one."""
        kept = {name: ColumnParts(self.pieces(name)) for name in ("tokens", "weights", *names) if name in self}
        return Datum(images=(), choices=self.choices, **kept)

    def with_choices(self, choices: Sequence[Choices]) -> "Datum":
        """With these in place of its own. It shares its arrays with this one."""
        columns = {name: ColumnParts(self.pieces(name)) for name in self.names}
        return Datum(images=self.images, choices=choices, **columns)

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __getitem__(self, name: str) -> NDArray[Any]:
        column = self._columns[name] = self.read(name)
        return column

    def __setitem__(self, name: str, values: ArrayLike) -> None:
        if isinstance(values, ColumnParts):
            self._columns[name] = values
        elif name == "tokens":
            self._columns[name] = _checked_tokens(values)
        else:
            self._columns[name] = _checked_column(name, values, len(self))

    def __getattr__(self, name: str) -> NDArray[Any]:
        if name.startswith("_") or name not in self._columns:
            raise AttributeError(f"this datum has no column {name}")
        return self[name]

    def __setattr__(self, name: str, values: Any) -> None:
        if name in ("images", "choices"):
            vars(self)[name] = tuple(values)
        else:
            self[name] = values

    def __repr__(self) -> str:
        return f"Datum({len(self)} tokens; {', '.join(self.names[1:])})"

    def to_wire(self) -> object:
        """A piece that repeats one value travels as that value and its length."""
        columns = {
            name: [(piece[0].item(), len(piece)) if is_repeated(piece) else piece for piece in self.pieces(name)]
            for name in self.names
        }
        return self.images, self.choices, columns

    @classmethod
    def from_wire(cls, value: Any) -> "Datum":
        images, plain_choices, columns = value
        choices = [Choices(start, nuclei and Nuclei(*nuclei), experts) for start, nuclei, experts in plain_choices]
        joined = {
            name: np.concatenate([piece if isinstance(piece, np.ndarray) else repeated(*piece) for piece in pieces])
            for name, pieces in columns.items()
        }
        return cls(images=images, choices=choices, **joined)


def _as_numbers(name: str, values: Any) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"a datum's {name} must be numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"a datum's {name} must be numbers, not {array.dtype}")
    return array


def _checked_tokens(values: ArrayLike) -> Ids:
    array = _as_numbers("tokens", values)
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu":
        raise InputError(f"a datum's tokens must be one or more whole numbers, not {array.dtype} of {array.shape}")
    if array.min() < 0 or array.max() > np.iinfo(np.int32).max:
        raise InputError(f"a datum's tokens must be ids, and they reach from {array.min()} to {array.max()}")
    return array.astype(np.int32, copy=False)


def _checked_column(name: str, values: ArrayLike, length: int) -> Reals:
    array = _as_numbers(name, values).astype(np.float32, copy=False)
    if array.ndim == 0:
        return np.full(length, array)
    if array.shape != (length,):
        raise InputError(f"a datum has {length} tokens, but its {name} has the shape {array.shape}")
    return array
