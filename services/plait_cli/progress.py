"""Shows a job's progress on stderr until it ends.

A terminal gets one line that is redrawn. A file or a pipe gets a line for each change of state.
"""

import sys
import time
from collections.abc import Iterable

from plait.api.schemas import Job
from plait_cli.terminal import number, plain, say


def watch(updates: Iterable[Job]) -> Job:
    """Follow `updates`, and return the last."""
    return _redraw(updates) if sys.stderr.isatty() else _narrate(updates)


def headline(job: Job) -> str:
    attempt = f" (attempt {job.attempt})" if job.attempt > 1 else ""
    return f"{job.state}{attempt}"


def reasons(job: Job) -> list[str]:
    """Why the job waits. Ranks of one site often share a reason."""
    return list(dict.fromkeys(awaited.reason for awaited in job.waiting_for))


def _narrate(updates: Iterable[Job]) -> Job:
    told = None
    for job in updates:
        # Who is awaited in a running job changes with every step.
        why = [] if job.state == "running" else reasons(job)
        line = "; ".join([headline(job), *why])
        if line != told and not job.ended:
            say(plain(line))
            told = line
    return job


def _redraw(updates: Iterable[Job]) -> Job:
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots")
    started = time.monotonic()
    details = ""

    def frame() -> Spinner:
        spinner.update(text=Text(f"{time.monotonic() - started:.0f} s  {details}"))
        return spinner

    with Live(get_renderable=frame, console=Console(stderr=True), transient=True):
        for job in updates:
            step = [f"step {job.step}"] if job.step else []
            metrics = [f"{name} {number(value)}" for name, value in job.metrics.items()]
            details = plain("  ".join([headline(job), *step, *metrics, *reasons(job)]))
    return job
