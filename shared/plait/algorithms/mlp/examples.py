"""The rows that a network learns from: agreed features, and a label as classes or as a quantity."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.algorithms.common.fitted import class_names
from plait.algorithms.mlp.params import MlpParams
from plait.arrays import is_sparse
from plait.errors import DataError, InputError
from plait.federation import DesignMatrix
from plait.federation.design.encoding import Coded
from plait.task import Task

_MAX_GUESSED_CLASSES = 32
_MAX_CLASSES = 10_000


@dataclass(frozen=True)
class Examples:
    """`targets` are positions in `classes` or, with none, `(label - center) / scale`."""

    design: DesignMatrix
    x: Any
    targets: NDArray[Any]
    classes: list[Any]
    center: float = 0.0
    scale: float = 1.0

    def own_rows(self, rank: int) -> range:
        """Where this rank's rows lie in the pooled table."""
        start = sum(counts.used for counts in self.design.counts[:rank])
        return range(start, start + len(self.targets))


def _looks_like_classes(task: Task, label: NDArray[Any]) -> bool:
    """Whether the pooled label is a few whole numbers. A rare value never leaves its site."""
    own, counts = np.unique_counts(label)
    is_few = len(own) <= _MAX_GUESSED_CLASSES and bool((own == np.round(own)).all())
    # The values of a quantity need not leave, so they are asked for only if all may be classes.
    if task.data.any(not is_few):
        return False
    levels = zip((own + 0.0).tolist(), counts.tolist(), strict=True)
    common = {level: count for level, count in levels if task.data.policy.allows_count(count)}
    named = list(task.data.union({"label": common})["label"])
    unnamed = task.data.sum(len(np.setdiff1d(own, named)))
    return bool(len(named) + unnamed <= _MAX_GUESSED_CLASSES)


def _standardize(task: Task, label: NDArray[Any], rows: int, name: str) -> tuple[float, float]:
    center = float(task.data.sum(label.sum())) / rows
    scale = float(np.sqrt(task.data.sum(((label - center) ** 2).sum()) / rows))
    if not np.isfinite(scale):
        raise DataError(f"the label {name!r} has values too large to square")
    return center, scale or 1.0


def _read(task: Task, params: MlpParams, classes: bool) -> tuple[DesignMatrix, NDArray[Any], Coded]:
    table = task.data.where(params.where)
    design = table.matrix(
        params.features,
        label=params.label,
        classes=classes,
        categorical=params.categorical,
        missing=params.missing,
        center=params.scale and not table.columns.is_sparse,
        scale=params.scale,
    )
    assert design.label is not None
    assert design.encoding.label is not None
    return design, design.label, design.encoding.label


def read_examples(task: Task, params: MlpParams) -> Examples:
    if task.data.axis != "rows":
        raise InputError("mlp needs a dataset that is split by rows")
    design, label, coded = _read(task, params, params.objective == "classification")
    if params.objective == "auto" and coded.levels is None and _looks_like_classes(task, label):
        del design
        design, label, coded = _read(task, params, classes=True)
    local = design.local
    x = local.astype(np.float32) if is_sparse(local) else np.ascontiguousarray(local, np.float32)
    if coded.levels is None:
        center, scale = _standardize(task, label, design.shape[0], coded.name)
        return Examples(design, x, ((label - center) / scale).astype(np.float32), [], center, scale)
    if params.objective == "regression":
        raise InputError(f"regression needs a number, and the label {coded.name!r} is text")
    classes = class_names(coded.levels)
    if len(classes) < 2:
        raise DataError(f"the label {coded.name!r} has only one class in the rows used")
    if len(classes) > _MAX_CLASSES:
        raise InputError(
            f"the label {coded.name!r} has {len(classes):,} classes, and mlp takes {_MAX_CLASSES:,}"
        )
    return Examples(design, x, label.astype(np.intp), classes)
