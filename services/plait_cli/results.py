"""Result documents as text to read. `--json` gives the documents themselves."""

from collections.abc import Iterator, Mapping
from textwrap import indent
from typing import Any

from plait_cli import cross_validation, side_by_side, survival
from plait_cli.coefficients import regression
from plait_cli.mixed import mixed_model
from plait_cli.terminal import number, plain, table

_MOST_ROWS = 200
_MOST_COLUMNS = 20


def render(algorithm: str, result: Mapping[str, Any]) -> str:
    rest = dict(result)
    is_compared = algorithm == "inspect" and "comparison" in rest
    blocks = list(side_by_side.comparison(rest.pop("comparison"))) if is_compared else []
    if algorithm == "inspect" and isinstance(schema := rest.get("schema"), list):
        fields = dict.fromkeys(field for column in schema for field in column)
        rest["schema"] = [dict.fromkeys(fields, "") | column for column in schema]
    if algorithm in cross_validation.ALGORITHMS and "cross_validation" in rest:
        blocks += cross_validation.scores(rest.pop("cross_validation"), rest.pop("best"))
    flow = [side_by_side.flow(rest.pop("flow"))] if side_by_side.is_flow(rest.get("flow")) else []
    return "\n\n".join([_render(algorithm, rest), *blocks, *flow])


def _render(algorithm: str, result: Mapping[str, Any]) -> str:
    if algorithm == "trees":
        result = {**result, "history": _thinned(result["history"], result["rounds"])}
    layout = {
        "cox": survival.cox,
        "describe": _description,
        "glm": regression,
        "kaplan_meier": survival.curves,
        "mixed": mixed_model,
    }.get(algorithm)
    if layout is None:
        # A model's encoding is long, and is there for `plait predict`.
        unshown = {"encoding"} if result.get("warnings") != [] else {"encoding", "warnings"}
        return outline({name: value for name, value in result.items() if name not in unshown})
    warnings = "\n".join(f"Warning: {plain(warning)}" for warning in result["warnings"])
    return "\n\n".join(filter(None, [*layout(result), warnings]))


def _thinned(history: list[dict[str, Any]], kept: int) -> list[dict[str, Any]]:
    """About ten rounds, with the first, the last, and the last that the model has."""
    every = -(-len(history) // 10)
    ends = (1, kept, len(history))
    return [entry for entry in history if entry["round"] % every == 0 or entry["round"] in ends]


def outline(document: Mapping[str, Any]) -> str:
    """Any document: a line for each field, and tables for matrices and lists of records."""
    lines = []
    for name, value in document.items():
        if (line := _as_line(value)) is not None:
            lines.append(f"{plain(name)}: {line}".rstrip())
        else:
            lines += [f"{plain(name)}:", indent(_as_block(value), "  ")]
    return "\n".join(lines)


def _as_line(value: Any) -> str | None:
    if not isinstance(value, dict | list):
        return plain(number(value))
    if not value:
        return ""
    if isinstance(value, dict) or any(isinstance(item, dict | list) for item in value):
        return None
    return ", ".join(plain(number(item)) for item in _shortened(value, _MOST_ROWS))


def _as_block(value: Any) -> str:
    if isinstance(value, dict):
        return outline(value)
    shown, rest = value[:_MOST_ROWS], _shortened(value, _MOST_ROWS)[_MOST_ROWS:]
    if all(isinstance(row, list) and len(row) == len(shown[0]) and _as_line(row) for row in shown):
        text = table([_shortened(row, _MOST_COLUMNS) for row in shown], ">" * _MOST_COLUMNS)
    elif all(_is_record(row) and row.keys() == shown[0].keys() for row in shown):
        text = table([list(shown[0]), *([_as_line(row[k]) for k in shown[0]] for row in shown)])
    else:
        text = outline({str(position): item for position, item in enumerate(shown)})
    return "\n".join([text, *rest])


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and None not in map(_as_line, value.values())


def _shortened(items: list[Any], most: int) -> list[Any]:
    if len(items) <= most:
        return items
    return [*items[:most], f"... {len(items) - most} more with --json"]


def _description(result: Mapping[str, Any]) -> Iterator[str]:
    if first := result.get("table1"):
        yield table([first["header"], *first["rows"]], "<<" + ">" * len(first["header"]))
        yield "\n".join(map(plain, first["notes"]))
        return
    yield f"All rows: {number(result['rows'])}"
    yield from _summaries(result["columns"])
    for group, columns in result["groups"].items():
        yield plain(f"{result['by']} = {group}, rows: {number(result['rows_by_group'][group])}")
        yield from _summaries(columns)
    rules = sorted(
        {(entry["site"] or "all sites", entry["rule"]) for entry in result["suppressed"]}
    )
    yield "\n".join(plain(f"Withheld as NA by {site}, under {rule}") for site, rule in rules)


def _summaries(columns: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    numeric = {name: figures for name, figures in columns.items() if "quantiles" in figures}
    if numeric:
        fields = ("count", "missing", "mean", "std", "min")
        points = sorted(next(iter(numeric.values()))["quantiles"], key=float)
        heading = ["", *fields, *(f"{100 * float(point):g}%" for point in points), "max"]
        rows = [
            [name, *map(each.get, fields), *map(each["quantiles"].get, points), each["max"]]
            for name, each in numeric.items()
        ]
        yield table([heading, *rows], "<" + ">" * len(heading))
    bounds = [
        [name, f"{100 * float(point):g}%", *interval]
        for name, each in numeric.items()
        for point, interval in each.get("quantile_bounds", {}).items()
    ]
    if bounds:
        yield table([["approximate", "quantile", "at least", "at most"], *bounds], "<>>>")
    rows = [
        [name, each["count"], each["missing"], _level_counts(each["levels"])]
        for name, each in columns.items()
        if name not in numeric
    ]
    if rows:
        yield table([["", "count", "missing", "levels"], *rows], "<>>")


def _level_counts(levels: Mapping[str, int | None] | None) -> str | None:
    if levels is None:
        return None
    counts = [f"{level}: {number(count)}" for level, count in levels.items()]
    return ", ".join(_shortened(counts, _MOST_COLUMNS))
