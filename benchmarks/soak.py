"""Whether memory levels off and Redis is left empty, over a long job and over many short ones.

Growth is that of the resident size over the second half of each run.
"""

from collections.abc import Iterator
from contextlib import suppress
from tempfile import TemporaryDirectory
from time import perf_counter

import psutil
from redis import Redis

from benchmarks.figures import Figure
from plait.transport.server import LocalRedis
from tests.support.cluster import Cluster, eventually
from tests.support.gates import Gate

ROUNDS, JOBS, AT_ONCE = 20_000, 200, 20
LEVEL_MIB = 2


def _resident(processes: dict[str, psutil.Process]) -> dict[str, float]:
    return {name: process.memory_info().rss / 2**20 for name, process in processes.items()}


def _growth(run: str, halfway: dict[str, float], last: dict[str, float]) -> Iterator[Figure]:
    for name, size in last.items():
        label = f"{run}: growth of {name}, now {size:.0f} MiB"
        yield Figure(label, size - halfway[name], "MiB", at_most=LEVEL_MIB)


def _long_job(cluster: Cluster, services: dict[str, psutil.Process]) -> Iterator[Figure]:
    gates = [Gate(cluster.folder, 0, "step", step) for step in (ROUNDS // 2, ROUNDS - 1)]
    params = {"steps": ROUNDS, "width": 512, "gates": [gate.spec for gate in gates]}
    job = cluster.client.submit(
        {"algorithm": "descent", "tasks": 2, "params": params, "checkpoint_seconds": 1}
    )
    sizes = []
    for gate in gates:
        sizes.append(_resident(services | {"a task": gate.reached()}))
        gate.open()
    job.result()
    yield from _growth(f"{ROUNDS:,} rounds", *sizes)


def _short_jobs(cluster: Cluster, services: dict[str, psutil.Process]) -> Iterator[Figure]:
    """Every fifth job would run for long, and is cancelled once it has begun."""
    sizes = []
    for number in range(1, JOBS + 1):
        is_cancelled = number % 5 == 0
        params = {"steps": 10**6 if is_cancelled else 5}
        job = cluster.client.submit(
            {"algorithm": "descent", "tasks": 2, "params": params, "checkpoint_seconds": 0}
        )
        if is_cancelled:
            eventually(lambda job=job: job.status().checkpoint_step)
            job.cancel()
        else:
            job.result()
        if number in (JOBS // 2, JOBS):
            sizes.append(_resident(services))
    yield from _growth(f"{JOBS} jobs", *sizes)


def _crowd(cluster: Cluster) -> Iterator[Figure]:
    start = perf_counter()
    jobs = [cluster.client.submit({"algorithm": "descent", "tasks": 2}) for _ in range(AT_ONCE)]
    done = sum(job.wait(120).state == "succeeded" for job in jobs)
    name = f"{AT_ONCE} jobs at once on 2 slots"
    yield Figure(f"{name}: finished", done, "jobs", at_least=AT_ONCE)
    yield Figure(f"{name}: time", perf_counter() - start, "s")


def figures() -> Iterator[Figure]:
    with (
        TemporaryDirectory() as folder,
        LocalRedis() as redis,
        Cluster(folder, redis.url, lease=10) as cluster,
        Redis.from_url(redis.url) as server,
    ):
        worker, _ = (cluster.add_worker(site, slots=1) for site in "ab")
        services = {
            "the coordinator": psutil.Process(cluster.coordinator.pid),
            "a worker": psutil.Process(worker.pid),
            "its fork server": worker.fork_server(),
            "Redis": psutil.Process(redis.pid),
        }
        yield from _long_job(cluster, services)
        yield from _short_jobs(cluster, services)
        yield from _crowd(cluster)
        with suppress(AssertionError):  # The last job's keys go just after it has ended.
            eventually(lambda: server.dbsize() == 0, timeout=5)
        yield Figure("keys in Redis after all that", server.dbsize(), "keys", at_most=0)
