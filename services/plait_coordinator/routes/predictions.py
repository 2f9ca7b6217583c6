"""Applying a finished job's model to the rows of a request. They are not kept."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from plait.api.predictions import PredictRequest
from plait_coordinator.routes.callers import READS
from plait_coordinator.routes.context import ThisCoordinator, find_job

router = APIRouter(prefix="/jobs/{id}", tags=["jobs"], dependencies=[READS])

_MAX_CELLS = 1 << 25


@router.post("/predict", response_model=dict[str, list[Any]])
async def predict_rows(
    coordinator: ThisCoordinator, id: str, request: PredictRequest
) -> JSONResponse:
    """A built-in model's outputs: `predictions` and others, each with an entry for every row."""
    if (state := find_job(coordinator, id).state.state) != "succeeded":
        raise HTTPException(409, f"job {id} has no model; it is {state}")
    artifacts = coordinator.store.blobs.named(id, "artifact")
    files = {name: coordinator.store.folder.path(blob) for name, blob in artifacts.items()}
    return await run_in_threadpool(_answer, id, files, request)


def _answer(id: str, files: Mapping[str, Path], request: PredictRequest) -> JSONResponse:
    # A coordinator that is never asked for a prediction loads neither Polars nor SciPy.
    from plait.algorithms.common.fitted import MODEL_FILE, Model, find_builtin
    from plait.predict import predict

    def read(name: str) -> bytes:
        try:
            return files[name].read_bytes()
        except (KeyError, FileNotFoundError):
            raise HTTPException(409, f"job {id} has no model: it has no {name}") from None

    if MODEL_FILE not in files:
        raise HTTPException(422, f"the algorithm of job {id} makes no model to predict with")
    model = Model(read)
    if (algorithm := find_builtin(model.algorithm)) is None:
        raise HTTPException(
            422,
            f"{model.algorithm!r} is not built in, and the coordinator runs no other code; "
            "use `plait predict` where it is installed",
        )
    width = 0 if model.encoding.sparse else len(model.encoding.names)
    if len(request.rows) * width > _MAX_CELLS:
        raise HTTPException(413, f"this model takes {_MAX_CELLS // width:,} rows in a request")
    return JSONResponse(predict(model, request.rows, unknown=request.unknown, algorithm=algorithm))
