"""A worker's calls to the coordinator. The worker never listens for connections."""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from plait.api.connection import Connection
from plait.api.errors import ApiError, UnreachableError
from plait.api.schemas import RedisStatus, Route, Status
from plait.api.work import Assignments, Heartbeat, Lease, Registration
from plait.errors import PlaitError
from plait_worker.reviews import Reviews
from plait_worker.settings import WorkerSettings
from plait_worker.slots import Slots

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

_PROGRESS_SECONDS = 0.2
_LONGEST_POLL = 20.0


class CoordinatorClient:
    """Retries each call while the coordinator is down. Meanwhile the tasks keep running."""

    def __init__(
        self, settings: WorkerSettings, slots: Slots, reviews: Reviews, registration: Registration
    ) -> None:
        self.id = f"{settings.site[:64]}-{secrets.token_hex(4)}"
        self._route = f"/v1/workers/{self.id}"
        self._connection = Connection(settings.url, settings.token, settings.ca, patience=1.0)
        self._slots, self._reviews = slots, reviews
        self._registration = registration
        self._lease = 0.0
        self._is_unreachable = self._has_left = False

    def redis_status(self) -> RedisStatus:
        answer = self._until_answered(lambda: self._connection.call("GET", "/v1/status"))
        status = Status.model_validate_json(answer)
        if status.redis is None:
            raise ApiError(f"a token with the role {status.role!r} may not run a worker", 403)
        return status.redis

    def register(self, route: Route) -> None:
        """Register, or register again, with this route to Redis."""
        self._registration = self._registration.model_copy(update={"route": route})
        if not (self._has_left or self._slots.draining):
            self._until_answered(lambda: self._renew("PUT", self._route, self._registration))

    def send_heartbeats(self) -> NoReturn:
        """Send five in each lease, more while tasks run, and one as soon as a task ends."""
        while True:
            self._slots.report_now.clear()
            is_busy = self._until_answered(self._send_heartbeat)
            self._slots.report_now.wait(min(self._lease / 5, _PROGRESS_SECONDS if is_busy else 5.0))

    def poll_assignments(self) -> NoReturn:
        tag = ""

        def poll() -> bytes:
            query = {"tag": tag, "wait": min(self._lease, _LONGEST_POLL)}
            return self._connection.call("GET", f"{self._route}/assignments", query=query)

        while True:
            assignments = Assignments.model_validate_json(self._until_answered(poll))
            self._slots.reconcile(assignments.items, self._lease)
            if assignments.tag != tag:
                tag = assignments.tag
                if self._registration.needs_approval:
                    self._reviews.update(assignments.reviews)
                self._slots.report_now.set()

    def leave(self) -> None:
        """Deregister. If the coordinator cannot be reached, the lease simply expires."""
        self._has_left = True
        self._connection.timeout = 2.0
        with suppress(PlaitError):
            self._connection.call("DELETE", self._route, patience=0)

    def _send_heartbeat(self) -> bool:
        beat = Heartbeat(
            draining=self._slots.draining,
            tasks=self._slots.reports(),
            verdicts=self._reviews.verdicts,
        )
        self._renew("POST", f"{self._route}/heartbeat", beat)
        self._slots.confirm(beat.tasks)
        return bool(beat.tasks)

    def _renew(self, method: str, route: str, body: Registration | Heartbeat) -> None:
        self._lease = Lease.model_validate_json(self._connection.call(method, route, body)).seconds
        # Give up on a silent connection early enough to retry before the lease expires.
        self._connection.timeout = max(self._lease / 3, 2.0)

    def _until_answered(self, call: Callable[[], Answer]) -> Answer:
        is_registered = True
        while True:
            try:
                if not is_registered and not self._has_left:
                    self._renew("PUT", self._route, self._registration)
                answer = call()
            except (UnreachableError, ApiError) as error:
                status = error.status if isinstance(error, ApiError) else 503
                if status == 404 and self._lease:
                    is_registered = False  # The coordinator no longer knows this worker.
                elif status < 500 and status != 429:
                    raise
                elif not self._is_unreachable:
                    self._is_unreachable = True
                    log.warning("%s; trying until it answers", error)
                time.sleep(0.1)
                continue
            if self._is_unreachable:
                self._is_unreachable = False
                log.info("the coordinator answers again")
            return answer
