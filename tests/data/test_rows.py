"""The same rows give a reward the same `row`, whatever file they come from."""

import datetime
import gzip
import json
import random
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet
import pytest

from shardwise import InputError
from shardwise.base.text import read_text
from shardwise.rl.data import values
from tests.data.test_conversations import as_json, as_parquet
from tests.data.test_files import examples_of, read, under_a_memory_cap
from tests.support.processes import Process


def as_a_reward_gets(path, **settings):
    return [values.decode(values.encode(each.for_reward())) for each in examples_of(path, **settings)]


def test_parquet_adds_no_keys_and_widens_no_answer(tmp_path):
    rows = [
        {"prompt": "a", "answer": 4, "tests": [{"input": "1"}, {"code": "f()", "flags": {}}], "never": None},
        {"prompt": "b", "answer": 1.5, "tests": [{"flags": {"x": 1}}], "level": 3, "never": None},
    ]
    for write in (as_json, as_parquet):
        write(rows, tmp_path / "rows")
        found = as_a_reward_gets(tmp_path / "rows")
        assert json.dumps(found, sort_keys=True) == json.dumps(rows, sort_keys=True)
        assert [each.answer for each in examples_of(tmp_path / "rows")] == ["4", "1.5"]
    assert (found[0]["level"], found[0]["tests"][0]["code"]) == (None, None)  # as Arrow itself has them
    with pytest.raises(KeyError):
        found[0]["unknown"]


@pytest.mark.parametrize(
    ("column", "value", "answer"),
    [
        (pa.array([b"\x00\xff"]), b"\x00\xff", b"\x00\xff"),
        (pa.array([[{"a": b"x"}]], pa.large_list(pa.struct({"a": pa.large_binary()}))), [{"a": b"x"}], [{"a": b"x"}]),
        (
            pa.array([[("a", 1), ("b", None)]], pa.map_(pa.string(), pa.int8())),
            {"a": 1, "b": None},
            {"a": 1, "b": None},
        ),
        (pa.array([[(7, "x")]], pa.map_(pa.int8(), pa.string())), {"7": "x"}, {"7": "x"}),
        (pa.array(["x"]).dictionary_encode(), "x", "x"),
        (pa.array([0.1], pa.float32()), 0.1, "0.1"),
        (pa.array([[0.1, 0.5]], pa.list_(pa.float32(), 2)), [0.1, 0.5], [0.1, 0.5]),
        (pa.array([2.0]), 2.0, "2.0"),
        (pa.array([float("nan")]), float("nan"), None),
        (pa.array([2**64 - 1], pa.uint64()), 2**64 - 1, str(2**64 - 1)),
        (pa.array([Decimal("0.00000010")]), "0.00000010", "0.00000010"),
        (pa.array([datetime.date(2024, 1, 2)]), "2024-01-02", "2024-01-02"),
        (pa.array([datetime.datetime(2024, 1, 2, 3, 4)]), "2024-01-02 03:04:00", "2024-01-02 03:04:00"),
        (pa.array(['{"a": [1, "x"]}'], pa.json_()), {"a": [1, "x"]}, {"a": [1, "x"]}),
    ],
    ids=range(14),
)
def test_each_type_of_arrow_has_its_plain_value(tmp_path, column, value, answer):
    pyarrow.parquet.write_table(pa.table({"prompt": ["p"], "answer": column}), tmp_path / "t")
    assert repr(as_a_reward_gets(tmp_path / "t")) == repr([{"prompt": "p", "answer": value}])
    assert examples_of(tmp_path / "t")[0].answer == answer


