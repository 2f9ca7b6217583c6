"""What many routes share: common arguments, the caller's identity, and checks of their role."""

import hmac
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Annotated, TypeVar

from fastapi import Depends, HTTPException, Query, Request
from fastapi.security import HTTPBearer
from starlette.datastructures import Headers

from plait.api.schemas import Page, Role
from plait.spec.strict import json_levels
from plait_coordinator import limits
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.problems import MAX_DEPTH, TOO_DEEP
from plait_coordinator.store.jobs import StoredJob

Row = TypeVar("Row")


async def _coordinator(request: Request) -> Coordinator:
    coordinator: Coordinator = request.app.state.coordinator
    return coordinator


CoordinatorDep = Annotated[Coordinator, Depends(_coordinator)]
Wait = Annotated[float, Query(ge=0, le=86_400, description="The most seconds to wait.")]
Limit = Annotated[int, Query(ge=1, le=1000, description="The most items in a page.")]
Cursor = Annotated[int | None, Query(ge=0, lt=2**63, description="The last page's `next`.")]


async def refuse_deep_nesting(request: Request) -> None:
    """A very deep document could be stored, and then fail every request that returns it."""
    with suppress(ValueError, RecursionError):  # Validation reports a body that is not JSON.
        if any(islice(json_levels(await request.json()), MAX_DEPTH, None)):
            raise HTTPException(422, TOO_DEEP)


LIMIT_DEPTH = Depends(refuse_deep_nesting)


def find_job(coordinator: Coordinator, id: str) -> StoredJob:
    """The job's current state, which an `await` may make stale."""
    if not id.isalnum() or (job := coordinator.dispatcher.get(id)) is None:
        raise _no_job(id)
    return job


def _no_job(id: str) -> HTTPException:
    return HTTPException(404, f"there is no job {id!r}")


def paginate(rows: list[Row], limit: int, key: str) -> Page[Row]:
    """A page, from up to `limit + 1` rows. Their attribute `key` is the cursor."""
    cursor = str(getattr(rows[limit - 1], key)) if len(rows) > limit else None
    return Page(items=rows[:limit], next=cursor)


@dataclass(frozen=True)
class Caller:
    """The holder of a token. `site` is set if the token is one site's."""

    name: str
    role: Role
    site: str | None = None
    expires_at: datetime | None = None
    max_requests: int | None = None
    max_queued_jobs: int | None = None

    def require_site(self, site: str | None) -> None:
        """Refuse a token that belongs to a different site."""
        if self.site is not None and self.site != site:
            raise HTTPException(403, f"this token acts only for site {self.site!r}")


ADMIN = Caller("admin", "admin")


def check_queue(coordinator: Coordinator, caller: Caller) -> None:
    limit = caller.max_queued_jobs or coordinator.settings.max_queued_jobs
    limits.check_queue(coordinator.dispatcher, caller.name, limit)


def authenticate(coordinator: Coordinator, headers: Headers) -> Caller:
    scheme, _, secret = headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not (secret := secret.strip()):
        detail = "send a token in the header 'Authorization: Bearer ...', or set PLAIT_TOKEN"
    elif hmac.compare_digest(secret.encode(), coordinator.admin_token.encode()):
        return ADMIN
    elif (token := coordinator.store.tokens.find(secret)) is None:
        detail = "the token is not valid at this coordinator, or has been revoked"
    elif token.has_expired:
        detail = (
            f"the token {token.name!r} expired on {token.expires_at:%Y-%m-%d at %H:%M} UTC; "
            "ask the coordinator's admin for a new one"
        )
    else:
        own = token.max_requests, token.max_queued_jobs
        return Caller(token.name, token.role, token.site, token.expires_at, *own)
    raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


async def identify(
    coordinator: CoordinatorDep,
    request: Request,
    _: Annotated[object, Depends(HTTPBearer(auto_error=False))],
) -> Caller:
    """The last argument puts the scheme into the OpenAPI document."""
    return authenticate(coordinator, request.headers)


async def hide_private_job(
    coordinator: CoordinatorDep, request: Request, caller: Annotated[Caller, Depends(identify)]
) -> None:
    """For the routes of a job. Another token's private job gets the answer of an unknown one."""
    if caller.role == "admin" or (id := request.path_params.get("id")) is None:
        return
    live = coordinator.dispatcher.live.get(id)
    owner = live.submission.private_to if live else coordinator.store.jobs.private_to(id)
    if owner not in (None, caller.name):
        raise _no_job(id)


def _require_role(*roles: Role) -> Callable[[Caller], Awaitable[Caller]]:
    async def check(caller: Annotated[Caller, Depends(identify)]) -> Caller:
        if caller.role != "admin" and caller.role not in roles:
            raise HTTPException(403, f"a token with the role {caller.role!r} may not do this")
        return caller

    return check


CAN_READ = Depends(_require_role("analyst", "reader"))
CAN_WRITE = Depends(_require_role("analyst"))
IS_SITE = Depends(_require_role("site"))

Anyone = Annotated[Caller, Depends(identify)]
Admin = Annotated[Caller, Depends(_require_role())]
Analyst = Annotated[Caller, CAN_WRITE]
Reader = Annotated[Caller, CAN_READ]
SiteCaller = Annotated[Caller, IS_SITE]
