"""Which host and which accelerators each worker gets."""

from typing import NamedTuple

from shardwise.errors import InputError


class Seat(NamedTuple):
    host: int
    devices: list[int]  # counted among those that the run has on that host


class Placement(NamedTuple):
    trainer: list[Seat]
    generator: list[Seat]
    colocated: bool
    accelerated: bool = False

    @property
    def devices_by_host(self) -> list[int]:
        counts: dict[int, int] = {}
        for seat in (*self.trainer, *self.generator):
            counts[seat.host] = max(counts.get(seat.host, 0), max(seat.devices) + 1)
        return list(counts.values())

    @property
    def environment(self) -> dict[str, str]:
        """For the workers. On a CPU their tensors come from glibc, and huge pages spare them most page faults."""
        return {} if self.accelerated else {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

    def sharing(self, host: int, side: list[Seat], *, at_once: bool) -> int:
        """How many processes use that host's cores while `side` works. Unless both work at once, it has them all."""
        seats = [*self.trainer, *self.generator] if at_once else side
        return sum(len(seat.devices) for seat in seats if seat.host == host)


def place(
    ranks: int,
    replicas: int,
    tp: int,
    hosts: int,
    accelerators: int,
    colocate: bool | None,
    oversubscribe: bool = False,
) -> Placement:
    """`accelerators` is what each host has. With none, the workers are spread evenly over the hosts."""
    if accelerators and tp > accelerators:
        raise InputError(f"generator.tp={tp} needs that many accelerators on one host, but there are {accelerators}")

    def seats(colocated: bool, per_host: int) -> Placement:
        trainer = [Seat(rank // per_host, [rank % per_host]) for rank in range(ranks)]
        generator, at = [], 0 if colocated else ranks
        for _ in range(replicas):
            if at % per_host + tp > per_host:  # a replica never spans hosts
                at += per_host - at % per_host
            generator.append(Seat(at // per_host, [at % per_host + rank for rank in range(tp)]))
            at += tp
        return Placement(trainer, generator, colocated, accelerated=accelerators > 0)

    def fits(placement: Placement) -> bool:
        return len(placement.devices_by_host) <= hosts

    def spread(colocated: bool) -> Placement:
        return next(filter(fits, (seats(colocated, count) for count in range(tp, ranks + replicas * tp + 1))))

    if not accelerators:
        return spread(bool(colocate))
    if colocate is None:
        colocate = not fits(seats(False, accelerators))
    if fits(placement := seats(colocate, accelerators)):
        return placement
    if not oversubscribe:
        raise InputError(
            f"trainer.ranks, generator.replicas and generator.tp need {sum(placement.devices_by_host)} accelerators, "
            f"but there are {hosts * accelerators}; to try the layout out all the same, set launch.oversubscribe=true"
        )
    placement = spread(colocate)
    trainer, generator = (
        [Seat(seat.host, [index % accelerators for index in seat.devices]) for seat in side]
        for side in (placement.trainer, placement.generator)
    )
    return placement._replace(trainer=trainer, generator=generator)
