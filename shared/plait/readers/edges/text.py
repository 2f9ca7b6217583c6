"""Edge lists in text, as people have them.

The separator and the header are detected from a file's first lines, so that all its shares agree.
"""

import itertools
import re
from collections.abc import Iterator, Sequence

import polars as pl

from plait.errors import DataError
from plait.readers.formats.text import blocks, line_at, offset_of_line
from plait.spec.read import ReadOptions

_SAMPLE_LINES = 200
_LINE = re.compile(rb"(?m)^[ \t]*([^#%\s].*)\n")
_END = r"({})(node)?(id)?|(node|vertex|id|user)(id)?[{}]"
_SOURCE = re.compile(_END.format("source|src|from|start", "1a"))
_TARGET = re.compile(_END.format("target|tgt|dst|dest|destination|to|end", "2b"))
_WEIGHT = re.compile(r"(edge)?weights?|w|value|count|strength|x3")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
# What networkx writes after an edge: `{}`, or `{'weight': 2, 'colour': 'red'}`.
_ATTRIBUTES = r"""[ \t,;|]+"?\{ *(['"].*)?\}"?$"""
_ATTRIBUTE_WEIGHT = r"""[{ ]['"]weight['"] *: *(?:np\.\w+\()?([^,})]*).*\}"?$"""
_QUOTED = r'"(?:[^"]|"")*"'


def _find(pattern: re.Pattern[str], names: Sequence[str]) -> int | None:
    bare = (re.sub(r"[\W_]", "", name.casefold()) for name in names)
    return next((at for at, name in enumerate(bare) if pattern.fullmatch(name)), None)


def find_roles(names: Sequence[str]) -> tuple[int, int, int | None]:
    """The columns of the source, the target and the weight. The ends default to the first two."""
    source, target = _find(_SOURCE, names), _find(_TARGET, names)
    if source is None or target is None:
        source, target = (1, 2) if len(names) > 2 and not names[0] else (0, 1)
    others = ["" if at in (source, target) else name for at, name in enumerate(names)]
    return source, target, _find(_WEIGHT, others)


def refuse_faults(cells: pl.DataFrame, place: str) -> pl.DataFrame:
    """Edges from the text columns `source`, `target` and `weight`, or an error at a `line`."""
    ends, weight = (pl.col("source"), pl.col("target")), pl.col("weight")
    edges = cells.with_columns(weight.cast(pl.Float64, strict=False))
    faults = {
        "an edge needs a source and a target": pl.any_horizontal(
            end.fill_null("") == "" for end in ends
        ),
        "a node id holds a line break": pl.any_horizontal(
            end.str.contains(r"[\r\n]") for end in ends
        ),
        "the line has too many fields": pl.col("is_long") if "is_long" in cells else pl.lit(False),
        "the weight is not a finite number": ~weight.is_finite().fill_null(False),
        "the weight is negative": weight < 0,
    }
    if (bad := edges.filter(pl.any_horizontal(faults.values())).head(1)).height:
        reason = next(reason for reason, fault in faults.items() if bad.select(fault).item())
        raise DataError(f"{place} {bad['line'].item()}: {reason}")
    return edges.select("source", "target", "weight")


def _are_numbers(fields: Sequence[str]) -> bool:
    return all(map(_NUMBER.fullmatch, fields))


def _detect_separator(lines: list[str]) -> str:
    """A space stands for any run of spaces and tabs."""
    body = lines[1:] or lines
    if all(len(fields := line.split()) > 1 and _are_numbers(fields) for line in body):
        # Only the first line can have a field with a space, and then it shows which tabs separate.
        has_spaced_name = any(" " in line for line in lines[:1] if not _are_numbers(line.split()))
        return "\t" if has_spaced_name and all("\t" in line for line in lines) else " "
    # A line of one word is a fault under any separator, and must not sway the choice.
    telling = [line for line in lines if re.search(r"[ \t;,|]", line)]
    return next((mark for mark in "\t;,|" if all(mark in line for line in telling)), None) or next(
        (mark for mark in ";," if sum(mark in line for line in telling) > 0.9 * len(telling)), " "
    )


def _is_header(first: list[str], rest: list[list[str]]) -> bool:
    if len(first) < 2 or any(_NUMBER.fullmatch(name) for name in first[:2]):
        return False
    if {*first[:2]} & {field for fields in rest for field in fields[:2]}:
        return False
    if _find(_SOURCE, first) is not None and _find(_TARGET, first) is not None:
        return True
    whole = [fields for fields in rest if len(fields) > 1]
    has_numbered_nodes = bool(whole) and all(_are_numbers(fields[:2]) for fields in whole)
    return has_numbered_nodes or _find(_WEIGHT, first[2:]) is not None


