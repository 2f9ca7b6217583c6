"""The arguments that many routes share."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Query, Request

from plait_coordinator.coordinator import Coordinator
from plait_coordinator.store.jobs import StoredJob

Row = TypeVar("Row")


async def _coordinator(request: Request) -> Coordinator:
    coordinator: Coordinator = request.app.state.coordinator
    return coordinator


ThisCoordinator = Annotated[Coordinator, Depends(_coordinator)]
Wait = Annotated[float, Query(ge=0, le=86_400, description="The most seconds to wait.")]
Limit = Annotated[int, Query(ge=1, le=1000, description="The most items in a page.")]
Cursor = Annotated[int | None, Query(ge=0, lt=2**63, description="The last page's `next`.")]


def find_job(coordinator: Coordinator, id: str) -> StoredJob:
    """The job as it is now. Look it up again after any `await`."""
    if not id.isalnum() or (job := coordinator.dispatcher.get(id)) is None:
        raise HTTPException(404, f"there is no job {id!r}")
    return job


def cut(rows: Sequence[Row], limit: int, key: Callable[[Row], Any]) -> tuple[list[Row], str | None]:
    """A page and its `next`, from up to `limit + 1` rows."""
    return list(rows[:limit]), str(key(rows[limit - 1])) if len(rows) > limit else None
