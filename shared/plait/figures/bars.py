"""A bar chart, with a row for each name."""

from collections.abc import Mapping

from plait.figures.canvas import (
    COLORS,
    FAINT,
    MARGIN,
    Axis,
    Canvas,
    extent,
    is_number,
    shorten,
    width_of,
)

_ROW, _PLOT, _GAP = 22, 360, 8
_MAX_ROWS = 30


def bar_plot(values: Mapping[str, float | None], *, title: str = "") -> bytes:
    """A bar from 0 to each of the first 30 values, which is written beside it."""
    rows = [(shorten(name, 50), value) for name, value in values.items() if is_number(value)]
    rows, more = rows[:_MAX_ROWS], len(rows) - _MAX_ROWS
    left, top = MARGIN + width_of([name for name, _ in rows]) + _GAP, MARGIN + 26 * bool(title)
    x = Axis(*extent([0, *(value for _, value in rows)]), left, left + _PLOT)
    width = max(x.end + 70, MARGIN + 1.1 * width_of([title])) + MARGIN
    canvas = Canvas(width, top + _ROW * (len(rows) + (more > 0)) + MARGIN, title or "Bar chart")
    canvas.text(MARGIN, MARGIN + 6, title, font_weight="bold")
    for at, (name, value) in enumerate(rows):
        y, (begin, end) = top + _ROW * (at + 0.5), sorted([x(0), x(value)])
        canvas.text(left - _GAP, y, name, "end")
        canvas.add("rect", x=begin, y=y - 7, width=end - begin, height=14, fill=COLORS[0])
        canvas.text(end + _GAP, y, f"{value:.3g}", fill=FAINT)
    if more > 0:
        canvas.text(left, top + _ROW * (len(rows) + 0.5), f"and {more:,} more", fill=FAINT)
    return canvas.to_bytes()
