"""All-reduce: checks the arguments, and chooses how the data is sent.

A small array goes with the handshake, and every rank reduces it. A larger one goes in chunks.
"""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from plait.collective.communicator import Communicator, mismatch
from plait.collective.reduction import UFUNCS, Array, Reduction, result_dtype
from plait.errors import InputError
from plait.transport.values import is_plain_array, memory_of

# Arrays go with the handshake if a rank then reads at most this much from the others.
_INLINE_BYTES = 128 << 10
LARGE_INLINE_BYTES = 768 << 10


def check_out(out: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if (out.shape, out.dtype.newbyteorder("=")) != (shape, dtype):
        raise InputError(f"out is {out.dtype} {out.shape}, but the result is {dtype} {shape}")


def _from_tensor(x: Any) -> Any:
    """A torch tensor in a form that NumPy takes. NumPy has no bfloat16, so that is widened."""
    if (torch := sys.modules.get("torch")) is None or not isinstance(x, torch.Tensor):
        return x
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


def prepare(x: ArrayLike | None, op: str, out: Array | None, wire: str | None) -> Array | None:
    """Check the arguments, and return `x` as contiguous memory in this machine's byte order."""
    if op not in UFUNCS:
        raise InputError(f"unknown op {op!r}; use one of {', '.join(UFUNCS)}")
    if wire not in (None, "bfloat16"):
        raise InputError(f"unknown wire {wire!r}; use 'bfloat16', or None for the array's own type")
    if out is not None and not (is_plain_array(out) and out.flags.writeable):
        raise InputError("out must be a writable NumPy array")
    if x is None:
        return None
    if isinstance(x, np.ndarray) and hasattr(x, "mask"):
        raise InputError("all_reduce would ignore a masked array's mask; fill it first")
    try:
        array = np.asarray(x if type(x) is np.ndarray else _from_tensor(x))
    except ValueError as error:
        raise InputError(f"all_reduce needs an array: {error}") from None
    kinds = "iuf" if op == "sum" else "iufb"
    if array.dtype.kind not in kinds or array.dtype.itemsize > 8:
        raise InputError(
            f"all_reduce cannot take the {op} of {array.dtype}; use floats or integers"
        )
    if not (array.dtype.isnative and array.flags.c_contiguous):
        array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    if wire is not None and array.dtype != np.float32:
        raise InputError(f"wire={wire!r} is for float32 arrays, not {array.dtype}")
    if out is not None and (out is not array or op == "mean"):
        check_out(out, array.shape, result_dtype(array.dtype, op))
        is_same = out.ctypes.data == array.ctypes.data and out.itemsize == array.itemsize
        if not is_same and np.may_share_memory(out, array):
            return array.copy()
    return array


def working_array(out: Array | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """The array that receives the result: `out` itself, if chunks can be read straight into it."""
    is_direct = out is not None and out.flags.c_contiguous and out.dtype.isnative
    return np.asarray(out) if is_direct else np.empty(shape, dtype)


def deliver(result: Array, out: Array | None) -> Array:
    if out is None:
        return result
    if result is not out and not np.may_share_memory(result, out):
        out[...] = result
    return out


def dtype_and_shape(heads: dict[int, dict[str, Any]]) -> tuple[np.dtype[Any], tuple[int, ...]]:
    kinds = {rank: (np.dtype(head["dtype"]), tuple(head["shape"])) for rank, head in heads.items()}
    if len(set(kinds.values())) > 1:
        raise mismatch({r: f"passed {dtype} of shape {s}" for r, (dtype, s) in kinds.items()})
    return next(iter(kinds.values()))


class AllReduce:
    """One rank's all-reduces. Calls tend to repeat, so it keeps the last one's `Reduction`."""

    def __init__(self, calls: Communicator) -> None:
        self._calls, self._everyone = calls, list(range(calls.size))
        self._limit = _INLINE_BYTES // (calls.size - 1) if calls.others else math.inf
        self._last: tuple[object, Reduction] | None = None

    def _reduction(self, *kind: Any) -> Reduction:
        if self._last is None or self._last[0] != kind:
            self._last = (kind, Reduction(*kind))
        return self._last[1]

    def widen(self) -> None:
        """Send larger arrays with the handshake, at the cost of reading more."""
        if self._calls.others:
            self._limit = LARGE_INLINE_BYTES // (self._calls.size - 1)

    @np.errstate(all="ignore")
    def __call__(
        self, x: Array | None, op: str, out: Array | None, wire: str | None
    ) -> Array | None:
        """Reduce what `prepare` returned."""
        calls = self._calls
        what = f"all_reduce({op})" if wire is None else f"all_reduce({op}, wire={wire})"
        if x is None:
            posts = calls.handshake(what, {})
        else:
            head = {"dtype": x.dtype.str, "shape": x.shape}
            result, x = working_array(out, x.shape, result_dtype(x.dtype, op)), x.reshape(-1)
            reduction = self._reduction(op, x.dtype, wire, self._everyone)
            if x.nbytes <= self._limit and not calls.route.prefers_chunks(
                calls.number, reduction, len(x)
            ):
                posts = calls.handshake(what, head, memory_of(reduction.term(x)))
            else:
                posts = calls.handshake_and_reduce(what, head, reduction, x, result.reshape(-1))
                if not posts:
                    return deliver(result, out)
        if not (contributors := [rank for rank, (head, _) in enumerate(posts) if "dtype" in head]):
            return None
        dtype, shape = dtype_and_shape({rank: posts[rank].head for rank in contributors})
        if x is None:
            if out is not None:
                check_out(out, shape, result_dtype(dtype, op))
            x, result = np.empty(0, dtype), working_array(out, shape, result_dtype(dtype, op))
        reduction, flat = self._reduction(op, dtype, wire, contributors), result.reshape(-1)
        if posts[contributors[0]].data:
            terms = (np.frombuffer(posts[rank].data, reduction.term_dtype) for rank in contributors)
            reduction.fold(terms, flat)
        elif len(flat):
            calls.route.reduce(calls.number, reduction, x, flat)
        return deliver(result, out)
