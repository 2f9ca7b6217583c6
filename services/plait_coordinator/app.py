"""The web application."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI

from plait.api.schemas import PredictRequest, Problem
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.middleware import AuthMiddleware, LingerMiddleware, PrefixMiddleware
from plait_coordinator.problems import MEDIA_TYPE, handle_errors
from plait_coordinator.routes import (
    credentials,
    datasets,
    files,
    jobs,
    models,
    outputs,
    public,
    tasks,
    workers,
)
from plait_coordinator.routes.dependencies import hide_private_job, identify

_PROBLEM = {
    "description": "A problem",
    "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}},
}
_ERRORS: dict[int | str, dict[str, Any]] = {"4XX": _PROBLEM, "5XX": _PROBLEM}
_SHOW_A_JOB = (jobs, outputs, models)
_NEED_A_TOKEN = (*_SHOW_A_JOB, datasets, files, credentials, workers, tasks)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["schemas"]["PredictRequest"] = PredictRequest.model_json_schema()
        return document


def create_app(coordinator: Coordinator) -> FastAPI:
    app = _App(
        title="Plait",
        summary="Train models on data spread over machines or institutions.",
        version=version("plait"),
        lifespan=lambda _: coordinator.running(),
        responses=_ERRORS,
        servers=[{"url": "."}],  # Relative, so that it holds behind a proxy that adds a prefix.
        docs_url=None,
        redoc_url=None,
    )
    app.state.coordinator = coordinator
    handle_errors(app)
    app.add_middleware(AuthMiddleware, coordinator=coordinator)
    app.add_middleware(PrefixMiddleware, coordinator=coordinator)
    app.add_middleware(LingerMiddleware)
    for routes in _NEED_A_TOKEN:
        checks = [identify, hide_private_job] if routes in _SHOW_A_JOB else [identify]
        app.include_router(routes.router, prefix="/v1", dependencies=[Depends(c) for c in checks])
    app.include_router(public.router)
    return app
