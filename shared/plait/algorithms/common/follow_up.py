"""For how long each row was followed, and whether that ended in an event."""

from dataclasses import dataclass

import numpy as np

from plait import Task
from plait.algorithms.common.reporting import refuse_rows
from plait.arrays import Floats, Mask
from plait.federation import DesignMatrix

_DIGITS, _FEWEST_DECIMALS = 10, 3


@dataclass(frozen=True)
class FollowUp:
    """A row is at risk after `start`, or from the outset, up to and including `stop`."""

    start: Floats | None
    stop: Floats
    is_event: Mask
    weights: Floats


def has_fractions(weights: Floats) -> bool:
    """As in R, whole weights count repeated rows, and others are taken for sampling weights."""
    return bool(np.any(weights != np.floor(weights)))


def read_follow_up(task: Task, design: DesignMatrix, names: list[str]) -> FollowUp:
    """From the matrix's `extras`, which are called `names`: perhaps a start, a stop, an event."""
    *times, event = design.extras
    for name, values in zip(names, times, strict=False):
        problem = f"the time {name!r} is negative; correct it, or add `where: {name} >= 0`"
        refuse_rows(task, design, values < 0, problem)
    # The hint is the same for any data, so it gives no cell away.
    problem = (
        f"the event {names[-1]!r} must be 1 for an event and 0 for a censored row; "
        f"for other codes write a condition, such as {names[-1]} == 2"
    )
    refuse_rows(task, design, (event != 0) & (event != 1), problem)
    start, stop = rounded(times[0]) if len(times) > 1 else None, rounded(times[-1])
    if start is not None:
        problem = (
            f"the stop {names[1]!r} is not after the start {names[0]!r}; "
            f"correct it, or add `where: {names[1]} > {names[0]}`"
        )
        refuse_rows(task, design, stop <= start, problem)
    weights = np.ones(len(stop)) if design.weights is None else design.weights
    return FollowUp(start, stop, event == 1, weights)


def rounded(times: Floats) -> Floats:
    """Times to ten digits, so that those which differ by rounding error alone are tied."""
    with np.errstate(all="ignore"):
        scale = 10 ** np.clip(_DIGITS - 1 - np.floor(np.log10(times)), _FEWEST_DECIMALS, 300)
        return np.where(times < 1e12, np.rint(times * scale) / scale, times) + 0.0
