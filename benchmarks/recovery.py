"""How soon work goes on after a fault, and what checkpoints cost.

A recovery is timed from the signal until a task of the next attempt begins its first step.
"""

import signal
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from time import perf_counter

from benchmarks.figures import Figure
from benchmarks.jobs import timed, two_sites
from plait.spec.job import JobSpec
from plait.transport.server import LocalRedis
from tests.support.cluster import Cluster, eventually
from tests.support.gates import Gate

LEASE = 3.0
REPEATS = 3


def _recovery_seconds(cluster: Cluster, fault: str) -> float:
    while sum(worker.alive for worker in cluster.workers) < 3:
        cluster.add_worker("site", slots=1, wait=False)
    cluster.wait_for_workers()
    folder = Path(mkdtemp(dir=cluster.folder))
    restored, stepping = Gate(folder, 0, "restoring"), Gate(folder, 0, "step")
    stepping.open()
    params = {"steps": 10**6, "pause": 0.01, "gates": [restored.spec, stepping.spec]}
    job = cluster.client.submit(
        {"algorithm": "descent", "tasks": 2, "params": params, "checkpoint_seconds": 0.2}
    )
    eventually(lambda: job.status().checkpoint_step, "a checkpoint")
    worker = cluster.worker_of(job, 0)
    (task,) = worker.tasks()

    start = perf_counter()
    if fault == "task":
        task.kill()
    else:
        worker.signal(signal.SIGKILL if fault == "worker" else signal.SIGTERM)
    # Only a later attempt restores, so the step that follows is one of the new attempt's.
    restored.reached()
    stepping = Gate(folder, 0, "step")
    restored.open()
    stepping.reached()
    seconds = perf_counter() - start
    job.cancel()
    if fault != "task":
        worker.process.wait()  # or the next trial counts it as its spare
    eventually(lambda: not any(w.tasks() for w in cluster.workers if w.alive), "the tasks to end")
    return seconds


def _checkpoint_seconds(cluster: Cluster, width: int, steps: int) -> float:
    """What one checkpoint adds to a job: the same steps, with one after each and with none."""
    job = {"algorithm": "descent", "tasks": 2, "params": {"steps": steps, "width": width}}
    always, never = (
        min(timed(cluster, job | {"checkpoint_seconds": seconds})[0] for _ in range(2))
        for seconds in (0, 1e6)
    )
    return (always - never) / (steps - 1)


def figures() -> Iterator[Figure]:
    with (
        TemporaryDirectory() as folder,
        LocalRedis() as redis,
        Cluster(folder, redis.url, lease=LEASE) as cluster,
    ):
        for fault, name, limit in (
            ("task", "a task's SIGKILL", 2),
            ("stop", "a worker's SIGTERM", 2),
            ("worker", f"a worker's SIGKILL, lease {LEASE:g} s", LEASE + 2),
        ):
            slowest = max(_recovery_seconds(cluster, fault) for _ in range(REPEATS))
            yield Figure(f"recovery from {name}, slowest of {REPEATS}", slowest, "s", at_most=limit)

    period = JobSpec.model_fields["checkpoint_seconds"].default
    with two_sites() as cluster:
        for size, width, steps in (("64 B", 8, 200), ("64 MiB", 8 << 20, 5)):
            cost = _checkpoint_seconds(cluster, width, steps)
            yield Figure(f"a checkpoint of {size} on each of 2 ranks", cost * 1000, "ms")
            share = 100 * cost / (period + cost)
            yield Figure(f"the same, one every {period:g} s", share, "% of the time", at_most=5)
