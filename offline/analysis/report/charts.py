"""Small SVG charts. Colours come from the page's style sheet, by the classes s0, s1 and s2."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby

from adloom.schemas.times import DAY_MS, UNIT_MS, format_time

Point = tuple[float, float | None]

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 28, 12, 24
_TIME_STEPS = [
    count * UNIT_MS[unit]
    for unit, counts in {"s": (1, 2, 5, 10, 30), "m": (1, 2, 5, 10, 30), "h": (1, 2, 3, 6, 12)}.items()
    for count in counts
]


@dataclass(frozen=True)
class Axis:
    """An axis's range and its labelled ticks."""

    low: float
    high: float
    ticks: Mapping[float, str]

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def value_axis(largest: float, label: Callable[[float], str]) -> Axis:
    """From zero to a round number that holds `largest`."""
    largest = largest or 1
    power = 10 ** math.floor(math.log10(largest / 4))
    step = next(size * power for size in (1, 2, 5, 10) if largest / (size * power) <= 5)
    ticks = [index * step for index in range(math.ceil(largest / step) + 1)]
    return Axis(0, ticks[-1], {tick: label(tick) for tick in ticks})


def range_axis(least: float, largest: float) -> Axis:
    """Between two round numbers that hold both."""
    step = [*value_axis(largest - least, str).ticks][1]
    ticks = [index * step for index in range(math.floor(least / step), math.floor(largest / step) + 2)]
    return Axis(ticks[0], ticks[-1], {tick: f"{tick:.5g}" for tick in ticks})


def time_step(span_ms: int, most: int) -> int:
    """The shortest round duration that cuts a span into at most so many parts."""
    least = span_ms / most
    return next((step for step in _TIME_STEPS if step >= least), DAY_MS * math.ceil(least / DAY_MS))


def time_axis(start: int, end: int, most_ticks: int) -> Axis:
    step = time_step(end - start, most_ticks)
    clock = slice(11, 19 if step < 60_000 else 16)
    ticks = range(-(-start // step) * step, end + 1, step)
    return Axis(start, end, {at: format_time(at)[clock if at % DAY_MS else slice(10)] for at in ticks})


class Plot:
    """An SVG plot, built one series at a time."""

    def __init__(self, title: str, width: int, height: int, x: Axis, y: Axis) -> None:
        self._title, self._width, self._height, self._x_axis, self._y_axis = title, width, height, x, y
        self._parts: list[str] = []
        self._legend: list[str] = []
        for tick, label in y.ticks.items():
            self._rule((x.low, tick), (x.high, tick), "grid")
            self._parts.append(
                f'<text x="{_LEFT - 8}" y="{self._y(tick) + 4}" class="end">{escape(label)}</text>'
            )
        for tick, label in x.ticks.items():
            self._parts.append(f'<text x="{self._x(tick)}" y="{height - 6}">{escape(label)}</text>')

    def line(self, name: str, points: Sequence[Point], partial_ends: bool = False) -> None:
        """A series, broken where a value is None. Partial ends are dotted, lest they be read as a fall."""
        series = self._series(name)
        if partial_ends and len(points) > 3:
            self._path(points[:2], f"{series} partial")
            self._path(points[-2:], f"{series} partial")
            points = points[1:-1]
        self._path(points, series)

    def _path(self, points: Sequence[Point], series: str) -> None:
        for _, run in groupby(points, lambda point: point[1] is None):
            corners = [f"{self._x(x)},{self._y(y)}" for x, y in run if y is not None]
            if corners:
                # A path of no length still shows its round cap, so a lone value is a dot.
                lone = " lone" if len(corners) == 1 else ""
                self._parts.append(f'<path class="line {series}{lone}" d="M{"L".join(corners)}h0"/>')

    def intervals(self, name: str, points: Iterable[tuple[float, float, float, float]]) -> None:
        """A series of (x, y, lowest y, highest y)."""
        series = self._series(name)
        for x, y, low, high in points:
            self._rule((x, low), (x, high), f"whisker {series}")
            self._parts.append(f'<circle class="{series}" cx="{self._x(x)}" cy="{self._y(y)}" r="3.5"/>')

    def diagonal(self) -> None:
        top = min(self._x_axis.high, self._y_axis.high)
        self._rule((0, 0), (top, top), "mark")

    def marks(self, name: str, labels: Mapping[int, str]) -> None:
        """Upright lines, each with its label as a tooltip."""
        x_axis = self._x_axis
        for x, label in labels.items():
            at = min(max(x, x_axis.low), x_axis.high)
            self._parts.append(f"<g><title>{escape(label)}</title>")
            self._rule((at, 0), (at, self._y_axis.high), "mark")
            self._parts.append(f'<path class="flag" d="M{self._x(at) - 5},2h10l-5,9z"/></g>')
        if labels:
            self._legend.append(f'<span class="flag">{escape(name)}</span>')

    def html(self) -> str:
        return (
            f'<div class="legend">{"".join(self._legend)}</div><svg role="img" '
            f'viewBox="0 0 {self._width} {self._height}" aria-label="{escape(self._title)}">'
            f"{''.join(self._parts)}</svg>"
        )

    def _series(self, name: str) -> str:
        series = f"s{len(self._legend) % 3}"
        self._legend.append(f'<span class="{series}">{escape(name)}</span>')
        return series

    def _rule(self, start: tuple[float, float], end: tuple[float, float], style: str) -> None:
        corners = "L".join(f"{self._x(x)},{self._y(y)}" for x, y in (start, end))
        self._parts.append(f'<path class="{style}" d="M{corners}"/>')

    def _x(self, value: float) -> float:
        return round(_LEFT + self._x_axis.share(value) * (self._width - _LEFT - _RIGHT), 1)

    def _y(self, value: float) -> float:
        return round(self._height - _BOTTOM - self._y_axis.share(value) * (self._height - _TOP - _BOTTOM), 1)


@dataclass(frozen=True)
class Bar:
    """A table cell that shows a share from 0 to 1."""

    share: float
    alarming: bool = False
    mark: float | None = None  # another share, to compare it with


def table(columns: Sequence[str], rows: Iterable[Sequence[str | Bar]]) -> str:
    head = "".join(f"<th>{escape(column)}</th>" for column in columns)
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _cell(value: str | Bar) -> str:
    if isinstance(value, Bar):
        style = "bar alarming" if value.alarming else "bar"
        mark = "" if value.mark is None else f'<i style="width:{min(value.mark, 1):.1%}"></i>'
        return f'<td class="{style}"><div style="width:{min(value.share, 1):.1%}"></div>{mark}</td>'
    return f"<td>{escape(value)}</td>"
