"""The arguments that many routes share."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Query, Request

from plait.spec.strict import json_levels
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.problems import MAX_DEPTH, TOO_DEEP
from plait_coordinator.store.jobs import StoredJob

Row = TypeVar("Row")


async def _coordinator(request: Request) -> Coordinator:
    coordinator: Coordinator = request.app.state.coordinator
    return coordinator


ThisCoordinator = Annotated[Coordinator, Depends(_coordinator)]
Wait = Annotated[float, Query(ge=0, le=86_400, description="The most seconds to wait.")]
Limit = Annotated[int, Query(ge=1, le=1000, description="The most items in a page.")]
Cursor = Annotated[int | None, Query(ge=0, lt=2**63, description="The last page's `next`.")]


async def refuse_deep_nesting(request: Request) -> None:
    """A very deep document could be stored, and then fail every request that returns it."""
    with suppress(ValueError, RecursionError):  # Validation reports a body that is not JSON.
        if any(islice(json_levels(await request.json()), MAX_DEPTH, None)):
            raise HTTPException(422, TOO_DEEP)


SHALLOW = Depends(refuse_deep_nesting)


def find_job(coordinator: Coordinator, id: str) -> StoredJob:
    """The job as it is now. Look it up again after any `await`."""
    if not id.isalnum() or (job := coordinator.dispatcher.get(id)) is None:
        raise HTTPException(404, f"there is no job {id!r}")
    return job


def cut(rows: Sequence[Row], limit: int, key: Callable[[Row], Any]) -> tuple[list[Row], str | None]:
    """A page and its `next`, from up to `limit + 1` rows."""
    return list(rows[:limit]), str(key(rows[limit - 1])) if len(rows) > limit else None
