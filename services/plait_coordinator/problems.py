"""Turns every error into an RFC 9457 problem."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import InterfaceError, OperationalError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from plait.api.schemas import Problem
from plait.errors import InputError
from plait.spec.job import NAME_PATTERN, NAME_RULE
from plait.spec.strict import shorten
from plait_coordinator.store.blobs import ArtifactDiskFullError

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"
MAX_DEPTH = 100
TOO_DEEP = f"the body is nested more than {MAX_DEPTH} levels deep"
_MAX_DETAIL = 2000


def handle_errors(app: FastAPI) -> None:
    expected = (
        HTTPException,
        RequestValidationError,
        InputError,
        ArtifactDiskFullError,
        ClientDisconnect,
    )
    for kind in (*expected, OperationalError, InterfaceError, Exception):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, error: Exception) -> JSONResponse:
    match error:
        case HTTPException(status_code=400, __cause__=RecursionError()):
            return problem(422, TOO_DEEP)
        case HTTPException(status_code=400, __cause__=ValueError()):
            return problem(422, "the body is not JSON: it is not UTF-8, or has too long a number")
        case HTTPException():
            return problem(error.status_code, error.detail, error.headers)
        case RequestValidationError():
            return problem(422, _explain(error))
        case InputError():
            return problem(422, str(error))
        case ArtifactDiskFullError():
            return problem(507, str(error))
        case ClientDisconnect():
            return problem(400, "the request was cut off")
        case OperationalError() | InterfaceError():
            log.error("the database failed: %s", error.orig)
            request.app.state.coordinator.store.folder.release_reserve()
            return problem(503, "the coordinator's database is away or full; see its log")
    return problem(500, "the coordinator has met a bug; see its log")


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    detail = shorten(detail, _MAX_DETAIL).encode(errors="backslashreplace").decode()
    document = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail)
    return JSONResponse(document.model_dump(), status, headers, MEDIA_TYPE)


def _explain(error: RequestValidationError) -> str:
    if isinstance(error.body, bytes):
        return "send the body as JSON, with the header 'Content-Type: application/json'"
    faults = []
    for fault in error.errors()[:10]:
        if fault["type"] == "json_invalid":
            return f"the body is not JSON: {fault['ctx']['error']} at character {fault['loc'][-1]}"
        place = ".".join(str(step) for step in fault["loc"][1:])
        message = fault["msg"].removeprefix("Value error, ")
        if fault.get("ctx", {}).get("pattern") == NAME_PATTERN:
            message = f"a name has {NAME_RULE}"
        if not place and fault["type"] != "value_error":
            place = fault["loc"][0]
        faults.append(shorten(f"{place}: {message}" if place else message, 500))
    return "; ".join(faults)
