"""Charts as inline SVG. One with no points is left out."""

from collections.abc import Mapping
from html import escape
from itertools import cycle
from statistics import fmean

Points = list[tuple[float, float]]

_COLOURS = ("#2f81f7", "#e8833a", "#3fb950", "#db61a2", "#a371f7", "#8b949e", "#d29922", "#39c5cf")
_NARROW, _WIDE, _HEIGHT, _LEFT, _MARGIN = 350, 1100, 160, 58, 12
_MOST_POINTS = 300


class _Axes:
    def __init__(self, width: int, steps: tuple[float, float], values: tuple[float, float], inset: float = 0) -> None:
        self._width, self._steps, self._values, self._inset = width, steps, values, inset

    def x(self, step: float) -> float:
        first, last = self._steps[0] - self._inset, self._steps[1] + self._inset
        return _LEFT + (step - first) / (last - first or 1) * (self._width - _MARGIN - _LEFT)

    def y(self, value: float) -> float:
        low, high = self._values
        return _HEIGHT - 2 * _MARGIN - (value - low) / (high - low or 1) * (_HEIGHT - 3 * _MARGIN)

    def figure(self, title: str, colours: Mapping[str, str], marks: str) -> str:
        (first, last), (low, high) = self._steps, self._values
        axes = "".join(
            f'<line x1="{_LEFT}" x2="{self._width - _MARGIN}" y1="{self.y(value):.1f}" y2="{self.y(value):.1f}"/>'
            f'<text x="{_LEFT - 6}" y="{self.y(value) + 4:.1f}" text-anchor="end">{value:.3g}</text>'
            for value in {low, (low + high) / 2, high}
        )
        axes += f'<text x="{_LEFT}" y="{_HEIGHT - 6}">step {first:.0f}</text>'
        axes += f'<text x="{self._width - _MARGIN}" y="{_HEIGHT - 6}" text-anchor="end">{last:.0f}</text>'
        legend = "".join(
            f'<span style="color:{each}">■ {escape(name)}</span>' for name, each in colours.items() if name
        )
        return (
            f'<figure class="{"wide" * (self._width == _WIDE)}"><figcaption>{title}{legend}</figcaption>'
            f'<svg viewBox="0 0 {self._width} {_HEIGHT}" role="img" aria-label="{title}">{axes}{marks}</svg></figure>'
        )


def lines(title: str, curves: Mapping[str, Points]) -> str:
    colours = {name: colour for name, colour in zip(curves, cycle(_COLOURS)) if curves[name]}
    if not colours:
        return ""
    thinned = {name: _thinned(curves[name]) for name in colours}
    steps, values = (
        [step for name in colours for step, _ in curves[name]],
        [y for each in thinned.values() for _, y in each],
    )
    frame, marks = _Axes(_NARROW, (min(steps), max(steps)), (min(values), max(values))), ""
    for name, points in thinned.items():
        places = [(f"{frame.x(step):.1f}", f"{frame.y(value):.1f}") for step, value in points]
        path = " ".join(map(",".join, places))
        marks += f'<polyline points="{path}" fill="none" stroke="{colours[name]}" stroke-width="2"/>'
        marks += "".join(
            f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colours[name]}"/>' for x, y in places if len(places) < 10
        )
    return frame.figure(title, colours, marks)


def stacked(title: str, layers: Mapping[str, Points]) -> str:
    colours = {name: colour for name, colour in zip(layers, cycle(_COLOURS)) if layers[name]}
    if not colours:
        return ""
    steps, by_step = (
        sorted({step for points in layers.values() for step, _ in points}),
        {n: dict(layers[n]) for n in colours},
    )
    thinned = {name: _thinned([(step, values.get(step, 0.0)) for step in steps]) for name, values in by_step.items()}
    bars = list(zip(*thinned.values(), strict=True))
    highest, width = max(sum(value for _, value in bar) for bar in bars), len(steps) / len(bars)
    frame, marks = _Axes(_WIDE, (steps[0], steps[-1]), (0, highest), width / 2), ""
    for bar in bars:
        bottom = 0.0
        for colour, (step, value) in zip(colours.values(), bar, strict=True):
            left, right, top = frame.x(step - 0.4 * width), frame.x(step + 0.4 * width), frame.y(bottom + value)
            marks += (
                f'<path d="M{left:.1f} {top:.1f}H{right:.1f}V{frame.y(bottom):.1f}H{left:.1f}" fill="{colour}"/>'
                * bool(value)
            )
            bottom += value
    return frame.figure(title, colours, marks)


def _thinned(points: Points) -> Points:
    """Means of neighbours, if there are too many to draw."""
    size = 1 + len(points) // _MOST_POINTS
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in run), fmean(value for _, value in run)) for run in runs]
