"""A box of a logical tensor, and all the range arithmetic there is."""

from collections.abc import Iterator, Sequence
from math import prod
from operator import add, mul, sub
from typing import NamedTuple


class Box(NamedTuple):
    """An offset and a size in each dimension. A scalar's box has no dimensions and one element."""

    offset: tuple[int, ...]
    size: tuple[int, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return prod(self.size)

    @property
    def end(self) -> tuple[int, ...]:
        return tuple(map(add, self.offset, self.size))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.offset, self.end))

    def __str__(self) -> str:
        return "[" + ", ".join(f"{part.start}:{part.stop}" for part in self.slices) + "]"

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether this is a well-formed box of a tensor of that shape."""
        return len(self.offset) == len(self.size) == len(shape) and all(
            0 <= start <= stop <= length for start, stop, length in zip(self.offset, self.end, shape, strict=True)
        )

    def within(self, outer: "Box") -> "Box":
        """The same elements, counted from the corner of `outer`."""
        return Box(tuple(map(sub, self.offset, outer.offset)), self.size)

    def start(self, strides: Sequence[int]) -> int:
        """Where the first element lies, in memory with these strides."""
        return sum(map(mul, self.offset, strides))

    def span(self, strides: Sequence[int]) -> int:
        """How many elements of such memory there are from the first to the last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.size, strides, strict=True))

    def with_range(self, dim: int, start: int, stop: int) -> "Box":
        return Box(
            (*self.offset[:dim], start, *self.offset[dim + 1 :]),
            (*self.size[:dim], stop - start, *self.size[dim + 1 :]),
        )

    def intersect(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.offset, other.offset))
        size = tuple(map(sub, map(min, self.end, other.end), start))
        return Box(start, size) if min(size, default=1) > 0 else None

    def without(self, hole: "Box") -> Iterator["Box"]:
        """Disjoint boxes for what remains around `hole`, which must lie inside."""
        rest = self
        for dim, (start, stop) in enumerate(zip(hole.offset, hole.end, strict=True)):
            if rest.offset[dim] < start:
                yield rest.with_range(dim, rest.offset[dim], start)
            if stop < rest.end[dim]:
                yield rest.with_range(dim, stop, rest.end[dim])
            rest = rest.with_range(dim, start, stop)

    def split(self, most: int) -> Iterator["Box"]:
        """Boxes of at most `most` elements, in row-major order. Even one row is cut if it must be."""
        if self.numel <= most:
            yield self
            return
        dim = next(dim for dim, length in enumerate(self.size) if length > 1)
        step = max(1, most // prod(self.size[dim + 1 :]))
        for start in range(self.offset[dim], self.end[dim], step):
            yield from self.with_range(dim, start, min(start + step, self.end[dim])).split(most)
