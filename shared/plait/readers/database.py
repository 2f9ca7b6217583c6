"""A part whose rows come from a query that its site has named.

A server may give the same rows in another order each time. So the rows are put in the order of
their digests, and the fingerprint is a digest of those. Both depend only on the rows' values.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from plait.errors import DataChanged, DataError
from plait.readers.contents import Contents
from plait.readers.formats.table import choose_name, name_columns
from plait.readers.formats.values import Column, ValueTable, is_usable, spell
from plait.readers.queries import run_query
from plait.readers.source import Source
from plait.spec.part import Axis, Part
from plait.spec.sources import Query
from plait.spec.strict import listed

_DIGEST_BYTES = 16


class DatabaseSource(Source):
    """The query runs once, and its result is kept in memory by column."""

    def __init__(self, queries: Mapping[str, Query], part: Part, axis: Axis = "rows") -> None:
        super().__init__(part.site, part.location)
        self.part, self._queries, self._axis = part, queries, axis

    def file_names(self) -> list[str]:
        return [self.path]

    def fingerprint(self) -> str:
        described = [self.part.model_dump(exclude_none=True), self._query.order_by, self._result[1]]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()

    def check_shares(self) -> None:
        """Each share ran the query by itself. If all get the same again now, all have the same."""
        if self.part.shares > 1:
            with run_query(self._query, self.where) as (names, batches):
                digests = _as_array(map(_row_digests, batches))
            if _digest(names, digests) != self._result[1]:
                raise DataChanged(
                    f"{self.where}: the query's rows changed while the job was using them; "
                    "submit it again, on rows that stay as they are"
                )

    def _open(self) -> Contents:
        return Contents([self._result[0]], self.part.read, self.part.share, self.part.shares)

    @property
    def _query(self) -> Query:
        if (query := self._queries.get(self.part.source or "")) is None:
            known = listed(sorted(self._queries)) or "none; start its workers with --sources"
            raise DataError(f"{self.where}: the site has no such source; known: {known}")
        if self._axis == "columns" and not query.order_by:
            raise DataError(
                f"{self.where}: with `axis: columns` the order of rows matters, "
                "so the site must give this source an `order_by`"
            )
        return query

    @cached_property
    def _result(self) -> tuple[ValueTable, str]:
        """The rows in their fixed order, and their digest."""
        query, pieces = self._query, []
        self.files_read = [self.path]
        with run_query(query, self.where) as (names, batches):
            columns = [Column() for _ in names]
            for rows in batches:
                pieces.append(_row_digests(rows))
                for column, cells in zip(columns, zip(*rows, strict=True), strict=True):
                    column.extend(cells)
        digests = _as_array(pieces)
        order = np.argsort(digests, kind="stable")
        if query.order_by:
            keys = [choose_name("column", key, names, self.where) for key in query.order_by]
            order = _order_by([columns[names.index(key)] for key in keys], self.where)
        for column in columns:
            column.take(order)
        positions = name_columns(names, self.part.read.names, self.where)
        detected = {"format": "database", "source": self.part.source}
        table = _ResultTable(columns, positions, order + 1, self.part.read, self.where, detected)
        return table, _digest(names, digests)


class _ResultTable(ValueTable):
    """A message counts rows in the order in which the server gave them."""

    def stores_text(self, name: str) -> bool:
        return self._columns[name].types == {str}


def _row_digests(rows: Sequence[Sequence[Any]]) -> bytes:
    """Values that no job can use, such as lists, do not count."""
    texts = (
        ascii([cell if type(cell) in (str, float, int) else _written(cell) for cell in row])
        for row in rows
    )
    digests = (hashlib.blake2b(text.encode(), digest_size=_DIGEST_BYTES) for text in texts)
    return b"".join(digest.digest() for digest in digests)


def _written(cell: Any) -> str | None:
    return spell(cell) if cell is not None and is_usable(cell) else None


def _as_array(digests: Iterable[bytes]) -> NDArray[np.bytes_]:
    return np.frombuffer(b"".join(digests), f"S{_DIGEST_BYTES}")


def _digest(names: Sequence[str], rows: NDArray[np.bytes_]) -> str:
    return hashlib.sha256(ascii(names).encode() + np.sort(rows).tobytes()).hexdigest()


def _order_by(keys: Sequence[Column], where: str) -> NDArray[np.intp]:
    """Sorted here, since a server's order of text depends on its settings."""
    if not keys[0].length:
        return np.zeros(0, np.intp)
    series = []
    for key in keys:
        series.append(key.numbers)
        if key.text is not None and str not in key.types:  # Long integers are kept as text.
            series.append(key.text.cast(pl.Int128, strict=False))
        series.append(key.text)
    frame = pl.DataFrame({str(at): cells for at, cells in enumerate(series) if cells is not None})
    if len(frame) < keys[0].length or frame.is_duplicated().any():
        raise DataError(f"{where}: two rows have the same values in the columns of `order_by`")
    order = frame.select(pl.arg_sort_by(frame.columns, nulls_last=True)).to_series()
    return order.to_numpy().astype(np.intp)
