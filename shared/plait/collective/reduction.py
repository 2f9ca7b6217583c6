"""The arithmetic of an all-reduce, on one chunk at a time.

Every element is reduced in rank order, whichever way it travels, so all ranks get the same bits.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}


def result_dtype(dtype: np.dtype[Any], op: str) -> np.dtype[Any]:
    return np.dtype(np.float64) if op == "mean" and dtype.kind != "f" else dtype


def wire_dtype(dtype: np.dtype[Any], wire: str | None) -> np.dtype[Any]:
    """The type in which values of `dtype` travel."""
    if wire is None:
        return dtype
    from ml_dtypes import bfloat16

    narrow: np.dtype[Any] = np.dtype(bfloat16)
    return narrow


class Reduction:
    """One call's arithmetic. `givers` are the ranks that have a term."""

    def __init__(self, op: str, dtype: np.dtype[Any], wire: str | None, givers: list[int]) -> None:
        self.givers, self.is_narrow = givers, wire is not None
        self.term_dtype = wire_dtype(dtype, wire)
        self.carrier_dtype = wire_dtype(result_dtype(dtype, op), wire)
        self._ufunc, self._is_mean = UFUNCS[op], op == "mean"
        # As in NumPy, a mean adds up in a type that does not overflow where the mean would not.
        self._wide = np.promote_types(result_dtype(dtype, op), "f4") if self._is_mean else dtype
        self._partial = np.empty(0, self._wide)

    def fold(self, terms: Iterable[Array], out: Array) -> Array:
        """Fill `out`, which may be a term, and return the result as it travels."""
        result = np.empty(len(out), self.carrier_dtype) if self.is_narrow else out
        count = len(self.givers)
        total: Any = None
        for position, term in enumerate(terms, 1):
            if position == 1:
                total = term
            else:
                is_last = position == count and not self._is_mean
                target = result if is_last else self._room(len(out))
                total = self._ufunc(total, term, out=target, dtype=self._wide, casting="unsafe")
        if self._is_mean:
            np.divide(total, count, out=result, dtype=self._wide, casting="unsafe")
        elif total is not result:
            result[:] = total
        if result is not out:
            out[:] = result
        return result

    def _room(self, length: int) -> Array:
        if len(self._partial) < length:
            self._partial = np.empty(length, self._wide)
        return self._partial[:length]
