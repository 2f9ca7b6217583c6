"""What a curve may show where no single person's time may leave.

`fewest` is the policy's `min_level_count`. Between any two figures that are shown lie no people,
or at least that many. Nothing here communicates.
"""

from collections.abc import Iterator

import numpy as np

from plait.arrays import Floats, Mask

# An interval is one, two or three cells of a round grid. Cell 0 is that of the time itself.
_SPANS = ((0, 1), (-1, 1), (0, 2), (-1, 2))


def shown_steps(so_far: Floats, fewest: int) -> Mask:
    """At which of some times a figure is shown, given how many people have changed it by each.

    The people of a withheld step count towards the next. A step without any is withheld too if the
    next one is, or else a fine grid would show just when that one begins.
    """
    is_shown, last = np.zeros(len(so_far), bool), 0.0
    following = np.append(so_far, np.inf)[so_far.searchsorted(so_far, "right")]
    for at, count in enumerate(so_far):
        if count - last >= fewest or (count == last and following[at] - last >= fewest):
            is_shown[at], last = True, count
    return is_shown


def bounds_of(time: float, times: Floats, people: Floats, fewest: int) -> tuple[float, float]:
    """A narrow, round interval about one of the event `times` that holds enough events.

    It is the time itself if enough `people` share it, and NaN if there are too few in all.
    """
    so_far = np.append(0, np.cumsum(people))
    if people[times.searchsorted(time)] >= fewest:
        return time, time
    if so_far[-1] < fewest:
        return np.nan, np.nan
    intervals = (
        multiples(width, np.maximum(np.floor(time / width) + np.array(span), 0))
        for width in round_numbers((time or times[-1]) * 1e-9)
        for span in _SPANS
    )
    return next(
        (float(low), float(high))
        for low, high in intervals
        if low <= time < high and np.diff(so_far[times.searchsorted([low, high])]) >= fewest
    )


def round_numbers(least: float) -> Iterator[float]:
    """The numbers from `least` upwards that are 1, 2 or 5 times a power of ten."""
    for power in range(int(np.floor(np.log10(least))), 308):
        numbers = (float(f"{digit}e{power}") for digit in (1, 2, 5))
        yield from (number for number in numbers if number >= least)


def multiples(width: float, factors: Floats) -> Floats:
    """Multiples of a round number, as they would be written: 0.3, and not 0.30000000000000004."""
    return np.array([float(f"{width * factor:.12g}") for factor in factors])
