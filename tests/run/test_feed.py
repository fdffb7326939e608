"""Which groups a step takes, when they end in any order."""

from concurrent.futures import Future

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise.config import parsing
from shardwise.config.sources import sources_of
from shardwise.rl.data.examples import Example
from shardwise.run.feed import StepFeed
from shardwise.run.groups import Group
from shardwise.run.inputs import Inputs
from shardwise.run.progress import Progress

PROMPTS, STEPS = 3, 6
ROWS = [Example("", "", None, {}, number=number) for number in range(PROMPTS * STEPS)]


class World:
    """In place of the sampler and the waits: whenever the feed waits, the group that `choose` picks ends."""

    def __init__(self, choose):
        self.choose, self.step = choose, 0
        self.under_way, self.begun_in, self.seeds = {}, {}, []

    def start(self, order):
        self.seeds += [(order.step, order.first_slot + at) for at in range(len(order.examples))]
        for row in order.examples:
            self.under_way[row.number], self.begun_in[row.number] = Future(), self.step
        return [self.under_way[row.number] for row in order.examples]

    def wait_until(self, condition):
        while not condition():
            position = self.choose(sorted(self.under_way))
            self.under_way.pop(position).set_result(Group(ROWS[position], "", [], []))

    def wake(self, _):
        pass

    def feed(self, ahead, progress, agent=True):
        values = {"model.path": "m", "data.train": ["d"], "rollout.prompts": PROMPTS, "rollout.ahead": ahead}
        values |= {"run.steps": STEPS, "data.shuffle": False}
        config = parsing.build(values | ({"agent.rollout": "a.py:f"} if agent else {}))
        inputs = Inputs(config, "train", ROWS, [], sources_of(config), {"data.train": ["digest"]}, *[None] * 7)
        return StepFeed(config, inputs, self, self, progress)

    def take(self, feed, step):
        self.step = step
        return [group.example.number for group in feed.batch(step).chosen]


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


def test_a_checkpoint_that_knows_only_positions_resumes_with_the_rows_that_it_has_not_used():
    world = World(min)
    feed = world.feed(0, Progress(position=4, used_early=[5, 8]))
    assert [world.take(feed, step) for step in (3, 4)] == [[4, 6, 7], [9, 10, 11]]
    assert feed.progress.position == 12


@pytest.mark.parametrize(("agent", "trained_in"), [(True, 3), (False, 1)])
def test_a_slow_episode_is_waited_for_only_when_the_bound_demands_it(agent, trained_in):
    world = World(lambda positions: positions[1] if positions[0] == 0 and len(positions) > 1 else positions[0])
    feed = world.feed(2, Progress(), agent)
    assert [0 in world.take(feed, step) for step in (1, 2, 3)].index(True) + 1 == trained_in
