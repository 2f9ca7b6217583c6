"""Which rows are held out, and which make up each step.

Both follow from the seed and a row's position in the pooled table, so they are the same however the
table is split. The shuffle is a keyed permutation that a rank works out for its own rows alone.
"""

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.int64]

_ROUNDS = 6


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        values = values * np.uint64(multiplier)
        values ^= values >> np.uint64(32)
    return values


def shuffle(positions: Positions, count: int, seed: np.random.SeedSequence) -> Positions:
    """Where a permutation of `range(count)` takes each position.

    A Feistel network permutes a power of four, and is applied again to what lands beyond `count`.
    """
    half = ((count - 1).bit_length() + 1) // 2
    bits, mask = np.uint64(half), np.uint64((1 << half) - 1)
    moved, pending = positions.astype(np.uint64), np.arange(len(positions))
    keys = seed.generate_state(_ROUNDS, np.uint64)
    while len(pending):
        left, right = moved[pending] >> bits, moved[pending] & mask
        for key in keys:
            left, right = right, left ^ (_mix(right ^ key) & mask)
        moved[pending] = left << bits | right
        pending = pending[moved[pending] >= count]
    return moved.astype(np.int64)


class Batches:
    """One rank's share of each step. It holds the pooled rows `own`, of `total`."""

    def __init__(self, own: range, total: int, validation: float, size: int, seed: int) -> None:
        self._seed = seed
        self.held_out_count = min(round(validation * total), total - 1)
        self.training_count = total - self.held_out_count
        self.per_epoch = -(-self.training_count // size)
        places = shuffle(np.arange(own.start, own.stop), total, self._key(0))
        self.is_held_out = places < self.held_out_count
        self._rows = np.flatnonzero(~self.is_held_out)
        self._places = places[self._rows] - self.held_out_count
        self._epoch = -1

    def _key(self, *purpose: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self._seed, spawn_key=purpose)

    def at(self, step: int) -> tuple[Positions, int]:
        """This rank's rows in a step, and the size of the whole batch, which varies by one."""
        epoch, index = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            turns = shuffle(self._places, self.training_count, self._key(1, epoch))
            order = np.argsort(turns)
            self._epoch, self._turns, self._in_turn = epoch, turns[order], self._rows[order]
        start, stop = (i * self.training_count // self.per_epoch for i in (index, index + 1))
        first, last = np.searchsorted(self._turns, [start, stop])
        return self._in_turn[first:last], stop - start
