"""A reader's plan against one set of holders, with the links that carry it out. Made once, run at every pull."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

from shardwise import device
from shardwise.adapters.describe import Description
from shardwise.errors import LayoutError
from shardwise.layout import Copy, plan
from shardwise.sync.quantise import Tile
from shardwise.transport.choose import Opener
from shardwise.transport.packing import Read
from shardwise.transport.protocol import Holder, Link, Reader, Snapshot, Task


class Links:
    """Links to a fixed list of holders, each opened when it is first needed."""

    def __init__(self, holders: Sequence[Holder], reader: Reader) -> None:
        self.holders, self.reader = holders, reader
        self._open: dict[tuple[int, Opener], Link] = {}

    def get(self, holder: int, opener: Opener) -> Link:
        if (holder, opener) not in self._open:
            self._open[holder, opener] = opener(self.holders[holder], self.reader)
        return self._open[holder, opener]

    def interrupt(self) -> None:
        for link in self._open.values():
            link.interrupt()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


class Stage:
    """Copies that run at the same time."""

    def __init__(self, links: Links, target: Description, copies: Iterable[Copy]) -> None:
        self._links = links
        self._reads: dict[int, list[Read]] = defaultdict(list)
        for copy in copies:
            piece = links.holders[copy.holder].pieces[copy.source]
            view = target.view(copy.target, copy.box)
            read = Read(copy.source, copy.box.within(piece.box), device.dtype_named(piece.dtype), view)
            self._reads[copy.holder].append(read)
        self._tasks: dict[tuple[int, Opener], list[Task]] = {}

    def prepare(self, openers: Sequence[Opener]) -> set[str]:
        """Connect and define routes, with one opener for each holder. Writes nothing; returns the transports."""
        for holder, reads in self._reads.items():
            if (holder, openers[holder]) not in self._tasks:
                self._tasks[holder, openers[holder]] = self._links.get(holder, openers[holder]).prepare(reads)
        return {self._links.get(holder, openers[holder]).name for holder in self._reads}

    def forget_tasks(self) -> None:
        self._tasks.clear()

    def run(self, openers: Sequence[Opener], snapshots: Sequence[Snapshot]) -> int:
        """Returns the bytes that crossed, once they are in place."""
        jobs = [
            (task.lane, partial(task.run, snapshots[holder]))
            for holder in self._reads
            for task in self._tasks[holder, openers[holder]]
        ]
        reader = self._links.reader
        try:
            return reader.lanes.run(jobs, self._links.interrupt)
        finally:
            device.synchronize(reader.devices)


class Transfer:
    def __init__(self, links: Links, description: Description, rounds: list[list[Tile]], number: int) -> None:
        self.links, self.description = links, description
        plain = [position for position in range(len(description.pieces)) if position not in description.quantised]
        tiles = [tile for tiles in rounds for tile in tiles]
        target = Description(
            [*(description.pieces[position] for position in plain), *(tile.piece for tile in tiles)],
            [*(description.views[position] for position in plain), *(tile.landing for tile in tiles)],
        )
        copies = plan([holder.pieces for holder in links.holders], target.pieces, number)
        # Each reader starts at another holder, so that they do not all queue at rank 0.
        copies.sort(key=lambda copy: (copy.holder - number) % len(links.holders))
        stage_of = [0] * len(plain) + [stage for stage, tiles in enumerate(rounds, 1) for _ in tiles]
        staged: list[list[Copy]] = [[] for _ in range(len(rounds) + 1)]
        for copy in copies:
            source = links.holders[copy.holder].pieces[copy.source]
            if stage_of[copy.target] and source.itemsize == 1:
                raise LayoutError(f"{source.name} is quantised already: subscribe to it and its scale as plain tensors")
            staged[stage_of[copy.target]].append(copy)

        self.plain_copies = [copy._replace(target=plain[copy.target]) for copy in staged[0]]
        self.plain = Stage(links, description, self.plain_copies)
        self.quantised = [(Stage(links, target, part), tiles) for part, tiles in zip(staged[1:], rounds, strict=True)]

    def disconnect(self) -> None:
        """Keep the plan, but open every link anew: a failure leaves them in the middle of a stream."""
        for stage in (self.plain, *(stage for stage, _ in self.quantised)):
            stage.forget_tasks()
        self.links.close()
