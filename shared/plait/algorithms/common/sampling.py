"""Random choices of rows that do not depend on how the rows are split over the parts.

A row's pooled position counts the rows in use, part after part. Each purpose has one stream of
random numbers for all positions, and a part jumps to its own.
"""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait import Task
from plait.arrays import Floats
from plait.federation import DesignMatrix


class RowSampler:
    """Its methods give an entry for each row of this task's block, and send nothing."""

    def __init__(self, task: Task, design: DesignMatrix) -> None:
        self._task, self._kept, self._rows = task, design.kept, design.local.shape[0]
        before = design.counts[: task.rank if task.data.axis == "rows" else 0]
        self._first = sum(part.used for part in before)
        self._clusters = design.clusters

    def generator(self, purpose: str, number: int = 0, skip: int = 0) -> np.random.Generator:
        """The same at every rank."""
        key = zlib.crc32(purpose.encode()), number
        bits = np.random.PCG64(np.random.SeedSequence(self._task.seed, spawn_key=key))
        return np.random.Generator(bits.advance(skip))

    def by_row(self, purpose: str, number: int = 0) -> Floats:
        """Uniform numbers from 0 up to 1."""
        return np.asarray(self.generator(purpose, number, self._first).random(self._rows))

    def by_person(self, purpose: str) -> Floats:
        """As `by_row`, but if the policy has a `unit`, a person's rows share one number."""
        drawn = self._task.data.draw_by_person(self.generator(purpose).bytes(16))
        return self.by_row(purpose) if drawn is None else np.asarray(drawn[self._kept])

    def folds(self, count: int) -> NDArray[np.intp]:
        """Each row's fold. A person's rows stay together, and so do a cluster's if they both can.

        Otherwise each run of `count` positions has every fold once.
        """
        people, clusters = self._task.data.people.codes, self._clusters
        if clusters and (people is None or _are_nested(people, clusters.codes)):
            return (clusters.draw(self.generator("folds").bytes(16)) * count).astype(np.intp)
        if people is not None:
            return (self.by_person("folds") * count).astype(np.intp)
        lead = self._first % count
        runs = -(-(lead + self._rows) // count)
        numbers = self.generator("folds", skip=self._first - lead).random((runs, count))
        return np.asarray(numbers.argsort(axis=1, kind="stable").ravel()[lead : lead + self._rows])


def _are_nested(inner: NDArray[Any], outer: NDArray[Any]) -> bool:
    return len(np.unique(np.column_stack([inner, outer]), axis=0)) == len(np.unique(inner))
