"""Lay charts out, as coordinates for the page's SVG. One with no points is None."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle
from statistics import fmean
from typing import ClassVar, NamedTuple

Points = list[tuple[float, float]]

_COLOURS = ("#2f81f7", "#e8833a", "#3fb950", "#db61a2", "#a371f7", "#8b949e", "#d29922", "#39c5cf")
_NARROW, _WIDE, _MARGIN = 350, 1100, 12
_MOST_POINTS = 300
_MOST_INTERVALS = 4  # between the values that an axis spans, before it is widened to its ticks


class Bar(NamedTuple):
    colour: str
    left: float
    right: float
    top: float
    bottom: float


@dataclass
class Chart:
    height: ClassVar[int] = 160
    left: ClassVar[int] = 58  # where the plot begins

    title: str
    colours: dict[str, str]  # by the name of a curve or layer
    steps: tuple[float, float]
    values: tuple[float, float]
    wide: bool = False
    inset: float = 0  # steps of room at each end
    curves: dict[str, Points] = field(default_factory=dict)  # by name, in the drawing's coordinates
    bars: list[Bar] = field(default_factory=list)

    @property
    def width(self) -> int:
        return _WIDE if self.wide else _NARROW

    @property
    def right(self) -> int:
        return self.width - _MARGIN

    @cached_property
    def ticks(self) -> list[float]:
        """The plot reaches from the first of these to the last."""
        return round_ticks(*self.values)

    @property
    def step_ticks(self) -> list[int]:
        first, last = self.steps
        return [int(tick) for tick in round_ticks(first, last) if first <= tick <= last and tick == int(tick)]

    def x(self, step: float) -> float:
        first, last = self.steps[0] - self.inset, self.steps[1] + self.inset
        return round(self.left + (step - first) / (last - first or 1) * (self.right - self.left), 1)

    def y(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        return round(self.height - 2 * _MARGIN - (value - low) / (high - low or 1) * (self.height - 3 * _MARGIN), 1)


def round_ticks(low: float, high: float) -> list[float]:
    """Evenly spaced multiples of 1, 2 or 5 times a power of ten, from at most `low` to at least `high`."""
    if math.isclose(low, high, rel_tol=1e-5, abs_tol=1e-30):  # a level curve is shown against 0
        low, high = (min(low, 0), max(high, 0)) if abs(high) > 1e-30 else (0, 1)
    least = (high - low) / _MOST_INTERVALS
    exponent = math.floor(math.log10(least))
    factor = next(each for each in (1, 2, 5, 10) if each * 10.0**exponent >= least * (1 - 1e-9))
    interval = factor * 10.0**exponent
    first, last = math.floor(low / interval + 1e-9), math.ceil(high / interval - 1e-9)
    return [float(f"{multiple * factor}e{exponent}") for multiple in range(first, last + 1)]


def lines(title: str, curves: Mapping[str, Points]) -> Chart | None:
    colours = _colours(curves)
    if not colours:
        return None
    thinned = {name: _thinned(curves[name]) for name in colours}
    steps = [step for points in curves.values() for step, _ in points]
    values = [value for points in thinned.values() for _, value in points]
    chart = Chart(title, colours, (min(steps), max(steps)), (min(values), max(values)))
    for name, points in thinned.items():
        chart.curves[name] = [(chart.x(step), chart.y(value)) for step, value in points]
    return chart


def stacked(title: str, layers: Mapping[str, Points]) -> Chart | None:
    colours = _colours(layers)
    if not colours:
        return None
    steps = sorted({step for points in layers.values() for step, _ in points})
    thinned = []
    for name in colours:
        by_step = dict(layers[name])
        thinned.append(_thinned([(step, by_step.get(step, 0.0)) for step in steps]))
    stacks = list(zip(*thinned, strict=True))
    highest = max(sum(value for _, value in stack) for stack in stacks)
    width = len(steps) / len(stacks)  # in steps
    chart = Chart(title, colours, (steps[0], steps[-1]), (0, highest), wide=True, inset=width / 2)
    for stack in stacks:
        bottom = 0.0
        for colour, (step, value) in zip(colours.values(), stack, strict=True):
            if value:
                left, right = chart.x(step - 0.4 * width), chart.x(step + 0.4 * width)
                chart.bars.append(Bar(colour, left, right, chart.y(bottom + value), chart.y(bottom)))
            bottom += value
    return chart


def _colours(series: Mapping[str, Points]) -> dict[str, str]:
    """Of those that have points. Each keeps its colour, whichever others have none."""
    return {name: colour for name, colour in zip(series, cycle(_COLOURS)) if series[name]}


def _thinned(points: Points) -> Points:
    """Means of neighbours, if there are too many to draw."""
    size = 1 + len(points) // _MOST_POINTS
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in run), fmean(value for _, value in run)) for run in runs]
