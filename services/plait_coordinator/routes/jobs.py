"""Submitting, watching and ending jobs."""

from typing import Annotated

from fastapi import APIRouter, Body, Header, HTTPException, Response

from plait.api.schemas import Job, Page, ResumeRequest, State
from plait.spec.job import JobSpec
from plait_coordinator import admission, resuming
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.documents import job_document
from plait_coordinator.lifecycle.events import Cancelled
from plait_coordinator.routes.dependencies import (
    CAN_READ,
    CAN_WRITE,
    LIMIT_DEPTH,
    Analyst,
    Caller,
    CoordinatorDep,
    Cursor,
    Limit,
    Reader,
    Wait,
    check_queue,
    find_job,
)

router = APIRouter(prefix="/jobs", tags=["jobs"])

_KEY_HELP = "A request that is repeated with the same key makes no second job."
Key = Annotated[str | None, Header(alias="Idempotency-Key", max_length=255, description=_KEY_HELP)]


@router.post("", status_code=201, dependencies=[CAN_WRITE, LIMIT_DEPTH])
async def submit_job(
    coordinator: CoordinatorDep,
    caller: Analyst,
    spec: JobSpec,
    response: Response,
    key: Key = None,
) -> Job:
    """Queue a job. It is on disk before this answers."""
    key = _scoped(caller, key)
    if (earlier := coordinator.store.jobs.with_key(key)) is None:
        submission = await admission.prepare(coordinator, spec, caller.name)
        # A repeat of this request may have been accepted in the meantime.
        if (earlier := coordinator.store.jobs.with_key(key)) is None:
            check_queue(coordinator, caller)
            return _created(coordinator, admission.submit(coordinator, submission, key), response)
    if earlier.submission.spec != spec or earlier.submission.resumed_from:
        raise _key_reused(earlier.id)
    return _created(coordinator, earlier.id, response)


@router.get("")
async def list_jobs(
    coordinator: CoordinatorDep,
    caller: Reader,
    state: State | None = None,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Page[Job]:
    """Jobs, the newest first, without those that are private to other tokens."""
    reader = None if caller.role == "admin" else caller.name
    jobs, has_more = coordinator.store.jobs.page(limit, cursor, state, reader)
    live = coordinator.dispatcher.live
    items = [job_document(coordinator, live.get(job.id, job)) for job in jobs]
    return Page(items=items, next=str(jobs[-1].number) if has_more else None)


@router.get("/{id}", dependencies=[CAN_READ])
async def get_job(coordinator: CoordinatorDep, id: str, wait: Wait = 0) -> Job:
    """The job after `wait` seconds, or as soon as it has ended."""
    await coordinator.notifier.wait(id, lambda: id not in coordinator.dispatcher.live, wait)
    return job_document(coordinator, find_job(coordinator, id))


@router.post("/{id}/cancel", dependencies=[CAN_WRITE])
async def cancel_job(coordinator: CoordinatorDep, id: str) -> Job:
    """End the job and stop its tasks. A job that has ended already stays as it is."""
    coordinator.dispatcher.apply(id, Cancelled())
    return job_document(coordinator, find_job(coordinator, id))


@router.post("/{id}/resume", status_code=201, dependencies=[CAN_WRITE, LIMIT_DEPTH])
async def resume_job(
    coordinator: CoordinatorDep,
    caller: Analyst,
    id: str,
    response: Response,
    changes: Annotated[ResumeRequest | None, Body()] = None,
    key: Key = None,
) -> Job:
    """Make a new job that goes on from an ended job's last checkpoint.

    A job that trains a model in rounds may get other params and sites, even if it has succeeded.
    """
    key, changes = _scoped(caller, key), changes or ResumeRequest()
    if (earlier := coordinator.store.jobs.with_key(key)) is None:
        job = find_job(coordinator, id)
        if obstacle := resuming.obstacle(job):
            raise HTTPException(409, obstacle)
        submission = await resuming.prepare(coordinator, job, changes, caller.name)
        # In the meantime a repeat of this request may have come, or the old job been deleted.
        if (earlier := coordinator.store.jobs.with_key(key)) is None:
            check_queue(coordinator, caller)
            resuming.submit(coordinator, find_job(coordinator, id), submission, key)
            return _created(coordinator, submission.id, response)
    if not resuming.is_repeat(earlier, id, changes):
        raise _key_reused(earlier.id)
    return _created(coordinator, earlier.id, response)


@router.delete("/{id}", status_code=204, dependencies=[CAN_WRITE])
async def delete_job(coordinator: CoordinatorDep, id: str) -> None:
    """Remove an ended job with its result, artifacts, checkpoint and logs."""
    job = find_job(coordinator, id)
    if not job.state.ended:
        raise HTTPException(409, f"job {id} is {job.state.state}; cancel it first")
    coordinator.store.delete_job(id)


def _scoped(caller: Caller, key: str | None) -> str | None:
    return f"{caller.name}/{key}" if key else None


def _key_reused(job: str) -> HTTPException:
    return HTTPException(422, f"this Idempotency-Key made job {job} from a different request")


def _created(coordinator: Coordinator, id: str, response: Response) -> Job:
    coordinator.dispatcher.schedule()
    response.headers["Location"] = f"/v1/jobs/{id}"
    return job_document(coordinator, find_job(coordinator, id))
