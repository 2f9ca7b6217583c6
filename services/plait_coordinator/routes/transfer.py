"""Streams files in and out, so that none is ever whole in memory."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import HTTPException, Request
from fastapi.responses import FileResponse

from plait.api.work import DIGEST_HEADER
from plait_coordinator.store import Store
from plait_coordinator.store.folder import Blob

_BYTES = "application/octet-stream"
_CONTENT = {"content": {_BYTES: {"schema": {"type": "string", "format": "binary"}}}}

# What the OpenAPI document says of a route that takes or gives a file.
UPLOAD: dict[str, Any] = {"openapi_extra": {"requestBody": _CONTENT}}
DOWNLOAD: dict[str, Any] = {"response_class": FileResponse, "responses": {200: _CONTENT}}


@asynccontextmanager
async def receive(store: Store, request: Request) -> AsyncIterator[Blob]:
    """The request's body as a file, inside a transaction that is to give it a name."""
    allowance = request.scope["plait.allowance"]
    allowance.limit = request.app.state.coordinator.settings.max_upload << 20
    length = request.headers.get("Content-Length")
    allowance.check(int(length or 0))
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
    store: Store, blob: Blob, filename: str | None = None, media_type: str = _BYTES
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
