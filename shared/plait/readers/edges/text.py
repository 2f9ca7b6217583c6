"""Parsing an edge list from text.

The separator and the header are detected from a file's first lines, so that all its shares agree.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import islice

import polars as pl

from plait.errors import DataError
from plait.readers.formats.text import blocks, line_at, offset_of_footer, offset_of_line
from plait.spec.read import ReadOptions

log = logging.getLogger(__name__)

_SAMPLE_LINES = 200
_END_NAME = r"({})(node)?(id)?|(node|vertex|id|user)(id)?[{}]"
_SOURCE = re.compile(_END_NAME.format("source|src|from|start", "1a"))
_TARGET = re.compile(_END_NAME.format("target|tgt|dst|dest|destination|to|end", "2b"))
_NUMBERED_PAIR = re.compile(r"([a-z][a-z_ .]+)(?:1\n\1(?:2)|a\n\1b)", re.IGNORECASE)
_WEIGHT = re.compile(r"(edge)?weights?|w|value|count|strength|x3")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
# What networkx writes after an edge: `{}`, or `{'weight': 2, 'colour': 'red'}`.
_ATTRIBUTES = r"""[ \t,;|]+"?\{ *(['"].*)?\}"?$"""
_ATTRIBUTE_WEIGHT = r"""[{ ]['"]weight['"] *: *(?:np\.\w+\()?([^,})]*).*\}"?$"""
_QUOTED = r'"(?:[^"]|"")*"'


def _find(pattern: re.Pattern[str], names: Sequence[str]) -> int | None:
    bare = (re.sub(r"[\W_]", "", name.casefold()) for name in names)
    return next((at for at, name in enumerate(bare) if pattern.fullmatch(name)), None)


def find_columns(names: Sequence[str]) -> tuple[int, int, int | None]:
    """The columns of the source, the target and the weight. The ends default to the first two."""
    source, target = _find(_SOURCE, names), _find(_TARGET, names)
    if source is None or target is None:
        source, target = (1, 2) if len(names) > 2 and not names[0] else (0, 1)
    others = ["" if at in (source, target) else name for at, name in enumerate(names)]
    return source, target, _find(_WEIGHT, others)


def check_edges(cells: pl.DataFrame, place: str) -> pl.DataFrame:
    """Edges from the text columns `source`, `target` and `weight`, or an error at a `line`."""
    ends, weight = pl.col("source", "target"), pl.col("weight")
    edges = cells.with_columns(weight.cast(pl.Float64, strict=False))
    faults = {
        "an edge needs a source and a target": pl.any_horizontal(ends.fill_null("") == ""),
        "a node id holds a line break": pl.any_horizontal(ends.str.contains(r"[\r\n]")),
        "the line has too many fields": pl.col("is_long") if "is_long" in cells else pl.lit(False),
        "the weight is not a finite number": ~weight.is_finite().fill_null(False),
        "the weight is negative": weight < 0,
    }
    if (bad := edges.filter(pl.any_horizontal(faults.values())).head(1)).height:
        reason = next(reason for reason, fault in faults.items() if bad.select(fault).item())
        raise DataError(f"{place} {bad['line'].item()}: {reason}")
    return edges.select("source", "target", "weight")


def _names_both_ends(fields: Sequence[str]) -> bool:
    return None not in (_find(_SOURCE, fields), _find(_TARGET, fields))


def _are_numbers(fields: Sequence[str]) -> bool:
    return all(map(_NUMBER.fullmatch, fields))


def _detect_separator(lines: list[str]) -> str:
    """A space stands for any run of spaces and tabs."""
    body = lines[1:] or lines
    if all(len(fields := line.split()) > 1 and _are_numbers(fields) for line in body):
        # Only the first line can have a field with a space, and then it shows which tabs separate.
        has_spaced_name = any(" " in line for line in lines[:1] if not _are_numbers(line.split()))
        return "\t" if has_spaced_name and all("\t" in line for line in lines) else " "
    if body and all(re.fullmatch(r"[^\s,]+ +[^\s,]+ +\d+,\d+", line) for line in body):
        return " "  # The commas are in the weights.
    # A line of one word is an error with any separator, so it does not count.
    divided = [line for line in lines if re.search(r"[ \t;,|]", line)]
    return next((mark for mark in "\t;,|" if all(mark in line for line in divided)), None) or next(
        (mark for mark in ";," if sum(mark in line for line in divided) > 0.9 * len(divided)), " "
    )


