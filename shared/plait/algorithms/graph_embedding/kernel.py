"""LINE's inner loops. The first call of each compiles it, or loads it from Numba's cache."""

import math

import numpy as np
from numpy.typing import NDArray

from plait.algorithms.common.prefetch import prefetch
from plait.algorithms.graph_embedding.simd import (
    LANES,
    LANES_BYTES,
    add_product,
    filled,
    load,
    store,
    summed,
)
from plait.compiled import compiled

Indices = NDArray[np.uint32]
_SAMPLES_AHEAD = 2
_MAX_LOGIT, _KNOTS_PER_UNIT = 16, 128
_LAST_KNOT = 2 * _MAX_LOGIT * _KNOTS_PER_UNIT
# The sigmoid is interpolated linearly between knots, with an error below 1e-6.
_SIGMOID = (1 / (1 + np.exp(_MAX_LOGIT - np.arange(_LAST_KNOT + 2) / _KNOTS_PER_UNIT))).astype("f4")


@compiled
def draw(rng: np.random.Generator, count: int, size: int, bounds: NDArray[np.float64]) -> Indices:
    """Shuffled indices below `size`, by the weights whose running sum is `bounds`, if any.

    The draw is stratified: one from each of `count` equal slices of the weight. That is quicker
    than independent draws, and has the same expectation.
    """
    picks, pick = np.empty(count, np.uint32), 0
    width = (bounds[-1] if len(bounds) else size) * (1 - 2.0**-50) / max(count, 1)
    for at in range(count):
        position = (at + rng.random()) * width
        if len(bounds):
            jump = 1
            while jump:  # a galloping search
                if pick + jump < size and bounds[pick + jump - 1] <= position:
                    pick, jump = pick + jump, 2 * jump
                else:
                    jump //= 2
        else:
            pick = min(int(position), size - 1)
        place = int(rng.random() * (at + 1))
        picks[at] = picks[place]
        picks[place] = pick
    return picks


@compiled
def ends_of(rng: np.random.Generator, ends: Indices, picks: Indices, directed: bool) -> Indices:
    """The picked edges' sources and targets. An undirected edge goes either way."""
    picked, coins = np.empty((2, len(picks)), np.uint32), 0
    for at in range(len(picks)):
        if at % 32 == 0 and not directed:
            coins = int(rng.random() * 2.0**32)
        flip = coins >> at % 32 & 1
        picked[0, at], picked[1, at] = ends[flip, picks[at]], ends[1 - flip, picks[at]]
    return picked


@compiled
def touch(rows: Indices, weight: float, touches: NDArray[np.float32]) -> Indices:
    """Add `weight` to each row's touches, and return the rows that had none."""
    fresh, count = np.empty(len(rows) + 1, np.uint32), 0
    for row in rows:
        fresh[count] = row
        count += touches[row] == 0
        touches[row] += weight
    return fresh[:count]


def workspace(rows: int, dim: int) -> NDArray[np.float32]:
    """Zeros for `descend`. Rows are padded to whole SIMD vectors and aligned to cache lines."""
    width = LANES * -(-dim // LANES)
    cells = np.zeros(rows * width + LANES, np.float32)
    start = -cells.ctypes.data % LANES_BYTES // 4
    return cells[start : start + rows * width].reshape(rows, width)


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

    The three arrays of indices name rows of `vectors`, a `workspace`. A sample's negatives are a
    window that slides over the shuffled `pool`, so most of them are still in the processor's cache.
    """
    samples, count = len(sources), negatives + 1
    base, row_bytes = np.int64(vectors.ctypes.data), 4 * vectors.shape[1]
    runs = vectors.shape[1] // LANES
    rows, gains = np.empty(count, np.int64), np.empty(count, np.float32)
    slide, fall = (len(pool) - negatives + 1) / samples, (last_rate - first_rate) / samples
    loss, likelihood, one = 0.0, 1.0, np.float32(1)
    for sample in range(samples):
        rate, window = np.float32(first_rate + fall * sample), int(sample * slide)
        source, rows[0] = base + row_bytes * sources[sample], base + row_bytes * targets[sample]
        for k in range(negatives):
            rows[k + 1] = base + row_bytes * pool[window + k]
        ahead = min(sample + _SAMPLES_AHEAD, samples - 1)
        coming = sources[ahead], targets[ahead], pool[min(window + count, len(pool) - 1)]
        for run in range(runs):
            for row in coming:
                prefetch(base + row_bytes * row + LANES_BYTES * run)
        # All products come first, so that none waits for the sigmoid before it.
        for k in range(count):
            products = filled(0)
            for run in range(runs):
                at = LANES_BYTES * run
                products = add_product(products, load(source + at), load(rows[k] + at))
            gains[k] = summed(products)
        for k in range(count):
            sign = one if k == 0 else -one
            place = (sign * gains[k] + np.float32(_MAX_LOGIT)) * np.float32(_KNOTS_PER_UNIT)
            place = min(place, np.float32(_LAST_KNOT)) if place > 0 else np.float32(0)  # NaN too
            knot = np.uint32(place)
            below, above = _SIGMOID[knot], _SIGMOID[knot + np.uint32(1)]
            right = below + (above - below) * (place - np.float32(knot))
            gains[k] = rate * sign * (one - right)
            likelihood *= right
            if likelihood < 1e-200:
                loss, likelihood = loss - math.log(likelihood), 1.0
        for run in range(runs):
            at = LANES_BYTES * run
            u, move = load(source + at), filled(0)
            for k in range(count):
                address, gain = rows[k] + at, filled(gains[k])
                target = load(address)
                move = add_product(move, gain, target)
                store(address, add_product(target, gain, u))
            store(source + at, add_product(load(source + at), filled(1), move))
    return loss - math.log(likelihood)


def _to_deltas(
    vectors: NDArray[np.float32],
    before: NDArray[np.float32],
    sides: NDArray[np.uint32],
    directions: NDArray[np.float32],
    factors: NDArray[np.float32],
) -> None:
    """Turn each row of `before` into its change, times a factor along its side's directions.

    A side is input or output vectors. The last factor applies to all other directions.
    """
    dim, last = before.shape[1], directions.shape[1] - 1
    delta = np.empty(dim, np.float32)
    for row in range(len(before)):
        side, rest = sides[row], factors[row, last]
        for d in range(dim):
            delta[d] = vectors[row, d] - before[row, d]
        for d in range(dim):
            before[row, d] = rest * delta[d]
        for k in range(last):
            along = np.float32(0)
            for d in range(dim):
                along += delta[d] * directions[side, k, d]
            along *= factors[row, k] - rest
            for d in range(dim):
                before[row, d] += along * directions[side, k, d]


descend = compiled(_descend, error_model="numpy")
# A dot product uses vector instructions only if its sum may be reordered.
to_deltas = compiled(_to_deltas, fastmath={"reassoc", "contract"})


def warm_up() -> None:
    """Compile the loops now, for the types that training passes."""
    row, cell = np.zeros(1, np.uint32), np.zeros((1, 1), np.float32)
    rng = np.random.default_rng(0)
    ends_of(rng, np.zeros((2, 1), np.uint32), draw(rng, 1, 1, np.ones(1)), True)
    touch(row, 1.0, cell[0])
    descend(workspace(1, 1), row, row, row, 1, 0.0, 0.0)
    to_deltas(cell, cell, row, cell.reshape(1, 1, 1), cell)
