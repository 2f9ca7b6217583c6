"""Listing workers, and the calls by which a worker keeps its lease and gets its tasks."""

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import StreamingResponse

from plait.api.schemas import AlgorithmInfo, Page, Worker
from plait.api.work import PROTOCOL, Assignments, Heartbeat, Lease, Registration, TaskReport
from plait.spec.job import Name
from plait_coordinator import curves
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.documents import assignment, review
from plait_coordinator.lifecycle.events import Ended, Progressed, Reviewed, WorkerGone
from plait_coordinator.notifier import WORKERS
from plait_coordinator.routes.dependencies import (
    CAN_READ,
    LIMIT_DEPTH,
    Caller,
    CoordinatorDep,
    SiteCaller,
    Wait,
)
from plait_coordinator.store.jobs import StoredJob
from plait_coordinator.worker_registry import RegisteredWorker

log = logging.getLogger(__name__)

router = APIRouter(tags=["workers"])


@router.get("/workers", dependencies=[CAN_READ])
async def list_workers(
    coordinator: CoordinatorDep, site: Annotated[list[str] | None, Query()] = None, wait: Wait = 0
) -> Page[Worker]:
    """All workers, or those of each `site`. `wait` ends when each of those has one online."""

    def all_online() -> bool:
        return set(site or ()) <= {offer.site for offer in coordinator.workers.offers({})}

    await coordinator.notifier.wait(WORKERS, all_online, wait)
    workers = coordinator.workers.describe(coordinator.dispatcher.busy())
    return Page(items=[worker for worker in workers if not site or worker.site in site])


@router.get("/algorithms", dependencies=[CAN_READ])
async def list_algorithms(coordinator: CoordinatorDep) -> Page[AlgorithmInfo]:
    """What the sites have installed, with each algorithm's params as a JSON Schema."""
    return Page(items=coordinator.workers.algorithms())


@router.put("/workers/{id}", dependencies=[LIMIT_DEPTH])
async def register(
    coordinator: CoordinatorDep, caller: SiteCaller, id: Name, registration: Registration
) -> Lease:
    """Join the cluster under an id that the worker chooses."""
    caller.require_site(registration.site)
    _check_protocol(registration)
    known = coordinator.workers.members.get(id)
    if known is not None and known.registration.site != registration.site:
        raise HTTPException(409, f"worker {id!r} belongs to another site")
    coordinator.workers.register(id, registration)
    log.info("worker %s of site %r has registered", id, registration.site)
    coordinator.workers_changed()
    return Lease(seconds=coordinator.workers.lease)


@router.delete("/workers/{id}", status_code=204)
async def leave(coordinator: CoordinatorDep, caller: SiteCaller, id: str) -> None:
    """Leave the cluster, so that nobody waits for this worker's lease."""
    _find_worker(coordinator, caller, id)
    coordinator.dispatcher.apply_to_running(WorkerGone(id, left=True))
    coordinator.workers.remove(id)
    log.info("worker %s has left", id)
    coordinator.workers_changed()


@router.post("/workers/{id}/heartbeat")
async def heartbeat(
    coordinator: CoordinatorDep, caller: SiteCaller, id: str, beat: Heartbeat
) -> Lease:
    """Renew the lease, and report on tasks."""
    site = _find_worker(coordinator, caller, id).registration.site
    changed = coordinator.workers.renew(id, beat.draining)
    reports = {report.task: report for report in beat.tasks}
    ids, live = {task.job for task in reports}, coordinator.dispatcher.live
    ended = coordinator.store.jobs.with_ids([job for job in ids if job not in live])
    jobs = {job.id: job for job in ended} | {job: live[job] for job in ids if job in live}
    for (job_id, attempt, rank), report in reports.items():
        if job_id in jobs and jobs[job_id].state.was_given(id, attempt, rank):
            _apply_report(coordinator, live.get(job_id, jobs[job_id]), site, report)
    if beat.verdicts:
        asked = set(coordinator.dispatcher.awaiting_approval(site))
        for verdict in beat.verdicts:
            if verdict.job in asked:
                coordinator.dispatcher.apply(verdict.job, Reviewed(site, verdict.refusal))
                changed = True
    if changed or any(report.outcome for report in beat.tasks):
        coordinator.workers_changed()
    return Lease(seconds=coordinator.workers.lease)


