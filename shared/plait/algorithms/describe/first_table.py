"""The first table of a paper, laid out from a `describe` result and from nothing else."""

import math
from collections.abc import Collection, Iterator, Mapping
from html import escape
from typing import Any

from plait import Task
from plait.algorithms.describe.comparisons import Figures, is_complete
from plait.csv_output import to_csv

QUARTILES = (0.5, 0.25, 0.75)

_WITHHELD, _ROUGH = "withheld", "*"
_TESTS = {
    "welch": "Welch's test of means",
    "kruskal_wallis": "Kruskal-Wallis test",
    "kruskal_wallis_binned": "Kruskal-Wallis test on approximate ranks",
    "chi_square": "Chi-square test, with Yates's correction for 2 x 2 tables",
    "fisher": "Fisher's exact test",
}


def first_table(result: Mapping[str, Any], medians: Collection[str]) -> dict[str, Any]:
    """A `header`, `rows` of text and `notes`. A row starts with its column and its level."""
    groups, comparisons = result["groups"], result.get("comparisons")
    header = ["Characteristic", "Level", "All", *(f"{result['by']} = {name}" for name in groups)]
    header += ["SMD", "p"] * (comparisons is not None)
    rows = [["n", "", *map(_count, [result["rows"], *result["rows_by_group"].values()])]]
    for name, overall in result["columns"].items():
        cells = [overall, *(figures[name] for figures in groups.values())]
        is_numeric = "mean" in overall
        own = [_numbers(name, cells, name in medians)] if is_numeric else list(_levels(name, cells))
        if comparisons is not None:
            own[0] += [_smd(comparisons[name]["smd"]), _p_value(comparisons[name]["p_value"])]
        if any(cell["missing"] for cell in cells):
            own.append(["", "(missing)", *(_count(cell["missing"]) for cell in cells)])
        rows += own
    rows = [row + [""] * (len(header) - len(row)) for row in rows]
    return {"header": header, "rows": rows, "notes": list(_notes(result, rows))}


def write_first_table(task: Task, table: Mapping[str, Any]) -> None:
    with task.artifact("table1.csv") as sink:
        sink.write(to_csv(table["header"], table["rows"]).encode(errors="replace"))
    with task.artifact("table1.html") as sink:
        sink.write(_html(table).encode("ascii", "xmlcharrefreplace"))


def _numbers(name: str, cells: list[Figures], as_median: bool) -> list[str]:
    """All cells get the decimals that show two digits of the overall spread."""
    quartiles = [cells[0]["quantiles"].get(str(p)) for p in QUARTILES[1:]]
    spread = quartiles[1] - quartiles[0] if as_median and None not in quartiles else None
    size = next((v for v in (spread, cells[0]["std"], cells[0]["mean"]) if v and v < math.inf), 1)
    decimals = max(1, 1 - math.floor(math.log10(abs(size))))

    def form(value: float) -> str:
        if not math.isfinite(value):
            return "NA"
        return f"{value:z.{decimals}f}" if decimals < 8 and abs(value) < 1e12 else f"{value:.3g}"

    def text(cell: Figures) -> str:
        wanted = [cell["mean"], cell["std"]]
        if as_median:
            wanted = [cell["quantiles"][str(p)] for p in QUARTILES]
        if None in wanted:
            return "" if cell["count"] == 0 else _WITHHELD
        if not as_median:
            return "{} ({})".format(*map(form, wanted))
        is_rough = any(str(p) in cell.get("quantile_bounds", ()) for p in QUARTILES)
        return "{} [{}, {}]".format(*map(form, wanted)) + _ROUGH * is_rough

    return [f"{name}, {'median [Q1, Q3]' if as_median else 'mean (SD)'}", "", *map(text, cells)]


def _levels(name: str, cells: list[Figures]) -> Iterator[list[str]]:
    def text(cell: Figures, level: str) -> str:
        if cell["count"] == 0:
            return ""
        # A level that a group does not list may be absent, or too rare to name.
        count = (cell["levels"] or {}).get(level, 0 if is_complete(cell) else None)
        if count is None or cell["count"] is None:
            return _count(count)
        return f"{count} ({100 * count / cell['count']:.1f})"

    levels = list(dict.fromkeys(level for cell in cells for level in cell["levels"] or ()))
    if not levels:
        yield [f"{name}, n", "(levels not shown)", *(_count(cell["count"]) for cell in cells)]
    for at, level in enumerate(levels):
        yield [f"{name}, n (%)" * (at == 0), level, *(text(cell, level) for cell in cells)]


def _count(count: int | None) -> str:
    return _WITHHELD if count is None else str(count)


def _smd(value: float | None) -> str:
    return "NA" if value is None else f"{value:.3f}"


def _p_value(value: float | None) -> str:
    return "<0.001" if value is not None and value < 0.001 else _smd(value)


def _notes(result: Mapping[str, Any], rows: list[list[str]]) -> Iterator[str]:
    texts = [cell for row in rows for cell in row[2:]]
    if any(row[0].endswith("(%)") for row in rows):
        yield "Percentages are of the rows that have a value."
    if _WITHHELD in texts:
        yield "Withheld: a site's policy protects a small count, or what would give one away."
    if any(text.endswith(_ROUGH) for text in texts):
        yield f"{_ROUGH} Approximate, since the sites' policies forbid exact quantiles."
    if not (comparisons := result.get("comparisons")):
        return
    averaged = ", averaged over all pairs of groups" * (len(result["groups"]) > 2)
    yield f"SMD: absolute standardised mean difference{averaged}."
    for test, title in _TESTS.items():
        if names := [name for name, found in comparisons.items() if found["test"] == test]:
            yield f"{title}: {', '.join(names)}."
    yield from (f"{name}: {found['note']}." for name, found in comparisons.items() if found["note"])


def _html(table: Mapping[str, Any]) -> str:
    """Each cell carries its own style, since a word processor drops a style sheet on pasting."""

    def line(tag: str, cells: list[str], style: str = "") -> str:
        sides = ["left"] * 2 + ["right"] * (len(cells) - 2)
        written = (
            f'<{tag} style="padding:2pt 8pt;text-align:{side};{style}">{escape(cell)}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )
        return f"<tr>{''.join(written)}</tr>\n"

    above, below = "border-top:1pt solid black;", "border-bottom:1pt solid black;"
    *body, last = table["rows"]
    notes = "<br>".join(map(escape, table["notes"]))
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n<title>Table 1</title>\n'
        '<table style="border-collapse:collapse;font-size:10pt">\n'
        f"<thead>\n{line('th', table['header'], above + below)}</thead>\n<tbody>\n"
        f"{''.join(line('td', row) for row in body)}{line('td', last, below)}</tbody>\n</table>\n"
        f'<p style="font-size:9pt">{notes}</p>\n</html>\n'
    )
