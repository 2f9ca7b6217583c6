"""A worker's calls to the coordinator. The worker only ever dials out."""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from plait.api.connection import Connection
from plait.api.errors import ApiError, UnreachableError
from plait.api.work import Assignments, Heartbeat, Lease, Registration
from plait.errors import PlaitError
from plait_worker.settings import Settings
from plait_worker.slots import Slots

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

_PROGRESS_SECONDS = 0.2
_LONGEST_POLL = 20.0


class Link:
    """Calls are repeated for as long as the coordinator is away. Meanwhile the tasks go on."""

    def __init__(self, settings: Settings, slots: Slots, registration: Registration) -> None:
        self.id = f"{settings.site[:64]}-{secrets.token_hex(4)}"
        self._route = f"/v1/workers/{self.id}"
        self._connection = Connection(settings.url, settings.token, settings.ca, patience=1.0)
        self._slots = slots
        self._registration = registration
        self._lease = 0.0
        self._is_away = self._has_left = False

    def register(self) -> None:
        self._persist(lambda: self._renew("PUT", self._route, self._registration))

    def keep_lease(self) -> NoReturn:
        """Send heartbeats: a few in each lease, more while tasks run, and at once if one ends."""
        while True:
            self._slots.news.clear()
            is_busy = self._persist(self._beat)
            self._slots.news.wait(min(self._lease / 5, _PROGRESS_SECONDS if is_busy else 5.0))

    def take_assignments(self) -> NoReturn:
        tag = ""

        def poll() -> bytes:
            query = {"tag": tag, "wait": min(self._lease, _LONGEST_POLL)}
            return self._connection.call("GET", f"{self._route}/assignments", query=query)

        while True:
            assignments = Assignments.model_validate_json(self._persist(poll))
            self._slots.reconcile(assignments.items, self._lease)
            if assignments.tag != tag:
                tag = assignments.tag
                self._slots.news.set()

    def leave(self) -> None:
        """Say goodbye if the coordinator is there. If not, the lease says it."""
        self._has_left = True
        self._connection.timeout = 2.0
        with suppress(PlaitError):
            self._connection.call("DELETE", self._route, patience=0)

    def _beat(self) -> bool:
        beat = Heartbeat(draining=self._slots.draining, tasks=self._slots.reports())
        self._renew("POST", f"{self._route}/heartbeat", beat)
        self._slots.confirm(beat.tasks)
        return bool(beat.tasks)

    def _renew(self, method: str, route: str, body: Registration | Heartbeat) -> None:
        self._lease = Lease.model_validate_json(self._connection.call(method, route, body)).seconds
        # A connection that has gone silent must be given up while the lease can still be saved.
        self._connection.timeout = max(self._lease / 3, 2.0)

    def _persist(self, call: Callable[[], Answer]) -> Answer:
        is_known = True
        while True:
            try:
                if not is_known and not self._has_left:
                    self._renew("PUT", self._route, self._registration)
                answer = call()
            except (UnreachableError, ApiError) as error:
                status = error.status if isinstance(error, ApiError) else 503
                if status == 404 and self._lease:
                    is_known = False  # The coordinator has given this worker up, or is a new one.
                elif status < 500:
                    raise
                elif not self._is_away:
                    self._is_away = True
                    log.warning("%s; trying until it answers", error)
                time.sleep(0.1)
                continue
            if self._is_away:
                self._is_away = False
                log.info("the coordinator answers again")
            return answer
