"""A result document's tables as Polars frames.

Most tables are found by their shape, so that users' algorithms get them too. A few built-in
algorithms keep theirs in a form that has to be rearranged.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import polars as pl

from plait.errors import InputError
from plait.spec.strict import suggest

Result = Mapping[str, Any]
Row = dict[str, Any]

_MAIN_FIELDS = ("terms", "curves", "groups", "schema", "history", "loss_history")
_NEVER_MAIN = {"flow", "encoding"}
# The name of the column that a mapping's keys become. It is otherwise `name`.
_KEYS = {"curves": "group", "groups": "group", "medians": "group", "comparisons": "column"}


def result_table(algorithm: str, result: Result, name: str | None = None) -> pl.DataFrame:
    """The table in the field `name`, or else the main one."""
    if name is None:
        return _frame(list(_LAYOUTS.get(algorithm, _main)(result)))
    tables = [field for field, value in result.items() if isinstance(value, dict | list)]
    if name not in tables:
        raise InputError(f"the result has no table {name!r}; {suggest(name, tables)}")
    if algorithm == "describe" and name in ("columns", "groups"):
        rows = _description(result)
        return _frame([row for row in rows if (row.get("group") is None) == (name == "columns")])
    if algorithm == "trees" and name == "importance":
        return result_table(algorithm, result)
    value = result[name]
    if algorithm == "describe" and name == "table1":
        return _frame([dict(zip(value["header"], row, strict=True)) for row in value["rows"]])
    if algorithm == "evaluate" and name == "calibration":
        value = value["bands"]
    if algorithm in ("glm", "linear", "trees") and name == "cross_validation":
        value = [each["params"] | fold for each in value for fold in each["folds"]]
    return _frame(list(_rows(value, _KEYS.get(name, "name"))))


def _main(result: Result) -> Iterator[Row]:
    listed = (name for name, value in result.items() if _is_records(value))
    for name in (*_MAIN_FIELDS, *(name for name in listed if name not in _NEVER_MAIN)):
        if result.get(name) and isinstance(result[name], dict | list):
            return _rows(result[name], _KEYS.get(name, "name"))
    return iter([{name: value for name, value in result.items() if _is_cell(value)}])


def _rows(value: Any, key: str = "name") -> Iterator[Row]:
    """The rows of a list, a record, or a mapping from names to any of these."""
    if isinstance(value, list):
        for item in value:
            if isinstance(item, list):
                yield {f"column_{at}": cell for at, cell in enumerate(item)}
            else:
                yield from _record(item) if isinstance(item, dict) else [{"value": item}]
    elif _is_nested(value):
        for name, item in value.items():
            rows = _rows(item if isinstance(item, list) else [item or {}])
            yield from ({key: name} | row for row in rows)
    elif key != "name":
        yield from ({key: name, "value": item} for name, item in value.items())
    else:
        yield from _record(value)


def _record(record: Row) -> Iterator[Row]:
    """One row, or one for each term if the record is a fit of its own."""
    if not _is_records(record.get("terms")):
        yield record
        return
    shared = {name: value for name, value in record.items() if _is_cell(value)}
    yield from (shared | term for term in record["terms"])


def _description(result: Result) -> Iterator[Row]:
    """A row for each column of numbers, and for each level of the others, in each group."""
    for group, columns in [(None, result["columns"]), *result["groups"].items()]:
        for column, figures in columns.items():
            row = {"group": group} if result["by"] is not None else {}
            row |= {"column": column, "level": None, "level_count": None}
            row |= {name: value for name, value in figures.items() if _is_cell(value)}
            row |= {f"quantile_{p}": value for p, value in figures.get("quantiles", {}).items()}
            row.pop("levels", None)
            levels = figures.get("levels") or {None: None}
            yield from (row | {"level": level, "level_count": n} for level, n in levels.items())


def _coefficients(result: Result) -> Iterator[Row]:
    names = ["intercept", *result["features"]]
    fits: list[tuple[Row, Any, Any]] = [({}, result["intercept"], result["coefficients"])]
    if result["loss"] == "softmax":
        classes = ({"class": name} for name in result["classes"])
        fits = list(zip(classes, result["intercept"], result["coefficients"], strict=True))
    for which, intercept, slopes in fits:
        for name, estimate in zip(names, [intercept, *slopes], strict=True):
            yield which | {"term": name, "estimate": estimate}


def _importances(result: Result) -> Iterator[Row]:
    return ({"feature": name, "importance": share} for name, share in result["importance"].items())


def _by_column(key: str, matrix: str, figures: dict[str, str]) -> Callable[[Result], Iterator[Row]]:
    """A row for each row of `matrix`: its number, its `figures`, and a value for each column."""

    def rows(result: Result) -> Iterator[Row]:
        for at, values in enumerate(result[matrix]):
            row = {key: at} | {heading: result[field][at] for heading, field in figures.items()}
            for name, value in zip(result["columns"], values, strict=True):
                while name in row:
                    name += "_"
                row[name] = value
            yield row

    return rows


def _value(result: Result) -> Iterator[Row]:
    return _rows(value if isinstance(value := result["value"], list) else [value])


def _scores(result: Result) -> Iterator[Row]:
    row = {name: value for name, value in result.items() if _is_cell(value)}
    for name in ("auc_ci", "auc_bounds"):
        if name in row or result.get(name):
            row.pop(name, None)
            row[f"{name}_low"], row[f"{name}_high"] = result[name] or (None, None)
    if calibration := result.get("calibration"):
        row |= {f"calibration_{name}": calibration[name] for name in ("intercept", "slope")}
    yield row


_VARIANCES = {name: name for name in ("explained_variance", "explained_variance_ratio")}
_LAYOUTS: dict[str, Callable[[Result], Iterator[Row]]] = {
    "describe": _description,
    "evaluate": _scores,
    "kmeans": _by_column("cluster", "centers", {"count": "counts"}),
    "linalg": _value,
    "linear": _coefficients,
    "pca": _by_column("component", "components", _VARIANCES),
    "trees": _importances,
}


def _is_cell(value: Any) -> bool:
    return not isinstance(value, dict | list)


def _is_nested(mapping: Result) -> bool:
    known = [item for item in mapping.values() if item is not None]
    return bool(known) and not any(map(_is_cell, known))


def _is_records(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(v, dict) for v in value)


def _frame(rows: list[Row]) -> pl.DataFrame:
    names = dict.fromkeys(name for row in rows for name in row)
    return pl.DataFrame([_column(name, [row.get(name) for row in rows]) for name in names])


def _column(name: str, cells: list[Any]) -> pl.Series:
    """Cells of unlike types, or that are themselves tables, become JSON text."""
    types = {type(cell) for cell in cells if cell is not None}
    if types in ({int, float}, set()):
        return pl.Series(name, cells, pl.Float64, strict=False)
    if len(types) > 1 or types & {dict, list}:
        cells = [c if c is None or isinstance(c, str) else json.dumps(c) for c in cells]
    return pl.Series(name, cells)
