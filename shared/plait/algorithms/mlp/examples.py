"""The rows that a network learns from, which of them are held out, and which make up each step.

The held-out rows and the batches depend only on the seed and a row's position in the pooled table,
so they are the same however the table is split. Each rank computes the shuffle for its own rows.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait import Task
from plait.algorithms.mlp.params import MlpParams
from plait.arrays import is_sparse
from plait.errors import DataError, InputError
from plait.federation import Coded, DesignMatrix
from plait.predict import class_names

_MAX_GUESSED_CLASSES = 32
_MAX_CLASSES = 10_000
Positions = NDArray[np.int64]

_ROUNDS = 6


@dataclass(frozen=True)
class TrainingSet:
    """`targets` are positions in `classes` or, for a regression, `(label - center) / scale`."""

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
    # The values are pooled only if they could be classes at every site.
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


def read_training_set(task: Task, params: MlpParams) -> TrainingSet:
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
        return TrainingSet(
            design, x, ((label - center) / scale).astype(np.float32), [], center, scale
        )
    if params.objective == "regression":
        raise InputError(f"regression needs a number, and the label {coded.name!r} is text")
    classes = class_names(coded.levels)
    if len(classes) < 2:
        raise DataError(f"the label {coded.name!r} has only one class in the rows used")
    if len(classes) > _MAX_CLASSES:
        raise InputError(
            f"the label {coded.name!r} has {len(classes):,} classes, and mlp takes {_MAX_CLASSES:,}"
        )
    return TrainingSet(design, x, label.astype(np.intp), classes)


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        values = values * np.uint64(multiplier)
        values ^= values >> np.uint64(32)
    return values


def shuffle(positions: Positions, count: int, seed: np.random.SeedSequence) -> Positions:
    """Where a permutation of `range(count)` takes each position.

    A Feistel network permutes a power of four, and is applied again to what lands beyond `count`.
    """
    half = ((count - 1).bit_length() + 1) // 2
    bits, mask = np.uint64(half), np.uint64((1 << half) - 1)
    moved, pending = positions.astype(np.uint64), np.arange(len(positions))
    keys = seed.generate_state(_ROUNDS, np.uint64)
    while len(pending):
        left, right = moved[pending] >> bits, moved[pending] & mask
        for key in keys:
            left, right = right, left ^ (_mix(right ^ key) & mask)
        moved[pending] = left << bits | right
        pending = pending[moved[pending] >= count]
    return moved.astype(np.int64)


class Batches:
    """One rank's share of each step. It holds the pooled rows `own`, of `total`."""

    def __init__(self, own: range, total: int, validation: float, size: int, seed: int) -> None:
        self._seed = seed
        self.held_out_count = min(round(validation * total), total - 1)
        self.training_count = total - self.held_out_count
        self.per_epoch = -(-self.training_count // size)
        places = shuffle(np.arange(own.start, own.stop), total, self._key(0))
        self.is_held_out = places < self.held_out_count
        self._rows = np.flatnonzero(~self.is_held_out)
        self._places = places[self._rows] - self.held_out_count
        self._epoch = -1

    def _key(self, *purpose: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self._seed, spawn_key=purpose)

    def at(self, step: int) -> tuple[Positions, int]:
        """This rank's rows in a step, and the size of the whole batch, which varies by one."""
        epoch, index = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            shuffled = shuffle(self._places, self.training_count, self._key(1, epoch))
            order = np.argsort(shuffled)
            self._epoch, self._shuffled, self._shuffled_rows = (
                epoch,
                shuffled[order],
                self._rows[order],
            )
        start, stop = (i * self.training_count // self.per_epoch for i in (index, index + 1))
        first, last = np.searchsorted(self._shuffled, [start, stop])
        return self._shuffled_rows[first:last], stop - start
