"""Sparse tables: LIBSVM files and SciPy matrices."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

from plait.errors import DataError
from plait.readers.formats.table import Table
from plait.readers.formats.text import blocks
from plait.readers.limits import MAX_SPARSE_COLUMNS

LABEL = "label"
_FEATURE = re.compile(r"x(0|[1-9][0-9]*)")


class SparseTable(Table):
    """Column i of the matrix is the feature `xi`. A feature past its last column is all zeros.

    `names` has only the label. `features` is the range of indices, which may differ by site.
    """

    def __init__(
        self,
        matrix: csr_array,
        where: str,
        labels: NDArray[np.float64] | None = None,
        lines: NDArray[np.int64] | None = None,
    ) -> None:
        self._matrix, self._labels, self._lines = matrix, labels, lines
        self.features = range(0 if (matrix.indices == 0).any() else 1, matrix.shape[1])
        names = [] if labels is None else [LABEL]
        super().__init__(where, names, matrix.shape[0], {"format": "libsvm"})

    def is_numeric(self, name: str) -> bool:
        return True

    def narrow(self, rows: range) -> None:
        super().narrow(rows)
        self._matrix = self._matrix[rows.start : rows.stop]

    def read(self, names: Sequence[str]) -> list[pl.Series]:
        return [pl.Series(column) for column in self.select(names).toarray(order="F").T]

    def row_texts(self) -> Iterator[pl.Series]:
        [labels], matrix = super().row_texts(), self._matrix
        entries = (
            f" {matrix.indices[begin:end].tolist()} {matrix.data[begin:end].tolist()}"
            for begin, end in pairwise(matrix.indptr.tolist())
        )
        yield labels + pl.Series(entries, dtype=pl.String)

    def select(self, names: Sequence[str]) -> csr_array:
        """Some columns, still sparse."""
        wanted = np.array([-1 if name == LABEL else int(name[1:]) for name in names], np.int64)
        held = np.flatnonzero((wanted >= 0) & (wanted < self._matrix.shape[1]))
        shape = (self._matrix.shape[1], len(names))
        chosen = self._matrix @ csr_array((np.ones(len(held)), (wanted[held], held)), shape=shape)
        if self._labels is not None and LABEL in names:
            labels = csr_array(self._labels[self.rows.start : self.rows.stop, None])
            chosen = chosen + labels @ csr_array((wanted < 0)[None, :].astype(np.float64))
        result = csr_array(chosen)
        result.sort_indices()
        return result

    def place(self, position: int) -> str:
        if self._lines is None:
            return super().place(position)
        return f"{self.where}, line {self._lines[self.rows[position]]}"


def is_feature(name: str) -> bool:
    """Whether every sparse table has a column of this name."""
    return _FEATURE.fullmatch(name) is not None


def looks_like_libsvm(data: bytes) -> bool:
    """Whether the first lines are a number and then `index:value` pairs."""
    lines = [line.partition(b"#")[0].strip() for line in data[: 1 << 16].split(b"\n")[:50]]
    lines = [line for line in lines if line]
    start = re.compile(rb"[-+]?[\d.]+([eE][-+]?\d+)?(\s+(qid|\d+):[-+\d.eE]+(\s|$)|$)")
    return any(b":" in line for line in lines) and all(map(start.match, lines[:5]))


def from_scipy(matrix: Any, where: str) -> SparseTable:
    """A SciPy matrix, whose first column is `x1`."""
    given = csr_array(matrix, dtype=np.float64)
    shape = (given.shape[0], given.shape[1] + 1)
    return SparseTable(csr_array((given.data, given.indices + 1, given.indptr), shape=shape), where)


def read_libsvm(data: bytes, where: str) -> SparseTable:
    """Lines of `label index:value ...`, with comments after `#` and any `qid` left out."""
    pieces, line = [], 1
    for _, block in blocks(data):
        pieces.append(_parse_block(block, line, where))
        line += block.count(b"\n")
    matrices, labels, lines = zip(*pieces, strict=True)
    width = max(matrix.shape[1] for matrix in matrices)
    for matrix in matrices:
        matrix.resize((matrix.shape[0], width))
    whole = csr_array(vstack(matrices))
    return SparseTable(whole, where, np.concatenate(labels), np.concatenate(lines))


def _parse_block(
    block: bytes, first_line: int, where: str
) -> tuple[csr_array, NDArray[np.float64], NDArray[np.int64]]:
    text = re.sub(r"#.*|qid:\S*", "", block.decode())
    tokens = pl.Series(text.split("\n")).str.extract_all(r"\S+")
    counts = tokens.list.len().to_numpy().astype(np.int64)
    lines = first_line + np.flatnonzero(counts)
    counts = counts[counts > 0]
    starts = counts.cumsum() - counts
    halves = tokens.filter(tokens.list.len() > 0).explode().str.splitn(":", 2).struct.unnest()
    left, right = (half.cast(pl.Float64, strict=False).to_numpy() for half in halves)
    is_pair = np.ones(len(left), bool)
    is_pair[starts] = False

    def check(is_wrong: NDArray[np.bool_], reason: str) -> None:
        if is_wrong.any():
            row = np.searchsorted(starts, is_wrong.argmax(), side="right") - 1
            raise DataError(f"{where}, line {lines[row]}: {reason}")

    has_colon = halves.to_series(1).is_not_null().to_numpy()
    check(~is_pair & (has_colon | ~np.isfinite(left)), "a line must start with one numeric label")
    is_valid = np.isfinite(right) & (left >= 0) & (left == np.rint(left))
    check(is_pair & ~is_valid, "a feature must be `index:value`, with a finite value")
    limit = MAX_SPARSE_COLUMNS
    check(is_pair & (left > limit), f"an index is past {limit:,}, the limit")
    indices = left[is_pair].astype(np.int32)
    pointers = np.concatenate([[0], (counts - 1).cumsum()]).astype(np.int32)
    shape = (len(counts), int(indices.max(initial=0)) + 1)
    matrix = csr_array((right[is_pair], indices, pointers), shape=shape)
    matrix.sum_duplicates()
    if (repeats := np.diff(matrix.indptr) != counts - 1).any():
        raise DataError(f"{where}, line {lines[repeats.argmax()]}: an index is given twice")
    return matrix, left[starts], lines