class EdgeText:
    """One file's text, in which every line ends with a line feed."""

    def __init__(self, data: bytes, options: ReadOptions, where: str) -> None:
        self._data, self._where, self._decimal = data, where, options.decimal
        self._start, self._stop = offset_of_line(data, options.skip_rows or 0), len(data)
        for _ in range(min(options.skip_footer or 0, len(data))):
            self._stop = data.rfind(b"\n", 0, max(self._stop - 1, 0)) + 1
        found = list(itertools.islice(_LINE.finditer(data, self._start, self._stop), _SAMPLE_LINES))
        lines = [re.sub(_ATTRIBUTES, "", match[1].decode().rstrip(" \t")) for match in found]
        self._separator = options.separator or _detect_separator(lines)
        # Between spaces or tabs a quote is part of an id, unless the file quotes from its start.
        self._has_quotes = self._separator not in " \t" or any(
            re.match(rf"{_QUOTED}[ \t]+{_QUOTED}", line) for line in lines[:1]
        )
        first, *rest = self._split(pl.Series(lines, dtype=pl.String)).to_list() or [[]]
        first = [self._unquote(pl.Series([name])).item() for name in first]
        has_header = _is_header(first, rest) if options.header is None else options.header
        if found and (has_header or data.startswith(b"%%MatrixMarket")):  # or its line of sizes
            self._start = found[0].end()
        self._names = options.names or (first if has_header and len(first) > 1 else None)
        self._roles = find_roles(self._names) if self._names else (0, 1, 2)
        # A fourth column, where a file has one from its start, is a time.
        self._width = len(self._names) if self._names else 4 if len(first) == 4 else 3

    def columns(self, weighted: bool) -> list[str]:
        """The names of the columns that are read. A file without any has x1, x2 and x3."""
        names = self._names or ["x1", "x2", "x3"]
        return [
            names[at] for at in self._roles[: 2 + weighted] if at is not None and at < len(names)
        ]

    def _split(self, lines: pl.Series) -> pl.Series:
        if self._separator == " ":
            word = rf"{_QUOTED}|[^ \t]+" if self._has_quotes else r"[^ \t]+"
            if lines.str.contains("[ \t]#").any():
                lines = lines.str.replace(rf"^((?:{word})(?:[ \t]+(?:{word}))+?)[ \t]+#.*", "$1")
            return lines.str.extract_all(word)
        if not (self._has_quotes and lines.str.contains('"', literal=True).any()):
            return lines.str.split(self._separator)
        mark = rf"\x{ord(self._separator):02x}"
        fields = (lines + self._separator).str.extract_all(rf"(?: *{_QUOTED} *|[^{mark}]*){mark}")
        return fields.list.eval(pl.element().str.head(-1))

    def _unquote(self, fields: pl.Series) -> pl.Series:
        fields = fields.str.strip_chars(" \t")
        if not (self._has_quotes and fields.str.starts_with('"').any()):
            return fields
        inner = fields.str.slice(1).str.head(-1).str.replace_all('""', '"', literal=True)
        return inner.zip_with(fields.str.contains(f"^{_QUOTED}$").fill_null(False), fields)

    def _cut(self, share: int, shares: int) -> int:
        at = self._start + max(self._stop - self._start, 0) * share // shares
        return at if at == self._start else self._data.index(b"\n", at - 1) + 1

    def frames(self, share: int, shares: int, weighted: bool) -> Iterator[pl.DataFrame]:
        """One share's edges, a block of lines at a time."""
        start, stop = self._cut(share, shares), self._cut(share + 1, shares)
        number = line_at(self._data, start)
        for _, block in blocks(self._data[start:stop]):
            lines = block.decode().split("\n")[:-1]
            text = pl.Series("text", lines, pl.String).to_frame().with_row_index("line", number)
            number += len(lines)
            bare = pl.col("text").str.strip_chars(" " if self._separator == "\t" else " \t")
            text = text.with_columns(bare).filter(pl.col("text").str.contains(r"^[ \t]*[^#% \t]"))
            if text.height:
                cells = self._cells(text["text"], weighted).with_columns(text["line"])
                yield refuse_faults(cells, f"{self._where}, line")

    def _cells(self, lines: pl.Series, weighted: bool) -> pl.DataFrame:
        weights = pl.Series([None], dtype=pl.String).new_from_index(0, len(lines))
        if lines.str.contains("{", literal=True).any():
            weights = lines.str.extract(_ATTRIBUTE_WEIGHT).str.strip_chars()
            lines = lines.str.replace(_ATTRIBUTES, "")
        fields = self._split(lines)

        def column(at: int) -> pl.Series:
            return self._unquote(fields.list.get(at, null_on_oob=True))

        source, target, weight = self._roles
        if weight is not None:
            weights = weights.zip_with(weights.is_not_null(), column(weight).replace("", None))
        if self._decimal == ",":
            weights = weights.str.replace(",", ".", literal=True)
        cells = {"source": column(source), "target": column(target), "weight": weights}
        return pl.DataFrame(cells).with_columns(
            weight=pl.col("weight").fill_null("1") if weighted else pl.lit("1"),
            is_long=fields.list.len() > self._width,
        )
