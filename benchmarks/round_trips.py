"""What far sites pay, counted in round trips of 150 ms between the sites and the hub.

A figure is a time divided by that round trip, so it includes the time spent computing. The analyst
is at the hub, whose coordinator serves TLS. Sites dial Redis directly, or take the tunnel.
"""

from collections.abc import Iterator
from contextlib import ExitStack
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
from tests.support import routes
from tests.support.cluster import Cluster, TunnelUrl
from tests.support.servers import Certificates

ROUND_TRIP = 0.15


def _all_reduce_seconds(rank: int, size: int, url: str, length: int) -> float:
    with plait.join(url, "far", rank=rank, size=size, shared_memory=False) as group:
        group.barrier()
        began = perf_counter()
        for _ in range(20):
            group.all_reduce(np.ones(length))
        assert group.route == "reducer"
        return (perf_counter() - began) / 20


def _glm_seconds(cluster: Cluster, url: str, route: str) -> float:
    job = write_study(cluster.folder)
    for site in ROWS:
        cluster.add_worker(site, wait=False, policy="guarded", url=url, route=route)
    cluster.wait_for_workers()
    seconds = median(timed(cluster, job)[0] for _ in range(3))
    assert {job.sums for job in cluster.client.jobs()} == {"secure"}
    return seconds


def _figures(route: str) -> Iterator[Figure]:
    with ExitStack() as stack:
        redis = stack.enter_context(LocalRedis())
        stack.enter_context(routes.reducer(redis.url))
        far_redis = stack.enter_context(DelayingRelay(redis.port, ROUND_TRIP)).reroute(redis.url)
        tls = Certificates.make(folder := Path(stack.enter_context(TemporaryDirectory())))
        settings = {"tls_cert": tls.cert, "tls_key": tls.key, "ca": tls.ca, "lease": 10}
        hub = stack.enter_context(
            Cluster(folder, redis.url, public_redis_url=far_redis, **settings)
        )
        relay = stack.enter_context(DelayingRelay(httpx.URL(hub.url).port, ROUND_TRIP))
        far_hub = relay.reroute(hub.url)

        url = far_redis if route == "direct" else TunnelUrl(hub, url=far_hub)
        for length in (100, 2000):  # The reducer takes only the longer one.
            trips = max(on_ranks(4, _all_reduce_seconds, url, length)) / ROUND_TRIP
            name = f"all-reduce of {length} numbers at 150 ms, {route}"
            yield Figure(name, trips, "round trips", at_most=1.2)
        trips = _glm_seconds(hub, far_hub, route) / ROUND_TRIP
        yield Figure(f"four-site secure glm at 150 ms, {route}", trips, "round trips", at_most=40)


def figures() -> Iterator[Figure]:
    yield from _figures("direct")
    yield from _figures("tunnel")
