"""Figures on two axes: lines, survival curves with their risk table, and calibration."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from plait.figures.canvas import (
    COLORS,
    FAINT,
    MARGIN,
    RULE,
    Axis,
    Canvas,
    Point,
    extent,
    is_number,
    shorten,
    tick_label,
    width_of,
)

Records = Sequence[Mapping[str, Any]]

_WIDTH, _HEIGHT, _LINE = 520, 300, 18
_DASHES = ("none", "7 3", "2 2")
_MAX_SERIES = len(COLORS) * len(_DASHES)
_MAX_BANDS = 4  # More intervals than this hide each other.
_MAX_RISK_TIMES = 11
_INTERVAL = ("conf_low", "conf_high")


@dataclass(frozen=True)
class _Labels:
    title: str
    x: str
    y: str
    legend: Sequence[str] = ()
    notes: Sequence[str] = ()


class _Plot:
    """Axes with their labels and a legend. `below` is where the space for a table begins."""

    def __init__(
        self,
        labels: _Labels,
        xs: tuple[float, float],
        ys: tuple[float, float],
        *,
        x_ticks: Sequence[float] = (),
        table: Sequence[str] = (),
        width: float = _WIDTH,
    ) -> None:
        top = MARGIN + 6 + 24 * bool(labels.title)
        self.y = y = Axis(*ys, top + _HEIGHT, top)
        y_ticks = width_of([tick_label(tick) for tick in y.ticks()])
        left = MARGIN + max(y_ticks + 32, width_of(table) + 28)
        self.x = x = Axis(*xs, left, left + width)
        key = [shorten(name, 40) for name in labels.legend[:_MAX_SERIES]]
        notes = [*labels.notes]
        if len(key) < len(labels.legend):
            notes.append(f"{len(labels.legend) - len(key):,} more are not drawn")
        side = max(width_of(key) + 28 * bool(key), width_of(notes))
        self.below = y.start + 60
        self.canvas = canvas = Canvas(
            max(x.end + 24 + side, left + 1.1 * width_of([labels.title])) + MARGIN,
            max(self.below + _LINE * len(table), top + _LINE * (len(key) + len(notes) + 2)),
            labels.title or f"{labels.y} by {labels.x}",
        )
        canvas.text(left, MARGIN + 6, labels.title, font_weight="bold")
        for tick in y.ticks():
            canvas.line([(left, y(tick)), (x.end, y(tick))], RULE)
            canvas.text(left - 8, y(tick), tick_label(tick), "end", fill=FAINT)
        for tick in x_ticks or x.ticks():
            canvas.line([(x(tick), y.start), (x(tick), y.start + 4)], FAINT)
            canvas.text(x(tick), y.start + 14, tick_label(tick), "middle", fill=FAINT)
        canvas.line([(left, top), (left, y.start), (x.end, y.start)], FAINT)
        canvas.text(left + width / 2, y.start + 34, labels.x, "middle")
        turned = f"translate({left - y_ticks - 24:.0f} {top + _HEIGHT // 2}) rotate(-90)"
        canvas.text(0, 0, labels.y, "middle", transform=turned)
        for at, name in enumerate(key):
            level = top + 6 + _LINE * at
            self._stroke(at, [(x.end + 20, level), (x.end + 42, level)])
            canvas.text(x.end + 48, level, name)
        for at, note in enumerate(notes, len(key) + bool(key)):
            canvas.text(x.end + 20, top + 6 + _LINE * at, note, fill=FAINT)

    def place(self, points: Iterable[tuple[Any, Any]]) -> list[Point]:
        return [(self.x(x), self.y(y)) for x, y in points if is_number(x) and is_number(y)]

    def curve(self, series: int, points: list[Point], *, dots: bool = False) -> None:
        self._stroke(series, points)
        for x, y in points if dots or len(points) == 1 else ():
            self.canvas.add("circle", cx=x, cy=y, r=3, fill=_color(series))

    def dashed(self, *points: Point) -> None:
        self.canvas.line(self.place(points), FAINT, stroke_dasharray="3 3")

    def _stroke(self, series: int, points: list[Point]) -> None:
        dashes = _DASHES[series // len(COLORS)]
        self.canvas.line(points, _color(series), stroke_width=1.8, stroke_dasharray=dashes)


def line_plot(
    series: Mapping[str, tuple[Sequence[float], Sequence[float | None]]],
    *,
    title: str = "",
    x_label: str = "",
    y_label: str = "",
    mark: float | None = None,
) -> bytes:
    """A line for each name, from its x and y values. `mark` puts a dashed line at that x."""
    drawn = list(series.values())[:_MAX_SERIES]
    xs = extent([mark, *(value for x, _ in drawn for value in x)])
    ys = extent((value for _, y in drawn for value in y), 0.04)
    plot = _Plot(_Labels(title, x_label, y_label, list(series)), xs, ys)
    for at, (x, y) in enumerate(drawn):
        plot.curve(at, plot.place(zip(x, y, strict=True)))
    if mark is not None:
        plot.dashed((mark, ys[0]), (mark, ys[1]))
    return plot.canvas.to_bytes()


def survival_plot(
    curves: Mapping[str, Records],
    at_risk: Mapping[str, Mapping[float, int | None]],
    *,
    steps: bool = True,
    title: str = "",
    x_label: str = "Time",
    y_label: str = "Survival",
    notes: Sequence[str] = (),
) -> bytes:
    """Each group's curve, from 1 at time 0, above a table of its numbers at risk by time.

    A curve's records have `time` and `survival`, and may have `conf_low` and `conf_high`. Give
    `steps=False` for a curve that is known only at those times: straight lines then join them.
    """
    names = list(curves)[:_MAX_SERIES]
    times = sorted({time for name in names for time in at_risk.get(name, ())})
    xs = extent([0, *times, *(point["time"] for name in names for point in curves[name])])
    times = _spaced(times, (xs[1] - xs[0]) / (_MAX_RISK_TIMES + 1))
    table = ["At risk", *(shorten(name, 24) for name in names)] if times else []
    labels = _Labels(title, x_label, y_label, list(curves) if len(curves) > 1 else [], notes)
    plot = _Plot(labels, xs, (0, 1), x_ticks=times, table=table)

    def trace(records: Records, field: str) -> list[Point]:
        points = plot.place([(0, 1), *((each["time"], each.get(field)) for each in records)])
        return list(_stairs(points)) if steps else points

    for at, name in enumerate(names if len(names) <= _MAX_BANDS else ()):
        known = [p for p in curves[name] if all(map(is_number, map(p.get, _INTERVAL)))]
        outline = trace(known, "conf_low") + trace(known, "conf_high")[::-1]
        plot.canvas.area(outline, _color(at), fill_opacity=0.13)
    for at, name in enumerate(names):
        plot.curve(at, trace(curves[name], "survival"), dots=not steps and len(curves[name]) < 40)
    for at, label in enumerate(table):
        y = plot.below - 6 + _LINE * at
        style = {"fill": _color(at - 1)} if at else {"font_weight": "bold"}
        plot.canvas.text(plot.x.start - 28, y, label, "end", **style)
        for time in times if at else ():
            count = at_risk.get(names[at - 1], {}).get(time)
            plot.canvas.text(plot.x(time), y, "-" if count is None else _count(count), "middle")
    return plot.canvas.to_bytes()


def calibration_plot(bands: Records, *, notes: Sequence[str] = ()) -> bytes:
    """Each band's `observed` rate, from `conf_low` to `conf_high`, against its `predicted` one."""
    values = (band.get(field) for band in bands for field in ("predicted", "observed", *_INTERVAL))
    top = min(extent([0, *values], 0.05)[1], 1)
    labels = _Labels("Calibration", "Predicted probability", "Observed rate", notes=notes)
    plot = _Plot(labels, (0, top), (0, top), width=_HEIGHT)
    plot.dashed((0, 0), (top, top))
    for band in bands:
        plot.canvas.line(plot.place((band["predicted"], band.get(f)) for f in _INTERVAL), COLORS[0])
    plot.curve(0, plot.place((band["predicted"], band["observed"]) for band in bands), dots=True)
    return plot.canvas.to_bytes()


def _stairs(points: list[Point]) -> Iterator[Point]:
    """A value holds until the next point."""
    yield from points[:1]
    for (_, before), (x, y) in pairwise(points):
        yield from ((x, before), (x, y))


def _spaced(times: list[float], gap: float) -> list[float]:
    """Those of the sorted times whose columns do not run into each other."""
    kept = times[:1]
    for time in times[1:]:
        if time - kept[-1] >= gap:
            kept.append(time)
    return kept


def _count(count: float) -> str:
    return f"{count:,.0f}" if count == round(count) or count >= 100 else f"{count:.1f}"


def _color(series: int) -> str:
    return COLORS[series % len(COLORS)]
