"""The two codecs, as compiled loops over flat arrays.

With threshold t, the *threshold* form is the int32 +-(index + 1) of each element that moves by +-t,
in rising order of index. The *bitmap* form has 2 bits an element, 16 to a uint32, lowest bits
first: 0 is nothing, 1 is +t, 2 is -t and 3 is -t/2.

The encoders add the update to the residual and subtract what they send, in one pass. The loops
do not check bounds; their callers do.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.compiled import compiled

Floats = NDArray[np.floating[Any]]

PER_WORD = 16
FAR = 16


def bitmap_words(size: int) -> int:
    return -(-size // PER_WORD)


@compiled
def tally(residual: Floats, update: Floats, t: Any, twice: Any, far: Any) -> tuple[int, ...]:
    """How many elements of `residual + update` reach each of three sizes, and are finite."""
    over = over_twice = over_far = finite = 0
    for i in range(len(residual)):
        size = abs(residual[i] + update[i])
        over += size >= t
        over_twice += size >= twice
        over_far += size >= far
        finite += size - size == 0
    return over, over_twice, over_far, finite


@compiled
def encode_threshold(residual: Floats, update: Floats, t: Any, words: NDArray[np.int32]) -> int:
    """Returns how many of `words` it filled."""
    count = 0
    for i in range(len(residual)):
        value = residual[i] + update[i]
        if abs(value) >= t and count < len(words):
            words[count] = i + 1 if value > 0 else -i - 1
            value -= t if value > 0 else -t
            count += 1
        residual[i] = value
    return count


@compiled
def encode_bitmap(
    residual: Floats, update: Floats, t: Any, half: Any, words: NDArray[np.uint32]
) -> None:
    moves = np.array([t - t, t, -t, -half])
    for w in range(len(words)):
        word, start = 0, w * PER_WORD
        for i in range(start, min(start + PER_WORD, len(residual))):
            value = residual[i] + update[i]
            code = (value >= t) + 3 * (value <= -half) - (value <= -t)
            residual[i] = value - moves[code]
            word |= code << 2 * (i - start)
        words[w] = word


@compiled
def add_threshold(words: NDArray[np.int32], t: float, target: Floats) -> None:
    for word in words:
        target[abs(word) - 1] += t if word > 0 else -t


@compiled
def add_bitmap(words: NDArray[np.uint32], t: float, target: Floats) -> None:
    moves = np.array([0.0, t, -t, -t / 2])
    for w in range(len(words)):
        word, i = np.int64(words[w]), w * PER_WORD
        while word:
            target[i] += moves[word & 3]
            word >>= 2
            i += 1
