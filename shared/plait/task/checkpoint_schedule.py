"""Decides at which steps the ranks checkpoint, by a vote between steps.

A vote at every step would double the rounds of a quick loop. So each vote also fixes the step of
the next, from the speed so far. Every rank computes that from the same votes, not from its clock.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from plait.collective import Group
from plait.errors import MismatchError

_PERIOD_SECONDS = 0.25
# On a slow link the period grows until votes take at most this share of the time.
_MAX_SHARE_OF_TIME = 0.02
# Steps may slow down at any time, and a request to stop must wait for the next vote.
_MAX_STEPS_APART = 100
# The gap between votes grows gradually, and faster if a vote takes longer than this.
_SLOW_VOTE_SECONDS = 0.03


class Vote(NamedTuple):
    step: int
    seconds_per_step: float
    seconds_per_vote: float
    seconds_unsaved: float
    is_stopping: bool


class Decision(NamedTuple):
    checkpoint: bool
    stop: bool
    steps_to_next: int


def decide(votes: Sequence[Vote], checkpoint_seconds: float, steps_since_last: int) -> Decision:
    stop = any(vote.is_stopping for vote in votes)
    is_due = max(vote.seconds_unsaved for vote in votes) >= checkpoint_seconds
    # The last rank to come waits for nobody, so the quickest vote shows what one costs.
    cost = min(vote.seconds_per_vote for vote in votes)
    period = min(max(_PERIOD_SECONDS, cost / _MAX_SHARE_OF_TIME), checkpoint_seconds)
    pace = max(1e-9, *(vote.seconds_per_step for vote in votes))
    growth = 8 if cost > _SLOW_VOTE_SECONDS else 4
    apart = int(min(period / pace, growth * steps_since_last, _MAX_STEPS_APART))
    return Decision(steps_since_last > 0 and (is_due or stop), stop, max(apart, 1))


class CheckpointSchedule:
    """One rank's side of the votes. The first is as the attempt starts, or one step later."""

    def __init__(self, group: Group, checkpoint_seconds: float, step: int) -> None:
        self._group, self._checkpoint_seconds = group, checkpoint_seconds
        self.next_vote = self._last_step = step
        self._voted_at = self._saved_at = time.monotonic()
        self._cost = float("inf")
        # The first vote is otherwise a barrier for tails and matrices, which secure mode has not.
        if group.is_secure:
            self.next_vote, self._cost = step + 1, group.channels.membership.shards[0].round_trip

    def vote(self, step: int, is_stopping: bool) -> Decision:
        began, steps = time.monotonic(), step - self._last_step
        pace = (began - self._voted_at) / max(steps, 1)
        own = Vote(step, pace, self._cost, began - self._saved_at, is_stopping)
        votes = [Vote(*vote) for vote in self._group.meet("the next of task.steps()", own)]
        if any(vote.step != step for vote in votes):
            raise MismatchError(f"the ranks are at different steps: {[v.step for v in votes]}")
        decision = decide(votes, self._checkpoint_seconds, steps)
        self._voted_at = time.monotonic()
        self._cost = min(self._cost, self._voted_at - began)
        self._last_step, self.next_vote = step, step + decision.steps_to_next
        return decision

    def note_saved(self) -> None:
        self._voted_at = self._saved_at = time.monotonic()
