"""Submitting, watching and ending jobs."""

from typing import Annotated

from fastapi import APIRouter, Header, HTTPException, Request, Response

from plait.api.schemas import Job, Page, State
from plait.spec.job import JobSpec
from plait_coordinator import admission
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


@router.post("/{id}/resume", status_code=201)
async def resume_job(
    coordinator: CoordinatorDep,
    caller: Analyst,
    id: str,
    request: Request,
    response: Response,
    key: Key = None,
) -> Job:
    """Make a new job that goes on from a failed or cancelled job's last checkpoint."""
    if (await request.body()).translate(None, b" \t\r\n") not in (b"", b"{}", b"null"):
        detail = "a resumed job keeps its settings, so send no body; to change them, submit a job"
        raise HTTPException(422, detail)
    key = _scoped(caller, key)
    if earlier := coordinator.store.jobs.with_key(key):
        if earlier.submission.resumed_from != id:
            raise _key_reused(earlier.id)
        return _created(coordinator, earlier.id, response)
    job = find_job(coordinator, id)
    if job.state.state not in ("failed", "cancelled"):
        detail = f"only a failed or cancelled job can be resumed; job {id} is {job.state.state}"
        raise HTTPException(409, detail)
    check_queue(coordinator, caller)
    return _created(coordinator, admission.resume(coordinator, job, caller.name, key), response)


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
