"""Jobs on a real cluster: their time from submit to result, and their memory."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from benchmarks.processes import peak_memory
from plait.transport.server import LocalRedis
from tests.support.cluster import Cluster

SITES = ("a", "b")


@contextmanager
def cluster_of(sites: Sequence[str], policy: str = "open") -> Iterator[Cluster]:
    """A worker for each site. All read the cluster's `folder`."""
    with (
        TemporaryDirectory() as folder,
        LocalRedis() as redis,
        Cluster(Path(folder), redis.url, lease=30) as cluster,
    ):
        for site in sites:
            cluster.add_worker(site, slots=1, policy=policy)
        yield cluster


def two_sites() -> AbstractContextManager[Cluster]:
    return cluster_of(SITES)


def job_on(
    name: str, algorithm: str, params: dict[str, Any], sites: Sequence[str] = SITES
) -> dict[str, Any]:
    """A job on the files NAME-SITE.parquet."""
    parts = [{"site": site, "path": f"{name}-{site}.parquet"} for site in sites]
    return {"algorithm": algorithm, "dataset": {"parts": parts}, "params": params}


def timed(cluster: Cluster, job: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    start = perf_counter()
    result = cluster.client.submit(job).result()
    return perf_counter() - start, result


def watched(cluster: Cluster, job: dict[str, Any]) -> tuple[float, int]:
    """A job's seconds, and the highest resident size in bytes that any of its tasks reaches."""
    start = perf_counter()
    handle, peaks = cluster.client.submit(job), []
    while not handle.status(wait=max(0.001, (perf_counter() - start) / 30)).ended:
        for task in (task for worker in cluster.workers for task in worker.tasks()):
            with suppress(OSError, IndexError):  # it has just ended
                peaks.append(peak_memory(task.pid))
    handle.result()
    return perf_counter() - start, max(peaks)


def task_memory(cluster: Cluster, job: dict[str, Any]) -> int:
    return watched(cluster, job)[1]
