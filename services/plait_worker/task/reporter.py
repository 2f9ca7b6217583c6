"""Tells the worker how the task is doing: its progress, its log and finally its outcome."""

import io
import logging
import math
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Mapping

from plait.api.schemas import SumsUsed
from plait.api.work import Logged, Outcome, Progress
from plait.collective import Group
from plait.readers import Source
from plait_worker.messages import TaskUpdate, Usage, to_line

_PERIOD_SECONDS = 0.1
# Ranks wait for each other all the time. That is reported only once a task has been idle this long.
_IDLE_SECONDS = 0.5
_MAX_LINES, _MAX_LINE_LENGTH, _MAX_METRICS = 10_000, 8000, 200


def clean(text: str) -> str:
    """Text that JSON and any database can hold, cut to a bounded length."""
    if len(text) > _MAX_LINE_LENGTH:
        text = f"{text[: _MAX_LINE_LENGTH // 2]} ... {text[-_MAX_LINE_LENGTH // 2 :]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


class Reporter:
    """A thread samples the progress, so `report` adds almost no time to a step."""

    def __init__(self, channel: socket.socket, step: int) -> None:
        self.group: Group | None = None
        self.source: Source | None = None
        self.sums: SumsUsed | None = None
        self.uploaded: Counter[str] = Counter()
        self.activity = 0
        self._usage_told = Usage()
        self._channel = channel
        self._step = step
        self._metrics: dict[str, float] = {}
        self._lines = 0
        self._lock = threading.RLock()
        self._last_activity, self._active_at = 0, time.monotonic()
        threading.Thread(target=self._sample, name="reporter", daemon=True).start()

    def report(self, step: int, metrics: Mapping[str, float]) -> None:
        self._step = step
        self._metrics.update(metrics)
        self.activity += 1

    def log(self, level: str, message: str) -> None:
        with self._lock:
            if self._lines > _MAX_LINES:
                return
            if self._lines == _MAX_LINES:
                level, message = "WARNING", f"the log ends here, at its limit of {_MAX_LINES} lines"
            logged = Logged(
                number=self._lines, time=time.time(), level=level[:32], message=clean(message)
            )
            self._lines += 1
            self.uploaded["logs"] += len(logged.message.encode())
            self._send(TaskUpdate(logged=logged))

    def finish(self, outcome: Outcome) -> None:
        self._send(TaskUpdate(progress=self._progress(), usage=self._usage(), outcome=outcome))

    def _sample(self) -> None:
        while True:
            time.sleep(_PERIOD_SECONDS)
            with self._lock:
                self._send(TaskUpdate(progress=self._progress(), usage=self._usage()))

    def _usage(self) -> Usage | None:
        """What the task has read and sent, if that has changed."""
        source, before = self.source, self._usage_told
        self._usage_told = Usage(
            files=[clean(name) for name in source.files_read] if source else [],
            columns=[clean(name) for name in source.columns_read] if source else [],
            sums=self.sums,
            revealed=[clean(what) for what in self.group.revealed] if self.group else [],
            bytes_to_redis=self.group.channels.bytes_sent if self.group else 0,
            bytes_to_coordinator=dict(self.uploaded),
        )
        return None if self._usage_told == before else self._usage_told

    def _progress(self) -> Progress:
        group, now = self.group, time.monotonic()
        bytes_sent = group.bytes_sent if group else 0
        if (activity := self.activity + bytes_sent) != self._last_activity:
            self._last_activity, self._active_at = activity, now
        is_idle = now - self._active_at >= _IDLE_SECONDS
        metrics = list(self._metrics.copy().items())[:_MAX_METRICS]
        return Progress(
            step=self._step,
            activity=activity,
            bytes_sent=bytes_sent,
            sums=self.sums,
            collective_seconds=group.channels.collective_seconds if group else 0.0,
            tail_lag=max(group.channels.tail_lags.copy().values(), default=0) if group else 0,
            metrics={clean(name): n if math.isfinite(n) else None for name, n in metrics},
            waiting_for=tuple(group.waiting_for) if group and is_idle else (),
        )

    def _send(self, update: TaskUpdate) -> None:
        try:
            with self._lock:
                self._channel.sendall(to_line(update))
        except OSError:
            os._exit(1)  # The worker has gone, and nobody else could stop this process.


class LogHandler(logging.Handler):
    """Sends log records to the job's log. A logged exception's text goes only if `is_open`."""

    def __init__(self, reporter: Reporter, is_open: bool) -> None:
        super().__init__()
        self._reporter, self._is_open = reporter, is_open

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = self.format(record) if self._is_open else record.getMessage()
        except Exception:
            self.handleError(record)
        else:
            self._reporter.log(record.levelname, message)


class PrintedLines(io.TextIOBase):
    """Stands in for `sys.stdout`, and sends each line to the job's log."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._partial_line = ""

    def write(self, text: str) -> int:
        *lines, self._partial_line = (self._partial_line[-_MAX_LINE_LENGTH:] + text).split("\n")
        for whole in lines:
            self._reporter.log("INFO", whole)
        return len(text)

    def fileno(self) -> int:
        return 1
