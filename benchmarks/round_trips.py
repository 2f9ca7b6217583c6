"""What far sites pay, counted in round trips of 150 ms between the sites and the hub.

A figure is a time divided by that round trip, so it includes the time spent computing. The analyst
is at the hub.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import httpx
import numpy as np

import plait
from benchmarks.figures import Figure
from benchmarks.jobs import timed
from benchmarks.latency import ROWS, write_study
from benchmarks.processes import on_ranks
from benchmarks.relay import DelayingRelay
from plait.transport.server import LocalRedis
from tests.support.cluster import Cluster

ROUND_TRIP = 0.15


def _all_reduce_seconds(rank: int, size: int, url: str) -> float:
    with plait.join(url, "far", rank=rank, size=size) as group:
        group.barrier()
        began = perf_counter()
        for _ in range(20):
            group.all_reduce(np.ones(100))
        return (perf_counter() - began) / 20


def _glm_seconds(redis: LocalRedis, far_redis: DelayingRelay) -> float:
    public_url = far_redis.reroute(redis.url)
    with (
        TemporaryDirectory() as folder,
        Cluster(folder, redis.url, lease=10, public_redis_url=public_url) as cluster,
        DelayingRelay(httpx.URL(cluster.url).port, ROUND_TRIP) as far_hub,
    ):
        job = write_study(Path(folder))
        for site in ROWS:
            cluster.add_worker(site, wait=False, policy="guarded", url=far_hub.reroute(cluster.url))
        cluster.wait_for_workers()
        seconds = median(timed(cluster, job)[0] for _ in range(3))
        assert {job.sums for job in cluster.client.jobs()} == {"secure"}
        return seconds


def figures() -> Iterator[Figure]:
    with LocalRedis() as redis, DelayingRelay(redis.port, ROUND_TRIP) as relay:
        seconds = max(on_ranks(4, _all_reduce_seconds, relay.reroute(redis.url)))
        yield Figure("small all-reduce at 150 ms", seconds / ROUND_TRIP, "round trips", at_most=1.2)
        trips = _glm_seconds(redis, relay) / ROUND_TRIP
        yield Figure("four-site secure glm at 150 ms", trips, "round trips", at_most=40)
