"""The dashboard's files. They hold no data, so they need no token: the page asks for one."""

from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse

_FILES = {path.name: path for path in (Path(__file__).parents[1] / "dashboard").iterdir()}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}

router = APIRouter(include_in_schema=False)


@router.get("/")
async def get_dashboard() -> FileResponse:
    return await get_dashboard_file("index.html")


@router.get("/docs")
async def get_docs() -> HTMLResponse:
    return get_swagger_ui_html(openapi_url="openapi.json", title="Plait - Swagger UI")


@router.get("/dashboard/{name}")
async def get_dashboard_file(name: str) -> FileResponse:
    if (path := _FILES.get(name)) is None:
        raise HTTPException(404, f"the dashboard has no file {name!r}")
    return FileResponse(path, media_type=_TYPES[path.suffix], headers=_HEADERS)
