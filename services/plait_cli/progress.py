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
    return _redraw(updates) if sys.stderr.isatty() else _print_changes(updates)


def headline(job: Job) -> str:
    attempt = f" (attempt {job.attempt})" if job.attempt > 1 else ""
    return f"{job.state}{attempt}"


def reasons(job: Job) -> list[str]:
    """Why the job waits. Ranks of one site often share a reason."""
    return list(dict.fromkeys(awaited.reason for awaited in job.waiting_for))


def _print_changes(updates: Iterable[Job]) -> Job:
    printed = None
    for job in updates:
        # In a running job the reasons change with every step, which would flood the output.
        why = [] if job.state == "running" else reasons(job)
        line = "; ".join([headline(job), *why])
        if line != printed and not job.ended:
            say(plain(line))
            printed = line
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
