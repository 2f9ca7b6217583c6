"""How a job's params name an uploaded file."""

from collections.abc import Iterator, Mapping
from typing import Any


def files_named(params: Mapping[str, Any] | list[Any]) -> Iterator[str]:
    """The NAME of each `{file: NAME}` in the value of some parameter."""
    for value in params.values() if isinstance(params, Mapping) else params:
        if isinstance(value, Mapping) and set(value) == {"file"} and isinstance(value["file"], str):
            yield value["file"]
        elif isinstance(value, Mapping | list):
            yield from files_named(value)
