"""What a dataset holds: its agreed schema, its federation map and how each part was read."""

from typing import Any

from plait.spec.strict import StrictModel
from plait.task import Task, algorithm


class InspectParams(StrictModel):
    """There are none."""


@algorithm("inspect", params=InspectParams)
def inspect(task: Task, params: InspectParams) -> dict[str, Any]:
    """Show a dataset's columns and types, its federation map and how its files were read."""
    columns = task.data.columns
    return {
        "schema": columns.schema(),
        "map": task.data.map.model_dump(mode="json"),
        "parts": columns.detected(),
    }
