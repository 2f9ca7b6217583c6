"""A job's outputs: result, manifest, events, logs, metrics, artifacts and matrices."""

from typing import Any

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

from plait.api.schemas import Artifact, Curve, Event, LogLine, Manifest, Page
from plait.spec.strict import suggest
from plait_coordinator.curves import curves
from plait_coordinator.documents import manifest
from plait_coordinator.routes.dependencies import (
    CAN_READ,
    CoordinatorDep,
    Cursor,
    Limit,
    find_job,
    paginate,
)
from plait_coordinator.routes.files import DOWNLOAD, send
from plait_coordinator.store.blobs import RESULT, checkpoint_name

router = APIRouter(prefix="/jobs/{id}", tags=["jobs"], dependencies=[CAN_READ])


@router.get("/result", response_model=dict[str, Any])
async def get_result(coordinator: CoordinatorDep, id: str) -> FileResponse:
    """The result document, byte for byte as rank 0 wrote it."""
    state = find_job(coordinator, id).state
    blob = coordinator.store.blobs.get(id, "result", RESULT)
    if state.state != "succeeded" or blob is None:
        why = f"it failed: {state.error}" if state.error else f"it is {state.state}"
        raise HTTPException(409, f"job {id} has no result; {why}")
    return send(coordinator.store, blob, media_type="application/json")


@router.get("/manifest")
async def get_manifest(coordinator: CoordinatorDep, id: str) -> Manifest:
    """The spec, software, CPUs, data fingerprints, attempts and the result's SHA-256."""
    return manifest(coordinator, find_job(coordinator, id))


@router.get("/events")
async def list_events(
    coordinator: CoordinatorDep, id: str, limit: Limit = 1000, cursor: Cursor = None
) -> Page[Event]:
    """What has happened to the job, oldest first."""
    events = coordinator.store.journal.events(find_job(coordinator, id).id, limit + 1, cursor)
    return paginate(events, limit, "id")


@router.get("/logs")
async def list_logs(
    coordinator: CoordinatorDep, id: str, limit: Limit = 1000, cursor: Cursor = None
) -> Page[LogLine]:
    """What the tasks logged, in the order of arrival. A line's `id` also serves as a cursor."""
    lines = coordinator.store.journal.logs(find_job(coordinator, id).id, limit + 1, cursor)
    return paginate(lines, limit, "id")


@router.get("/curves")
async def list_curves(coordinator: CoordinatorDep, id: str) -> Page[Curve]:
    """The history of each metric that rank 0 reports, at a sample of the steps."""
    latest = find_job(coordinator, id).state.tasks[0].progress
    return Page(items=curves(coordinator.store.journal, id, latest))


@router.get("/artifacts")
async def list_artifacts(coordinator: CoordinatorDep, id: str) -> Page[Artifact]:
    """The files that the job has written."""
    return Page(items=coordinator.store.blobs.listing(find_job(coordinator, id).id, "artifact"))


@router.get("/artifacts/{name}", **DOWNLOAD)
async def get_artifact(coordinator: CoordinatorDep, id: str, name: str) -> FileResponse:
    """One of the job's files. Ranges are honoured."""
    artifacts = coordinator.store.blobs.named(find_job(coordinator, id).id, "artifact")
    if name not in artifacts:
        raise HTTPException(404, f"job {id} has no artifact {name!r}; {suggest(name, artifacts)}")
    return send(coordinator.store, artifacts[name], filename=name)


@router.get("/checkpoint", **DOWNLOAD)
async def get_checkpoint_model(coordinator: CoordinatorDep, id: str) -> FileResponse:
    """The trained weights at the last checkpoint of a job that trains a model in rounds."""
    state = find_job(coordinator, id).state
    name = checkpoint_name(state.checkpoint, "model") if state.checkpoint else ""
    if (blob := coordinator.store.blobs.get(id, "checkpoint", name)) is None:
        raise HTTPException(404, f"job {id} has no checkpoint of a model that is trained in rounds")
    return send(coordinator.store, blob, filename=state.model)


@router.get("/matrices")
async def list_matrices(coordinator: CoordinatorDep, id: str) -> Page[dict[str, Any]]:
    """The job's parameter matrices, each with its partition keys and their hosts."""
    return Page(items=list(_matrices(coordinator, id).values()))


@router.get("/matrices/{name}")
async def get_matrix(coordinator: CoordinatorDep, id: str, name: str) -> dict[str, Any]:
    """One matrix's shape and partitions."""
    matrices = _matrices(coordinator, id)
    if name not in matrices:
        raise HTTPException(404, f"job {id} has no matrix {name!r}; {suggest(name, matrices)}")
    return matrices[name]


def _matrices(coordinator: CoordinatorDep, id: str) -> dict[str, dict[str, Any]]:
    """The records of kind `matrix`. Tasks give each partition's rank; this adds its site."""
    sites = {rank: task.site for rank, task in enumerate(find_job(coordinator, id).state.tasks)}
    matrices = coordinator.store.journal.records(id, "matrix")
    for matrix in matrices.values():
        for partition in matrix.get("partitions", ()):
            partition["site"] = sites.get(partition.get("rank"))
    return {name: {"name": name} | matrix for name, matrix in matrices.items()}
