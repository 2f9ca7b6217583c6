"""What Prometheus scrapes. It needs no token, so it holds totals and names no job or site."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from plait.api.schemas import FINAL_STATES, Worker
from plait_coordinator.lifecycle.state import JobState

_LIVE_STATES = ("queued", "running", "recovering")
_WORKER_STATES = ("online", "draining", "lost", "no_route")


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"plait_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"plait_{name}", meaning, labels, registry=registry)

        self._ended = counter("jobs_ended", "Jobs that have ended.", "state")
        self._recoveries = counter("recoveries", "Attempts that were rolled back.")
        self._bytes = counter("sent_bytes", "What tasks have written to Redis.")
        self._seconds = counter("collective_seconds", "Time that tasks spent in collective calls.")
        self._jobs = gauge("jobs", "Jobs that have not ended.", "state")
        self._workers = gauge("workers", "Registered workers.", "state")
        self._lag = gauge("tail_lag", "The most puts of one producer that a consumer has not read.")
        for state in FINAL_STATES:
            self._ended.labels(state)

    def count(self, before: JobState, after: JobState) -> None:
        """Add what has happened between two states of a job."""
        if after.ended and not before.ended:
            self._ended.labels(after.state).inc()
        self._recoveries.inc((before.state, after.state) == ("running", "recovering"))
        if after.tasks is before.tasks:
            return
        self._bytes.inc(max(after.bytes_sent - before.bytes_sent, 0))
        for old, new in zip(before.tasks, after.tasks, strict=True):
            if new is not old:
                added = new.progress.collective_seconds - old.progress.collective_seconds
                self._seconds.inc(max(added, 0))

    def render(self, live: Iterable[JobState], workers: Iterable[Worker]) -> bytes:
        jobs, states = list(live), [worker.state for worker in workers]
        for state in _LIVE_STATES:
            self._jobs.labels(state).set(sum(job.state == state for job in jobs))
        for state in _WORKER_STATES:
            self._workers.labels(state).set(sum(seen == state for seen in states))
        lags = (task.progress.tail_lag for job in jobs for task in job.tasks if task.live)
        self._lag.set(max(lags, default=0))
        return generate_latest(self._registry)
