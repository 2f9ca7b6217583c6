"""The times of all parts' events, found without showing which part has which.

Each task hashes its times into buckets, and the tasks add up each bucket's count, its times and
their checksums. A bucket that holds one time alone then shows that time. The times that shared a
bucket are hashed anew in the next round.
"""

from itertools import count

import numpy as np
from numpy.typing import NDArray

from plait.arrays import Floats
from plait.federation import FederatedTable

Words = NDArray[np.uint64]

_FIRST_BUCKETS, _GROWTH = 1 << 12, 8
_BUCKETS_FOR_AN_EVENT = 4


def pooled_event_times(table: FederatedTable, own: Floats) -> Floats:
    """Collective. The distinct times, sorted. Under secure sums, nobody learns whose they are."""
    times, counts = np.unique(own + 0.0, return_counts=True)
    words, weights = times.view(np.uint64), counts.astype(np.uint64)
    found, buckets = [], _FIRST_BUCKETS
    for salt in count(1):
        places = _scramble(words, salt) % np.uint64(buckets)
        terms = [np.ones_like(words), words >> 32, words & 0xFFFFFFFF, _scramble(words, 0)]
        sums = np.zeros((buckets, len(terms)), np.uint64)
        np.add.at(sums, places, np.column_stack(terms) * weights[:, None])
        events, highs, lows, checksums = table.sum(sums).T
        divisors = np.maximum(events, 1)
        means = (highs // divisors) << 32 | lows // divisors
        is_single = (events > 0) & (checksums == events * _scramble(means, 0))
        found.append(means[is_single].view(np.float64))
        if not (left := int(events[~is_single].sum())):
            break
        words, weights = words[~is_single[places]], weights[~is_single[places]]
        if is_single.sum() * 2 < np.count_nonzero(events):
            buckets *= _GROWTH
        buckets = max(min(buckets, _BUCKETS_FOR_AN_EVENT * left), _FIRST_BUCKETS)
    return np.sort(np.concatenate(found))


def _scramble(words: Words, salt: int) -> Words:
    """The mixing function of SplitMix64."""
    mixed = words + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
    mixed = (mixed ^ mixed >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ mixed >> 31)
