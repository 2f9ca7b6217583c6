"""The compiled loops that draw a step's samples and list the rows that they touch.

A draw takes one spot in each of `count` equal slices of the weight, which is quicker than
independent draws and has the same expectation. Each result goes to a random place among those
before it, so that they end up shuffled.
"""

import numpy as np
from numpy.typing import NDArray

from plait.compiled import compiled

Indices = NDArray[np.uint32]


def _draw(rng: np.random.Generator, count: int, size: int, bounds: NDArray[np.float64]) -> Indices:
    """Indices below `size`, by the weights whose running sum is `bounds`, or evenly without any."""
    picks, pick = np.empty(count, np.uint32), 0
    width = (bounds[-1] if len(bounds) else size) * (1 - 2.0**-50) / max(count, 1)
    for at in range(count):
        spot = (at + rng.random()) * width
        if len(bounds):
            leap = 1
            while leap:  # ahead in growing leaps, then in shrinking ones
                if pick + leap < size and bounds[pick + leap - 1] <= spot:
                    pick, leap = pick + leap, 2 * leap
                else:
                    leap //= 2
        else:
            pick = min(int(spot), size - 1)
        place = int(rng.random() * (at + 1))
        picks[at] = picks[place]
        picks[place] = pick
    return picks


def _ends_of(rng: np.random.Generator, ends: Indices, picks: Indices, directed: bool) -> Indices:
    """The picked edges' sources and targets. An undirected edge goes either way."""
    picked, coins = np.empty((2, len(picks)), np.uint32), 0
    for at in range(len(picks)):
        if at % 32 == 0 and not directed:
            coins = int(rng.random() * 2.0**32)
        flip = coins >> at % 32 & 1
        picked[0, at], picked[1, at] = ends[flip, picks[at]], ends[1 - flip, picks[at]]
    return picked


def _touch(rows: Indices, weight: float, touches: NDArray[np.float32]) -> Indices:
    """Add `weight` to each row's touches, and return the rows that had none."""
    fresh, count = np.empty(len(rows) + 1, np.uint32), 0
    for row in rows:
        fresh[count] = row
        count += touches[row] == 0
        touches[row] += weight
    return fresh[:count]


draw = compiled(_draw)
ends_of = compiled(_ends_of)
touch = compiled(_touch)
