"""The routes that need no token, and so reveal no data: probes, metrics and the web pages."""

from pathlib import Path

import sqlalchemy as sa
from fastapi import APIRouter, HTTPException
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse, PlainTextResponse

from plait.api.schemas import Health
from plait.transport import tunnel
from plait_coordinator.routes.dependencies import CoordinatorDep

router = APIRouter(tags=["probes"])


@router.get("/healthz")
async def alive() -> Health:
    """Succeeds as long as the process runs."""
    return Health()


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(coordinator: CoordinatorDep) -> PlainTextResponse:
    """Totals over jobs and workers, for Prometheus."""
    live = (
        job.state for job in coordinator.dispatcher.live.values() if not job.submission.spec.private
    )
    text = coordinator.dispatcher.metrics.render(live, coordinator.workers.describe({}))
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


@router.get("/readyz")
async def ready(coordinator: CoordinatorDep) -> Health:
    """The database and Redis answer too, so jobs can run."""
    coordinator.store.database.rows(sa.select(1))
    if coordinator.store.folder.is_full:
        raise HTTPException(503, "the coordinator's disk is full; delete old jobs or add room")
    if coordinator.redis.problem:
        raise HTTPException(503, "Redis is away or refuses writes; see the coordinator's log")
    return Health()


@router.get(tunnel.PATH, include_in_schema=False)
async def refuse_plain_request() -> None:
    """A request for a WebSocket goes to the gateway, so this one has lost its header on the way."""
    raise HTTPException(426, tunnel.NOT_A_WEBSOCKET)


_FILES = {path.name: path for path in (Path(__file__).parents[1] / "dashboard").iterdir()}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


@router.get("/", include_in_schema=False)
async def get_dashboard() -> FileResponse:
    return await get_dashboard_file("index.html")


@router.get("/docs", include_in_schema=False)
async def get_docs() -> HTMLResponse:
    return get_swagger_ui_html(openapi_url="openapi.json", title="Plait - Swagger UI")


@router.get("/dashboard/{name}", include_in_schema=False)
async def get_dashboard_file(name: str) -> FileResponse:
    if (path := _FILES.get(name)) is None:
        raise HTTPException(404, f"the dashboard has no file {name!r}")
    return FileResponse(path, media_type=_TYPES[path.suffix], headers=_HEADERS)
