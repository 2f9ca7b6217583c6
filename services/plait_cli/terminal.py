"""Everything that the command prints passes through here.

Names, logs and errors are written by other people at other sites. They are shown as they are,
except for control characters, which are escaped so that a terminal does not act on them.
"""

import json
import re
import sys
from collections.abc import Iterable, Sequence

# C0 and C1 controls, line separators, direction overrides and lone surrogates.
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """`text` on one line, with its control characters escaped."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def plain_lines(text: str) -> str:
    """Like `plain`, but line breaks stay."""
    return "\n".join(map(plain, text.split("\n")))


def show(text: str) -> None:
    """Print a result, on stdout."""
    encoding = sys.stdout.encoding
    print(plain_lines(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def say(text: str) -> None:
    """Print progress or an error, on stderr."""
    print(plain_lines(text), file=sys.stderr, flush=True)


def show_json(document: object) -> None:
    """Print JSON on stdout. `document` may hold Pydantic models."""
    print(json.dumps(document, indent=2, default=lambda m: m.model_dump(mode="json")), flush=True)


def number(value: object, digits: int = 6) -> str:
    """Format any value for a table. Floats get `digits` significant digits, and a null is NA."""
    if value is None:
        return "NA"
    if isinstance(value, float):
        whole = 10**digits <= abs(value) < 1e12
        return f"{value:.0f}" if whole else f"{value:.{digits}g}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def table(rows: Iterable[Sequence[object]], align: str = "") -> str:
    """Aligned columns, never cut or wrapped. `align` has a < or > for each; the default is <."""
    from rich.cells import cell_len

    cells = [[plain(number(value)) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def pad(cell: str, width: int, side: str) -> str:
        gap = " " * (width - cell_len(cell))
        return gap + cell if side == ">" else cell + gap

    sides = align.ljust(len(widths), "<")
    return "\n".join("  ".join(map(pad, row, widths, sides)).rstrip() for row in cells)
