"""A fitted model, and the rows that it is applied to.

An algorithm's `predict(model, rows)` gives named arrays with an entry for each row. It sees rows
that the model's encoding has already turned into numbers, so the one function serves a local file,
a request and a site's part alike.
"""

import json
from collections.abc import Callable
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.arrays import Floats
from plait.errors import InputError, UsageError
from plait.federation import Encoding
from plait.task import Algorithm, load_algorithms
from plait.task.registry import ENTRY_POINT_GROUP
from plait.task.run import MODEL_FILE as MODEL_FILE
from plait.task.run import MODEL_FORMAT

Outputs = dict[str, NDArray[Any]]

_DAMAGED = f"{MODEL_FILE} is damaged, or is not one of Plait's"
_COVARIANCE = b',"covariance":[['


class Rows:
    """Encoded rows. No value is missing, unless the encoding `is_compact`."""

    def __init__(self, x: Any, offset: Floats | float = 0.0) -> None:
        self._x, self.offset = x, offset

    @property
    def x(self) -> Any:
        """A NumPy array, or a SciPy CSR array if the model was fitted to one."""
        return self._x

    def times(self, coefficients: Floats) -> Floats:
        """`x @ coefficients`, which works even if other sites hold some of the columns."""
        return np.asarray(self._x @ coefficients)


class Model:
    """What a finished job has left. `read` gives one of its artifacts by name."""

    def __init__(self, read: Callable[[str], bytes]) -> None:
        self._read = read
        self._artifacts: dict[str, bytes] = {}
        self._saved = read(MODEL_FILE)
        try:
            document = json.loads(_without_covariance(self._saved))
            if not (is_newer := document["format"] > MODEL_FORMAT):
                self.algorithm: str = document["algorithm"]
                self.version: str = document["version"]
                self.brief_result: dict[str, Any] = document["result"]
                """`result`, perhaps without its `covariance`, which is slow to parse."""
                stored = self.brief_result.get("encoding")
                encoding = None if stored is None else Encoding.model_validate(stored)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(_DAMAGED) from None
        if is_newer:
            raise InputError(f"{MODEL_FILE} needs a newer Plait")
        if encoding is None:
            raise InputError(
                f"the result of {self.algorithm!r} has no `encoding`, so new rows cannot be "
                "prepared; the algorithm must return its matrix's encoding under that name"
            )
        self.encoding = encoding

    @cached_property
    def result(self) -> dict[str, Any]:
        """The job's result document."""
        if _COVARIANCE not in self._saved:
            return self.brief_result
        try:
            return dict(json.loads(self._saved)["result"])
        except ValueError:
            raise InputError(_DAMAGED) from None

    @property
    def classes(self) -> list[Any] | None:
        """The label's levels, if it has any. Whole numbers are given as integers."""
        label = self.encoding.label
        return None if label is None or label.levels is None else class_names(label.levels)

    def artifact(self, name: str) -> bytes:
        """One of the job's files."""
        if name not in self._artifacts:
            self._artifacts[name] = self._read(name)
        return self._artifacts[name]

    def classify(self, probabilities: Floats) -> Outputs:
        """A classifier's outputs, from a column of probabilities for each of `classes`."""
        chosen = np.array(self.classes, object)[probabilities.argmax(axis=1)]
        return {"predictions": chosen, "probabilities": probabilities}


def _without_covariance(saved: bytes) -> bytes:
    """The JSON without a member `covariance` that holds only numbers and precedes another."""
    start = saved.find(_COVARIANCE)
    end = saved.find(b'"', start + len(_COVARIANCE))
    if start < 0 or not saved.endswith(b"]],", start, end) or saved.find(b"}", start, end) >= 0:
        return saved
    return saved[:start] + saved[end - 1 :]


def class_names(levels: tuple[Any, ...]) -> list[Any]:
    return [int(v) if isinstance(v, float) and v.is_integer() else v for v in levels]


def find_builtin(name: str) -> Algorithm | None:
    """One of Plait's own algorithms, found without importing any other."""
    points = entry_points(group=ENTRY_POINT_GROUP, name=name)
    return next((p.load() for p in points if p.module.startswith("plait.algorithms.")), None)


def find_algorithm(name: str) -> Algorithm:
    if (found := load_algorithms(only=name).get(name)) is None:
        raise InputError(f"the model's algorithm {name!r} is not installed here")
    return found


def apply(algorithm: Algorithm, model: Model, rows: Rows, count: int) -> Outputs:
    """The algorithm's outputs for `count` rows. A bare array is taken as `predictions`."""
    if algorithm.predict is None:
        raise InputError(f"the installed {algorithm.name!r} makes no predictions")
    given = algorithm.predict(model, rows)
    named = given if isinstance(given, dict) else {"predictions": given}
    outputs = {name: np.asarray(values) for name, values in named.items()}
    for name, values in outputs.items():
        if values.ndim not in (1, 2) or len(values) != count:
            raise UsageError(
                f"{algorithm.name!r} predicted {name!r} of shape {values.shape} for {count} rows"
            )
    return outputs