def _is_header(first: list[str], rest: list[list[str]], place: str) -> bool:
    if len(first) < 2 or any(_NUMBER.fullmatch(name) for name in first[:2]):
        return False
    nodes = {field for fields in rest for field in fields[:2]}
    is_named = _names_both_ends(first)
    if pair := _NUMBERED_PAIR.fullmatch("\n".join(first[:2])):
        # `gene1,gene2` is a header, unless the nodes have such names too.
        sibling = re.compile(rf"{re.escape(pair[1])}(\d+|[a-z])", re.IGNORECASE)
        if any(map(sibling.fullmatch, nodes)):
            return False
        is_named = is_named or bool(rest)
    if not nodes.isdisjoint(first[:2]):
        if is_named:
            raise DataError(f"{place}: this may be the header or an edge; set `header`")
        return False
    whole = [fields for fields in rest if len(fields) > 1]
    has_numbered_nodes = bool(whole) and all(_are_numbers(fields[:2]) for fields in whole)
    return is_named or has_numbered_nodes or _find(_WEIGHT, first[2:]) is not None


class EdgeText:
    """The text of one edge list, in which every line ends with a line feed."""

    def __init__(self, data: bytes, options: ReadOptions, where: str) -> None:
        if options.quote == "'":
            raise DataError(f"{where}: `quote` must be a double quote or `none` for an edge list")
        self._data, self._where, self._options = data, where, options
        self._stop = offset_of_footer(data, options.skip_footer or 0)
        self._top = offset_of_line(data, options.skip_rows or 0)
        # The pattern with which a line starts if it is neither blank nor a comment.
        self._edge_start = r"[^ \t\n]" if options.comments is False else r"[^#% \t\n]"
        self._detect_layout()
        for mark in "#%" if options.comments is None else "":
            if self._starts_ids(mark):
                self._edge_start += rf"|{mark}+[^{mark} \t\n]"
                self._detect_layout()

    def _lines(self, start: str, offset: int, stop: int) -> Iterator[re.Match[bytes]]:
        """The lines between two offsets that begin with the pattern `start`."""
        line = re.compile(rf"(?m)^[ \t]*((?:{start}).*)\n".encode())
        return line.finditer(self._data, offset, stop)

    def _place(self, line: re.Match[bytes]) -> str:
        return f"{self._where}, line {line_at(self._data, line.start())}"

    def _detect_layout(self) -> None:
        data, options, self._start = self._data, self._options, self._top
        found = list(islice(self._lines(self._edge_start, self._top, self._stop), _SAMPLE_LINES))
        lines = [re.sub(_ATTRIBUTES, "", match[1].decode().rstrip(" \t")) for match in found]
        top_line = data[self._top : data.find(b"\n", self._top)].decode()
        self._separator = options.separator or _detect_separator(lines or [top_line])
        # Between spaces or tabs a quote is part of an id, unless the file quotes from its start.
        is_quoted = any(re.match(rf"{_QUOTED}[ \t]+{_QUOTED}", line) for line in lines[:1])
        is_quoted |= self._separator not in " \t"
        self._has_quotes = is_quoted if options.quote is None else options.quote != "none"
        first, *rest = self._split(pl.Series(lines, dtype=pl.String)).to_list() or [[]]
        first = [self._unquote(pl.Series([name])).item() for name in first]
        has_header, self._possible_header = options.header, ""
        if found:
            if has_header is None:
                has_header = _is_header(first, rest, self._place(found[0]))
            has_sizes = data.startswith(b"%%MatrixMarket")  # Its first line gives the shape.
            if has_header or (has_sizes and not any(self._lines(self._edge_start, 0, self._top))):
                self._start = found[0].end()
            elif options.header is None and rest and self._is_isolated(first[:2], found[0].end()):
                self._possible_header = self._place(found[0])
        edges = rest if self._start > self._top else [first, *rest]
        self._sample = [fields for fields in edges if len(fields) > 1]
        self._names = options.names or (first if has_header and len(first) > 1 else None)
        self._columns = find_columns(self._names) if self._names else (0, 1, 2)
        # A fourth column, where a file has one from its start, is a time.
        self._width = len(self._names) if self._names else 4 if len(first) == 4 else 3

    def _is_isolated(self, ends: list[str], start: int) -> bool:
        """Whether two words, which might be a header, are not found again from `start` on."""
        words = [re.escape(end.encode()) for end in ends if not _NUMBER.fullmatch(end)]
        again = (re.compile(word + rb"(?<!\w" + word + rb")(?!\w)") for word in words)
        return len(words) == 2 and not any(word.search(self._data, start) for word in again)

    def _starts_ids(self, mark: str) -> bool:
        """Whether a line such as `#cats,bob` is an edge, as it is if a target has the mark too."""
        if self._sample and all(_are_numbers(fields[:1]) for fields in self._sample):
            return False
        stop = self._data.find(b"\n", self._data.rfind(mark.encode(), 0, self._stop) + 1) + 1
        span, marked_id = (self._top, min(stop, self._stop)), rf"{mark}+[^{mark}\s]"
        if not (edge := next(filter(self._may_be_edge, self._lines(marked_id, *span)), None)):
            return False
        gap = r" \t" if self._separator == " " else rf"\x{ord(self._separator):02x}"
        if any(self._lines(rf'[^#%\s][^{gap}\n]*[{gap}][ \t]*"?{marked_id}', *span)):
            return True
        raise DataError(
            f"{self._place(edge)}: this may be a comment, or an edge whose source starts with "
            f"{mark}; set `comments` to true or false"
        )

    def _may_be_edge(self, line: re.Match[bytes]) -> bool:
        fields = self._split(pl.Series([re.sub(_ATTRIBUTES, "", line[1].decode())])).to_list()[0]
        if _names_both_ends(fields) or not 2 <= len(fields) <= self._width:
            return False
        return _are_numbers(fields[2:]) or not all(_are_numbers(edge[2:]) for edge in self._sample)

    def columns(self, weighted: bool) -> list[str]:
        """The names of the columns that are read. A file without any has x1, x2 and x3."""
        names = self._names or ["x1", "x2", "x3"]
        return [
            names[at] for at in self._columns[: 2 + weighted] if at is not None and at < len(names)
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

    def _share_start(self, share: int, shares: int) -> int:
        at = self._start + max(self._stop - self._start, 0) * share // shares
        return at if at == self._start else self._data.index(b"\n", at - 1) + 1

    def frames(self, share: int, shares: int, weighted: bool) -> Iterator[pl.DataFrame]:
        """One share's edges, a block of lines at a time."""
        if self._possible_header and share == 0:
            log.warning(
                "%s: this is read as an edge, but its nodes are in no other edge; "
                "set `header: true` if it names the columns, or `header: false` if not",
                self._possible_header,
            )
        start, stop = self._share_start(share, shares), self._share_start(share + 1, shares)
        number = line_at(self._data, start)
        for _, block in blocks(self._data[start:stop]):
            lines = block.decode().split("\n")[:-1]
            text = pl.Series("text", lines, pl.String).to_frame().with_row_index("line", number)
            number += len(lines)
            bare = pl.col("text").str.strip_chars(" " if self._separator == "\t" else " \t")
            is_edge = pl.col("text").str.contains(rf"^[ \t]*(?:{self._edge_start})")
            text = text.with_columns(bare).filter(is_edge)
            if text.height:
                cells = self._cells(text["text"], weighted).with_columns(text["line"])
                yield check_edges(cells, f"{self._where}, line")

    def _cells(self, lines: pl.Series, weighted: bool) -> pl.DataFrame:
        weights = pl.Series([None], dtype=pl.String).new_from_index(0, len(lines))
        if lines.str.contains("{", literal=True).any():
            weights = lines.str.extract(_ATTRIBUTE_WEIGHT).str.strip_chars()
            lines = lines.str.replace(_ATTRIBUTES, "")
        fields = self._split(lines)

        def column(at: int) -> pl.Series:
            return self._unquote(fields.list.get(at, null_on_oob=True))

        source, target, weight = self._columns
        if weight is not None:
            weights = weights.zip_with(weights.is_not_null(), column(weight).replace("", None))
        if self._options.decimal == ",":
            is_grouped = weights.str.contains(r"^[1-9]\d{0,2}(\.\d{3})+(,\d*)?$").fill_null(False)
            weights = weights.str.replace_all(".", "", literal=True).zip_with(is_grouped, weights)
            weights = weights.str.replace(",", ".", literal=True)
        cells = {"source": column(source), "target": column(target), "weight": weights}
        return pl.DataFrame(cells).with_columns(
            weight=pl.col("weight").fill_null("1") if weighted else pl.lit("1"),
            is_long=fields.list.len() > self._width,
        )
