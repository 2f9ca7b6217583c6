"""Removes jobs that ended long ago, with all that they left."""

import asyncio
import logging
import time

from plait_coordinator.store import Store

log = logging.getLogger(__name__)

_PAGE = 100
_LONGEST_REST_SECONDS = 600.0


async def remove_old_jobs(store: Store, keep_days: float) -> None:
    """One sweep, and the rest before the next."""
    keep_seconds = keep_days * 86400
    horizon, after = time.time() - keep_seconds, 0
    while jobs := [
        job for job in store.jobs.oldest(_PAGE, after) if job.submission.created_at < horizon
    ]:
        for job in jobs:
            if job.state.ended_at is not None and job.state.ended_at < horizon:
                store.delete_job(job.id)
                log.info("job %s: removed after %g days", job.id, keep_days, extra={"job": job.id})
                await asyncio.sleep(0)
        after = jobs[-1].number
    await asyncio.sleep(min(keep_seconds / 4, _LONGEST_REST_SECONDS))
