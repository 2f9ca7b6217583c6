"""An SVG document, and the axes that place values on it. Lengths are in pixels."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeGuard
from xml.etree.ElementTree import Element, SubElement, tostring

INK, FAINT, RULE = "#1d2430", "#5f6b7c", "#dde2e9"
# From Okabe and Ito's palette, which readers with colour blindness can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
FONT_SIZE = 12
MARGIN = 16

Point = tuple[float, float]

_MAX_CHARACTERS = 120
_NOT_PRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\ud800-\udfff\ufffe\uffff]")


class Canvas:
    """Attributes are given as keywords, with `_` for `-`. Text never becomes markup."""

    def __init__(self, width: float, height: float, title: str) -> None:
        size = {"width": _length(width), "height": _length(height)}
        self._root = Element(
            "svg",
            {"xmlns": "http://www.w3.org/2000/svg", "font-family": "Helvetica, Arial, sans-serif"},
            viewBox=f"0 0 {size['width']} {size['height']}",
            role="img",
        )
        self._root.attrib |= size | {"font-size": str(FONT_SIZE), "fill": INK}
        self.add("title").text = shorten(title)
        self.add("rect", fill="#ffffff", **size)

    def add(self, tag: str, **attributes: str | float) -> Element:
        written = {
            name.replace("_", "-"): value if isinstance(value, str) else _length(value)
            for name, value in attributes.items()
        }
        return SubElement(self._root, tag, written)

    def text(self, x: float, y: float, text: str, anchor: str = "start", **style: str) -> None:
        """`y` is the middle of the line."""
        if text:
            baseline = y + 0.35 * FONT_SIZE
            self.add("text", x=x, y=baseline, text_anchor=anchor, **style).text = shorten(text)

    def line(self, points: Iterable[Point], color: str = INK, **style: str | float) -> None:
        self.add("polyline", points=_path(points), fill="none", stroke=color, **style)

    def area(self, points: Iterable[Point], color: str, **style: str | float) -> None:
        self.add("polygon", points=_path(points), fill=color, **style)

    def to_bytes(self) -> bytes:
        return tostring(self._root, encoding="unicode").encode()


@dataclass(frozen=True)
class Axis:
    """Values from `low` to `high` lie from `start` to `end`. Others are put at the nearer end."""

    low: float
    high: float
    start: float
    end: float
    is_log: bool = False

    def __call__(self, value: float) -> float:
        scale = math.log if self.is_log else float
        value, low = scale(min(max(value, self.low), self.high)), scale(self.low)
        return self.start + (value - low) / (scale(self.high) - low) * (self.end - self.start)

    def ticks(self) -> list[float]:
        """About five round values."""
        if self.is_log and self.high > 4 * self.low:
            first, last = math.floor(math.log10(self.low)), math.ceil(math.log10(self.high))
            powers = [p for p in range(first, last + 1) if p % ((last - first) // 7 + 1) == 0]
            factors = (1, 2, 5) if self.high < 300 * self.low else (1,)
            values = [factor * 10.0**power for power in powers for factor in factors]
            return [value for value in values if self.low <= value <= self.high]
        rough = (self.high - self.low) / 6
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(factor * unit for factor in (1, 2, 5, 10, 20) if factor * unit >= rough)
        first, last = math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9)
        return [at * step for at in range(first, last + 1)]


def extent(values: Iterable[float | None], padding: float = 0.0) -> tuple[float, float]:
    """A range that holds the values and is never empty."""
    known = [min(max(float(v), -1e300), 1e300) for v in values if is_number(v)] or [0, 1]
    low, high = min(known), max(known)
    if high - low <= max(1e-9 * abs(high), 1e-300):
        return low - max(abs(low) / 10, 0.5), high + max(abs(high) / 10, 0.5)
    return low - padding * (high - low), high + padding * (high - low)


def is_number(value: float | None) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)


def tick_label(value: float) -> str:
    return f"{value:.10g}"


def shorten(text: str, most: int = _MAX_CHARACTERS) -> str:
    """`text` on one line, with only characters that XML can hold."""
    text = _NOT_PRINTABLE.sub(" ", text)
    return text if len(text) <= most else text[: most - 1] + "…"


def width_of(texts: Sequence[str]) -> float:
    """A generous guess at the widest text's width, since the reader's font is unknown."""

    def ems(letter: str) -> float:
        if letter in "MWmw%@" or unicodedata.east_asian_width(letter) in "WF":
            return 1.0
        return 0.74 if letter.isupper() else 0.57

    return FONT_SIZE * max((sum(map(ems, shorten(text))) for text in texts), default=0)


def _length(value: float) -> str:
    return f"{round(value, 2) + 0.0:g}"


def _path(points: Iterable[Point]) -> str:
    """Neighbours within a quarter of a pixel become one, which bounds the size of a long curve."""
    rounded = groupby((round(4 * x) / 4, round(4 * y) / 4) for x, y in points)
    return " ".join(f"{_length(x)},{_length(y)}" for (x, y), _ in rounded)
