"""Counting people instead of rows, where a policy's `unit` names the column of their ids."""

from hashlib import blake2b
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from plait.federation.pooling.levels import count_levels


def draw_by_id(ids: pl.Series, key: bytes) -> NDArray[np.float64]:
    """A uniform number for each row, which is the same wherever its id occurs."""
    ids = ids.fill_null("")
    digests = (blake2b(id.encode(), key=key, digest_size=6).digest() for id in ids.unique().sort())
    drawn = np.array([int.from_bytes(digest) for digest in digests]) / 2**48
    return np.asarray(drawn[ids.rank("dense").to_numpy() - 1])


class People:
    """Who each of some rows is, as a number that stays at the site.

    Without `codes`, every row is another person.
    """

    def __init__(self, codes: NDArray[Any] | None = None) -> None:
        self.codes = codes
        if codes is not None:
            self._running = np.cumsum(np.sort(np.unique_counts(codes).counts)[::-1])

    def __getitem__(self, rows: Any) -> "People":
        return self if self.codes is None else People(self.codes[rows])

    def count(self, is_chosen: NDArray[np.bool_]) -> int:
        """How many people have a chosen row."""
        if self.codes is None:
            return int(np.count_nonzero(is_chosen))
        return len(np.unique(self.codes[is_chosen]))

    def by_level(self, column: pl.Series) -> dict[Any, int]:
        """How many people have each of a column's levels."""
        if self.codes is None:
            return count_levels(column)
        return count_levels(pl.DataFrame({"level": column, "person": self.codes}).unique()["level"])

    def by_label(self, labels: NDArray[np.integer[Any]], length: int) -> NDArray[np.intp]:
        """How many people have each label from 0 up to `length`."""
        if self.codes is not None:
            labels = np.unique(self.codes.astype(np.int64) * length + labels) % length
        return np.bincount(labels, minlength=length)

    def first(self, is_chosen: NDArray[np.bool_], people: int) -> NDArray[np.bool_]:
        """The chosen rows of the first few people who have any."""
        codes = np.arange(len(is_chosen)) if self.codes is None else self.codes
        return is_chosen & np.isin(codes, np.unique(codes[is_chosen])[:people])

    def fewest_in(self, rows: int) -> int:
        """The fewest people that so many of the rows can belong to."""
        if self.codes is None or not rows:
            return rows
        return min(int(self._running.searchsorted(rows)) + 1, len(self._running))

    def most_rows(self, people: int) -> int:
        """The most rows that so many people can have."""
        if self.codes is None or not len(self.codes):
            return people
        return int(self._running[:people][-1])
