"""Which groups a step takes, when they end in any order."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise.config import parsing
from shardwise.run.feed import Progress, StepFeed
from shardwise.run.groups import Group

PROMPTS, STEPS = 3, 6


class World:
    """In place of the sampler and the waits: whenever the feed waits, the group that `choose` picks ends."""

    def __init__(self, choose):
        self.choose, self.step = choose, 0
        self.under_way, self.begun_in, self.seeds = {}, {}, []

    def start(self, order):
        self.seeds += [(order.step, order.first_slot + at) for at in range(len(order.examples))]
        for position in order.examples:
            self.under_way[position], self.begun_in[position] = Future(), self.step
        return [self.under_way[position] for position in order.examples]

    def wait_until(self, condition):
        while not condition():
            position = self.choose(sorted(self.under_way))
            self.under_way.pop(position).set_result(Group(position, "", [], []))

    def wake(self, _):
        pass

    def feed(self, ahead, progress, agent=True):
        values = {"model.path": "m", "data.train": ["d"], "rollout.prompts": PROMPTS, "rollout.ahead": ahead}
        config = parsing.build(values | ({"agent.rollout": "a.py:f"} if agent else {}))
        inputs = SimpleNamespace(steps=STEPS, sampling=None, example_at=lambda position: position)
        return StepFeed(config, inputs, self, self, progress)

    def take(self, feed, step):
        self.step = step
        return [group.example for group in feed.batch(step).chosen]


@given(st.integers(0, 3), st.integers(1, STEPS), st.randoms(use_true_random=False))
def test_every_row_is_trained_once_within_the_bound_also_across_a_resume(ahead, stop, random):
    trained, progress = [], Progress()
    for steps in (range(1, stop + 1), range(stop + 1, STEPS + 1)):
        world = World(random.choice)
        feed = world.feed(ahead, progress)
        for step in steps:
            positions = world.take(feed, step)
            assert len(positions) == PROMPTS
            assert all(step - world.begun_in[position] <= ahead for position in positions)
            trained += positions
        assert len(set(world.seeds)) == len(world.seeds)
        progress = feed.progress
    assert sorted(trained) == list(range(STEPS * PROMPTS))


@pytest.mark.parametrize(("agent", "trained_in"), [(True, 3), (False, 1)])
def test_a_slow_episode_is_waited_for_only_when_the_bound_demands_it(agent, trained_in):
    world = World(lambda positions: positions[1] if positions[0] == 0 and len(positions) > 1 else positions[0])
    feed = world.feed(2, Progress(), agent)
    assert [0 in world.take(feed, step) for step in (1, 2, 3)].index(True) + 1 == trained_in
