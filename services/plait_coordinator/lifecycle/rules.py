"""How each event changes a job.

Three things always hold. An ended job never changes. A report from a task that is not live changes
nothing, so it may come late or twice. A checkpoint counts only once every rank of one attempt has
stored the same step.
"""

from dataclasses import replace
from typing import Literal

from plait.api.schemas import Failure, State
from plait.api.work import Outcome, Progress, Start
from plait_coordinator.lifecycle import events
from plait_coordinator.lifecycle.events import (
    Command,
    DeleteRedisKeys,
    KeepCheckpoints,
    RecordEvent,
)
from plait_coordinator.lifecycle.state import Attempt, Checkpoint, Interruption, JobState

Change = tuple[JobState, list[Command]]
RollbackCause = Literal["crashed", "worker_lost", "interrupted", "handed_over"]

# A task whose memory kills its container looks like a lost worker each time. From this many
# attempts in a row without a new checkpoint, each further one counts as a failure.
ATTEMPTS_WITHOUT_CHECKPOINT = 10
LONGEST_PAUSE = 5.0
# Ranks synchronise at each checkpoint, so no more than this many are ever incomplete.
_OPEN_CHECKPOINTS = 3


def advance(job: JobState, event: events.Event, now: float, lease: float) -> Change:
    """The job after `event`, and what must be done about it."""
    stale = isinstance(event, events.TaskEvent) and not job.is_live(event.attempt, event.rank)
    if job.ended or stale:
        return job, []
    match event:
        case events.Placed(slots):
            return _start_attempt(job, slots, now)
        case events.Started(_, rank, start):
            job, commands = _start_task(job, rank, start, now)
            job, warnings = _compare_code(job)
            return job, [*commands, *warnings]
        case events.Progressed(_, rank, progress):
            return _progress(job, rank, progress, now), []
        case events.CheckpointStored(_, rank, step, model):
            return _store_checkpoint(replace(job, model=model or job.model), rank, step, now)
        case events.Ended(_, rank, outcome):
            return _end_task(job, rank, outcome, now, lease)
        case events.WorkerGone(worker, left):
            return _lose_worker(job, worker, left, now)
        case events.Reviewed(site, refusal):
            return _review(job, site, refusal, now)
        case events.Warned(message):
            return _warn(job, message)
        case events.Cancelled():
            return finish(job, "cancelled", now)
        case events.Ticked():
            return _check_deadlines(job, now)
        case events.CoordinatorBack():
            waiting = job.interruption and replace(job.interruption, deadline=now + lease)
            return replace(job, moved_at=now, not_before=0.0, interruption=waiting), []


def _review(job: JobState, site: str, refusal: str | None, now: float) -> Change:
    if not job.needs_workers or site in job.approved_at:
        return job, []
    if refusal is not None:
        rank = next((rank for rank, task in enumerate(job.tasks) if task.site == site), None)
        error = Failure(kind="PolicyError", message=refusal, site=site, rank=rank)
        return finish(job, "failed", now, error)
    note = RecordEvent("approved", f"site {site!r} approved the job")
    return replace(job, approved_at=(*job.approved_at, site)), [note]


def _start_attempt(job: JobState, slots: tuple[tuple[str, str], ...], now: float) -> Change:
    if not job.needs_workers:
        return job, []
    step = job.checkpoint.step if job.checkpoint else 0
    tasks = tuple(
        replace(
            task,
            worker=worker,
            site=site,
            phase="starting",
            progress=Progress(step=step, metrics=task.progress.metrics),
            heard_at=now,
        )
        for task, (worker, site) in zip(job.tasks, slots, strict=True)
    )
    attempt = Attempt(tuple(worker for worker, _ in slots), step, now)
    job = replace(
        job,
        state="running",
        tasks=tasks,
        attempts=(*job.attempts, attempt),
        earlier_bytes=job.bytes_sent,
        moved_at=now,
    )
    origin = f" from the checkpoint at step {step}" if job.checkpoint else ""
    return job, [RecordEvent("running", f"attempt {job.attempt} started{origin}")]


