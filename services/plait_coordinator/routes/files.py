"""Files that users upload for jobs to read."""

from fastapi import APIRouter, HTTPException, Request

from plait.api.schemas import Artifact, Page
from plait.spec.job import Name
from plait_coordinator.routes.callers import READS, WRITES
from plait_coordinator.routes.context import ThisCoordinator
from plait_coordinator.routes.transfer import UPLOAD, receive
from plait_coordinator.store.blobs import UPLOADS

router = APIRouter(prefix="/files", tags=["files"])


@router.put("/{name}", dependencies=[WRITES], **UPLOAD)
async def put_file(coordinator: ThisCoordinator, name: Name, request: Request) -> Artifact:
    """Upload or replace a file, which params then name as `{"file": name}`."""
    async with receive(coordinator.store, request) as blob:
        coordinator.store.blobs.put(UPLOADS, "file", name, blob)
    return Artifact(name=name, size=blob.size, sha256=blob.sha256)


@router.get("", dependencies=[READS])
async def list_files(coordinator: ThisCoordinator) -> Page[Artifact]:
    """The uploaded files."""
    return Page(items=coordinator.store.blobs.listing(UPLOADS, "file"))


@router.delete("/{name}", status_code=204, dependencies=[WRITES])
async def delete_file(coordinator: ThisCoordinator, name: Name) -> None:
    """Remove a file. Jobs that were given it keep their own copy."""
    if not coordinator.store.delete_upload(name):
        raise HTTPException(404, f"no file has been uploaded as {name!r}")
