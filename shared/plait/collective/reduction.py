"""The arithmetic of an all-reduce.

Every element is reduced in rank order, so the bits are the same whoever reduces it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}


def result_dtype(dtype: np.dtype[Any], op: str) -> np.dtype[Any]:
    return np.dtype(np.float64) if op == "mean" and dtype.kind != "f" else dtype


def wire_dtype(dtype: np.dtype[Any], wire: str | None) -> np.dtype[Any]:
    """The type in which values of `dtype` are sent."""
    if wire is None:
        return dtype
    from ml_dtypes import bfloat16

    narrow: np.dtype[Any] = np.dtype(bfloat16)
    return narrow


class Reduction:
    """One call's arithmetic. `contributors` are the ranks that passed an array.

    `is_masked` says that each term is hidden by masks which cancel only in the sum.
    """

    def __init__(
        self,
        op: str,
        dtype: np.dtype[Any],
        wire: str | None,
        contributors: list[int],
        is_masked: bool = False,
    ) -> None:
        self.op, self.dtype, self.wire, self.is_masked = op, dtype, wire, is_masked
        self.contributors, self.is_bfloat16 = contributors, wire is not None
        self.term_dtype = wire_dtype(dtype, wire)
        self.sent_dtype = wire_dtype(result_dtype(dtype, op), wire)
        self._ufunc, self._is_mean = UFUNCS[op], op == "mean"
        # As in NumPy, a mean is summed in a wider type, so that the sum does not overflow.
        wide = np.promote_types(result_dtype(dtype, op), "f4")
        self.total_dtype = wide if self._is_mean else dtype
        self._partial = np.empty(0, self.total_dtype)

    def term(self, x: Array) -> Array:
        """`x` in the type to send."""
        return x.astype(self.term_dtype, copy=False)

    def fold(self, terms: Iterable[Array], out: Array, count: int | None = None) -> Array:
        """Reduce `terms` into `out`, which may be one of them. Returns it in the type to send.

        If the first term is a `running_total`, give the `count` of terms.
        """
        result = np.empty(len(out), self.sent_dtype) if self.is_bfloat16 else out
        count = count or len(self.contributors)
        total: Any = None
        for position, term in enumerate(terms, 1):
            if position == 1:
                total = term
            else:
                is_last = position == count and not self._is_mean
                target = result if is_last else self._scratch(len(out))
                total = self._ufunc(
                    total, term, out=target, dtype=self.total_dtype, casting="unsafe"
                )
        if self._is_mean:
            np.divide(
                total, len(self.contributors), out=result, dtype=self.total_dtype, casting="unsafe"
            )
        elif total is not result:
            result[:] = total
        if result is not out:
            out[:] = result
        # Of two NaNs, a sum keeps one or the other by the CPU and by their place in the chunk.
        if out.dtype.kind == "f" and math.isnan(out.max(initial=0)):
            is_nan = np.isnan(out)
            out[is_nan] = result[is_nan] = np.nan
        return result

    def running_total(self, terms: Sequence[Array]) -> Array:
        """A new array with what `fold` would have after these first terms. Empty if none."""
        total = np.array(terms[0] if terms else (), self.total_dtype)
        for term in terms[1:]:
            self._ufunc(total, term, out=total, dtype=self.total_dtype, casting="unsafe")
        return total

    def _scratch(self, length: int) -> Array:
        if len(self._partial) < length:
            self._partial = np.empty(length, self.total_dtype)
        return self._partial[:length]
