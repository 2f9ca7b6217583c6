"""A result as JSON, written so that equal results are equal bytes."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel

from plait.errors import UsageError


def to_plain(value: Any) -> Any:
    """`value` in JSON's types. JSON has no NaN or infinity, so those become null."""
    match value:
        case np.ndarray() | np.generic():
            return to_plain(value.tolist())
        case float():
            return value if math.isfinite(value) else None
        case None | bool() | int() | str():
            return value
        case Mapping():
            return {_key(key): to_plain(item) for key, item in value.items()}
        case list() | tuple():
            return [to_plain(item) for item in value]
        case BaseModel():
            return to_plain(value.model_dump(mode="json", by_alias=True))
    raise UsageError(
        f"a result cannot hold a {type(value).__name__}; "
        "use arrays, numbers, strings, lists and dicts"
    )


def _key(key: Any) -> str:
    plain = to_plain(key)
    return plain if isinstance(plain, str) else json.dumps(plain)


def encode(result: Any) -> bytes:
    document = to_plain({} if result is None else result)
    if not isinstance(document, dict):
        raise UsageError(f"an algorithm returns a dict, not a {type(result).__name__}")
    return json.dumps(document, allow_nan=False, separators=(",", ":")).encode()
