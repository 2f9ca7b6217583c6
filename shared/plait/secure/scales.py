"""Finds the largest exponent of each entry over all ranks, and tells nothing else.

A number's *scale* is its binary exponent, rounded up to a multiple of 4 and numbered from 1. Zero
has scale 0, and NaN and the infinities have the highest. The ranks search for the largest scale by
asking, with a secure OR, whether any of them reaches a threshold. Every answer follows from that
largest scale, so the choice of thresholds affects only the cost.

A round asks about several thresholds for each entry that is still open. The first rounds ask about
those next to a guess, which is the answer of the last search of that length if there was one.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.secure.session import Words, random_words

Add = Callable[[Words], Words]
"""Sums words over all ranks, without showing any rank's. It may overwrite its argument."""

Scales = NDArray[np.int16]

_SCALE_OF_ONE_HALF = 269
NOT_FINITE = 526
_FIRST_GUESS = _SCALE_OF_ONE_HALF + 2

# An OR of these words wrongly gives "no" once in 4 billion times. The sum notices, and starts over.
_WORD: type[np.unsignedinteger[Any]] = np.uint32
# Up to the first number of questions, a round's bytes do not matter. Up to the second, they cost
# less than another round trip would.
_FREE_QUESTIONS, _CHEAP_QUESTIONS = 2_000, 40_000
_SAMPLE_ENTRIES = 500
_REMEMBERED_SEARCHES = 16


def scales_of(x: NDArray[np.floating[Any]]) -> Scales:
    """The scale of each entry of a flat array."""
    scales: Scales = (np.frexp(x)[1].astype(np.int16) + 3) // 4 + _SCALE_OF_ONE_HALF
    scales[x == 0] = 0
    scales[~np.isfinite(x)] = NOT_FINITE
    return scales


def exponents_of(scales: Scales) -> NDArray[np.int32]:
    """Finite numbers of these scales are smaller in size than 2 to these powers."""
    return (scales.astype(np.int32) - _SCALE_OF_ONE_HALF) * 4


def votes(flags: NDArray[np.bool_], dtype: type[np.unsignedinteger[Any]] = np.uint64) -> Words:
    """Words whose sum over the ranks is 0 if no flag is set, and otherwise random."""
    words = random_words(flags.size, dtype)
    np.maximum(words, 1, out=words)
    words *= flags.reshape(-1)
    return words


def _near_guess(low: Scales, high: Scales, guess: Scales, questions: int) -> Scales:
    """Consecutive thresholds, one row for each question. Zeros are common, so it asks for them."""
    first = np.maximum(np.minimum(guess - (questions - 1) // 2, high - questions + 1), low + 1)
    thresholds: Scales = np.minimum(first + np.arange(questions, dtype=np.int16)[:, None], high)
    if questions > 2:
        thresholds[0, low == 0] = 1
    return thresholds


def _evenly_spaced(low: Scales, high: Scales, questions: int) -> Scales:
    steps = np.arange(1, questions + 1, dtype=np.int32)[:, None] * (high - low + 1)
    thresholds: Scales = np.minimum(low - (-steps // (questions + 1)), high).astype(np.int16)
    return thresholds


def _search(own: Scales, guess: Scales, is_good_guess: bool, add: Add) -> Scales:
    largest = np.zeros(len(own), np.int16)
    entries, low, high = np.arange(len(own)), largest.copy(), np.full_like(largest, NOT_FINITE)
    # The fewest and the most questions for an entry, in the rounds that ask near the guess.
    bounds = [(2, 7) if is_good_guess else (3, 31), (4, NOT_FINITE), (8, NOT_FINITE)]
    for round_no in count():
        if not len(entries):
            break
        fewest, most = bounds[round_no] if round_no < len(bounds) else (3, NOT_FINITE)
        affordable = min(_CHEAP_QUESTIONS // len(entries), most)
        questions = max(fewest, affordable, _FREE_QUESTIONS // len(entries))
        if questions >= (widest := int((high - low).max())) or round_no >= len(bounds):
            thresholds = _evenly_spaced(low, high, min(questions, widest))
        else:
            thresholds = _near_guess(low, high, guess, questions)
        is_reached = add(votes(own >= thresholds, _WORD)).reshape(thresholds.shape) != 0
        low = np.maximum(low, (thresholds * is_reached).max(axis=0))
        high = np.where(thresholds > low, thresholds - 1, high).min(axis=0)
        largest[entries] = low
        still_open = np.flatnonzero(low < high)
        entries, own, guess = entries[still_open], own[still_open], guess[still_open]
        low, high = low[still_open], high[still_open]
        guess[guess == 0] = _FIRST_GUESS
    return largest


class ScaleSearch:
    """One rank's searches. All ranks make the same ones, so they remember the same answers."""

    def __init__(self) -> None:
        self._answers: dict[int, Scales] = {}

    def largest(self, own: Scales, add: Add) -> Scales:
        """The largest of the ranks' scales for each entry. Very rarely, one comes out too low."""
        if not len(own):
            return own  # with no round, other ranks may be making another call: remember nothing
        if (guess := self._answers.get(len(own))) is not None:
            largest = _search(own, guess, True, add)
        else:
            largest = _search(own, np.full_like(own, self._typical(own, add)), False, add)
        self._answers.pop(len(own), None)
        self._answers[len(own)] = np.where(largest == NOT_FINITE, _FIRST_GUESS, largest)
        if len(self._answers) > _REMEMBERED_SEARCHES:
            del self._answers[next(iter(self._answers))]
        return largest

    @staticmethod
    def _typical(own: Scales, add: Add) -> int:
        """A guess for all entries. For a long array it pays to search a sample first."""
        if len(own) * 8 <= _CHEAP_QUESTIONS:
            return _FIRST_GUESS
        sample = own[np.linspace(0, len(own) - 1, _SAMPLE_ENTRIES).astype(np.intp)]
        found = _search(sample, np.full_like(sample, _FIRST_GUESS), False, add)
        usable = found[(found > 0) & (found < NOT_FINITE)]
        return int(np.median(usable)) if len(usable) else _FIRST_GUESS
