"""What requests cost the coordinator: large jobs, a long queue, wide models and awkward bodies.

The workers are simulated. They register and send heartbeats, and run nothing.
"""

import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

from benchmarks.figures import Figure
from plait.algorithms.glm import glm
from plait.testing import run
from plait.transport.server import LocalRedis
from tests.support import bodies
from tests.support.cluster import Cluster, eventually

TASKS, JOBS, SITES, COLUMNS, LEASE = 1024, 500, 20, 2000, 10.0


@contextmanager
def _coordinator(lease: float) -> Iterator[Cluster]:
    with (
        TemporaryDirectory() as folder,
        LocalRedis() as redis,
        Cluster(Path(folder), redis.url, lease=lease) as cluster,
    ):
        eventually(cluster.is_ready)
        yield cluster


def _cpu_seconds(cluster: Cluster, action: Callable[..., Any], *given: Any, **named: Any) -> float:
    """The coordinator's processor time during a call, with that of its predictor."""

    def used() -> float:
        process = psutil.Process(cluster.coordinator.pid)
        return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))

    before = used()
    action(*given, **named)
    return used() - before


def _assignments() -> Iterator[Figure]:
    with _coordinator(600) as cluster:
        cluster.http.put("/v1/workers/w", json=bodies.registration("a", TASKS))
        parts = [{"site": "a", "path": f"{number}.csv"} for number in range(TASKS)]

        def submit_and_fetch() -> None:
            cluster.client.submit({"algorithm": "fit", "dataset": {"parts": parts}})
            assert len(cluster.http.get("/v1/workers/w/assignments").json()["items"]) == TASKS

        seconds = _cpu_seconds(cluster, submit_and_fetch)
    yield Figure(f"submit and assignments, {TASKS:,} tasks", seconds, "s of CPU", at_most=0.5)


def _queue() -> Iterator[Figure]:
    sites = [f"s{number}" for number in range(SITES)]
    spec = {"algorithm": "fit", "dataset": {"parts": [{"site": s, "path": "a"} for s in sites]}}
    with _coordinator(LEASE) as cluster:

        def beat() -> None:
            for site in sites[1:]:
                cluster.http.post(f"/v1/workers/{site}/heartbeat", json={}).raise_for_status()

        def idle(rounds: int = 5) -> None:
            for _ in range(rounds):
                beat()
                time.sleep(LEASE / 5)

        cluster.client.add_site(sites[0])
        for site in sites[1:]:
            cluster.http.put(f"/v1/workers/{site}", json=bodies.registration(site))
        empty, waits = _cpu_seconds(cluster, idle), []
        for number in range(JOBS):
            if number % 100 == 0:
                beat()
            start = time.perf_counter()
            cluster.client.submit(spec)
            waits.append(1000 * (time.perf_counter() - start))
        full = _cpu_seconds(cluster, idle)
        assert len(list(cluster.client.jobs("queued"))) == JOBS
    yield Figure(f"load with {SITES - 1} workers and no job", 100 * empty / LEASE, "% of a core")
    yield Figure(f"load with {JOBS} waiting jobs", 100 * full / LEASE, "% of a core", at_most=2)
    last, first = median(waits[-50:]), median(waits[:50])
    yield Figure(f"submit behind {JOBS} jobs", last, "ms", "the first 50", first, at_most=1.5)


def _wide_model() -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    names = [f"x{number}" for number in range(COLUMNS)]
    table = dict(zip([*names, "y"], rng.normal(size=(COLUMNS + 1, COLUMNS + 100)), strict=True))
    saved = run(glm, {"formula": "y ~ ."}, parts=[table]).artifacts["model.json"]
    with _coordinator(600) as cluster, cluster.http_as(None) as probe:
        cluster.http.put("/v1/workers/w", json=bodies.registration("a"))
        job = cluster.client.submit({"algorithm": "fit", "tasks": 1})
        cluster.http.put(f"/v1/tasks/{job.id}/1/0/artifacts/model.json", content=saved)
        report = {"task": [job.id, 1, 0], "outcome": {"ending": "succeeded"}}
        cluster.http.post("/v1/workers/w/heartbeat", json={"tasks": [report]})

        def predict(rows: int) -> float:
            body = b'{"rows":[%b]}' % b",".join([json.dumps([0.5] * COLUMNS).encode()] * rows)
            start = time.perf_counter()
            cluster.http.post(f"/v1/jobs/{job.id}/predict", content=body).raise_for_status()
            return time.perf_counter() - start

        with ThreadPoolExecutor(1) as pool:
            times, waits = pool.submit(lambda: [predict(rows) for rows in (1, 1600, 1)]), []
            while not times.done():
                waits.append(probe.get("/healthz").elapsed.total_seconds())
                time.sleep(0.01)
    yield Figure(f"one row's prediction, {COLUMNS:,} columns", times.result()[-1], "s")
    yield Figure("slowest /healthz during predictions", max(waits), "s", at_most=0.2)


def _awkward_bodies(size: int = 1 << 20) -> Iterator[Figure]:
    values, worst = bodies.awkward_values(size), 0.0
    with _coordinator(3600) as cluster:
        bodies.cap_memory(cluster, 1536)
        api = cluster.http.get("/openapi.json").json()
        for method, path, _, template in bodies.templates(api, bodies.good_requests(cluster)):
            for value in values.values():
                body = template.replace('"HOLE"', value)
                send = cluster.http.request
                seconds = _cpu_seconds(
                    cluster, send, method, path, content=body, headers=bodies.JSON
                )
                worst = max(worst, seconds)
        cluster.coordinator.require_alive()
    yield Figure(f"costliest awkward body of {size >> 20} MiB", worst, "s of CPU")


def figures() -> Iterator[Figure]:
    for measure in (_assignments, _queue, _wide_model, _awkward_bodies):
        yield from measure()
