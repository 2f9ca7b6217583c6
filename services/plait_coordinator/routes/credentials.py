"""Enrolling sites, making and revoking tokens, and telling a caller who they are."""

import logging
from importlib.metadata import version

from fastapi import APIRouter, HTTPException

from plait.api.credentials import (
    Enrolment,
    NewToken,
    RedisStatus,
    Site,
    SiteRequest,
    Status,
    Token,
    TokenRequest,
)
from plait.api.schemas import Page
from plait.api.work import PROTOCOL
from plait.spec.strict import suggest
from plait_coordinator.admission import known_sites
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.lifecycle.events import WorkerGone
from plait_coordinator.routes.callers import ADMIN, READS, Admin, Anyone, Caller
from plait_coordinator.routes.context import ThisCoordinator

log = logging.getLogger(__name__)

router = APIRouter(tags=["credentials"])


@router.get("/status")
async def get_status(coordinator: ThisCoordinator, caller: Anyone) -> Status:
    """Whose token this is, the coordinator's version and, for a site or an admin, its Redis."""
    watch = coordinator.redis
    redis = RedisStatus(
        url=watch.address,
        shards=watch.shards,
        problem=watch.problem,
        warnings=watch.warnings,
        task_users=watch.has_task_users,
    )
    return Status(
        version=version("plait"),
        protocol=PROTOCOL,
        redis=redis if caller.role in ("admin", "site") else None,
        **vars(caller),
    )


@router.get("/sites", dependencies=[READS])
async def list_sites(coordinator: ThisCoordinator) -> Page[Site]:
    """The sites that a job may name."""
    tokens = coordinator.store.tokens.named().values()
    online = [worker.site for worker in coordinator.roster.describe({}) if worker.state == "online"]
    items = [
        Site(
            name=site,
            tokens=[token.name for token in tokens if token.site == site],
            workers=online.count(site),
        )
        for site in known_sites(coordinator)
    ]
    return Page(items=items)


@router.post("/sites", status_code=201)
async def add_site(coordinator: ThisCoordinator, caller: Admin, site: SiteRequest) -> Enrolment:
    """Enrol a site. Its token, which has the site's name, is shown only now."""
    if site.name in coordinator.store.tokens.sites():
        detail = f"site {site.name!r} is enrolled already; give it a further token, or remove it"
        raise HTTPException(409, detail)
    made = _add_token(
        coordinator, caller, TokenRequest(name=site.name, role="site", site=site.name)
    )
    return Enrolment(name=site.name, token=made.token, url=coordinator.settings.public_url)


@router.delete("/sites/{name}", status_code=204)
async def remove_site(coordinator: ThisCoordinator, caller: Admin, name: str) -> None:
    """Revoke a site's tokens, drop its workers and forget it. Jobs that need it then wait."""
    if name not in (known := known_sites(coordinator)):
        raise HTTPException(404, f"there is no site {name!r}; {suggest(name, known)}")
    for token in coordinator.store.tokens.named().values():
        if token.site == name:
            _revoke(coordinator, caller, token)
    _drop_workers(coordinator, name)
    coordinator.roster.forget_site(name)


@router.get("/tokens")
async def list_tokens(coordinator: ThisCoordinator, _: Admin) -> Page[Token]:
    """The tokens that were made here. The coordinator's own admin token is not among them."""
    return Page(items=list(coordinator.store.tokens.named().values()))


@router.post("/tokens", status_code=201)
async def add_token(coordinator: ThisCoordinator, caller: Admin, request: TokenRequest) -> NewToken:
    """Make a token. It is shown only now."""
    return _add_token(coordinator, caller, request)


@router.delete("/tokens/{name}", status_code=204)
async def revoke_token(coordinator: ThisCoordinator, caller: Admin, name: str) -> None:
    """Revoke a token. If it is a site's, the attempts that run at that site end."""
    if (token := (known := coordinator.store.tokens.named()).get(name)) is None:
        raise HTTPException(404, f"there is no token {name!r}; {suggest(name, known)}")
    _revoke(coordinator, caller, token)
    if token.site is not None:
        _drop_workers(coordinator, token.site)


def _add_token(coordinator: Coordinator, caller: Caller, request: TokenRequest) -> NewToken:
    if request.name == ADMIN.name or request.name in coordinator.store.tokens.named():
        raise HTTPException(409, f"there is a token named {request.name!r} already")
    made = coordinator.store.tokens.add(request.name, request.role, request.site)
    log.info("%r made the %s token %r", caller.name, made.role, made.name)
    return made


def _revoke(coordinator: Coordinator, caller: Caller, token: Token) -> None:
    coordinator.store.tokens.revoke(token.name)
    log.info("%r revoked the %s token %r", caller.name, token.role, token.name)


def _drop_workers(coordinator: Coordinator, site: str) -> None:
    """End their attempts, and so their Redis users. One whose token still holds registers again."""
    for worker in coordinator.roster.describe({}):
        if worker.site == site:
            coordinator.dispatcher.tell_running(WorkerGone(worker.id, left=True))
            coordinator.roster.remove(worker.id)
    coordinator.workers_changed()