@router.get("/workers/{id}/assignments", response_model=Assignments)
async def poll_assignments(
    coordinator: CoordinatorDep,
    caller: SiteCaller,
    id: str,
    request: Request,
    tag: str = "",
    wait: Wait = 0,
) -> StreamingResponse:
    """The worker's tasks and its site's jobs to approve, once they differ from those of `tag`."""
    member = _find_worker(coordinator, caller, id)
    site, needs_approval = member.registration.site, member.registration.needs_approval

    def to_review() -> list[str]:
        return coordinator.dispatcher.awaiting_approval(site) if needs_approval else []

    def current_tag() -> str:
        listed = [*coordinator.dispatcher.tasks_of(id), *to_review()]
        return hashlib.sha256(repr(listed).encode()).hexdigest()[:16]

    async def watch_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        member.connected = False

    watching = asyncio.create_task(watch_for_disconnect())
    try:
        await coordinator.notifier.wait(id, lambda: current_tag() != tag, wait)
    finally:
        watching.cancel()
    await coordinator.redis.wait_for_users(lambda: coordinator.dispatcher.tasks_of(id))
    # While this call waited, the worker may have left and another site's have taken its id.
    if (holder := coordinator.workers.members.get(id)) is not None:
        caller.require_site(holder.registration.site)
    jobs, tasks = dict(coordinator.dispatcher.running), coordinator.dispatcher.tasks_of(id)
    waiting = [coordinator.dispatcher.live[job] for job in to_review()]

    async def stream(tag: str) -> AsyncIterator[str]:
        # Each assignment repeats the job's params, so the whole may be too large to build at once.
        yield f'{{"tag":"{tag}","items":['
        for number, task in enumerate(tasks):
            yield (
                "," * bool(number) + assignment(coordinator, jobs[task.job], task).model_dump_json()
            )
            await asyncio.sleep(0)
        yield '],"reviews":['
        for number, job in enumerate(waiting):
            yield "," * bool(number) + review(coordinator, job, site).model_dump_json()
            await asyncio.sleep(0)
        yield "]}"

    return StreamingResponse(stream(current_tag()), media_type="application/json")


def _find_worker(coordinator: Coordinator, caller: Caller, id: str) -> RegisteredWorker:
    if (member := coordinator.workers.members.get(id)) is None:
        raise HTTPException(404, f"there is no worker {id!r}; it must register first")
    caller.require_site(member.registration.site)
    _check_protocol(member.registration)  # It may have registered before an upgrade.
    return member


def _check_protocol(registration: Registration) -> None:
    if registration.protocol != PROTOCOL:
        raise HTTPException(
            409,
            f"this worker (Plait {registration.version}) speaks protocol {registration.protocol} "
            f"and the coordinator (Plait {version('plait')}) speaks {PROTOCOL}; upgrade the older",
        )


def _apply_report(coordinator: Coordinator, job: StoredJob, site: str, report: TaskReport) -> None:
    job_id, attempt, rank = report.task
    if report.logs:
        coordinator.store.journal.add_logs(report.task, site, report.logs)
    coordinator.dispatcher.apply(job_id, Progressed(attempt, rank, report.progress))
    is_running = job_id in coordinator.dispatcher.running
    if rank == 0 and is_running and job.state.is_live(attempt, rank):
        curves.sample(coordinator.store.journal, job_id, report.progress)
    if (outcome := report.outcome) is None:
        return
    if attempt < job.state.attempt or not is_running:
        # The task outlived its attempt, and may have written keys since those were cleared.
        coordinator.redis.clear(job_id, attempt)
        return
    if outcome.ending == "interrupted" and outcome.peer is None:
        coordinator.redis.suspect_outage()
    coordinator.dispatcher.apply(job_id, Ended(attempt, rank, outcome))
