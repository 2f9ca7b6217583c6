"""How a job's params name an uploaded file."""

from collections.abc import Iterator
from typing import Any

from plait.spec.strict import json_levels


def files_named(params: dict[str, Any]) -> Iterator[str]:
    """The NAME of each `{file: NAME}` in the value of some parameter."""
    for level in json_levels(list(params.values())):
        for value in level:
            if isinstance(value, dict) and len(value) == 1 and isinstance(value.get("file"), str):
                yield value["file"]
