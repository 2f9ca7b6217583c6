"""The commands that look at jobs, and the one that stops them."""

from datetime import datetime
from enum import StrEnum
from itertools import islice
from typing import TYPE_CHECKING, Annotated

from plait_cli.options import DEFAULT_URL, AsJson, Ca, JobId, Token, Url, connect, flag
from plait_cli.terminal import number, plain, show, show_json, table

if TYPE_CHECKING:
    from plait.api.schemas import Job


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    RECOVERING = "recovering"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


def jobs(
    only: Annotated[State | None, flag("--only", "List only the jobs in this state.")] = None,
    limit: Annotated[int, flag("--limit", "List at most this many.", metavar="N", min=1)] = 50,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
    ca: Ca = None,
) -> None:
    """List jobs, newest first."""
    with connect(url, token, ca) as client:
        found = list(islice(client.jobs(state=only.value if only else None), limit))
    if as_json:
        show_json([job.model_dump(mode="json") for job in found])
        return
    rows = [
        (job.id, job.algorithm, job.state, job.step, _local(job.created_at), job.name or "")
        for job in found
    ]
    show(table([("ID", "ALGORITHM", "STATE", "STEP", "SUBMITTED", "NAME"), *rows], "<<<>"))


def status(
    job_id: JobId,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
    ca: Ca = None,
) -> None:
    """Show a job's state, its tasks and what has happened to it."""
    with connect(url, token, ca) as client:
        handle = client.job(job_id)
        job = handle.status()
        if as_json:
            show_json(job.model_dump(mode="json"))
            return
        events = [(_local(event.time), event.message) for event in handle.events()]
    tasks = [
        (task.rank, task.site or "", task.path or "", task.state, task.step, task.worker or "")
        for task in job.tasks
    ]
    heading = ("RANK", "SITE", "PATH", "STATE", "STEP", "WORKER")
    show("\n\n".join([_summary(job), table([heading, *tasks], "><<<>"), table(events)]))


def logs(
    job_id: JobId,
    follow: Annotated[bool, flag("--follow", "Go on until the job ends.", "-f")] = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
    ca: Ca = None,
) -> None:
    """Print what a job's tasks have logged."""
    with connect(url, token, ca) as client:
        for line in client.job(job_id).logs(follow=follow):
            origin = plain(f"{_local(line.time)} {line.level:<7} {line.site}/{line.rank}")
            # Indented, a message's later lines cannot pass for another site's.
            message = line.message.replace("\n", "\n    ")
            show(f"{origin}: {message}")


def cancel(job_id: JobId, url: Url = DEFAULT_URL, token: Token = None, ca: Ca = None) -> None:
    """Stop a job, and print the state that it ends in."""
    with connect(url, token, ca) as client:
        show(client.job(job_id).cancel().state)


def _summary(job: "Job") -> str:
    from plait_cli.progress import headline, reasons

    rows = [
        ("job", job.id),
        ("name", job.name),
        ("algorithm", job.algorithm),
        ("state", headline(job)),
        ("step", job.step),
        ("checkpoint", job.checkpoint_step),
        ("resumed from", job.resumed_from),
        ("error", job.error),
        *(("waiting", reason) for reason in reasons(job)),
        *(("warning", warning) for warning in job.warnings),
        *(("metric", f"{name} = {number(value)}") for name, value in job.metrics.items()),
    ]
    return table(row for row in rows if row[1] is not None)


def _local(time: datetime) -> str:
    return time.astimezone().strftime("%Y-%m-%d %H:%M:%S")
