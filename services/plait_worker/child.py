"""A task as its worker sees it: a process that sends news until it has an outcome."""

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
from plait_worker.launcher import Launcher
from plait_worker.messages import News, Order, Usage, line

# A task that holds the GIL sends no news, and then its last word on whom it awaits is out of date.
_FRESH_SECONDS = 1.0
_LINES_IN_A_REPORT = 500


class Child:
    """Starts the task. `on_end` is called from another thread, and sets `outcome`."""

    def __init__(
        self, launcher: Launcher, order: Order, on_end: Callable[["Child", Outcome], None]
    ) -> None:
        self.id = order.assignment.task
        self.assignment = order.assignment
        self.usage = Usage()
        self.outcome: Outcome | None = None
        self._launcher = launcher
        self._on_end = on_end
        self._first_step = order.assignment.checkpoint_step or 0
        self._progress = Progress(step=self._first_step)
        self._heard_at = 0.0
        self._logs: deque[Logged] = deque()
        self._verdict: Outcome | None = None
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._number = launcher.start(theirs)
        threading.Thread(target=self._listen, args=(order,), name="child", daemon=True).start()

    def kill(self, verdict: Outcome) -> None:
        """End the process now. `verdict` is its outcome, unless it has just found its own."""
        self._verdict = self._verdict or verdict
        self._launcher.signal(self._number, signal.SIGKILL)

    def hand_over(self) -> None:
        """Ask for a checkpoint and an end. A task that has done no step has nothing to save."""
        if self._progress.step > self._first_step:
            self._launcher.signal(self._number, signal.SIGTERM)
        else:
            self.kill(Outcome(ending="handed_over"))

    def abandon(self) -> None:
        """Hang up on a task whose fork server has died. The task ends when it notices."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def report(self, room: int) -> TaskReport:
        """What the coordinator has not confirmed, with about `room` characters of the log at most.

        The outcome comes with the last log line.
        """
        outcome, progress = self.outcome, self._progress
        logs = list(self._logs.copy())
        ends = accumulate(len(logged.message) for logged in logs[:_LINES_IN_A_REPORT])
        count = max(1, sum(end <= room for end in ends))
        if time.monotonic() - self._heard_at > _FRESH_SECONDS:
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

    def _listen(self, order: Order) -> None:
        outcome = Outcome(ending="interrupted", message="its worker's fork server died")
        with self._channel, self._channel.makefile("rb") as stream:
            with suppress(OSError):
                self._channel.sendall(line(order))
            with suppress(OSError):
                outcome = next(filter(None, map(self._take, stream)), outcome)
        self._on_end(self, outcome)

    def _take(self, text: bytes) -> Outcome | None:
        try:
            news = News.model_validate_json(text)
        except ValidationError:
            return None  # The task died in the middle of this line.
        if news.progress is not None:
            self._progress, self._heard_at = news.progress, time.monotonic()
        if news.usage is not None:
            self.usage = news.usage
        if news.logged is not None:
            self._logs.append(news.logged)
        if news.exit_code is not None:
            return self._verdict or Outcome(ending="crashed", message=_explain(news.exit_code))
        return news.outcome


def _explain(exit_code: int) -> str:
    if exit_code >= 0:
        return f"its process exited with status {exit_code}"
    names = {known.value: known.name for known in signal.Signals}
    hint = ", perhaps for want of memory" * (exit_code == -signal.SIGKILL)
    return f"its process was killed by {names.get(-exit_code, f'signal {-exit_code}')}{hint}"