def _start_task(job: JobState, rank: int, start: Start, now: float) -> Change:
    task = job.tasks[rank]
    if task.fingerprint not in (None, start.fingerprint):
        message = (
            f"{task.path!r} at site {task.site!r} has changed since the job first read it; "
            "put the old data back and resume the job, or submit it again"
        )
        return fail(job, rank, "DataChanged", message, now)
    was, version = task.environment.get("algorithm"), start.environment.get("algorithm")
    if job.checkpoint is not None and was not in (None, version):
        message = (
            f"the job's checkpoint is from version {was} of its algorithm, and site {task.site!r} "
            f"now has version {version}; put the old back and resume the job, or submit it again"
        )
        return fail(job, rank, "AlgorithmChanged", message, now)
    job = replace(job, moved_at=now).with_task(
        rank, phase="running", fingerprint=start.fingerprint, environment=start.environment
    )
    changes = [
        f"{name} was {before} and is {start.environment.get(name)}"
        for name, before in task.environment.items()
        if before != start.environment.get(name)
    ]
    if not changes:
        return job, []
    return _warn(
        job,
        f"the numeric environment of {job.describe(rank)} changed between attempts, so the "
        f"result may differ from an undisturbed run's: {'; '.join(changes)}",
    )


def _compare_code(job: JobState) -> Change:
    """Once every rank has started, warn if their digests of the algorithm's package differ."""
    if job.ended or any(task.phase == "starting" for task in job.tasks):
        return job, []
    sites: dict[str, set[str]] = {}
    for task in job.tasks:
        if digest := task.environment.get("algorithm_sha256"):  # Older workers send none.
            sites.setdefault(digest, set()).add(repr(task.site))
    if len(sites) < 2:
        return job, []
    found = "; ".join(f"{digest[:12]} at {', '.join(sorted(at))}" for digest, at in sites.items())
    return _warn(
        job,
        f"the ranks run different code for the algorithm, so the result may be wrong (SHA-256 "
        f"{found}); install the same package everywhere and restart the workers",
    )


def _progress(job: JobState, rank: int, progress: Progress, now: float) -> JobState:
    before = job.tasks[rank].progress
    if progress.activity < before.activity:
        return job
    if progress.activity > before.activity:
        job = replace(job, moved_at=now)
    carried = {
        "step": max(progress.step, before.step),
        "metrics": before.metrics | progress.metrics,
    }
    return job.with_task(rank, progress=progress.model_copy(update=carried), heard_at=now)


def _store_checkpoint(job: JobState, rank: int, step: int, now: float) -> Change:
    if job.checkpoint is not None and step <= job.checkpoint.step:
        return job, [keep_checkpoints(job)]
    stored = tuple(sorted({*job.tasks[rank].stored, step})[-_OPEN_CHECKPOINTS:])
    job = replace(job, moved_at=now).with_task(rank, stored=stored)
    if all(step in task.stored for task in job.tasks):
        tasks = tuple(
            replace(task, stored=tuple(later for later in task.stored if later > step))
            for task in job.tasks
        )
        job = replace(job, tasks=tasks, checkpoint=Checkpoint(job.attempt, step), fruitless=0)
    return job, [keep_checkpoints(job)]


def _end_task(job: JobState, rank: int, outcome: Outcome, now: float, lease: float) -> Change:
    who = job.describe(rank)
    match outcome.ending:
        case "failed":
            return fail(job, rank, outcome.kind, outcome.message, now, outcome.traceback)
        case "crashed":
            return roll_back(job, "crashed", rank, f"{who} crashed: {outcome.message}", now)
        case "handed_over":
            message = "the tasks handed over because a worker is shutting down"
            return roll_back(job, "handed_over", rank, message, now)
        case "succeeded":
            job = replace(job, moved_at=now).with_task(rank, phase="succeeded")
        case "interrupted" | "stopped":
            message = f"{who} was interrupted: {outcome.message}"
            if outcome.peer is None:
                return roll_back(job, "interrupted", rank, message, now)
            # The peer is the cause, so what happens to the job depends on how the peer ended.
            first = job.interruption or Interruption(now + 1.5 * lease, rank, message)
            job = replace(job, interruption=first).with_task(rank, phase="stopped")
    if any(task.live for task in job.tasks):
        return job, []
    if job.interruption:
        return roll_back(job, "interrupted", job.interruption.rank, job.interruption.message, now)
    return finish(job, "succeeded", now)


