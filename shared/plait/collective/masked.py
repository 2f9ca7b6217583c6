"""Secure sums and ORs as collective calls.

A call has one or more *steps*. Each step masks an array of words and adds it over all ranks. The
masks depend on the call's number, the step's number and the arguments' type and shape, so none is
used twice, and those of calls that do not match never cancel.
"""

import math
from typing import Any

import numpy as np

from plait.collective.all_reduce import (
    LARGE_INLINE_BYTES,
    check_out,
    deliver,
    dtype_and_shape,
    working_array,
)
from plait.collective.communicator import Communicator
from plait.collective.reduction import Array, Reduction, result_dtype
from plait.secure.session import SessionKeys, Words
from plait.secure.sums import FloatSums, secure_any, sum_integers
from plait.transport.frames import Frame
from plait.transport.values import memory_of


class _SomePassedNone(Exception):
    """The call must start again, with zeros from those ranks, since their masks are needed."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...], contributors: int) -> None:
        self.dtype, self.shape, self.contributors = dtype, shape, contributors


class MaskedReduce:
    """One rank's secure sums, means, ORs (`max` of booleans) and ANDs (`min` of booleans)."""

    def __init__(self, calls: Communicator, keys: SessionKeys) -> None:
        self._calls, self._keys = calls, keys
        # More goes with the handshake than in a plain sum, as a call may take several round trips.
        self._limit = LARGE_INLINE_BYTES // (calls.size - 1) if calls.others else math.inf
        self._reductions: dict[np.dtype[Any], Reduction] = {}
        self._floats = FloatSums(calls.size)
        self._what, self._step = "", 0
        self._head: dict[str, Any] = {}

    def __call__(self, x: Array | None, op: str, out: Array | None) -> Array | None:
        """Reduce what `all_reduce.prepare` returned."""
        self._what, self._step = f"secure all_reduce({op})", 0
        try:
            if x is not None:
                return self._reduce(x, op, out, self._calls.size)
            self._head = {}
            self._handshake(b"")
            return None
        except _SomePassedNone as found:
            if x is None:
                x = np.full(found.shape, op == "min", found.dtype)
                if out is not None:
                    check_out(out, x.shape, result_dtype(x.dtype, op))
            return self._reduce(x, op, out, found.contributors)

    def _reduce(self, x: Array, op: str, out: Array | None, contributors: int) -> Array:
        self._head = {"dtype": x.dtype.str, "shape": x.shape}
        result = working_array(out, x.shape, result_dtype(x.dtype, op))
        terms, flat = x.reshape(-1), result.reshape(-1)
        if op == "max":
            flat[:] = secure_any(terms, self._add)
        elif op == "min":
            flat[:] = ~secure_any(~terms, self._add)
        elif result.dtype.kind == "f":
            divisor = contributors if op == "mean" else 1
            self._floats.sum(terms.astype(result.dtype, copy=False), self._add, flat, divisor)
        else:
            flat[:] = sum_integers(terms, self._add)
        return deliver(result, out)

    def _handshake(self, data: bytes | memoryview) -> list[memoryview]:
        """Every rank's `data`, once it is known that their arguments match."""
        posts = self._calls.handshake(self._what, self._head, data)
        self._end_step(posts)
        return [post.data for post in posts]

    def _end_step(self, posts: list[Frame]) -> None:
        self._step += 1
        if heads := {rank: head for rank, (head, _) in enumerate(posts) if "dtype" in head}:
            dtype, shape = dtype_and_shape(heads)
            if len(heads) < len(posts):
                raise _SomePassedNone(dtype, shape, len(heads))

    def _add(self, words: Words) -> Words:
        calls, is_small = self._calls, words.nbytes <= self._limit
        if not is_small and self._step == 0:
            self._handshake(b"")
        assumed = () if calls.assumption is None else (calls.assumption,)
        self._keys.mask(words, calls.number, self._step, self._what, self._head, *assumed)
        if (reduction := self._reductions.get(words.dtype)) is None:
            reduction = Reduction("sum", words.dtype, None, list(range(calls.size)), is_masked=True)
            self._reductions[words.dtype] = reduction
        if is_small and not calls.route.prefers_chunks(calls.number, reduction, len(words)):
            total = np.zeros_like(words)
            for term in self._handshake(memory_of(words)):
                total += np.frombuffer(term, words.dtype)
            return total
        posts = calls.handshake_and_reduce(self._what, self._head, reduction, words, words)
        self._end_step(posts)
        if posts:
            calls.route.reduce(calls.number, reduction, words, words)
        return words
