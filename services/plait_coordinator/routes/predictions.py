"""Applying a finished job's model to the rows of a request. They are not kept."""

from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from plait_coordinator.routes.callers import READS
from plait_coordinator.routes.context import ThisCoordinator, find_job

router = APIRouter(prefix="/jobs/{id}", tags=["jobs"], dependencies=[READS])

# The predictor parses the body, so FastAPI does not know its form. `create_app` adds the schema.
_CONTENT = {"application/json": {"schema": {"$ref": "#/components/schemas/PredictRequest"}}}
_BODY = {"requestBody": {"required": True, "content": _CONTENT}}


@router.post("/predict", response_model=dict[str, list[Any]], openapi_extra=_BODY)
async def predict_rows(coordinator: ThisCoordinator, id: str, request: Request) -> Response:
    """A built-in model's outputs: `predictions` and others, each with an entry for every row."""
    body, store = await request.body(), coordinator.store
    job = coordinator.dispatcher.get(id)
    artifacts = store.blobs.named(id, "artifact") if job and job.state.state == "succeeded" else {}
    files = {name: str(store.folder.path(blob)) for name, blob in artifacts.items()}
    status, answer = await coordinator.predictor.ask(id, files, body)
    if status == 200:
        return Response(answer, media_type="application/json")
    if status != 204:
        raise HTTPException(status, answer.decode())
    if (state := (job or find_job(coordinator, id)).state.state) != "succeeded":
        raise HTTPException(409, f"job {id} has no model; it is {state}")
    raise HTTPException(422, f"the algorithm of job {id} makes no model to predict with")