def _lose_worker(job: JobState, worker: str, left: bool, now: float) -> Change:
    for rank, task in enumerate(job.tasks):
        if task.live and task.worker == worker:
            who = f"worker {worker} of site {task.site!r}"
            if left:
                return roll_back(job, "handed_over", rank, f"{who} shut down", now)
            return roll_back(job, "worker_lost", rank, f"{who} was lost: its lease ran out", now)
    return job, []


def _warn(job: JobState, message: str) -> Change:
    if message in job.warnings:
        return job, []
    return replace(job, warnings=(*job.warnings, message)), [RecordEvent("warning", message)]


def _check_deadlines(job: JobState, now: float) -> Change:
    if job.state != "running":
        return job, []
    if first := job.interruption:
        if now < first.deadline:
            return job, []
        return roll_back(job, "interrupted", first.rank, first.message, now)
    # A stall needs heartbeats that show no progress. A silent worker loses its lease instead.
    live = [rank for rank, task in enumerate(job.tasks) if task.live]
    if min(job.tasks[rank].heard_at for rank in live) - job.moved_at <= job.stall_seconds:
        return job, []
    stalled = job.awaited() or live
    who = " and ".join(job.describe(rank) for rank in stalled)
    message = f"{who} stalled: no progress for {job.stall_seconds:g} s, the job's stall_seconds"
    return fail(job, stalled[0], "Stalled", message, now)


def finish(job: JobState, state: State, now: float, error: Failure | None = None) -> Change:
    """End the job. Its checkpoint stays, unless it succeeded and has no shared model."""
    message = str(error) if error else f"the job {'was ' * (state == 'cancelled')}{state}"
    if state == "succeeded" and job.model is None:
        job = replace(job, checkpoint=None)
    job, commands = _close_attempt(job, message, now)
    job = replace(job, state=state, error=error, ended_at=now)
    return job, [*commands, RecordEvent(state, message, error.rank if error else None)]


def fail(
    job: JobState, rank: int, kind: str, message: str, now: float, traceback: str | None = None
) -> Change:
    """End the job, with `rank` as the first cause."""
    site = job.tasks[rank].site
    error = Failure(kind=kind, message=message, site=site, rank=rank, traceback=traceback)
    return finish(job.with_task(rank, phase="failed"), "failed", now, error)


def roll_back(job: JobState, cause: RollbackCause, rank: int, message: str, now: float) -> Change:
    """End the attempt, and the job too if it has had too many setbacks."""
    fruitless = job.fruitless + (cause != "handed_over")
    is_stuck = cause != "handed_over" and fruitless >= ATTEMPTS_WITHOUT_CHECKPOINT
    failures = job.failures + (cause == "crashed" or is_stuck)
    job = replace(job, fruitless=fruitless, failures=failures)
    note = RecordEvent(cause, message, rank)

    if failures > job.max_failures:
        if cause == "crashed":
            kind = "TaskCrashed"
            why = f"that is failure {failures}, and max_failures is {job.max_failures}"
        else:
            kind = "NoProgress"
            why = f"{fruitless} attempts in a row reached no new checkpoint"
            why += "; a task may be using up its worker's memory" * (cause == "worker_lost")
        job, commands = fail(job, rank, kind, f"{message}; {why}", now)
        return job, [note, *commands]

    # Trouble with Redis can last, and attempts that follow each other at once would soon run out.
    repeated = cause == "interrupted" and fruitless > 2
    pause = min(0.25 * 2 ** min(fruitless - 3, 10), LONGEST_PAUSE) if repeated else 0.0
    job, commands = _close_attempt(job, message, now)
    return replace(job, state="recovering", not_before=now + pause), [note, *commands]


def keep_checkpoints(job: JobState) -> KeepCheckpoints:
    """Keep the last complete checkpoint, and those that the running attempt may yet complete."""
    keep = {Checkpoint(job.attempt, step) for task in job.tasks for step in task.stored}
    if job.checkpoint is not None:
        keep.add(job.checkpoint)
    return KeepCheckpoints(frozenset(keep))


def _close_attempt(job: JobState, ending: str, now: float) -> Change:
    if job.state != "running":
        return job, []
    tasks = tuple(
        replace(task, stored=(), phase="stopped" if task.live else task.phase) for task in job.tasks
    )
    attempts = (*job.attempts[:-1], replace(job.attempts[-1], ended_at=now, ending=ending))
    job = replace(job, tasks=tasks, attempts=attempts, interruption=None)
    return job, [DeleteRedisKeys(job.attempt), keep_checkpoints(job)]
