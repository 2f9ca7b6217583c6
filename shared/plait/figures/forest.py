"""A forest plot: a row for each estimate, with its interval drawn and written."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from plait.figures.canvas import (
    COLORS,
    FAINT,
    INK,
    MARGIN,
    Axis,
    Canvas,
    extent,
    is_number,
    shorten,
    tick_label,
    width_of,
)

_ROW, _PLOT, _GAP = 22, 280, 20
_MAX_ROWS = 300
_MAX_RATIO = 1e4  # An interval that reaches further, as under separation, ends in an arrow.


@dataclass(frozen=True)
class Estimate:
    """A row of a forest plot. `note` follows the figures, and a summary is drawn as a diamond."""

    label: str
    value: float | None
    low: float | None = None
    high: float | None = None
    note: str = ""
    is_summary: bool = False


def forest_plot(
    rows: Sequence[Estimate | str], *, title: str = "", x_label: str = "", ratios: bool = False
) -> bytes:
    """A row that is text is a heading. `ratios` go on a log scale, with the dashed line at 1."""
    if len(rows) > _MAX_ROWS:
        rows = [*rows[:_MAX_ROWS], f"and {len(rows) - _MAX_ROWS:,} more rows"]
    estimates = [row for row in rows if isinstance(row, Estimate)]
    labels = MARGIN + 12 * (len(estimates) < len(rows))
    left = labels + width_of([shorten(row.label, 50) for row in estimates]) + _GAP
    figures = left + _PLOT + _GAP
    notes = figures + width_of(list(map(_written, estimates))) + _GAP
    headings = width_of([title, *(row for row in rows if isinstance(row, str))])
    width = max(notes + width_of([row.note for row in estimates]), MARGIN + 1.1 * headings) + MARGIN
    top = MARGIN + 26 * bool(title)
    bottom = top + _ROW * len(rows)
    canvas = Canvas(width, bottom + 44 + MARGIN, title or "Forest plot")
    canvas.text(MARGIN, MARGIN + 6, title, font_weight="bold")

    x = Axis(*_range(estimates, ratios), left, left + _PLOT, ratios)
    canvas.line([(left, bottom + 4), (left + _PLOT, bottom + 4)], FAINT)
    for tick in x.ticks():
        canvas.line([(x(tick), bottom + 4), (x(tick), bottom + 8)], FAINT)
        canvas.text(x(tick), bottom + 18, tick_label(tick), "middle", fill=FAINT)
    canvas.text(left + _PLOT / 2, bottom + 38, x_label, "middle")
    for at, row in enumerate(rows):
        y = top + _ROW * (at + 0.5)
        if isinstance(row, str):
            canvas.text(MARGIN, y, row, font_weight="bold")
            continue
        null = x(float(ratios))
        canvas.line([(null, y - _ROW / 2), (null, y + _ROW / 2)], FAINT, stroke_dasharray="3 2.5")
        canvas.text(labels, y, shorten(row.label, 50))
        canvas.text(figures, y, _written(row))
        canvas.text(notes, y, row.note, fill=FAINT)
        _draw(canvas, x, y, row)
    return canvas.to_bytes()


def _range(estimates: list[Estimate], ratios: bool) -> tuple[float, float]:
    ends = [v for row in estimates for v in (row.value, row.low, row.high) if is_number(v)]
    if not ratios:
        return extent([0, *ends], 0.05)
    logs = [math.log(min(max(value, 1 / _MAX_RATIO), _MAX_RATIO)) for value in ends]
    low, high = extent([0, *logs], 0.05)
    return math.exp(low), math.exp(high)


def _draw(canvas: Canvas, x: Axis, y: float, row: Estimate) -> None:
    if not is_number(row.value):
        return
    middle = x(row.value)
    if is_number(row.low) and is_number(row.high):
        low, high = x(row.low), x(row.high)
        if row.is_summary:
            canvas.area([(low, y), (middle, y - 6), (high, y), (middle, y + 6)], INK)
            return
        canvas.line([(low, y), (high, y)], COLORS[0], stroke_width=1.5)
        for tip, back, is_cut in ((low, 6, row.low < x.low), (high, -6, row.high > x.high)):
            if is_cut:
                canvas.area([(tip, y), (tip + back, y - 4), (tip + back, y + 4)], COLORS[0])
    canvas.add("rect", x=middle - 4, y=y - 4, width=8, height=8, fill=COLORS[0])


def _written(row: Estimate) -> str:
    if not is_number(row.value):
        return "not estimated"
    if not (is_number(row.low) and is_number(row.high)):
        return _figure(row.value)
    return f"{_figure(row.value)} ({_figure(row.low)} to {_figure(row.high)})"


def _figure(value: float) -> str:
    return f"{value:.2f}" if 0.1 <= abs(value) < 1e5 else f"{value:.2g}"
