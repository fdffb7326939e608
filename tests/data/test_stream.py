"""The stream of rows: shares, epochs, retirement, and going on from a saved state."""

from collections import Counter

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise.rl.data.examples import Example
from shardwise.rl.data.order import Epochs
from shardwise.rl.data.stream import RetiredError, RowStream, StreamState, Supply
from shardwise.weights.checkpoint import values


def stream_of(sizes, weights, state=None, retire_after=None, fingerprints="abc"):
    supplies = {}
    for name, size, weight, fingerprint in zip("abc", sizes, weights, fingerprints, strict=False):
        rows = [Example("", "", None, {}, number=2 * at, source_key=name) for at in range(size)]  # the odd were dropped
        supplies[name] = Supply(rows, weight, fingerprint, Epochs(size, 0, name=name))
    saved = values.decode(values.encode(msgspec.to_builtins(state or StreamState()), "extra"))
    return RowStream(supplies, msgspec.convert(saved, StreamState), retire_after)


def named(rows):
    return [(row.source_key, row.number) for row in rows]


@given(st.lists(st.floats(0.01, 100), min_size=3, max_size=3))
def test_shares_hold_at_every_moment_and_each_source_goes_through_its_own_epochs(weights):
    rows, counts = stream_of([5, 5, 7], weights).take(120), Counter()
    for taken, row in enumerate(rows, 1):
        counts[row.source_key] += 1
        assert all(
            abs(counts[name] - taken * weight / sum(weights)) < 1.01
            for name, weight in zip("abc", weights, strict=True)
        )
    own = [row.number for row in rows if row.source_key == "c"]
    assert all(sorted(own[at : at + 7]) == list(range(0, 14, 2)) for at in range(0, len(own) - 6, 7))


@given(st.integers(0, 9), st.integers(0, 2), st.randoms(use_true_random=False))
def test_a_stream_that_is_saved_with_rows_under_way_goes_on_as_the_unbroken_one(stop, ahead, random):
    outcomes = [random.random() < 0.7 for _ in range(30)]

    def run(stop):
        stream, coming, used = stream_of([4, 30], [2, 1], retire_after=2), [], []
        for step in range(10):
            if step == stop:
                stream, coming = stream_of([4, 30], [2, 1], stream.state(coming), retire_after=2), []
            coming += stream.take(3 * (ahead + 1) - len(coming))
            for row in coming[:3]:
                stream.note(row, solved=outcomes[len(used)])
                used.append(row)
            del coming[:3]
        return named(used), stream.retired

    assert run(stop) == run(None)


def test_only_a_streak_retires_a_row_and_its_source_keeps_its_share():
    stream = stream_of([3, 2], [1, 1], retire_after=2)
    rows = {key: row for row in stream.take(6) for key in named([row])}
    for key, outcomes in {("a", 0): "++", ("a", 2): "+-+", ("a", 4): "++-"}.items():
        for outcome in outcomes:
            stream.note(rows[key], solved=outcome == "+")
    assert Counter(named(stream.take(8))) == {("a", 2): 4, ("b", 0): 2, ("b", 2): 2}
    for row in [*rows.values()] * 2:
        stream.note(row, solved=True)
    with pytest.raises(RetiredError, match="all 5 prompts are retired"):
        stream.take(1)
    assert len(set(named(stream_of([3, 2], [1, 1], stream.state(), retire_after=3).take(12)))) == 5


def test_changed_data_starts_afresh_while_other_sources_go_on_whatever_their_weights():
    whole = named(stream_of([9, 9], [1, 1]).take(18))
    of_a, of_b = ([key for key in whole if key[0] == name] for name in "ab")
    assert [number for _, number in of_a] != [number for _, number in of_b]
    stream = stream_of([9, 9], [1, 1])
    state = stream.state(stream.take(6)[4:])
    later = named(stream_of([9, 9], [2, 1], state, fingerprints="aX").take(10))
    assert [key for key in later if key[0] == "a"] == of_a[2:9]
    assert [key for key in later if key[0] == "b"] == of_b[:3]
