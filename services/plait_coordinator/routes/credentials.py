"""Enrolling sites, making and revoking tokens, and telling a caller who they are."""

import logging
from importlib.metadata import version

from fastapi import APIRouter, HTTPException

from plait.api.schemas import (
    Enrolment,
    NewToken,
    Page,
    RedisStatus,
    Site,
    SiteRequest,
    Status,
    Token,
    TokenRequest,
)
from plait.api.work import PROTOCOL
from plait.spec.strict import suggest
from plait_coordinator.admission import known_sites
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.routes.dependencies import (
    ADMIN,
    CAN_READ,
    Admin,
    Anyone,
    Caller,
    CoordinatorDep,
)

log = logging.getLogger(__name__)

router = APIRouter(tags=["credentials"])


@router.get("/status")
async def get_status(coordinator: CoordinatorDep, caller: Anyone) -> Status:
    """Whose token this is, the coordinator's version and, for a site or an admin, its Redis."""
    watch = coordinator.redis
    redis = RedisStatus(
        url=watch.address,
        shards=watch.shards,
        problem=watch.problem,
        warnings=watch.warnings,
        task_users=watch.has_task_users,
    )
    shown = redis if caller.role in ("admin", "site") else None
    return Status(
        version=version("plait"),
        protocol=PROTOCOL,
        redis=shown,
        task_users=watch.has_task_users,
        **vars(caller),
    )


@router.get("/sites", dependencies=[CAN_READ])
async def list_sites(coordinator: CoordinatorDep) -> Page[Site]:
    """The sites that a job may name."""
    tokens = coordinator.store.tokens.named().values()
    online = [
        worker.site for worker in coordinator.workers.describe({}) if worker.state == "online"
    ]
    items = []
    for site in known_sites(coordinator):
        names = [token.name for token in tokens if token.site == site]
        items.append(Site(name=site, tokens=names, workers=online.count(site)))
    return Page(items=items)


@router.post("/sites", status_code=201)
async def add_site(coordinator: CoordinatorDep, caller: Admin, site: SiteRequest) -> Enrolment:
    """Enrol a site. Its token, which has the site's name, is shown only now."""
    if site.name in coordinator.store.tokens.sites():
        detail = f"site {site.name!r} is enrolled already; give it a further token, or remove it"
        raise HTTPException(409, detail)
    request = TokenRequest(
        name=site.name, role="site", site=site.name, expires_in_days=site.expires_in_days
    )
    made = _add_token(coordinator, caller, request)
    return Enrolment(name=site.name, token=made.token, url=coordinator.settings.public_url)


@router.delete("/sites/{name}", status_code=204)
async def remove_site(coordinator: CoordinatorDep, caller: Admin, name: str) -> None:
    """Revoke a site's tokens, drop its workers and forget it. Jobs that need it then wait."""
    if name not in (known := known_sites(coordinator)):
        raise HTTPException(404, f"there is no site {name!r}; {suggest(name, known)}")
    for token in coordinator.store.tokens.named().values():
        if token.site == name:
            _revoke(coordinator, caller, token)
    coordinator.drop_workers(name)
    coordinator.workers.forget_site(name)


@router.get("/tokens")
async def list_tokens(coordinator: CoordinatorDep, _: Admin) -> Page[Token]:
    """The tokens that were made here. The coordinator's own admin token is not among them."""
    return Page(items=list(coordinator.store.tokens.named().values()))


@router.post("/tokens", status_code=201)
async def add_token(coordinator: CoordinatorDep, caller: Admin, request: TokenRequest) -> NewToken:
    """Make a token, which is shown only now. It may take the name of one that has expired."""
    return _add_token(coordinator, caller, request)


@router.delete("/tokens/{name}", status_code=204)
async def revoke_token(coordinator: CoordinatorDep, caller: Admin, name: str) -> None:
    """Revoke a token. If it is a site's, the attempts that run at that site end."""
    if (token := (known := coordinator.store.tokens.named()).get(name)) is None:
        raise HTTPException(404, f"there is no token {name!r}; {suggest(name, known)}")
    _revoke(coordinator, caller, token)
    if token.site is not None and not token.has_expired:
        coordinator.drop_workers(token.site)


def _add_token(coordinator: Coordinator, caller: Caller, request: TokenRequest) -> NewToken:
    known = coordinator.store.tokens.named().get(request.name)
    if request.name == ADMIN.name or (known and not known.has_expired):
        raise HTTPException(409, f"there is a token named {request.name!r} already")
    if known:
        _revoke(coordinator, caller, known)
    made = coordinator.store.tokens.add(request)
    log.info("%r made the %s token %r", caller.name, made.role, made.name)
    return made


def _revoke(coordinator: Coordinator, caller: Caller, token: Token) -> None:
    coordinator.store.tokens.revoke(token.name)
    log.info("%r revoked the %s token %r", caller.name, token.role, token.name)
