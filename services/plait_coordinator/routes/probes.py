"""Probes, which need no token and so tell no address."""

import sqlalchemy as sa
from fastapi import APIRouter, HTTPException
from fastapi.responses import PlainTextResponse

from plait.api.schemas import Health
from plait_coordinator.routes.context import ThisCoordinator

router = APIRouter(tags=["probes"])


@router.get("/healthz")
async def alive() -> Health:
    """The process answers."""
    return Health()


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(coordinator: ThisCoordinator) -> PlainTextResponse:
    """Totals over jobs and workers, for Prometheus."""
    live = (job.state for job in coordinator.dispatcher.live.values())
    text = coordinator.dispatcher.metrics.render(live, coordinator.roster.describe({}))
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


@router.get("/readyz")
async def ready(coordinator: ThisCoordinator) -> Health:
    """The database and Redis answer too, so jobs can run."""
    coordinator.store.database.rows(sa.select(1))
    if coordinator.store.folder.is_full:
        raise HTTPException(503, "the coordinator's disk is full; delete old jobs or add room")
    if coordinator.redis.problem:
        raise HTTPException(503, "Redis is away or refuses writes; see the coordinator's log")
    return Health()
