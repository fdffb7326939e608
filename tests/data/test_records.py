"""Trajectories, and the datums that they give."""

import numpy as np
import pytest

from shardwise import Datum, InputError, Span, Trajectory


def forked():
    """A prompt and a reply, then two branches, one of them sampled across a sync."""
    spans = [
        Span(None, 0, [1, 2]),
        Span(0, 0, [3, 4], [-0.1, -0.2], 5),
        Span(1, 1, [5]),
        Span(2, 1, [6], [-0.3], 5),
        Span(1, 2, [7]),
        Span(4, 2, [8], [-0.4], 5),
        Span(5, 2, [9], [-0.5], 6),
    ]
    return Trajectory(spans, [], 1.0, "eos")


def test_each_leaf_gives_a_datum_and_each_sampled_token_has_weight_once():
    trajectory = forked()
    first, second = trajectory.data(advantage=[1, 2, 3, 4, 5])
    assert (first.tokens.tolist(), second.tokens.tolist()) == ([1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 7, 8, 9])
    assert (first.weights.tolist(), second.weights.tolist()) == ([0, 0, 1, 1, 0, 1], [0, 0, 0, 0, 0, 1, 1])
    assert (first.advantages.tolist(), second.advantages.tolist()) == ([0, 0, 1, 2, 0, 3], [0, 0, 0, 0, 0, 4, 5])
    np.testing.assert_allclose(second.rollout_logprobs[5:], [-0.4, -0.5])
    assert (trajectory.tokens.tolist(), trajectory.last_reply.tolist()) == ([3, 4, 6, 8, 9], [8, 9])
    assert (trajectory.turns, trajectory.version, trajectory.leaves) == (3, 5, [3, 6])


def test_a_datum_can_be_changed_without_touching_its_trajectory():
    trajectory = forked()
    datum = trajectory.data()[0]
    datum.weights *= 0.5
    datum.tokens[0] = 99
    datum.mine = 2
    assert (datum.weights.sum(), datum.tokens[0], datum["mine"].tolist()) == (1.5, 99, [2] * 6)
    assert trajectory.spans[0].tokens[0] == 1


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: Datum([1, 2], [1]), "has 2 tokens, but its weights"),
        (lambda: Datum([1.5], [1]), "whole numbers"),
        (lambda: Datum([-1], [1]), "must be ids"),
        (lambda: Datum([1], [1], note=["a"]), "note must be numbers"),
        (lambda: forked().data([1, 2]), "each of the 5 sampled tokens"),
    ],
)
def test_a_wrong_column_is_named(mistake, words):
    with pytest.raises(InputError, match=words):
        mistake()
