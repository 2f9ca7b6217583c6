"""When the ranks checkpoint: they decide together, at meetings between steps.

A meeting at every step would double the rounds of a quick loop. So each meeting also fixes the step
of the next, from the pace so far. Every rank computes that from the same votes, not by its clock.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from plait.collective import Group
from plait.errors import MismatchError

_PERIOD_SECONDS = 0.25
# On a slow link the period grows until meetings take at most this share of the time.
_SHARE = 0.02
# The pace may drop without notice, and a request to stop must wait for the next meeting.
_MAX_STEPS_APART = 100


class Vote(NamedTuple):
    step: int
    seconds_a_step: float
    seconds_a_meeting: float
    seconds_unsaved: float
    is_stopping: bool


class Decision(NamedTuple):
    checkpoint: bool
    stop: bool
    steps_to_next: int


def decide(votes: Sequence[Vote], checkpoint_seconds: float, steps_since_last: int) -> Decision:
    stop = any(vote.is_stopping for vote in votes)
    is_due = max(vote.seconds_unsaved for vote in votes) >= checkpoint_seconds
    # The last rank to come waits for nobody, so the shortest meeting shows what one costs.
    cost = min(vote.seconds_a_meeting for vote in votes)
    period = min(max(_PERIOD_SECONDS, cost / _SHARE), checkpoint_seconds)
    pace = max(1e-9, *(vote.seconds_a_step for vote in votes))
    apart = int(min(period / pace, 4 * steps_since_last, _MAX_STEPS_APART))
    return Decision(steps_since_last > 0 and (is_due or stop), stop, max(apart, 1))


class Meetings:
    """One rank's calendar. The first meeting is at the step where the attempt starts."""

    def __init__(self, group: Group, checkpoint_seconds: float, step: int) -> None:
        self._group, self._checkpoint_seconds = group, checkpoint_seconds
        self.next_step = self._last_step = step
        self._met_at = self._saved_at = time.monotonic()
        self._cost = float("inf")

    def hold(self, step: int, is_stopping: bool) -> Decision:
        began, steps = time.monotonic(), step - self._last_step
        pace = (began - self._met_at) / max(steps, 1)
        own = Vote(step, pace, self._cost, began - self._saved_at, is_stopping)
        votes = [Vote(*vote) for vote in self._group.meet("the next of task.steps()", own)]
        if any(vote.step != step for vote in votes):
            raise MismatchError(f"the ranks are at different steps: {[v.step for v in votes]}")
        decision = decide(votes, self._checkpoint_seconds, steps)
        self._met_at = time.monotonic()
        self._cost = min(self._cost, self._met_at - began)
        self._last_step, self.next_step = step, step + decision.steps_to_next
        return decision

    def saved(self) -> None:
        self._met_at = self._saved_at = time.monotonic()
