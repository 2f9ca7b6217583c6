"""How a matrix is partitioned, and which rank hosts each partition. There is no I/O here.

Rows are grouped into *bands*, by range or by hash, and columns into ranges. A partition is one band
crossed with one column range. Partitions are numbered band by band, and of P ranks, rank `p mod P`
hosts partition p.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.errors import InputError

Ids = NDArray[np.int64]

BLOCK_ELEMENTS = 500_000
MAX_PARTITIONS = 100_000
_SCAN_ROWS = 1 << 20


def mix(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output at these positions: a hash that is the same in every process."""
    bits = (numbers + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


@dataclass(frozen=True)
class PartitionKey:
    """One partition and its host. It has either a range of `rows` or a hash `bucket`."""

    matrix: str
    id: int
    rank: int
    columns: range
    rows: range | None = None
    bucket: int | None = None

    @property
    def span(self) -> slice:
        """The columns, as an index."""
        return slice(self.columns.start, self.columns.stop)

    def to_json(self) -> dict[str, Any]:
        place: dict[str, Any] = {"bucket": self.bucket}
        if self.rows is not None:
            place = {"rows": [self.rows.start, self.rows.stop]}
        columns = [self.columns.start, self.columns.stop]
        return {"id": self.id, **place, "columns": columns, "rank": self.rank}


class PartitionIds(NamedTuple):
    """A partition, and `where` its ids are in the array that was split."""

    key: PartitionKey
    where: slice | NDArray[np.intp]


@dataclass(frozen=True)
class PartitionMap:
    """The partition keys of a matrix. `row_edges` is None where rows are hashed."""

    shape: tuple[int, int]
    keys: tuple[PartitionKey, ...]
    bands: int
    row_edges: tuple[int, ...] | None

    def band_of(self, ids: Ids) -> Ids:
        if self.row_edges is None:
            return (mix(ids.astype(np.uint64)) % np.uint64(self.bands)).astype(np.int64)
        return np.searchsorted(self.row_edges, ids, side="right") - 1

    def split(self, ids: Ids) -> Iterator[PartitionIds]:
        """Group sorted ids by partition. Partitions with no id are left out."""
        order = None
        if self.row_edges is None:
            bands = self.band_of(ids)
            order = np.argsort(bands, kind="stable")
            cuts = np.searchsorted(bands[order], np.arange(self.bands + 1))
        else:
            cuts = np.searchsorted(ids, self.row_edges)
        across = len(self.keys) // self.bands
        for band in np.flatnonzero(np.diff(cuts)):
            run = slice(cuts[band], cuts[band + 1])
            for key in self.keys[band * across : (band + 1) * across]:
                yield PartitionIds(key, run if order is None else order[run])

    def rows_at(self, rank: int) -> dict[int, range | Ids]:
        """The rows, in order, of each partition that a rank hosts."""
        hosted = [key for key in self.keys if key.rank == rank]
        if self.row_edges is not None:
            return {key.id: key.rows for key in hosted if key.rows is not None}
        found: dict[int, list[Ids]] = {key.id: [np.empty(0, np.int64)] for key in hosted}
        for start in range(0, self.shape[0], _SCAN_ROWS):
            ids = np.arange(start, min(start + _SCAN_ROWS, self.shape[0]))
            for key, where in self.split(ids):
                if key.rank == rank:
                    found[key.id].append(ids[where])
        return {id: np.concatenate(pieces) for id, pieces in found.items()}


def _even_edges(length: int, pieces: int) -> list[int]:
    return [length * piece // pieces for piece in range(pieces + 1)]


def _default_count(shape: tuple[int, int], size: int) -> int:
    """Enough partitions of about `BLOCK_ELEMENTS` cells, and equally many for every rank."""
    return size * -(-shape[0] * shape[1] // (BLOCK_ELEMENTS * size))


def _check_count(count: int) -> None:
    if count > MAX_PARTITIONS:
        raise InputError(f"{count:,} partitions are more than the limit of {MAX_PARTITIONS:,}")


def by_range(
    name: str, shape: tuple[int, int], size: int, block: tuple[int, int] | None
) -> PartitionMap:
    """Blocks of the given size, or else even ones. Rows stay whole where there are enough."""
    rows, columns = shape
    if block is None:
        wanted = min(_default_count(shape, size), MAX_PARTITIONS // 2)
        down = min(wanted, rows)
        row_edges = _even_edges(rows, down)
        column_edges = _even_edges(columns, min(-(-wanted // down), columns))
    else:
        _check_count(-(-rows // block[0]) * -(-columns // block[1]))
        row_edges = [*range(0, rows, block[0]), rows]
        column_edges = [*range(0, columns, block[1]), columns]
    blocks = itertools.product(itertools.pairwise(row_edges), itertools.pairwise(column_edges))
    keys = tuple(
        PartitionKey(name, id, id % size, range(*across), rows=range(*band))
        for id, (band, across) in enumerate(blocks)
    )
    return PartitionMap(shape, keys, len(row_edges) - 1, tuple(row_edges))


def by_hash(name: str, shape: tuple[int, int], size: int, buckets: int | None) -> PartitionMap:
    """Whole rows, scattered over buckets, so that neighbouring busy ids get different hosts."""
    buckets = buckets or min(_default_count(shape, size), MAX_PARTITIONS)
    _check_count(buckets)
    keys = tuple(
        PartitionKey(name, id, id % size, range(shape[1]), bucket=id) for id in range(buckets)
    )
    return PartitionMap(shape, keys, buckets, None)
