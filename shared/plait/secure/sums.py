"""Sums and ORs over all ranks, built from one operation that adds masked words.

Floats are sent as 64-bit integers, at a scale that the ranks first agree on. The scale follows from
the terms alone and integers add exactly, so the result does not depend on the masks, on the order
of the ranks or on earlier sums. No term is ever sent at a guessed scale: a total at too coarse a
scale would count the ranks whose terms are large.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.errors import SecurityError
from plait.secure.scales import NOT_FINITE, Add, Scales, ScaleSearch, exponents_of, scales_of, votes
from plait.secure.session import random_words

Array = NDArray[Any]

# Longer arrays of float32 or float16 have one scale for all entries.
MAX_ENTRIES_WITH_OWN_SCALE = 4096
_BLOCK_ENTRIES = 1 << 15
_MAX_TRIES = 8


def secure_any(flags: NDArray[np.bool_], add: Add) -> NDArray[np.bool_]:
    """For each entry of a flat array, whether any rank has set it."""
    result: NDArray[np.bool_] = add(votes(flags)) != 0
    return result


def sum_integers(x: Array, add: Add) -> Array:
    """The sum of flat arrays, which wraps around as `np.add` does."""
    return add(x.astype(f"u{x.itemsize}")).view(x.dtype)


def _blocks(length: int) -> list[slice]:
    starts = range(0, length, _BLOCK_ENTRIES)
    return [slice(start, min(start + _BLOCK_ENTRIES, length)) for start in starts]


def _shift(x: Array, bits: Array, block: slice) -> Array:
    """A block of `x` as float64, times 2 ** `bits`, which is a scalar or as long as `x`."""
    if bits.ndim:
        return np.asarray(np.ldexp(x[block].astype(np.float64), bits[block]))
    return np.asarray(np.multiply(x[block], 2.0 ** int(bits), dtype=np.float64))


class FloatSums:
    """One rank's sums of floats, in a group of `size` ranks."""

    def __init__(self, size: int) -> None:
        # This leaves room for the sign, and for the sum of `size` terms.
        self._bits = 63 - size.bit_length()
        self._search = ScaleSearch()

    @np.errstate(all="ignore")
    def sum(self, x: Array, add: Add, out: Array, divisor: int = 1) -> None:
        """Put the sum of flat arrays, over `divisor`, into `out`, which may be `x`."""
        for _ in range(_MAX_TRIES):
            if self._try(x, add, out, divisor):
                return
        raise SecurityError("the masks of a secure sum do not cancel")

    def _agree(self, x: Array, add: Add) -> tuple[Scales, Array, bool]:
        """The scales, the entries with a term that is not finite, and whether `x` fits both."""
        if x.itemsize == 8 or len(x) <= MAX_ENTRIES_WITH_OWN_SCALE:
            own = scales_of(x)
            scales = self._search.largest(own, add)
            return scales, np.flatnonzero(scales == NOT_FINITE), bool((own <= scales).all())
        peak = np.maximum(x.max(), -x.min())
        is_finite = bool(np.isfinite(peak))
        if not is_finite:
            peak = np.abs(x).max(initial=0, where=np.isfinite(x))
        own = scales_of(np.array([peak, 0 if is_finite else np.nan]))
        agreed = self._search.largest(own, add)
        special = np.flatnonzero(secure_any(~np.isfinite(x), add) if agreed[1] else [])
        return agreed[0, ...], special, bool((own <= agreed).all())

    def _try(self, x: Array, add: Add, out: Array, divisor: int) -> bool:
        """Returns False on all ranks, and leaves `out` alone, if the search missed a scale."""
        scales, special, fits = self._agree(x, add)
        bits = np.asarray(self._bits - exponents_of(scales))
        if bits.ndim == 0 and scales == 0:
            bits = np.asarray(0)
        # NaN counts as both infinities, which is all that a plain sum shows of it.
        flags = np.concatenate([~(x[special] < np.inf), ~(x[special] > -np.inf), [not fits]])
        if fits:
            words = np.empty(len(x) + len(flags), np.uint64)
            for block in _blocks(len(x)):
                words[block].view(np.int64)[:] = np.rint(_shift(x, bits, block))
            words[special] = 0
        else:
            words = random_words(len(x) + len(flags), np.uint64)  # so that the total says nothing
        words[len(x) :] = votes(flags)
        total = add(words)
        if total[-1]:
            return False
        integers, bits = total.view(np.int64), np.asarray(-bits)
        for block in _blocks(len(x)):
            values = _shift(integers, bits, block)
            out[block] = values if divisor == 1 else values / divisor
        has_plus, has_minus = total[len(x) : -1].reshape(2, -1) != 0
        out[special] = np.where(has_plus & has_minus, np.nan, np.where(has_plus, np.inf, -np.inf))
        return True
