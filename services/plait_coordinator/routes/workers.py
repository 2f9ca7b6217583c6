"""Who is there, and the calls by which a worker keeps its lease and learns its tasks."""

import asyncio
import hashlib
import logging
from importlib.metadata import version
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request

from plait.api.schemas import AlgorithmInfo, Page, Worker
from plait.api.work import PROTOCOL, Assignments, Heartbeat, Lease, Registration, TaskReport
from plait.spec.job import Name
from plait_coordinator import curves
from plait_coordinator.changes import WORKERS
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.documents import assignment
from plait_coordinator.lifecycle.events import Ended, Progressed, WorkerGone
from plait_coordinator.roster import Member
from plait_coordinator.routes.callers import READS, Caller, SiteCaller
from plait_coordinator.routes.context import ThisCoordinator, Wait

log = logging.getLogger(__name__)

router = APIRouter(tags=["workers"])


@router.get("/workers", dependencies=[READS])
async def list_workers(
    coordinator: ThisCoordinator, site: Annotated[list[str] | None, Query()] = None, wait: Wait = 0
) -> Page[Worker]:
    """All workers, or those of each `site`. `wait` ends when each of those has one online."""

    def all_online() -> bool:
        return set(site or ()) <= {offer.site for offer in coordinator.roster.offers({})}

    await coordinator.changes.wait(WORKERS, all_online, wait)
    workers = coordinator.roster.describe(coordinator.dispatcher.busy())
    return Page(items=[worker for worker in workers if not site or worker.site in site])


@router.get("/algorithms", dependencies=[READS])
async def list_algorithms(coordinator: ThisCoordinator) -> Page[AlgorithmInfo]:
    """What the sites have installed, with each algorithm's params as a JSON Schema."""
    return Page(items=coordinator.roster.algorithms())


@router.put("/workers/{id}")
async def register(
    coordinator: ThisCoordinator, caller: SiteCaller, id: Name, registration: Registration
) -> Lease:
    """Join the cluster under an id of the worker's own making."""
    caller.act_for(registration.site)
    if registration.protocol != PROTOCOL:
        raise HTTPException(
            409,
            f"this worker (Plait {registration.version}) speaks protocol {registration.protocol} "
            f"and the coordinator (Plait {version('plait')}) speaks {PROTOCOL}; upgrade the older",
        )
    known = coordinator.roster.members.get(id)
    if known is not None and known.registration.site != registration.site:
        raise HTTPException(409, f"worker {id!r} belongs to another site")
    coordinator.roster.register(id, registration)
    log.info("worker %s of site %r has registered", id, registration.site)
    coordinator.workers_changed()
    return Lease(seconds=coordinator.roster.lease)


@router.delete("/workers/{id}", status_code=204)
async def leave(coordinator: ThisCoordinator, caller: SiteCaller, id: str) -> None:
    """Leave the cluster, so that nobody waits for this worker's lease."""
    _member(coordinator, caller, id)
    coordinator.dispatcher.tell_all(WorkerGone(id, left=True))
    coordinator.roster.remove(id)
    log.info("worker %s has left", id)
    coordinator.workers_changed()


@router.post("/workers/{id}/heartbeat")
async def heartbeat(
    coordinator: ThisCoordinator, caller: SiteCaller, id: str, beat: Heartbeat
) -> Lease:
    """Renew the lease, and report on tasks."""
    site = _member(coordinator, caller, id).registration.site
    changed = coordinator.roster.renew(id, beat.draining)
    for report in beat.tasks:
        _take_report(coordinator, id, site, report)
    if changed or any(report.outcome for report in beat.tasks):
        coordinator.workers_changed()
    return Lease(seconds=coordinator.roster.lease)


@router.get("/workers/{id}/assignments")
async def poll_assignments(
    coordinator: ThisCoordinator,
    caller: SiteCaller,
    id: str,
    request: Request,
    tag: str = "",
    wait: Wait = 0,
) -> Assignments:
    """All the tasks that the worker should run, as soon as they are not those of `tag`."""
    member = _member(coordinator, caller, id)

    def current_tag() -> str:
        return hashlib.sha256(repr(coordinator.dispatcher.tasks_of(id)).encode()).hexdigest()[:16]

    async def notice_hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        member.connected = False

    watching = asyncio.create_task(notice_hang_up())
    try:
        await coordinator.changes.wait(id, lambda: current_tag() != tag, wait)
    finally:
        watching.cancel()
    await coordinator.redis.admit(lambda: coordinator.dispatcher.tasks_of(id))
    # While this call waited, the worker may have left and another site's have taken its id.
    if (holder := coordinator.roster.members.get(id)) is not None:
        caller.act_for(holder.registration.site)
    items = [assignment(coordinator, task) for task in coordinator.dispatcher.tasks_of(id)]
    return Assignments(tag=current_tag(), items=items)


def _member(coordinator: Coordinator, caller: Caller, id: str) -> Member:
    if (member := coordinator.roster.members.get(id)) is None:
        raise HTTPException(404, f"there is no worker {id!r}; it must register first")
    caller.act_for(member.registration.site)
    return member


def _take_report(coordinator: Coordinator, worker: str, site: str, report: TaskReport) -> None:
    job_id, attempt, rank = report.task
    job = coordinator.dispatcher.get(job_id)
    if job is None or not job.state.was_given(worker, attempt, rank):
        return
    if report.logs:
        coordinator.store.journal.add_logs(report.task, site, report.logs)
    coordinator.dispatcher.tell(job_id, Progressed(attempt, rank, report.progress))
    if rank == 0 and job.state.is_live(attempt, rank):
        curves.sample(coordinator.store.journal, job_id, report.progress)
    if (outcome := report.outcome) is None:
        return
    if attempt < job.state.attempt or job.state.state != "running":
        # The task outlived its attempt, and may have written keys since those were cleared.
        coordinator.redis.clear(job_id, attempt)
        return
    if outcome.ending == "interrupted" and outcome.peer is None:
        coordinator.redis.doubt()
    coordinator.dispatcher.tell(job_id, Ended(attempt, rank, outcome))
