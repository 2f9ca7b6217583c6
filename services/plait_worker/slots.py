"""The tasks that a worker runs, kept equal to the coordinator's list of assignments."""

import logging
import socket
import threading
from pathlib import Path

from plait.api.schemas import AlgorithmInfo
from plait.api.work import Assignment, Outcome, TaskId, TaskReport
from plait.policy import Policy
from plait_worker.audit import AuditLog
from plait_worker.launcher import ForkServerClient
from plait_worker.messages import TaskSetup
from plait_worker.routing import Router
from plait_worker.running_task import RunningTask
from plait_worker.settings import WorkerSettings
from plait_worker.site_database import default_state_folder

log = logging.getLogger(__name__)

# A heartbeat must pass nginx's default limit of 1 MiB, and JSON may spend 6 bytes on a character.
_LOG_CHARACTERS_PER_HEARTBEAT = 100_000


class Slots:
    """Thread-safe. `report_now` is set when the next heartbeat should not wait."""

    def __init__(
        self, settings: WorkerSettings, policy: Policy, fork_server: socket.socket | None
    ) -> None:
        self.report_now = threading.Event()
        self.draining = False
        self.router = Router(settings)
        self._settings, self._policy = settings, policy
        self._audit = AuditLog(settings.site, settings.audit_log)
        self._fork_server = ForkServerClient(fork_server)
        self._tasks: dict[TaskId, RunningTask] = {}
        self._assigned: set[TaskId] = set()
        self._changed = threading.Condition()
        self._closed = False

    def algorithms(self) -> list[AlgorithmInfo]:
        return self._fork_server.algorithms()

    def reconcile(self, assignments: list[Assignment], lease: float) -> None:
        """Kill the tasks that are not listed, and start those that are newly listed."""
        with self._changed:
            listed = {assignment.task for assignment in assignments}
            for task, running in self._tasks.items():
                if task not in listed:
                    running.kill(Outcome(ending="stopped"))
            for assignment in assignments:
                if assignment.task not in self._assigned and not self._closed:
                    self._start(assignment, lease)
            self._assigned = listed

    def reports(self) -> list[TaskReport]:
        with self._changed:
            share = _LOG_CHARACTERS_PER_HEARTBEAT // max(1, len(self._tasks))
            return [running.report(share) for running in self._tasks.values()]

    def confirm(self, reports: list[TaskReport]) -> None:
        """Forget the log lines and ended tasks that the coordinator has now received."""
        with self._changed:
            for report in reports:
                self._tasks[report.task].confirm(report)
                if report.outcome is not None:
                    del self._tasks[report.task]
            if any(running.outcome for running in self._tasks.values()):
                self.report_now.set()
            self._changed.notify_all()

    def drain(self, grace: float) -> None:
        """Have every task checkpoint and exit, and wait up to `grace` seconds for that."""
        with self._changed:
            self.draining = True
            self.report_now.set()
            for running in self._tasks.values():
                running.hand_over()
            self._changed.wait_for(lambda: all(c.outcome for c in self._tasks.values()), grace)
            self._changed.wait_for(lambda: not self._tasks, min(grace, 1.0))

    def supervise_fork_server(self) -> None:
        """Start a new fork server whenever it dies, until `close`."""
        while True:
            ending = self._fork_server.wait()
            with self._changed:
                if self._closed:
                    return
                log.warning("%s; starting another", ending)
                for running in self._tasks.values():
                    running.disconnect()
                self._fork_server.close()
                self._fork_server = ForkServerClient()
            self._fork_server.algorithms()

    def close(self) -> None:
        with self._changed:
            self._closed = True
        self._fork_server.close()
        self.router.close()

    def _start(self, assignment: Assignment, lease: float) -> None:
        settings = self._settings
        redis_url = self.router.url_for(assignment.redis_url)
        setup = TaskSetup(
            assignment=assignment.model_copy(update={"redis_url": redis_url}),
            site=settings.site,
            data=Path(settings.data).resolve(),
            policy=self._policy,
            url=settings.url,
            token=settings.token,
            ca=str(settings.ca) if settings.ca else None,
            lease=lease,
            key=Path(settings.key).absolute() if settings.key else None,
            state=Path(settings.state or default_state_folder()).absolute(),
            sources=Path(settings.sources).absolute() if settings.sources else None,
        )
        task = assignment.task
        log.info("job %s, attempt %d, rank %d: started", *task, extra=task._asdict())
        self._audit.started(assignment)
        running = self._tasks[task] = RunningTask(self._fork_server, setup, self._on_end)
        if self.draining:
            running.hand_over()

    def _on_end(self, running: RunningTask, outcome: Outcome) -> None:
        self._audit.ended(running.assignment, outcome, running.usage)
        if outcome.ending == "interrupted" and outcome.peer is None:
            self.router.in_doubt.set()
        running.outcome = outcome
        ending = f"{outcome.ending.replace('_', ' ')}: {outcome.message}"
        message = "job %s, attempt %d, rank %d: %s"
        log.info(message, *running.id, ending.removesuffix(": "), extra=running.id._asdict())
        with self._changed:
            self._changed.notify_all()
        self.report_now.set()
