"""What a reader has received of a version before it writes any of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from shardwise.weights.transport.host import Array

Kept = TypeVar("Kept")


class BatchDelta(NamedTuple):
    """What turns one batch of a version into that of another, as it travels."""

    whole: bool  # the body is the new bytes themselves, and not coded changes
    digest: int  # the publisher's checksum of the result
    body: Array


class DecodedChanges(NamedTuple):
    """NumPy arrays for a batch on the host, and tensors for one on an accelerator."""

    places: Any
    steps: Any

    @property
    def nbytes(self) -> int:
        return int(self.places.nbytes + self.steps.nbytes)


def _no_lender(keys: Sequence[bytes], room: int) -> list[BatchDelta]:
    return []


@dataclass
class Shelf:
    """Batches by their keys. They bring `stamp` to a reader that holds `base`."""

    stamp: str = ""
    base: str = ""
    batches: dict[bytes, Array] = field(default_factory=dict)
    deltas: dict[bytes, BatchDelta] = field(default_factory=dict)
    decoded: dict[bytes, DecodedChanges] = field(default_factory=dict)  # of as many deltas as there was room for
    # Gives the deltas of the first of these keys, as far as another reader has them and they fit that many bytes.
    borrow: Callable[[Sequence[bytes], int], list[BatchDelta]] = _no_lender

    @property
    def nbytes(self) -> int:
        bodies = [*self.batches.values(), *(delta.body for delta in self.deltas.values())]
        return sum(body.nbytes for body in bodies) + sum(changes.nbytes for changes in self.decoded.values())

    def clear(self, *, keep_deltas: bool = False) -> None:
        self.batches.clear()
        self.decoded.clear()
        if not keep_deltas:
            self.deltas.clear()


def leading(kept: Mapping[bytes, Kept], keys: Iterable[bytes]) -> list[Kept]:
    """What is kept for these keys, up to the first that has nothing."""
    found = []
    for key in keys:
        if (each := kept.get(key)) is None:  # one look, as a relay's own thread may be emptying it
            break
        found.append(each)
    return found
