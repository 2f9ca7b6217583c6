"""Who is calling, and whether they may. Every token is checked here and nowhere else."""

import hmac
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBearer
from starlette.datastructures import Headers

from plait.api.credentials import Role
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.routes.context import ThisCoordinator


@dataclass(frozen=True)
class Caller:
    """The holder of a token. `site` is set if the token is one site's."""

    name: str
    role: Role
    site: str | None = None

    def act_for(self, site: str | None) -> None:
        """Refuse a site's token in another site's business."""
        if self.site is not None and self.site != site:
            raise HTTPException(403, f"this token acts only for site {self.site!r}")


ADMIN = Caller("admin", "admin")


def authenticate(coordinator: Coordinator, headers: Headers) -> Caller:
    scheme, _, secret = headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not (secret := secret.strip()):
        detail = "send a token in the header 'Authorization: Bearer ...', or set PLAIT_TOKEN"
    elif hmac.compare_digest(secret.encode(), coordinator.admin_token.encode()):
        return ADMIN
    elif token := coordinator.store.tokens.find(secret):
        return Caller(token.name, token.role, token.site)
    else:
        detail = "the token is not valid at this coordinator, or has been revoked"
    raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


async def identify(
    coordinator: ThisCoordinator,
    request: Request,
    _: Annotated[object, Depends(HTTPBearer(auto_error=False))],
) -> Caller:
    """The last argument puts the scheme into the OpenAPI document."""
    return authenticate(coordinator, request.headers)


def _admit(*roles: Role) -> Callable[[Caller], Awaitable[Caller]]:
    async def check(caller: Annotated[Caller, Depends(identify)]) -> Caller:
        if caller.role != "admin" and caller.role not in roles:
            raise HTTPException(403, f"a token with the role {caller.role!r} may not do this")
        return caller

    return check


READS = Depends(_admit("analyst", "reader"))
WRITES = Depends(_admit("analyst"))
WORKS = Depends(_admit("site"))

Anyone = Annotated[Caller, Depends(identify)]
Admin = Annotated[Caller, Depends(_admit())]
Analyst = Annotated[Caller, WRITES]
SiteCaller = Annotated[Caller, WORKS]
