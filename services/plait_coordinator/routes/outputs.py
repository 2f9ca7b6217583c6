"""What a job leaves behind."""

from typing import Any

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

from plait.api.schemas import Artifact, Curve, Event, LogLine, Manifest, Page
from plait.spec.strict import suggest
from plait_coordinator.curves import curves
from plait_coordinator.documents import manifest
from plait_coordinator.routes.callers import READS
from plait_coordinator.routes.context import Cursor, Hub, Limit, cut, find_job
from plait_coordinator.routes.transfer import DOWNLOAD, send
from plait_coordinator.store.blobs import RESULT

router = APIRouter(prefix="/jobs/{id}", tags=["jobs"], dependencies=[READS])


@router.get("/result", response_model=dict[str, Any])
async def get_result(hub: Hub, id: str) -> FileResponse:
    """The result document, byte for byte as rank 0 wrote it."""
    state = find_job(hub, id).state
    blob = hub.store.blobs.get(id, "result", RESULT)
    if state.state != "succeeded" or blob is None:
        why = f"it failed: {state.error}" if state.error else f"it is {state.state}"
        raise HTTPException(409, f"job {id} has no result; {why}")
    return send(hub.store, blob, media_type="application/json")


@router.get("/manifest")
async def get_manifest(hub: Hub, id: str) -> Manifest:
    """The spec, software, CPUs, data fingerprints, attempts and the result's SHA-256."""
    return manifest(hub, find_job(hub, id))


@router.get("/events")
async def list_events(hub: Hub, id: str, limit: Limit = 1000, cursor: Cursor = None) -> Page[Event]:
    """The turns in the job's life, oldest first."""
    events = hub.store.journal.events(find_job(hub, id).id, limit + 1, cursor)
    items, after = cut(events, limit, lambda event: event.id)
    return Page(items=items, next=after)


@router.get("/logs")
async def list_logs(hub: Hub, id: str, limit: Limit = 1000, cursor: Cursor = None) -> Page[LogLine]:
    """What the tasks logged, in the order of arrival. A line's `id` also serves as a cursor."""
    lines = hub.store.journal.logs(find_job(hub, id).id, limit + 1, cursor)
    items, after = cut(lines, limit, lambda line: line.id)
    return Page(items=items, next=after)


@router.get("/curves")
async def list_curves(hub: Hub, id: str) -> Page[Curve]:
    """The history of each metric that rank 0 reports, at a sample of the steps."""
    latest = find_job(hub, id).state.tasks[0].progress
    return Page(items=curves(hub.store.journal, id, latest))


@router.get("/artifacts")
async def list_artifacts(hub: Hub, id: str) -> Page[Artifact]:
    """The files that the job has written."""
    return Page(items=hub.store.blobs.listing(find_job(hub, id).id, "artifact"))


@router.get("/artifacts/{name}", **DOWNLOAD)
async def get_artifact(hub: Hub, id: str, name: str) -> FileResponse:
    """One of the job's files. Ranges are honoured."""
    artifacts = hub.store.blobs.named(find_job(hub, id).id, "artifact")
    if name not in artifacts:
        raise HTTPException(404, f"job {id} has no artifact {name!r}; {suggest(name, artifacts)}")
    return send(hub.store, artifacts[name], filename=name)


@router.get("/matrices")
async def list_matrices(hub: Hub, id: str) -> Page[dict[str, Any]]:
    """The job's parameter matrices, each with its partition keys and their hosts."""
    return Page(items=list(_matrices(hub, id).values()))


@router.get("/matrices/{name}")
async def get_matrix(hub: Hub, id: str, name: str) -> dict[str, Any]:
    """One matrix's shape and partitions."""
    matrices = _matrices(hub, id)
    if name not in matrices:
        raise HTTPException(404, f"job {id} has no matrix {name!r}; {suggest(name, matrices)}")
    return matrices[name]


def _matrices(hub: Hub, id: str) -> dict[str, dict[str, Any]]:
    """The records of kind `matrix`. A task knows a partition's rank, and only we know its site."""
    sites = {rank: task.site for rank, task in enumerate(find_job(hub, id).state.tasks)}
    matrices = hub.store.journal.records(id, "matrix")
    for matrix in matrices.values():
        for partition in matrix.get("partitions", ()):
            partition["site"] = sites.get(partition.get("rank"))
    return {name: {"name": name} | matrix for name, matrix in matrices.items()}
