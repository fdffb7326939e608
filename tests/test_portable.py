import linecache
import math
from functools import partial

import msgspec
import pytest

from shardwise import InputError
from shardwise.base import portable

CELL = """
import functools, math
from math import floor
SCALE, TABLE = 3, {"a": (1, math.inf), 2: [None, {0.5}]}
real = object()  # also the name of an attribute below

def doubled(function):
    def wrapper(x):
        return 2 * function(x)
    return wrapper

@doubled
def decorated(x: "not a type", offset=SCALE, *, power=2):
    return sum(SCALE * floor(each.real) for each in [x]) ** power + offset

def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)

def closure(weight):
    return lambda x: weight * math.exp(x) + TABLE["a"][0]

def failing(x):
    raise ValueError(x)

def holding(x):
    return real

def counter():
    count = 0
    def counting(x):
        nonlocal count
        count += 1
    return counting

twins = lambda x: 1, lambda x: 2
"""


@pytest.fixture
def cell(monkeypatch):
    """Names as a notebook has them: in `__main__`, with their source in no file."""
    monkeypatch.setitem(linecache.cache, "<cell>", (len(CELL), None, CELL.splitlines(keepends=True), "<cell>"))
    names = {"__name__": "__main__"}
    exec(compile(CELL, "<cell>", "exec"), names)
    return names


def carried(function):
    sent = msgspec.msgpack.encode(portable.describe("loss", function))
    return portable.rebuild(msgspec.msgpack.decode(sent, type=portable.Portable))


def test_a_function_comes_back_with_all_that_it_uses(cell):
    functions = cell["decorated"], cell["factorial"], cell["closure"](0.25), partial(cell["closure"](2)), math.sqrt
    assert [carried(each)(5) for each in functions] == [each(5) for each in functions]
    assert carried(cell["closure"](1)).__globals__["TABLE"] == cell["TABLE"]


def test_an_error_has_its_own_file_and_line(cell):
    with pytest.raises(ValueError, match="7") as failure:
        carried(cell["failing"])(7)
    assert CELL.splitlines()[failure.traceback[-1].lineno].strip() == "raise ValueError(x)"


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("holding", "holding uses real, which is or holds a value of type object"),
        ("counter()", "counting has a nonlocal statement"),
        ("twins[0]", "does not have just one <lambda>"),
        ("lambda x: x", "no source text"),
    ],
)
def test_what_cannot_be_carried_is_named(cell, expression, message):
    with pytest.raises(InputError, match=message):
        portable.describe("loss", eval(expression, cell))
