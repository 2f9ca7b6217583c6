"""The commands that look at jobs, and the one that stops them."""

from datetime import datetime
from enum import StrEnum
from itertools import islice
from typing import TYPE_CHECKING, Annotated

from plait_cli.options import AsJson, JobId, flag, with_client
from plait_cli.terminal import number, plain, show, show_json, table

if TYPE_CHECKING:
    from plait.api.client import Client
    from plait.api.schemas import Job


StateChoice = StrEnum("StateChoice", "queued running recovering succeeded failed cancelled")
Only = Annotated[StateChoice | None, flag("--only", "List only the jobs in this state.")]


@with_client
def jobs(
    client: "Client",
    only: Only = None,
    limit: Annotated[int, flag("--limit", "List at most this many.", metavar="N", min=1)] = 50,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    found = list(islice(client.jobs(state=only.value if only else None), limit))  # type: ignore[arg-type]
    if as_json:
        return show_json(found)
    rows = [(j.id, j.algorithm, j.state, j.step, _local(j.created_at), j.name or "") for j in found]
    return show(table([("ID", "ALGORITHM", "STATE", "STEP", "SUBMITTED", "NAME"), *rows], "<<<>"))


@with_client
def status(client: "Client", job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job's state, its tasks and what has happened to it."""
    job = client.job(job_id).status()
    if as_json:
        return show_json(job)
    events = [(_local(event.time), event.message) for event in client.job(job_id).events()]
    tasks = [
        (t.rank, t.site or "", t.path or "", t.state, t.step, t.worker or "") for t in job.tasks
    ]
    heading = ("RANK", "SITE", "PATH", "STATE", "STEP", "WORKER")
    return show("\n\n".join([_summary(job), table([heading, *tasks], "><<<>"), table(events)]))


@with_client
def logs(
    client: "Client",
    job_id: JobId,
    follow: Annotated[bool, flag("--follow", "Go on until the job ends.", "-f")] = False,
) -> None:
    """Print what a job's tasks have logged."""
    for line in client.job(job_id).logs(follow=follow):
        origin = plain(f"{_local(line.time)} {line.level:<7} {line.site}/{line.rank}")
        # The indent keeps a message's later lines from looking like another site's entries.
        message = line.message.replace("\n", "\n    ")
        show(f"{origin}: {message}")


@with_client
def cancel(client: "Client", job_id: JobId) -> None:
    """Stop a job, and print the state that it ends in."""
    show(client.job(job_id).cancel().state)


def _summary(job: "Job") -> str:
    from plait_cli.progress import headline, reasons

    rows = [
        ("job", job.id),
        ("name", job.name),
        ("algorithm", job.algorithm),
        ("state", headline(job)),
        ("sums", job.sums),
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
