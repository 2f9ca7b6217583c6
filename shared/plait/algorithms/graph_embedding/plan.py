"""Divides the samples among steps and tasks, and gives each step's learning rate. It has no I/O."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# A step moves most of a small graph's vectors through Redis, so it should not be short; but within
# a step the tasks do not see each other's work, so it should not be long.
_UNSEEN_SAMPLES_PER_NODE = 24
_MIN_SAMPLES = 100_000
_MIN_STEPS = 32
_GROWTH = 0.95
# What one task holds for a step: the vectors that it pulls, and the samples' indices.
_BATCH_BYTES = 20 << 20
_ROWS_PER_SAMPLE = 2.5
# A large graph gets smaller batches, since memory matters and rows in transit are copied often.
_LARGE_BATCH_BYTES = 12 << 20
_LAST_RATE = 1e-4


@dataclass(frozen=True)
class SamplePlan:
    """`quotas` is the number of samples that each task draws in all.

    Steps lengthen evenly from 1 - `growth` to 1 + `growth` times their mean. Early on, the rate is
    high and the tasks have yet to agree on which way the vectors point, so they exchange often.
    """

    steps: int
    quotas: tuple[int, ...]
    learning_rate: float
    growth: float

    def _done(self, step: int) -> float:
        """The fraction of the samples that come before a step."""
        through = step / self.steps
        return through * (1 - self.growth * (1 - through))

    def samples(self, step: int) -> list[int]:
        """How many each task draws in a step."""
        return [round(q * self._done(step + 1)) - round(q * self._done(step)) for q in self.quotas]

    def rate(self, step: int) -> float:
        """The rate as a step begins."""
        return self.learning_rate * max(1 - self._done(step), _LAST_RATE)


def make_plan(
    samples: int, shares: NDArray[np.float64], nodes: int, *, dim: int, learning_rate: float
) -> SamplePlan:
    """Each task draws in proportion to its part's weight, so edges count as if they were pooled."""
    running = np.cumsum(shares)
    quotas = np.diff(np.rint(running / running[-1] * samples).astype(np.int64), prepend=0)
    sample_bytes, batch_bytes = 64.0, _BATCH_BYTES
    if 2 * nodes * dim * 4 > _BATCH_BYTES:
        sample_bytes += _ROWS_PER_SAMPLE * dim * 4
        batch_bytes = _LARGE_BATCH_BYTES
    most = int(quotas.max())
    unseen = 1 - 1 / max(int(np.count_nonzero(quotas)), 2)
    per_step = max(_UNSEEN_SAMPLES_PER_NODE * nodes / unseen, _MIN_SAMPLES)
    wanted = max(_MIN_STEPS, math.ceil(samples / per_step))
    needed = math.ceil(most * sample_bytes / batch_bytes)
    steps = max(min(wanted, most), needed)
    # No step may outgrow the memory, or be left without a sample.
    growth = max(min(_GROWTH, steps / needed - 1, 1 - 2 * steps / most), 0)
    return SamplePlan(steps, tuple(quotas.tolist()), learning_rate, growth)
