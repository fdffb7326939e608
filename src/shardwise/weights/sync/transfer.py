"""A reader's plan against one set of holders, with the links that carry it out. Made once, run at every pull."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

from shardwise.errors import LayoutError
from shardwise.weights import device
from shardwise.weights.adapters.describe import Description
from shardwise.weights.layout import Copy, Directory, plan
from shardwise.weights.sync.rounds import Round
from shardwise.weights.transport.choose import Opener
from shardwise.weights.transport.packing import Read
from shardwise.weights.transport.protocol import Holder, Link, Reader, Snapshot, Task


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

    def release_targets(self) -> None:
        """Close the links that have registered the reader's memory. The others do not depend on where it is."""
        if self.reader.nixl_agent:
            self.close()
            self.reader.close_nixl_agent()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


class Stage:
    """Copies that run at the same time."""

    def __init__(self, links: Links, target: Description, copies: Iterable[Copy]) -> None:
        self._links = links
        self._reads: dict[int, list[Read]] = defaultdict(list)
        for copy in copies:
            self._reads[copy.holder].append(read_for(copy, target))
        self._tasks: dict[tuple[int, Opener], list[Task]] = {}

    def prepare(self, openers: Sequence[Opener]) -> set[str]:
        """Connect and define routes, with one opener for each holder. Writes nothing; returns the transports."""
        for holder, reads in self._reads.items():
            if (holder, openers[holder]) not in self._tasks:
                self._tasks[holder, openers[holder]] = self._links.get(holder, openers[holder]).prepare(reads)
        return {self._links.get(holder, openers[holder]).name for holder in self._reads}

    def forget_tasks(self) -> None:
        self._tasks.clear()

    def fetch(self, opener: Opener, snapshots: Sequence[Snapshot], room: int) -> int:
        """Fill up to `room` bytes of the reader's shelf, in a share for each task. Returns those that crossed."""
        tasks = [(task, snapshots[holder]) for holder in self._reads for task in self._tasks[holder, opener]]
        total = sum(task.nbytes for task, _ in tasks)
        jobs = [
            (task.lane, partial(task.fetch, snapshot, room * task.nbytes // total))
            for task, snapshot in tasks
            if task.fetch
        ]
        return self._links.reader.lanes.run(jobs, self._links.interrupt)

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
    """A plan, and the stages that carry it out in the memory that the reader has now."""

    def __init__(
        self, links: Links, source: Directory, description: Description, rounds: list[Round], number: int
    ) -> None:
        self.links = links
        plain = description.plain_positions()
        target = _all_targets(description, rounds)
        self._pieces = target.pieces
        stage_of = [0] * len(plain)
        for stage, each in enumerate(rounds, 1):
            stage_of += [stage] * len(each.pieces)
        copies = plan(source, target.pieces, number)
        # Each reader starts at another holder, so that they do not all queue at rank 0.
        copies.sort(key=lambda copy: (copy.holder - number) % len(links.holders))
        staged: list[list[Copy]] = [[] for _ in range(len(rounds) + 1)]
        for copy in copies:
            if stage_of[copy.target] and copy.held.dtype.startswith("float8"):
                name = target.pieces[copy.target].name
                raise LayoutError(f"{name} is quantised already: subscribe to it and its scale as plain tensors")
            staged[stage_of[copy.target]].append(copy)
        self.plain_copies = [copy._replace(target=plain[copy.target]) for copy in staged[0]]
        self._round_copies = staged[1:]
        self._make_stages(description, rounds, target)

    def aim_at(self, description: Description, rounds: list[Round]) -> None:
        """Write to this memory from now on. It must have the pieces that were planned for."""
        target = _all_targets(description, rounds)
        assert target.pieces == self._pieces
        self._make_stages(description, rounds, target)

    def _make_stages(self, description: Description, rounds: list[Round], target: Description) -> None:
        self.description = description
        self.plain = Stage(self.links, description, self.plain_copies)
        self.rounds = [
            (Stage(self.links, target, part), each) for part, each in zip(self._round_copies, rounds, strict=True)
        ]

    def release_targets(self) -> None:
        """Hold no address in the reader's memory, but keep the plan and what is mapped of the holders'."""
        self._forget_tasks()
        self.rounds = []
        self.links.release_targets()

    def disconnect(self) -> None:
        """Keep the plan, but open every link anew: a failure leaves them in the middle of a stream."""
        self._forget_tasks()
        self.links.close()

    def _forget_tasks(self) -> None:
        for stage in (self.plain, *(stage for stage, _ in self.rounds)):
            stage.forget_tasks()


def read_for(copy: Copy, target: Description) -> Read:
    held, view, name = copy.held, target.view(copy.target, copy.box), target.pieces[copy.target].name
    return Read(copy.source, copy.box.within(held.box), device.dtype_named(held.dtype), view, name, held.box.offset)


def _all_targets(description: Description, rounds: list[Round]) -> Description:
    """What is written in place, and then what lands in each round."""
    plain = description.plain_positions()
    target = Description([description.pieces[at] for at in plain], [description.views[at] for at in plain])
    for each in rounds:
        target.pieces += each.pieces
        target.views += each.landings
    return target
