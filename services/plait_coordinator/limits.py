"""Each token's limits on requests and on queued jobs. Past either, the answer is 429."""

import math
import time
from collections.abc import Hashable

from fastapi import HTTPException

from plait_coordinator.dispatcher import Dispatcher

# A caller that has been quiet may make this many seconds' worth of requests at once.
_BURST_SECONDS = 10
_QUEUE_RETRY_SECONDS = 5


def _too_many(detail: str, seconds: float) -> HTTPException:
    return HTTPException(429, detail, {"Retry-After": str(math.ceil(seconds))})


class RequestLimiter:
    """A token bucket for each key. It is kept as the time at which it will be full again."""

    def __init__(self) -> None:
        self._full_at: dict[Hashable, float] = {}
        self._swept_at = 0.0

    def count(self, key: Hashable, per_second: int, now: float | None = None) -> None:
        """Count a request, or raise. A refused request is not counted."""
        now = time.monotonic() if now is None else now
        if now - self._swept_at > _BURST_SECONDS:
            self._full_at = {known: at for known, at in self._full_at.items() if at > now}
            self._swept_at = now
        full_at = max(self._full_at.get(key, now), now) + 1 / per_second
        if (excess := full_at - now - _BURST_SECONDS) > 1e-6:
            detail = (
                f"this token is over its limit of {per_second:,} request(s) a second; "
                "slow down, or ask the admin to raise --max-requests"
            )
            raise _too_many(detail, excess)
        self._full_at[key] = full_at


def check_queue(dispatcher: Dispatcher, token: str, limit: int) -> None:
    """Refuse another job from a token that has `limit` jobs that wait to run."""
    if len(dispatcher.live) - len(dispatcher.running) < limit:
        return
    waiting = (job for id, job in dispatcher.live.items() if id not in dispatcher.running)
    if sum(job.submission.submitted_by == token for job in waiting) >= limit:
        detail = (
            f"this token is at its limit of {limit:,} queued job(s); wait for some to start, "
            "cancel some, or ask the admin to raise --max-queued-jobs"
        )
        raise _too_many(detail, _QUEUE_RETRY_SECONDS)
