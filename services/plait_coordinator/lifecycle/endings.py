"""The ways in which an attempt ends: with the job, or to make way for another attempt."""

from dataclasses import replace
from typing import Literal

from plait.api.schemas import Failure, State
from plait_coordinator.lifecycle.events import ClearGroup, Command, KeepCheckpoints, Note
from plait_coordinator.lifecycle.state import Checkpoint, JobState

Change = tuple[JobState, list[Command]]
Setback = Literal["crashed", "worker_lost", "interrupted", "handed_over"]

# A task whose memory kills its container looks like a lost worker each time. From this many
# attempts in a row without a new checkpoint, each further one counts as a failure.
FRUITLESS_ATTEMPTS = 10
LONGEST_PAUSE = 5.0


def finish(job: JobState, state: State, now: float, error: Failure | None = None) -> Change:
    """End the job. Unless it succeeded, its checkpoint stays for a later resume."""
    message = str(error) if error else f"the job {'was ' * (state == 'cancelled')}{state}"
    if state == "succeeded":
        job = replace(job, checkpoint=None)
    job, commands = _close_attempt(job, message, now)
    job = replace(job, state=state, error=error, ended_at=now)
    return job, [*commands, Note(state, message, error.rank if error else None)]


def fail(
    job: JobState, rank: int, kind: str, message: str, now: float, traceback: str | None = None
) -> Change:
    """End the job, with `rank` as the first cause."""
    site = job.tasks[rank].site
    error = Failure(kind=kind, message=message, site=site, rank=rank, traceback=traceback)
    return finish(job.with_task(rank, phase="failed"), "failed", now, error)


def roll_back(job: JobState, setback: Setback, rank: int, message: str, now: float) -> Change:
    """End the attempt, and the job too if it has had too many setbacks."""
    fruitless = job.fruitless + (setback != "handed_over")
    hopeless = setback != "handed_over" and fruitless >= FRUITLESS_ATTEMPTS
    failures = job.failures + (setback == "crashed" or hopeless)
    job = replace(job, fruitless=fruitless, failures=failures)
    note = Note(setback, message, rank)

    if failures > job.max_failures:
        if setback == "crashed":
            kind = "TaskCrashed"
            why = f"that is failure {failures}, and max_failures is {job.max_failures}"
        else:
            kind = "NoProgress"
            why = f"{fruitless} attempts in a row reached no new checkpoint"
            why += "; a task may be using up its worker's memory" * (setback == "worker_lost")
        job, commands = fail(job, rank, kind, f"{message}; {why}", now)
        return job, [note, *commands]

    # Trouble with Redis can last, and attempts that follow each other at once would soon run out.
    repeated = setback == "interrupted" and fruitless > 2
    pause = min(0.25 * 2 ** min(fruitless - 3, 10), LONGEST_PAUSE) if repeated else 0.0
    job, commands = _close_attempt(job, message, now)
    return replace(job, state="recovering", not_before=now + pause), [note, *commands]


def keep_checkpoints(job: JobState) -> KeepCheckpoints:
    """Keep the checkpoint that counts, and those that the running attempt may yet complete."""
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
    return job, [ClearGroup(job.attempt), keep_checkpoints(job)]
