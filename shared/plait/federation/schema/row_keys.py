"""The check that parts which hold different columns hold the same rows, in the same order."""

from hashlib import sha256

import polars as pl

from plait.errors import DataError, InputError
from plait.federation.pooling.gate import Gate
from plait.federation.schema.columns import Columns


def compare_keys(gate: Gate, columns: Columns, key: str) -> None:
    """Collective. Only digests of the keys are sent. Bisection finds the first row that differs."""
    name = columns.resolve(key)
    for rank, site in enumerate(columns.sites):
        if rank not in columns.holders(name):
            raise InputError(f"the part at site {site!r} has no key column {key!r}")
    gate.disclose("comparing a key column")
    keys = columns.keys(name)
    if keys.null_count():
        raise DataError(f"{columns.place(int(keys.is_null().arg_true()[0]))}: the key is missing")

    def differing_rank(rows: int) -> int | None:
        digests = gate.reveal("comparing a key column", _digest(keys.head(rows)))
        return next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)

    same, different = 0, len(keys)
    if (odd := differing_rank(different)) is None:
        return
    while different - same > 1:
        middle = (same + different) // 2
        if (found := differing_rank(middle)) is None:
            same = middle
        else:
            different, odd = middle, found
    places = gate.reveal("the place of an error", columns.place(same))
    raise DataError(
        f"the rows do not match: the key {key!r} differs at {places[0]} and {places[odd]}"
    )


def _digest(keys: pl.Series) -> str:
    if keys.dtype != pl.String:
        return sha256((keys.to_numpy() + 0.0).astype("<f8").tobytes()).hexdigest()
    lengths = keys.str.len_bytes().to_numpy().astype("<u4").tobytes()
    return sha256(lengths + keys.str.join("").item().encode()).hexdigest()
