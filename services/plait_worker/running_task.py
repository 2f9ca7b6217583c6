"""The worker's handle on one task's process. It collects progress, log lines and the outcome."""

import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate

from pydantic import ValidationError

from plait.api.work import Logged, Outcome, Progress, TaskReport
from plait.spec.part import Part
from plait_worker.launcher import ForkServerClient
from plait_worker.messages import TaskSetup, TaskUpdate, Usage, to_line

# A task that holds the GIL sends no updates, so its last `waiting_for` may be out of date.
_STALE_AFTER_SECONDS = 1.0
_MAX_LINES_PER_REPORT = 500


class RunningTask:
    """Starts the task. When it ends, another thread calls `on_end`, which must set `outcome`."""

    def __init__(
        self,
        fork_server: ForkServerClient,
        setup: TaskSetup,
        on_end: Callable[["RunningTask", Outcome], None],
    ) -> None:
        self.id = setup.assignment.task
        self.assignment = setup.assignment
        self.usage = Usage()
        self.outcome: Outcome | None = None
        self._fork_server = fork_server
        self._on_end = on_end
        self._first_step = setup.assignment.checkpoint_step or 0
        self._progress = Progress(step=self._first_step)
        self._progress_at = 0.0
        self._logs: deque[Logged] = deque()
        self._outcome_if_killed: Outcome | None = None
        self._channel, task_end = socket.socketpair()
        with task_end:
            self._number = fork_server.start(task_end)
        threading.Thread(target=self._listen, args=(setup,), name="task", daemon=True).start()

    def kill(self, outcome: Outcome) -> None:
        """End the process now, with `outcome` unless the task has just reported its own."""
        self._outcome_if_killed = self._outcome_if_killed or outcome
        self._fork_server.signal(self._number, signal.SIGKILL)

    def hand_over(self) -> None:
        """Ask the task to checkpoint and exit. One that has done no step is simply killed."""
        if self._progress.step > self._first_step:
            self._fork_server.signal(self._number, signal.SIGTERM)
        else:
            self.kill(Outcome(ending="handed_over"))

    def disconnect(self) -> None:
        """Close the socket of a task whose fork server has died, which makes the task exit."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def report(self, max_characters: int) -> TaskReport:
        """The task's progress, and its oldest log lines that the coordinator has not confirmed.

        The outcome is held back until the last log line fits in the report.
        """
        outcome, progress = self.outcome, self._progress
        logs = list(self._logs.copy())
        ends = accumulate(len(logged.message) for logged in logs[:_MAX_LINES_PER_REPORT])
        count = max(1, sum(end <= max_characters for end in ends))
        if time.monotonic() - self._progress_at > _STALE_AFTER_SECONDS:
            progress = progress.model_copy(update={"waiting_for": ()})
        return TaskReport(
            task=self.id,
            progress=progress,
            logs=logs[:count],
            outcome=outcome if len(logs) <= count else None,
        )

    def confirm(self, report: TaskReport) -> None:
        for _ in report.logs:
            self._logs.popleft()

    def _listen(self, setup: TaskSetup) -> None:
        outcome = Outcome(ending="interrupted", message="its worker's fork server died")
        with self._channel, self._channel.makefile("rb") as stream:
            with suppress(OSError):
                self._channel.sendall(to_line(setup))
            with suppress(OSError):
                outcome = next(filter(None, map(self._apply, stream)), outcome)
        self._on_end(self, outcome)

    def _apply(self, text: bytes) -> Outcome | None:
        try:
            update = TaskUpdate.model_validate_json(text)
        except ValidationError:
            return None  # The task died in the middle of this line.
        if update.progress is not None:
            self._progress, self._progress_at = update.progress, time.monotonic()
        if update.usage is not None:
            self.usage = update.usage
        if update.logged is not None:
            self._logs.append(update.logged)
        if update.exit_code is not None:
            return self._outcome_if_killed or Outcome(
                ending="crashed", message=_describe_exit(update.exit_code, self.assignment.part)
            )
        return update.outcome


def _describe_exit(exit_code: int, part: Part | None) -> str:
    if exit_code >= 0:
        return f"its process exited with status {exit_code}"
    names = {known.value: known.name for known in signal.Signals}
    hint = ""
    if -exit_code in (signal.SIGKILL, signal.SIGABRT):  # Polars aborts when it cannot allocate.
        data = f" for {part.location!r}" if part else ""
        hint = f", perhaps for lack of memory{data} (if so, give the worker more, or split it)"
    return f"its process was killed by {names.get(-exit_code, f'signal {-exit_code}')}{hint}"