@pytest.mark.parametrize(
    ("names", "column", "message"),
    [
        (["prompt", "x"], pa.array([b"a", b"\xff"]).view(pa.string()), "row 2: 'utf-8' codec"),
        (["prompt", "x"], pa.array([0, 2**60], pa.timestamp("ms")), "row 2: "),
        (
            ["prompt", "x"],
            pa.array([[], [("a", 1), ("a", 2)]], pa.map_(pa.string(), pa.int8())),
            "row 2: a map has a key",
        ),
        (["prompt", "prompt"], pa.array(["c", "d"]), "two columns are called 'prompt'"),
    ],
    ids=range(4),
)
def test_a_bad_value_in_parquet_is_named(tmp_path, names, column, message):
    pyarrow.parquet.write_table(pa.Table.from_arrays([pa.array(["a", "b"]), column], names), tmp_path / "t")
    with pytest.raises(InputError, match=message):
        examples_of(tmp_path / "t")


def test_a_column_that_only_the_reward_reads_may_hold_anything(tmp_path):
    row = {"prompt": "a", "page": "\ud83d", "large": 2**80, "limit": float("inf")}
    as_json([row], tmp_path / "rows")
    assert as_a_reward_gets(tmp_path / "rows") == [row]


@pytest.mark.parametrize("write", [as_json, as_parquet])
def test_a_dotted_column_is_found_at_any_depth_and_in_any_row(tmp_path, write):
    rows = [{"prompt": "a"}, {"prompt": "b", "x": {"y": {"z": 7}, "images": ["1.png"]}}]
    write(rows, tmp_path / "rows")
    first, second = examples_of(tmp_path / "rows", answer_column="x.y.z", image_column="x.images")
    assert (first.answer, first.images, second.answer, second.images) == (None, (), "7", (tmp_path / "1.png",))
    assert second.for_reward() == {"prompt": "b", "x": {"y": {"z": 7}}, "answer": 7}


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ("prompt\nfirst\nquestion; answer it\nlast\n", ["first", "question; answer it", "last"]),
        ("prompt\nquestion; answer it\nthis; too\n", ["question; answer it", "this; too"]),
        ("question\nproblem|x\nprompt\nlast\n", ["problem|x", "prompt", "last"]),
        ("prompt,kind\nquestion,answer\na,b\n", ["question", "a"]),
        ("Questions\nprompt,level\na,1\n", ["a"]),
        ("Question\nprompt;answer\na;1\n", ["a"]),
        ("My list\n\nquestion\na\n", ["a"]),
        ("Saved:,today\nprompt,answer\na,1\n", ["a"]),
    ],
)
def test_no_row_is_taken_for_the_header(tmp_path, content, prompts):
    assert [prompt for prompt, _ in read(tmp_path, content)] == prompts


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("text,kind\na,question\nb,remark\n", "text, kind"),
        ("text,kind\na,remark\nquestion\nb,remark\n", "text, kind"),
        ("text\na\nquestion\nb\n", "text"),
        ('text,kind\n"a\nprompt\nb",c\n', "text, kind"),
    ],
)
def test_a_table_without_the_column_is_refused_whatever_its_cells_say(tmp_path, content, columns):
    with pytest.raises(InputError, match=f"no column 'prompt', only {columns};"):
        read(tmp_path, content)


def test_a_row_of_totals_is_pointed_out(tmp_path, caplog):
    assert read(tmp_path, "prompt,answer\na,1\nTotal,1\n") == [("a", "1"), ("Total", "1")]
    assert "line 3 looks like a spreadsheet's total" in caplog.text


def test_a_file_within_the_limits_but_beyond_the_memory_is_named(tmp_path):
    member = gzip.compress(random.Random(0).randbytes(64 << 10) + b" " * (16 << 20), 1)
    (tmp_path / "large").write_bytes(member * 20)
    with Process() as process, pytest.raises(InputError, match="large does not fit in the memory"):
        process.call(under_a_memory_cap, examples_of, tmp_path / "large", room=256 << 20)


def test_a_gzip_past_the_limit_is_refused_before_it_is_kept(tmp_path):
    member = gzip.compress(random.Random(0).randbytes(64 << 10) + b" " * (16 << 20), 1)
    (tmp_path / "large").write_bytes(member * 20)
    with Process() as process, pytest.raises(InputError, match="large is larger than the limit"):
        process.call(under_a_memory_cap, read_text, tmp_path / "large", 300 << 20, room=256 << 20)
