"""The web application."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI

from plait.api.predictions import PredictRequest
from plait.api.schemas import Problem
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.gate import Gate
from plait_coordinator.prefix import PrefixMiddleware
from plait_coordinator.problems import MEDIA_TYPE, handle_errors
from plait_coordinator.routes import (
    credentials,
    dashboard,
    datasets,
    embeddings,
    files,
    jobs,
    outputs,
    predictions,
    probes,
    tasks,
    workers,
)
from plait_coordinator.routes.callers import identify

_PROBLEM = {
    "description": "A problem",
    "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}},
}
_ERRORS: dict[int | str, dict[str, Any]] = {"4XX": _PROBLEM, "5XX": _PROBLEM}
_GUARDED = (jobs, outputs, predictions, embeddings, datasets, files, credentials, workers, tasks)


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
    app.add_middleware(Gate, coordinator=coordinator)
    app.add_middleware(PrefixMiddleware, coordinator=coordinator)
    for routes in _GUARDED:
        app.include_router(routes.router, prefix="/v1", dependencies=[Depends(identify)])
    app.include_router(probes.router)
    app.include_router(dashboard.router)
    return app
