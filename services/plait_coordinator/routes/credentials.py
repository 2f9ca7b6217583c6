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
from plait_coordinator.routes.context import Hub

log = logging.getLogger(__name__)

router = APIRouter(tags=["credentials"])


@router.get("/status")
async def get_status(hub: Hub, caller: Anyone) -> Status:
    """Whose token this is, the coordinator's version and, for a site or an admin, its Redis."""
    watch = hub.redis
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
async def list_sites(hub: Hub) -> Page[Site]:
    """The sites that a job may name."""
    tokens = hub.store.tokens.named().values()
    online = [worker.site for worker in hub.roster.describe({}) if worker.state == "online"]
    items = [
        Site(
            name=site,
            tokens=[token.name for token in tokens if token.site == site],
            workers=online.count(site),
        )
        for site in known_sites(hub)
    ]
    return Page(items=items)


@router.post("/sites", status_code=201)
async def add_site(hub: Hub, caller: Admin, site: SiteRequest) -> Enrolment:
    """Enrol a site. Its token, which has the site's name, is shown only now."""
    if site.name in hub.store.tokens.sites():
        detail = f"site {site.name!r} is enrolled already; give it a further token, or remove it"
        raise HTTPException(409, detail)
    made = _add_token(hub, caller, TokenRequest(name=site.name, role="site", site=site.name))
    return Enrolment(name=site.name, token=made.token, url=hub.settings.public_url)


@router.delete("/sites/{name}", status_code=204)
async def remove_site(hub: Hub, caller: Admin, name: str) -> None:
    """Revoke a site's tokens, drop its workers and forget it. Jobs that need it then wait."""
    if name not in (known := known_sites(hub)):
        raise HTTPException(404, f"there is no site {name!r}; {suggest(name, known)}")
    for token in hub.store.tokens.named().values():
        if token.site == name:
            _revoke(hub, caller, token)
    _drop_workers(hub, name)
    hub.roster.forget_site(name)


@router.get("/tokens")
async def list_tokens(hub: Hub, _: Admin) -> Page[Token]:
    """The tokens that were made here. The coordinator's own admin token is not among them."""
    return Page(items=list(hub.store.tokens.named().values()))


@router.post("/tokens", status_code=201)
async def add_token(hub: Hub, caller: Admin, request: TokenRequest) -> NewToken:
    """Make a token. It is shown only now."""
    return _add_token(hub, caller, request)


@router.delete("/tokens/{name}", status_code=204)
async def revoke_token(hub: Hub, caller: Admin, name: str) -> None:
    """Revoke a token. If it is a site's, the attempts that run at that site end."""
    if (token := (known := hub.store.tokens.named()).get(name)) is None:
        raise HTTPException(404, f"there is no token {name!r}; {suggest(name, known)}")
    _revoke(hub, caller, token)
    if token.site is not None:
        _drop_workers(hub, token.site)


def _add_token(hub: Coordinator, caller: Caller, request: TokenRequest) -> NewToken:
    if request.name == ADMIN.name or request.name in hub.store.tokens.named():
        raise HTTPException(409, f"there is a token named {request.name!r} already")
    made = hub.store.tokens.add(request.name, request.role, request.site)
    log.info("%r made the %s token %r", caller.name, made.role, made.name)
    return made


def _revoke(hub: Coordinator, caller: Caller, token: Token) -> None:
    hub.store.tokens.revoke(token.name)
    log.info("%r revoked the %s token %r", caller.name, token.role, token.name)


def _drop_workers(hub: Coordinator, site: str) -> None:
    """End their attempts, and so their Redis users. One whose token still holds registers again."""
    for worker in hub.roster.describe({}):
        if worker.site == site:
            hub.dispatcher.tell_all(WorkerGone(worker.id, left=True))
            hub.roster.remove(worker.id)
    hub.workers_changed()
