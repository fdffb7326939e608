import dataclasses
import datetime
import json
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

from shardwise.journal.folder import RunFolder, encode_line


@dataclasses.dataclass
class Point:
    x: int


@pytest.mark.parametrize("unusual", ["plain", "\ud83d alone", 2**70])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.arange(6).reshape(2, 3)[:, ::2], [[0, 2], [3, 5]]),
        (np.array([0.5, np.nan, -np.inf], np.float32), [0.5, None, None]),
        ({"parts": [float("inf"), np.float64("nan")], 3: np.int32(4)}, {"parts": [None, None], "3": 4}),
        (namedtuple("Pair", "a b")(1, "é\u2028\n"), [1, "é\u2028\n"]),
        (datetime.datetime(2026, 1, 2, 3, 4), "2026-01-02 03:04:00"),
        ([Point(1), Path("a/b"), b"x"], ["Point(x=1)", "a/b", "b'x'"]),
    ],
)
def test_any_value_becomes_one_line_of_strict_json(value, expected, unusual):
    line = encode_line({"value": value, "unusual": unusual})
    assert line.count(b"\n") == 1 and line.endswith(b"\n")
    assert json.loads(line.decode(), parse_constant=pytest.fail) == {"value": expected, "unusual": unusual}


def test_lines_reach_the_disk_as_they_come_and_a_failure_leaves_the_old_file(tmp_path):
    folder = RunFolder(tmp_path)
    folder.write_lines("samples/a.jsonl", iter([{"text": "é"}]))

    def lines():
        yield {"text": "x" * 100_000}
        assert (tmp_path / "samples/.a.jsonl.partial").stat().st_size > 100_000
        raise KeyError

    with pytest.raises(KeyError):
        folder.write_lines("samples/a.jsonl", lines())
    assert folder.lines("samples/a.jsonl") == [{"text": "é"}]
    folder.lock.release()
