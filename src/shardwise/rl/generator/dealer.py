"""Decide which replica samples which reply, and when it is told."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from shardwise.rl.generator.replica import Replica, Share, Ticket

_HOMES_REMEMBERED = 1 << 16  # nothing says when an episode has ended, so the one that asked longest ago is forgotten


@dataclass
class _Home:
    turns: int = 0
    replica: Replica | None = None


class Dealer:
    """A group goes to the replica that owes the fewest tokens, and an episode's requests all go to one replica.

    In a synchronous run a call is dealt out whole and at once, so nothing depends on which replica is faster. In one
    that runs `ahead`, a group waits here until a replica has room for it, so none is idle while another has a queue.
    """

    def __init__(self, replicas: list[Replica], *, ahead: bool) -> None:
        self.replicas, self._ahead = replicas, ahead
        self._queue: deque[list[Ticket]] = deque()
        self._homes: OrderedDict[int, _Home] = OrderedDict()

    def next_turn(self, home: int) -> int:
        """How many calls that episode has made before this one."""
        known = self._homes.setdefault(home, _Home())
        self._homes.move_to_end(home)
        if len(self._homes) > _HOMES_REMEMBERED:
            self._homes.popitem(last=False)
        known.turns += 1
        return known.turns - 1

    def add(self, tickets: Iterable[Ticket]) -> None:
        """An episode that has a replica goes before those that wait for one, while its cache is still there."""
        groups = _groups_of(tickets)
        if groups and self._replica_of(groups[0][0]):
            self._queue.extendleft(reversed(groups))
        else:
            self._queue.extend(groups)
        self.deal()

    def deal(self) -> None:
        """Send the replicas all that may go to them now."""
        shares: defaultdict[Replica, Share] = defaultdict(list)
        while self._queue and self.replicas:
            group = [ticket for ticket in self._queue.popleft() if not ticket.future.done()]
            if not group:
                continue
            replica, count = self._choose(group)
            if count < len(group):
                self._queue.appendleft(group[count:])
            if replica is None:
                break
            replica.owe(group[:count], shares[replica])
            if known := self._home_of(group[0]):
                known.replica = replica
        for replica, share in shares.items():
            replica.send(share)

    def replace(self, lost: Replica, new: Replica) -> None:
        """Have the replies that were lost with a replica sampled again."""
        self.replicas[self.replicas.index(lost)] = new
        if self._ahead:
            self._queue.extendleft(reversed(_groups_of(ticket for ticket, _ in lost.owed.values())))
            self.deal()
            return
        for old in lost.unfinished_shares():  # also what has ended of each, as another batch would round differently
            share: Share = []
            for group in old:
                if wanted := [ticket for ticket in group if not ticket.future.cancelled()]:
                    new.owe(wanted, share)
            new.send(share)
        for id in new.owed.keys() - lost.owed.keys():
            new.settle(id)

    def _choose(self, group: list[Ticket]) -> tuple[Replica | None, int]:
        """The replica that takes the group now, if any, and how much of the group."""
        home = group[0].home
        if replica := self._replica_of(group[0]):
            return replica, len(group)
        if not self._ahead:
            if home is not None:  # episodes come one by one, so what is owed just then would depend on the clock
                return self.replicas[home % len(self.replicas)], len(group)
            return min(self.replicas, key=lambda each: each.tokens), len(group)
        with_room = [each for each in self.replicas if 0 < min(len(group), each.capacity) <= each.room]
        if not with_room:
            return None, 0
        replica = min(with_room, key=lambda each: each.tokens)
        return replica, replica.room

    def _home_of(self, ticket: Ticket) -> _Home | None:
        return None if ticket.home is None else self._homes.get(ticket.home)

    def _replica_of(self, ticket: Ticket) -> Replica | None:
        known = self._home_of(ticket)
        return known.replica if known and known.replica in self.replicas else None


def _groups_of(tickets: Iterable[Ticket]) -> list[list[Ticket]]:
    """Neighbours that differ only in their seeds."""
    groups: list[list[Ticket]] = []
    for ticket in tickets:
        if groups and _are_siblings(groups[-1][0], ticket):
            groups[-1].append(ticket)
        else:
            groups.append([ticket])
    return groups


def _are_siblings(one: Ticket, other: Ticket) -> bool:
    if one.request.prompt is not other.request.prompt or one.home != other.home:
        return False
    first, second = one.request, other.request
    return (first.sampling, first.images, first.routed) == (second.sampling, second.images, second.routed)
