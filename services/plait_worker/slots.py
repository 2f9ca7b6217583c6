"""The tasks that a worker runs, kept in step with the list that the coordinator gives."""

import logging
import socket
import threading
from pathlib import Path

from plait.api.schemas import AlgorithmInfo
from plait.api.work import Assignment, Outcome, TaskId, TaskReport
from plait.policy import Policy
from plait.transport import urls
from plait_worker.audit import AuditLog
from plait_worker.child import Child
from plait_worker.launcher import Launcher
from plait_worker.messages import Order
from plait_worker.settings import Settings

log = logging.getLogger(__name__)

# A heartbeat must pass nginx's default limit of 1 MiB, and JSON may spend 6 bytes on a character.
_LOG_CHARACTERS_PER_HEARTBEAT = 100_000


class Slots:
    """Safe from any thread. `news` is set when there is something to report at once."""

    def __init__(
        self, settings: Settings, policy: Policy, fork_server: socket.socket | None
    ) -> None:
        self.news = threading.Event()
        self.draining = False
        self._settings, self._policy = settings, policy
        self._audit = AuditLog(settings.site, settings.audit_log)
        self._launcher = Launcher(fork_server)
        self._children: dict[TaskId, Child] = {}
        self._assigned: set[TaskId] = set()
        self._changed = threading.Condition()
        self._closed = False

    def catalogue(self) -> list[AlgorithmInfo]:
        return self._launcher.catalogue()

    def reconcile(self, assignments: list[Assignment], lease: float) -> None:
        """Kill the tasks that are not listed, and start those that are newly listed."""
        with self._changed:
            listed = {assignment.task for assignment in assignments}
            for task, child in self._children.items():
                if task not in listed:
                    child.kill(Outcome(ending="stopped"))
            for assignment in assignments:
                if assignment.task not in self._assigned and not self._closed:
                    self._start(assignment, lease)
            self._assigned = listed

    def reports(self) -> list[TaskReport]:
        with self._changed:
            room = _LOG_CHARACTERS_PER_HEARTBEAT // max(1, len(self._children))
            return [child.report(room) for child in self._children.values()]

    def confirm(self, reports: list[TaskReport]) -> None:
        """The coordinator has these reports, so ended tasks can be forgotten."""
        with self._changed:
            for report in reports:
                self._children[report.task].confirm(report)
                if report.outcome is not None:
                    del self._children[report.task]
            if any(child.outcome for child in self._children.values()):
                self.news.set()
            self._changed.notify_all()

    def drain(self, grace: float) -> None:
        """Have every task hand over, and wait until the coordinator knows or `grace` has passed."""
        with self._changed:
            self.draining = True
            self.news.set()
            for child in self._children.values():
                child.hand_over()
            self._changed.wait_for(lambda: all(c.outcome for c in self._children.values()), grace)
            self._changed.wait_for(lambda: not self._children, min(grace, 1.0))

    def keep_fork_server(self) -> None:
        """Start a new fork server whenever it dies, until `close`."""
        while True:
            ending = self._launcher.wait()
            with self._changed:
                if self._closed:
                    return
                log.warning("%s; starting another", ending)
                for child in self._children.values():
                    child.abandon()
                self._launcher.close()
                self._launcher = Launcher()
            self._launcher.catalogue()

    def close(self) -> None:
        with self._changed:
            self._closed = True
        self._launcher.close()

    def _start(self, assignment: Assignment, lease: float) -> None:
        settings = self._settings
        redis_url = assignment.redis_url
        if settings.redis_url:
            redis_url = urls.redirect(redis_url, settings.redis_url)
        redis_url = urls.trusting(redis_url, settings.ca)
        order = Order(
            assignment=assignment.model_copy(update={"redis_url": redis_url}),
            site=settings.site,
            data=Path(settings.data).resolve(),
            policy=self._policy,
            url=settings.url,
            token=settings.token,
            ca=str(settings.ca) if settings.ca else None,
            lease=lease,
        )
        task = assignment.task
        log.info("job %s, attempt %d, rank %d: started", *task, extra=task._asdict())
        self._audit.started(assignment)
        child = self._children[task] = Child(self._launcher, order, self._note_end)
        if self.draining:
            child.hand_over()

    def _note_end(self, child: Child, outcome: Outcome) -> None:
        self._audit.ended(child.assignment, outcome, child.usage)
        child.outcome = outcome
        ending = f"{outcome.ending.replace('_', ' ')}: {outcome.message}"
        message = "job %s, attempt %d, rank %d: %s"
        log.info(message, *child.id, ending.removesuffix(": "), extra=child.id._asdict())
        with self._changed:
            self._changed.notify_all()
        self.news.set()
