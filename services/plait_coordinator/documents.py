"""A stored job as users and workers are shown it."""

from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from plait.api.schemas import Awaited, Job, Manifest, ManifestAttempt, ManifestTask, TaskStatus
from plait.api.work import Assignment, TaskId
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.lifecycle.state import JobState
from plait_coordinator.store.blobs import RESULT
from plait_coordinator.store.jobs import StoredJob, Submission


def job_document(coordinator: Coordinator, job: StoredJob) -> Job:
    submission, state = job.submission, job.state
    waiting = coordinator.dispatcher.waiting.get(job.id, []) if state.needs_workers else []
    return Job(
        id=job.id,
        name=submission.spec.name,
        algorithm=submission.spec.algorithm,
        state=state.state,
        attempt=max(1, state.attempt),
        step=max(task.progress.step for task in state.tasks),
        checkpoint_step=state.checkpoint.step if state.checkpoint else None,
        waiting_for=waiting or _awaited(state),
        metrics=state.tasks[0].progress.metrics | {"bytes_sent": state.bytes_sent},
        warnings=list(state.warnings),
        error=state.error,
        tasks=[
            TaskStatus(
                rank=rank,
                site=task.site,
                path=task.path,
                worker=task.worker,
                state=task.phase,
                step=task.progress.step,
                bytes_sent=task.progress.bytes_sent,
            )
            for rank, task in enumerate(state.tasks)
        ],
        created_at=_time(submission.created_at),
        started_at=_time(state.attempts[0].started_at) if state.attempts else None,
        ended_at=_time(state.ended_at) if state.ended_at else None,
        resumed_from=submission.resumed_from,
        spec=_spec(submission),
    )


def manifest(coordinator: Coordinator, job: StoredJob) -> Manifest:
    state, blobs = job.state, coordinator.store.blobs
    result = blobs.get(job.id, "result", RESULT) if state.state == "succeeded" else None
    return Manifest(
        job=job.id,
        spec=_spec(job.submission),
        seed=job.submission.spec.seed,
        versions={"coordinator": version("plait")},
        tasks=[
            ManifestTask(
                rank=rank,
                site=task.site,
                path=task.path,
                fingerprint=task.fingerprint,
                environment=task.environment,
            )
            for rank, task in enumerate(state.tasks)
        ],
        attempts=[
            ManifestAttempt(
                number=number,
                from_step=attempt.from_step,
                workers=list(attempt.workers),
                started_at=_time(attempt.started_at),
                ended_at=_time(attempt.ended_at) if attempt.ended_at else None,
                ending=attempt.ending,
            )
            for number, attempt in enumerate(state.attempts, start=1)
        ],
        resumed_from=job.submission.resumed_from,
        warnings=list(state.warnings),
        result_sha256=result.sha256 if result else None,
        artifacts=blobs.listing(job.id, "artifact"),
    )


def assignment(coordinator: Coordinator, job: StoredJob, task: TaskId) -> Assignment:
    _, submission, state = job
    spec, dataset = submission.spec, submission.dataset
    return Assignment(
        task=task,
        size=len(state.tasks),
        algorithm=spec.algorithm,
        params=spec.params,
        part=submission.part(task.rank),
        axis=dataset.axis if dataset else "rows",
        seed=spec.seed,
        threads=spec.threads,
        checkpoint_seconds=spec.checkpoint_seconds,
        checkpoint_step=state.checkpoint.step if state.checkpoint else None,
        submitted_by=submission.submitted_by,
        redis_url=coordinator.redis.url_for(task),
        count_rows=bool(submission.registered_rows),
    )


def _awaited(state: JobState) -> list[Awaited]:
    return [
        Awaited(
            site=state.tasks[rank].site,
            rank=rank,
            reason=f"the other ranks wait for {state.describe(rank)}",
        )
        for rank in state.awaited()
    ]


def _spec(submission: Submission) -> dict[str, Any]:
    """The job with its defaults, parts and shares spelled out. Submitted again, it repeats."""
    spec = submission.spec.model_copy(update={"dataset": submission.dataset})
    return spec.model_dump(mode="json", exclude_none=True)


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
