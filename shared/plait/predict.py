"""Applies a saved model to new rows, on this machine and without a cluster."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from plait.arrays import Block, rescale
from plait.errors import DataError, InputError
from plait.federation.design.encoding import Encoding, Unknown
from plait.fitted import MODEL_FILE, Model, Outputs, Rows, apply, class_names, find_algorithm
from plait.formula.expression import names_in
from plait.readers.formats.sparse import is_feature
from plait.readers.names import Names, fold
from plait.spec.read import ReadOptions
from plait.spec.strict import listed
from plait.task import Algorithm
from plait.task.results import to_plain

__all__ = [
    "Model",
    "Outputs",
    "Rows",
    "apply",
    "class_names",
    "find_algorithm",
    "input_columns",
    "load_model",
    "predict",
]


def load_model(saved: str | Path | Mapping[str, bytes]) -> Model:
    """The model in a folder of a job's artifacts, or in a mapping of their names to their bytes."""

    def read(name: str) -> bytes:
        if isinstance(saved, Mapping):
            if name not in saved:
                raise InputError(f"there is no {name}, so these artifacts are not a whole model")
            return saved[name]
        path = Path(saved)
        path = path / name if path.is_dir() else path if name == MODEL_FILE else path.parent / name
        try:
            return path.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read the model's {path}: {error.strerror}") from None

    return Model(read)


def input_columns(model: Model) -> list[str]:
    """The columns that new rows need, in the order in which the model first uses them."""
    encoding = model.encoding
    expand = encoding.derivations.expand
    used = (
        names_in(expand(coded.expression)) for coded in (*encoding.variables, *encoding.offsets)
    )
    return list(dict.fromkeys([*encoding.sparse_columns, *(n for names in used for n in names)]))


def predict(
    model: Model,
    rows: Any,
    *,
    read: ReadOptions | Mapping[str, Any] | None = None,
    unknown: Unknown = "error",
    algorithm: Algorithm | None = None,
) -> dict[str, Any]:
    """The model's outputs, as a list for each name, with the `classes` if it is a classifier.

    `rows` is a file's path, a frame, a dict of columns, a sparse matrix or a list of dicts; or an
    array or a list of lists, in the order of `input_columns`. A row that lacks a value which the
    model cannot impute gets None. `read` holds the options of a job's `read`, and `algorithm` is
    for one that is not installed.
    """
    x, offset = _encode(model, rows, read, unknown)
    is_complete = np.isfinite(x @ np.zeros(x.shape[1]) + offset) | model.encoding.is_compact
    complete = Rows(
        x if is_complete.all() else x[is_complete], (offset + np.zeros(x.shape[0]))[is_complete]
    )
    with np.errstate(over="ignore", invalid="ignore"):
        outputs = apply(
            algorithm or find_algorithm(model.algorithm), model, complete, int(is_complete.sum())
        )
    document = {
        name: _with_none_for_incomplete(values, is_complete) for name, values in outputs.items()
    }
    if classes := model.classes or ("probabilities" in outputs and model.encoding.label and [0, 1]):
        document["classes"] = classes
    return document


def _with_none_for_incomplete(values: NDArray[Any], is_complete: NDArray[np.bool_]) -> list[Any]:
    is_plain = values.dtype.kind != "O" and (values.dtype.kind != "f" or np.isfinite(values).all())
    found = iter(values.tolist() if is_plain else to_plain(values))
    return [next(found) if complete else None for complete in is_complete.tolist()]


def _encode(
    model: Model, rows: Any, read: ReadOptions | Mapping[str, Any] | None, unknown: Unknown
) -> tuple[Block, Any]:
    encoding = model.encoding
    if isinstance(rows, list) and not rows:
        empty = np.zeros((0, len(encoding.names)))
        return sparse.csr_array(empty) if encoding.sparse else empty, 0.0
    if isinstance(rows, list | np.ndarray):
        rows = _named(rows, needed := input_columns(model))
        if isinstance(rows, list) and encoding.sparse_columns:
            x = encoding.build({}, _sparse_matrix(rows, encoding), len(rows))
            expand = encoding.derivations.expand
            in_offsets = [n for c in encoding.offsets for n in names_in(expand(c.expression))]
            offset = encoding.offset(_as_columns(rows, in_offsets)) if encoding.offsets else 0.0
            return rescale(x, encoding.center, encoding.scale), offset
        if isinstance(rows, list):
            if not any(rows):  # it would pass for a table with no rows
                raise DataError("the rows name no columns")
            rows = _as_columns(rows, [*needed, *encoding.derivations.names])
    source = encoding.source(rows, read)
    return encoding.apply(source, unknown=unknown), encoding.offset(source)


def _named(rows: Any, names: list[str]) -> Any:
    """Rows that are dicts as they are, and others as a dict of columns."""
    if isinstance(rows, np.ndarray) and rows.shape[1:] == (len(names),):
        return dict(zip(names, rows.T, strict=True))
    if all(isinstance(row, Mapping) for row in rows):
        return rows
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list | tuple | np.ndarray) or len(row) != len(names):
            raise DataError(
                f"row {number}: rows must all be dicts, or all be lists of the {len(names)} "
                f"values {listed(names)}"
            )
    return dict(zip(names, zip(*rows, strict=True), strict=True))


def _as_columns(rows: Sequence[Mapping[Any, Any]], needed: list[str]) -> dict[Any, list[Any]]:
    """The needed columns, and a few others for a message about a misspelling.

    If each row had keys of its own, a table of them all would be quadratic in size.
    """
    exact, folded = set(needed), set(map(fold, needed))
    keys = list(dict.fromkeys(key for row in rows for key in row))
    if len(keys) > (limit := len(needed) + 20):
        keys.sort(key=lambda key: (key not in exact, fold(str(key)) not in folded))
    return {key: [row.get(key) for row in rows] for key in keys[:limit]}


def _is_number(value: Any) -> bool:
    """NaN passes, as a missing value."""
    value = value.item() if isinstance(value, np.generic) else value
    return isinstance(value, int | float) and not abs(value) > sys.float_info.max


def _sparse_matrix(rows: Sequence[Mapping[str, Any]], encoding: Encoding) -> sparse.csr_array:
    """Rows for a model of sparse data, in which a column that is not named is zero."""
    places = {name: at for at, name in enumerate(encoding.sparse_columns)}
    known = Names([[*places, *(name for name in encoding.types if name not in places)]])
    values, columns, ends = [], [], [0]
    for number, row in enumerate(rows, 1):
        for name, value in row.items():
            own = known.find(str(name))
            if own in places:
                if not (value is None or _is_number(value)):
                    raise DataError(f"row {number}: {name!r} must be a finite number")
                values.append(np.nan if value is None else float(value))
                columns.append(places[own])
            elif own is None and name != "label" and not is_feature(str(name)):
                raise DataError(f"row {number}: {name!r} is no column of sparse data, as x1 is")
        ends.append(len(values))
    entries = np.array(values, np.float64), np.array(columns, np.intp), np.array(ends)
    return sparse.csr_array(entries, shape=(len(rows), len(places)))
