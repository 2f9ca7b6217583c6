"""Who is calling, and whether they may. Every token is checked here and nowhere else."""

import hmac
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, HTTPException
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from plait_coordinator.routes.context import Hub

Role = Literal["admin", "analyst", "reader", "site"]

_bearer = HTTPBearer(auto_error=False)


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


async def identify(
    hub: Hub, credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> Caller:
    if credentials is None:
        detail = "send a token in the header 'Authorization: Bearer ...', or set PLAIT_TOKEN"
    elif hmac.compare_digest(credentials.credentials.encode(), hub.admin_token.encode()):
        return Caller("admin", "admin")
    else:
        detail = "the token is not valid at this coordinator"
    raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


def _admit(*roles: Role) -> Callable[[Caller], Awaitable[Caller]]:
    async def check(caller: Annotated[Caller, Depends(identify)]) -> Caller:
        if caller.role != "admin" and caller.role not in roles:
            raise HTTPException(403, f"a token with the role {caller.role!r} may not do this")
        return caller

    return check


READS = Depends(_admit("analyst", "reader"))
WRITES = Depends(_admit("analyst"))
WORKS = Depends(_admit("site"))

Analyst = Annotated[Caller, WRITES]
SiteCaller = Annotated[Caller, WORKS]
