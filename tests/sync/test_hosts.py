"""Between hosts: fan-out, mixed transports and a cut link."""

import pytest

from shardwise import DeadlineError, InputError
from tests.support.processes import Process, free_port, kept, on_all, results, spawned
from tests.sync.support import open_publisher, open_subscriber, pull, push

SHAPES = {"matrix": (1000, 1000), "norm": (1000,)}
MODEL_BYTES = 4 * 1001 * 1000


@pytest.fixture
def trainer(hosts):
    with Process(hosts[0]) as process:
        process.address = f"{hosts[0].ip}:{free_port()}"
        process.call(open_publisher, process.address, shapes=SHAPES)
        yield process


def sent_for(version, trainer, engines, hosts):
    before = [host.bytes_sent() for host in hosts]
    for engine in engines:
        engine.start(pull, version)
    trainer.call(push, version)
    reports = results(engines)
    return [(host.bytes_sent() - start) / MODEL_BYTES for host, start in zip(hosts, before, strict=True)], reports


def test_the_trainer_sends_one_model_to_many_replicas(hosts, trainer):
    with spawned([*hosts[1:], *hosts[1:]]) as engines:
        on_all(engines, open_subscriber, trainer.address, shapes=SHAPES, relay=True)
        for version in (1, 2, 3):
            sent, reports = sent_for(version, trainer, engines, hosts)
            assert 1 <= sent[0] < 1.1
            assert 3 <= sum(sent) < 3.3  # one copy for each host, though each has two replicas
            assert sorted(report.transport for report in reports) == ["relay"] * 5 + ["tcp"]


def open_half(address, rank):
    import shardwise
    from tests.support import states

    kept.state = states.make("rows", rank, 2, shapes=SHAPES) | states.make("whole", shapes={"matrix": SHAPES["matrix"]})
    kept.subscriber = shardwise.Subscriber(kept.state, address, relay=True, verify=True)


def test_ranks_on_one_host_fetch_a_shared_box_once(hosts, trainer):
    with spawned([hosts[1]] * 2) as engines:
        results([engine.start(open_half, trainer.address, rank) for rank, engine in enumerate(engines)])
        sent, reports = sent_for(1, trainer, engines, hosts)
    assert 1 <= sent[0] < 1.1
    assert sorted(report.transport for report in reports) == ["relay+tcp", "tcp"]


def spoil(how):
    if how == "weights":
        kept.state["matrix"][0].tensor[5, 5] += 1
    else:
        kept.subscriber._feed._relay[0].close()


@pytest.mark.parametrize("how", ["weights", "server"])
def test_a_bad_relay_is_passed_over(hosts, trainer, how):
    with spawned(hosts[1:3]) as engines:
        on_all(engines, open_subscriber, trainer.address, shapes=SHAPES, relay=True, verify=True)
        trainer.call(push, 1)
        engines[0].call(pull, 1)
        engines[0].call(spoil, how)
        assert "tcp" in engines[1].call(pull, 1).transport


def test_the_transport_is_chosen_for_each_pair_of_ranks(hosts):
    port = free_port()
    with spawned([hosts[0], hosts[1], hosts[1], hosts[1]]) as (first, second, engine, forced):
        first.start(open_publisher, f"0.0.0.0:{port}", "rows", 0, 2)
        second.start(open_publisher, f"{hosts[0].ip}:{port}", "rows", 1, 2, interface="eth0")
        results([first, second])
        on_all([first, second], push, 1)
        engine.call(open_subscriber, f"{hosts[0].ip}:{port}")
        assert engine.call(pull).transport == "shm+tcp"
        forced.call(open_subscriber, f"{hosts[0].ip}:{port}", transport="shm")
        with pytest.raises(InputError, match="rank 0 is on another host"):
            forced.call(pull)


def test_a_cut_link_is_an_error_and_then_heals(hosts, trainer):
    with Process(hosts[1]) as engine:
        engine.call(open_subscriber, trainer.address, shapes=SHAPES)
        trainer.call(push, 1)
        engine.call(pull, 1)
        hosts[0].set_link("down")
        try:
            trainer.call(push, 2, 3, 4)
            with pytest.raises(DeadlineError):
                engine.call(pull, 2, timeout=0.2)
        finally:
            hosts[0].set_link("up")
        assert engine.call(pull, 2).version == 4
