"""The flow of a cohort, as papers draw it: the kept rows down the left, the others to the right."""

from collections.abc import Mapping, Sequence
from typing import Any

from plait.figures.canvas import FAINT, MARGIN, Canvas, shorten, width_of

_BOX, _PITCH, _GAP = 46, 104, 48
_TITLE = "The cohort's flow"


def flow_diagram(flow: Sequence[Mapping[str, Any]]) -> bytes:
    """Draw a result's `flow`. A count that is None is shown as withheld."""
    first = [flow[0][field] for field in ("kept", "excluded", "unknown")]
    kept = [["All rows", _count("n =", None if None in first else sum(first))]]
    kept += [[shorten(step["name"], 60), _count("n =", step["kept"])] for step in flow]
    removed = [
        [_count("Excluded:", step["excluded"])]
        + [_count("Unknown:", step["unknown"])] * (step["unknown"] != 0)
        for step in flow
    ]
    left, right = (
        max(width_of([line for box in boxes for line in box]) + 32, 150)
        for boxes in (kept, removed)
    )
    height = 2 * MARGIN + _BOX + _PITCH * len(flow)
    canvas = Canvas(2 * MARGIN + left + _GAP + right, height, _TITLE)
    middle, side = MARGIN + left / 2, MARGIN + left + _GAP
    for at, lines in enumerate(kept):
        _box(canvas, MARGIN, MARGIN + at * _PITCH, left, lines)
    for at, lines in enumerate(removed):
        top, bottom = MARGIN + at * _PITCH + _BOX, MARGIN + (at + 1) * _PITCH
        level = (top + bottom) / 2
        canvas.line([(middle, top), (middle, bottom)], FAINT)
        canvas.area([(middle - 4, bottom - 8), (middle + 4, bottom - 8), (middle, bottom)], FAINT)
        canvas.line([(middle, level), (side, level)], FAINT)
        canvas.area([(side - 8, level - 4), (side - 8, level + 4), (side, level)], FAINT)
        _box(canvas, side, level - _BOX / 2, right, lines)
    return canvas.to_bytes()


def _count(label: str, count: int | None) -> str:
    return f"{label.removesuffix(' =')} withheld" if count is None else f"{label} {count:,}"


def _box(canvas: Canvas, x: float, y: float, width: float, lines: list[str]) -> None:
    canvas.add("rect", x=x, y=y, width=width, height=_BOX, rx=3, fill="none", stroke=FAINT)
    for at, line in enumerate(lines):
        canvas.text(x + width / 2, y + _BOX / 2 + 17 * (at - (len(lines) - 1) / 2), line, "middle")
