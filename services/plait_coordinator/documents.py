"""Builds the API's documents from a stored job."""

from importlib.metadata import version
from typing import Any

from plait.api.schemas import (
    Awaited,
    Job,
    Manifest,
    ManifestAttempt,
    ManifestTask,
    SumsUsed,
    TaskStatus,
)
from plait.api.work import Assignment, Review, TaskId
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.job_terms import terms_for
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
        checkpoint_model=state.model if state.checkpoint else None,
        waiting_for=waiting or [_waited_for(state, rank) for rank in state.awaited()],
        metrics=state.tasks[0].progress.metrics | {"bytes_sent": state.bytes_sent},
        warnings=list(state.warnings),
        error=state.error,
        tasks=[
            TaskStatus(rank=rank, state=task.phase, **vars(task), **vars(task.progress))
            for rank, task in enumerate(state.tasks)
        ],
        created_at=submission.created_at,
        started_at=state.attempts[0].started_at if state.attempts else None,
        ended_at=state.ended_at,
        resumed_from=submission.resumed_from,
        spec=_spec(submission),
        sums=_sums(job),
    )


def manifest(coordinator: Coordinator, job: StoredJob) -> Manifest:
    state, blobs = job.state, coordinator.store.blobs
    result = blobs.get(job.id, "result", RESULT) if state.state == "succeeded" else None
    return Manifest(
        job=job.id,
        spec=_spec(job.submission),
        seed=job.submission.spec.seed,
        versions={"coordinator": version("plait")},
        tasks=[ManifestTask(rank=rank, **vars(task)) for rank, task in enumerate(state.tasks)],
        attempts=[
            ManifestAttempt(number=n, **vars(each)) for n, each in enumerate(state.attempts, 1)
        ],
        resumed_from=job.submission.resumed_from,
        changes=list(job.submission.changes),
        warnings=list(state.warnings),
        result_sha256=result.sha256 if result else None,
        artifacts=blobs.listing(job.id, "artifact"),
        sums=_sums(job),
    )


def assignment(coordinator: Coordinator, job: StoredJob, task: TaskId) -> Assignment:
    _, submission, state = job
    spec = submission.spec
    # Each of a thousand tasks would repeat a thousand parts, so only a site that asks gets them.
    worker = coordinator.workers.members.get(state.tasks[task.rank].worker or "")
    site = worker.registration.site if worker and worker.registration.needs_approval else None
    terms = terms_for(site, submission, coordinator.store.blobs)
    return Assignment(
        task=task,
        size=len(state.tasks),
        algorithm=spec.algorithm,
        params=spec.params,
        part=submission.part(task.rank),
        axis=terms.axis,
        seed=spec.seed,
        threads=spec.threads,
        checkpoint_seconds=spec.checkpoint_seconds,
        checkpoint_step=state.checkpoint.step if state.checkpoint else None,
        submitted_by=submission.submitted_by,
        redis_url=coordinator.redis.url_for(task),
        count_rows=bool(submission.registered_rows),
        sums=spec.sums,
        sites=terms.sites,
        site_parts=terms.parts,
        files=terms.files,
        first_job=submission.first_job,
    )


def review(coordinator: Coordinator, job: StoredJob, site: str) -> Review:
    terms = terms_for(site, job.submission, coordinator.store.blobs)
    return Review(job=job.id, submitted_by=job.submission.submitted_by, terms=terms)


def _sums(job: StoredJob) -> SumsUsed | None:
    return "plain" if job.submission.spec.sums == "plain" else job.state.sums


def _waited_for(state: JobState, rank: int) -> Awaited:
    reason = f"the other ranks wait for {state.describe(rank)}"
    return Awaited(site=state.tasks[rank].site, rank=rank, reason=reason)


def _spec(submission: Submission) -> dict[str, Any]:
    """The job with its defaults, parts and shares filled in, so that it can be resubmitted."""
    spec = submission.spec.model_copy(update={"dataset": submission.dataset})
    return spec.model_dump(mode="json", exclude_none=True)
