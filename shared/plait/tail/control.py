"""Where the threshold starts and how it moves. Nothing here touches a residual.

The threshold moves by one notch a step, towards sending the wanted share of the elements. Lowering
it helps only while what is sent is small: an element moves by one threshold a step at most, so when
most of those sent stay above it, it goes up instead, however few they are.

It also leaps, so that no element is ever more than `FAR` thresholds behind. Without that, the few
weights with the largest gradients would move at one capped speed on every rank, and where the
ranks' data pull opposite ways the capped steps would cancel, whichever pull is the stronger.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from plait.tail.codecs import FAR, Floats

Mode = Literal["fixed", "adaptive", "target"]

NOTCH = 0.5 ** (1 / 20)
DEFAULT_FRACTION = 3e-3
ADAPTIVE_FRACTIONS = (1e-4, 1e-2)


class Tally(NamedTuple):
    """How many elements reach the threshold, twice it and many times it, and are finite."""

    over: int
    over_twice: int
    over_far: int
    finite: int


class Band(NamedTuple):
    """The fewest and the most elements that a step should send."""

    low: float
    high: float

    @classmethod
    def of(cls, mode: Mode, size: int, fraction: float | None) -> "Band":
        if fraction is not None:
            return cls(fraction * size, fraction * size)
        low, high = ADAPTIVE_FRACTIONS if mode == "adaptive" else (DEFAULT_FRACTION,) * 2
        return cls(max(low * size, 1), max(high * size, 1))

    def leap(self, sizes: Floats, threshold: float, tally: Tally) -> float:
        """A threshold that no element is far beyond. If many are, it starts again at a quantile."""
        least = float(sizes.max()) / FAR
        if tally.over_far <= min(self.high, tally.over / 2):
            return least
        count = max(math.ceil(min(math.sqrt(self.low * self.high), tally.over / 2)), 1)
        return max(float(np.partition(sizes[sizes >= threshold], -count)[-count]), least)

    def factor(self, tally: Tally) -> float:
        """What to multiply the threshold by for the next step."""
        if tally.over > self.high or 2 * tally.over_twice > tally.over:
            return 1 / NOTCH
        return NOTCH if tally.over < self.low else 1.0
