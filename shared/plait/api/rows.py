"""Sends a caller's rows, in whatever form they come, to the route that predicts."""

import json
from typing import Any

from pydantic import ValidationError

from plait.api.connection import Connection
from plait.api.predictions import MAX_ROWS, PredictRequest
from plait.errors import InputError
from plait.spec.strict import explain


def request_predictions(
    connection: Connection, job_route: str, rows: Any, unknown: str
) -> dict[str, Any]:
    """Send the rows, as many at a time as the route takes, and join the answers."""
    listed, joined = _as_list(rows), dict[str, Any]()
    for begin in range(0, max(len(listed), 1), MAX_ROWS):
        piece = [_plain(row) for row in listed[begin : begin + MAX_ROWS]]
        try:
            request = PredictRequest.model_validate({"rows": piece, "unknown": unknown})
        except ValidationError as error:
            raise InputError(explain(error)[:500]) from None
        answer = json.loads(connection.call("POST", f"{job_route}/predict", request))
        for name, values in answer.items():
            joined[name] = values if name == "classes" else joined.get(name, []) + values
    return joined


def _as_list(rows: Any) -> list[Any]:
    if hasattr(rows, "to_dicts"):  # Polars
        return list(rows.to_dicts())
    if hasattr(rows, "iloc"):  # pandas
        return list(rows.astype(object).where(rows.notna(), None).to_dict("records"))
    if isinstance(rows, str | dict) or not hasattr(rows, "__iter__"):
        raise InputError("give a list of rows, an array or a frame; plait.predict reads files")
    return list(rows)


def _plain(value: Any) -> Any:
    """Without NumPy's types, and with None for NaN."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {name: _plain(cell) for name, cell in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(cell) for cell in value]
    return None if value != value else value
