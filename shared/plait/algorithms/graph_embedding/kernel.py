"""LINE's inner loops. The first call of each compiles it, or loads it from the cache."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from plait.compiled import compiled

_MAX_LOGIT = 30.0
_SAMPLES_AHEAD = 2
_LINE_FLOATS = 16


def _type_prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, word = cgutils.voidptr_t, cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        # For a read, into every level of the data cache.
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.void(types.int64), generate


_prefetch: Any = intrinsic(_type_prefetch)


def _descend(
    vectors: NDArray[np.float32],
    sources: NDArray[np.uint32],
    targets: NDArray[np.uint32],
    pool: NDArray[np.uint32],
    negatives: int,
    first_rate: float,
    last_rate: float,
) -> float:
    """Take a step for each sample in turn, and return the sum of their losses before the step.

    The three arrays of indices name rows of `vectors`. A sample's negatives are a window that
    slides over the shuffled `pool`, so most of them are still in the processor's cache.
    """
    samples, dim, count = len(sources), vectors.shape[1], negatives + 1
    u, move = np.empty(dim, np.float32), np.empty(dim, np.float32)
    rows, gains = np.empty(count, np.uint32), np.empty(count, np.float32)
    base, loss, likelihood = np.int64(vectors.ctypes.data), 0.0, 1.0
    for sample in range(samples):
        rate = first_rate + (last_rate - first_rate) * sample / samples
        source, rows[0] = sources[sample], targets[sample]
        window = sample * (len(pool) - negatives + 1) // samples
        for k in range(negatives):
            rows[k + 1] = pool[window + k]
        ahead = min(sample + _SAMPLES_AHEAD, samples - 1)
        for row in (sources[ahead], targets[ahead], pool[min(window + count, len(pool) - 1)]):
            for d in range(0, dim, _LINE_FLOATS):
                _prefetch(base + 4 * (row * dim + d))
        for d in range(dim):
            u[d], move[d] = vectors[source, d], 0
        # All products come first, so that none waits for the sigmoid before it.
        for k in range(count):
            row, logit = rows[k], np.float32(0)
            for d in range(dim):
                logit += u[d] * vectors[row, d]
            gains[k] = logit
        for k in range(count):
            sign = 1.0 if k == 0 else -1.0
            right = 1 / (1 + math.exp(min(max(-sign * gains[k], -_MAX_LOGIT), _MAX_LOGIT)))
            gains[k] = rate * sign * (1 - right)
            likelihood *= right
            if likelihood < 1e-200:
                loss, likelihood = loss - math.log(likelihood), 1.0
        for k in range(count):
            row, gain = rows[k], gains[k]
            for d in range(dim):
                move[d] += gain * vectors[row, d]
                vectors[row, d] += gain * u[d]
        for d in range(dim):
            vectors[source, d] += move[d]
    return loss - math.log(likelihood)


def _to_deltas(
    vectors: NDArray[np.float32],
    before: NDArray[np.float32],
    sides: NDArray[np.uint32],
    directions: NDArray[np.float32],
    factors: NDArray[np.float32],
) -> None:
    """Turn each vector into its change, times a factor along each of its side's directions.

    The last factor also serves for all other directions.
    """
    dim, last = vectors.shape[1], directions.shape[1] - 1
    delta = np.empty(dim, np.float32)
    for row in range(len(vectors)):
        side, rest = sides[row], factors[row, last]
        for d in range(dim):
            delta[d] = vectors[row, d] - before[row, d]
            vectors[row, d] = rest * delta[d]
        for k in range(last):
            along = np.float32(0)
            for d in range(dim):
                along += delta[d] * directions[side, k, d]
            along *= factors[row, k] - rest
            for d in range(dim):
                vectors[row, d] += along * directions[side, k, d]


# A dot product uses vector instructions only if its sum may be reordered.
descend = compiled(_descend, fastmath={"reassoc", "contract"}, error_model="numpy")
to_deltas = compiled(_to_deltas, fastmath={"reassoc", "contract"})


def warm_up() -> None:
    """Compile the loops now, for the types that training passes."""
    row, cell = np.zeros(1, np.uint32), np.zeros((1, 1), np.float32)
    descend(cell, row, row, row, 1, 0.0, 0.0)
    to_deltas(cell, cell, row, cell.reshape(1, 1, 1), cell)
