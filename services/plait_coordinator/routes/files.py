"""Streams files in and out without holding one in memory, and serves users' uploads."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import FileResponse

from plait.api.schemas import Artifact, Page
from plait.api.work import DIGEST_HEADER
from plait.spec.job import Name
from plait_coordinator.routes.dependencies import CAN_READ, CAN_WRITE, CoordinatorDep
from plait_coordinator.store import CoordinatorStore
from plait_coordinator.store.blobs import UPLOADS, Blob

_BYTES = "application/octet-stream"
_CONTENT = {"content": {_BYTES: {"schema": {"type": "string", "format": "binary"}}}}

# What the OpenAPI document says of a route that takes or gives a file.
UPLOAD: dict[str, Any] = {"openapi_extra": {"requestBody": _CONTENT}}
DOWNLOAD: dict[str, Any] = {"response_class": FileResponse, "responses": {200: _CONTENT}}


@asynccontextmanager
async def receive(store: CoordinatorStore, request: Request) -> AsyncIterator[Blob]:
    """The request's body as a file, inside the transaction that must record it."""
    body_limit = request.scope["plait.body_limit"]
    body_limit.limit = request.app.state.coordinator.settings.max_upload << 20
    length = request.headers.get("Content-Length")
    body_limit.check(int(length or 0))
    blob = await store.folder.receive(request.stream(), int(length) if length else None)
    try:
        if request.headers.get(DIGEST_HEADER, blob.sha256) != blob.sha256:
            raise HTTPException(400, f"the body does not match its {DIGEST_HEADER} header")
        with store.transaction():
            yield blob
    except BaseException:
        store.folder.remove(blob.file)
        raise


def send(
    store: CoordinatorStore, blob: Blob, filename: str | None = None, media_type: str = _BYTES
) -> FileResponse:
    if not store.folder.path(blob).exists():
        raise HTTPException(410, "the file is no longer in the coordinator's artifact folder")
    headers = {
        DIGEST_HEADER: blob.sha256,
        "ETag": f'"{blob.sha256}"',
        "X-Content-Type-Options": "nosniff",
    }
    response = FileResponse(store.folder.path(blob), 200, headers, media_type, filename=filename)
    response.chunk_size = 1 << 20
    return response


router = APIRouter(prefix="/files", tags=["files"])


@router.put("/{name}", dependencies=[CAN_WRITE], **UPLOAD)
async def put_file(coordinator: CoordinatorDep, name: Name, request: Request) -> Artifact:
    """Upload or replace a file, which params then name as `{"file": name}`."""
    async with receive(coordinator.store, request) as blob:
        coordinator.store.blobs.put(UPLOADS, "file", name, blob)
    return Artifact(name=name, size=blob.size, sha256=blob.sha256)


@router.get("", dependencies=[CAN_READ])
async def list_files(coordinator: CoordinatorDep) -> Page[Artifact]:
    """The uploaded files."""
    return Page(items=coordinator.store.blobs.listing(UPLOADS, "file"))


@router.delete("/{name}", status_code=204, dependencies=[CAN_WRITE])
async def delete_file(coordinator: CoordinatorDep, name: Name) -> None:
    """Remove a file. Jobs that were given it keep their own copy."""
    if not coordinator.store.delete_upload(name):
        raise HTTPException(404, f"no file has been uploaded as {name!r}")
