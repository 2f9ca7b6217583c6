"""Pooling levels by secure sums, so that nobody learns which site has a level.

Each level gets a tag, a keyed hash of its name. Every rank adds its tags, weighted by their counts,
to three cells of a table, and the tables are summed (an invertible Bloom table). A cell that holds
one tag alone shows that tag and its pooled count. Taking the tag out of its other cells frees more.
Names are pooled afterwards, and only for the tags that are common enough.
"""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
from cryptography.hazmat.primitives import hashes, hmac
from numpy.typing import NDArray

from plait.collective import Group
from plait.errors import DataError

Words = NDArray[np.uint64]
Tag = tuple[int, int, int]
"""A column's position, and two 31-bit halves of a level's hash."""

_FIRST_CELLS, _MAX_CELLS, _GROWTH = 128, 1 << 21, 8
_FIRST_NAME_BYTES = 32
# A cell holds these sums. All but the first three are multiplied by the weight.
_WEIGHT, _ROWS, _PEOPLE, _TAG, _CHECK, _WIDTH = 0, 1, 2, slice(3, 6), 6, 7


class Count(NamedTuple):
    """How often a level occurs. Without a `unit` in the policy, each row counts as a person."""

    rows: int
    people: int


class LevelTable:
    """Making one is collective. `pooled` has every tag's count, and `own` this rank's levels."""

    def __init__(self, group: Group, columns: Sequence[Mapping[Any, Count]]) -> None:
        self._group = group
        keyed = hmac.HMAC(group.shared_key("level tags"), hashes.SHA256())
        self.own: dict[Tag, Any] = {}
        self._weights: dict[Tag, int] = {}
        entries = []
        for column, counts in enumerate(columns):
            for level, count in counts.items():
                tag = _tag(keyed, column, level)
                # A level may be named without its count. A fixed weight would count its sites.
                self._weights[tag] = count.rows or 1 + secrets.randbelow(1 << 20)
                self.own[tag] = level
                entries.append([self._weights[tag], *count, *tag])
        own = np.array(entries, np.uint64).reshape(-1, _CHECK)
        cells = _FIRST_CELLS
        while (found := _peel(group.secure_sum(_table_of(own, cells)))) is None:
            if (cells := cells * _GROWTH) > _MAX_CELLS:
                raise DataError("the columns have too many levels to pool; leave some out")
        self.pooled = {
            (c, a, b): Count(rows, people) for _, rows, people, c, a, b in found.tolist()
        }

    def names(self, tags: Iterable[Tag]) -> dict[Tag, Any]:
        """Collective. The levels behind some tags, which must be the same at every rank."""
        found, wanted, size = {}, sorted(tags), _FIRST_NAME_BYTES
        while wanted:
            own = np.zeros((len(wanted), 2 + size // 4), np.uint64)
            for row, tag in zip(own, wanted, strict=True):
                if tag in self.own:
                    name = msgpack.packb(self.own[tag])
                    row[:] = [1, len(name), *np.frombuffer(name[:size].ljust(size), "<u4")]
                    row *= np.uint64(self._weights[tag])
            totals = self._group.secure_sum(own)
            totals //= totals[:, :1]
            for row, tag in zip(totals, wanted, strict=True):
                if row[1] <= size:
                    found[tag] = msgpack.unpackb(row[2:].astype("<u4").tobytes()[: row[1]])
            wanted, size = (
                [tag for tag in wanted if tag not in found],
                -(-int(totals[:, 1].max()) // 4) * 4,
            )
        return found


def _tag(keyed: hmac.HMAC, column: int, level: Any) -> Tag:
    digest = keyed.copy()
    digest.update(msgpack.packb([column, level + 0.0 if type(level) is float else level]))
    number = int.from_bytes(digest.finalize()[:8])
    return column, number >> 33, number & 0x7FFFFFFF


def _scramble(tags: Words, salt: int) -> Words:
    """Spread the tags, which are random already, over other bits for each salt."""
    mixed = ((tags[:, 1] << 31 | tags[:, 2]) + tags[:, 0] + salt) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray((mixed ^ mixed >> 29) * np.uint64(0xBF58476D1CE4E5B9 + 2 * salt) >> 33)


def _table_of(entries: Words, cells: int) -> Words:
    """Three rows of cells. Each entry is a weight, two counts and a tag."""
    tags, table = entries[:, _TAG], np.zeros((3, cells, _WIDTH), np.uint64)
    terms = np.column_stack([entries, _scramble(tags, 0)])
    terms[:, _TAG.start :] *= entries[:, :1]
    for at, row in enumerate(table):
        np.add.at(row, _scramble(tags, cells + at) % cells, terms)
    return table


def _peel(table: Words) -> Words | None:
    """The entries of a summed table, or None if it is too full to show them all."""
    found = [np.empty((0, _CHECK), np.uint64)]
    while len(filled := table[table[..., _WEIGHT] > 0]):
        filled[:, _TAG.start :], remainders = np.divmod(filled[:, _TAG.start :], filled[:, :1])
        is_single = ~remainders.any(axis=1) & (filled[:, _CHECK] == _scramble(filled[:, _TAG], 0))
        if not is_single.any():
            return None
        found.append(np.unique(filled[is_single, :_CHECK], axis=0))
        table -= _table_of(found[-1], table.shape[1])
    return np.concatenate(found)
