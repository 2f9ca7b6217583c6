"""A 16 MiB all-reduce between two ranks over long or narrow links, directly and in the tunnel.

The tunnel leads to the gateway of a coordinator that serves TLS. Each rank has a link of its own.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import numpy as np

import plait
from benchmarks import links
from benchmarks.figures import Figure
from benchmarks.processes import on_ranks
from benchmarks.relay import DelayingRelay
from plait.api.connection import Connection
from plait.api.work import PROTOCOL, Heartbeat, Registration
from plait.transport.server import LocalRedis
from tests.support.cluster import Cluster, TunnelUrl
from tests.support.servers import Certificates

BYTES, RANKS, CALLS = 16 << 20, 2, 3
ROUND_TRIP, LONG_MEGABITS, NARROW_MEGABITS = 0.15, (100, 400), 100
_HEARTBEAT_SECONDS = 0.2


def _time_calls(rank: int, size: int, urls: list[str], hosts: list[links.Host]) -> list[float]:
    x, seconds = np.ones(BYTES // 4, np.float32), []
    with (
        hosts[rank].entered() if hosts else nullcontext(),
        plait.join(urls[rank], "link", rank=rank, size=size, shared_memory=False) as group,
    ):
        for _ in range(1 + CALLS):
            group.barrier()
            began = time.perf_counter()
            total = group.all_reduce(x)
            seconds.append(time.perf_counter() - began)
            assert (total == size).all()
    return seconds[1:]


def _seconds(urls: list[str], hosts: list[links.Host]) -> float:
    return median(np.max(on_ranks(RANKS, _time_calls, urls, hosts), axis=0))


def _hub(stack: ExitStack, address: str) -> Cluster:
    folder = Path(stack.enter_context(TemporaryDirectory()))
    tls = Certificates.make(folder, address)
    url = stack.enter_context(LocalRedis(f"bind {address}")).url.replace("127.0.0.1", address)
    settings = {"host": address, "tls_cert": tls.cert, "tls_key": tls.key, "ca": tls.ca}
    return stack.enter_context(Cluster(folder, url, lease=10, **settings))


def _long_links() -> Iterator[Figure]:
    with ExitStack() as stack:
        hub = _hub(stack, "127.0.0.1")
        for megabits in LONG_MEGABITS:
            # A rank sends and receives the array's size. A term goes out and a sum comes back.
            limit = 8 * BYTES / (megabits * 1e6) + 2 * ROUND_TRIP
            for route, url in (("direct", hub.redis_url), ("tunnel", TunnelUrl(hub))):
                with ExitStack() as relays:
                    link = (urlsplit(url).port, ROUND_TRIP, megabits * 1e6)
                    own = [relays.enter_context(DelayingRelay(*link)) for _ in range(RANKS)]
                    seconds = _seconds([relay.reroute(url) for relay in own], [])
                name = f"16 MiB all-reduce at 150 ms and {megabits} Mbit/s, {route}"
                yield Figure(name, seconds, "s", "the link's limit", limit, at_most=1.25)


def _send_heartbeats(
    hub: Cluster, host: links.Host, done: threading.Event, seconds: list[float]
) -> None:
    """Act as a busy worker on a rank's host."""
    worker = {"site": "a", "host": "a", "slots": 1, "version": "0", "policy": "open"}
    with host.entered(), closing(Connection(hub.url, hub.token, hub.ca, patience=0)) as calls:
        calls.call("PUT", "/v1/workers/a", Registration(protocol=PROTOCOL, algorithms=[], **worker))
        while not done.wait(_HEARTBEAT_SECONDS):
            began = time.perf_counter()
            calls.call("POST", "/v1/workers/a/heartbeat", Heartbeat())
            seconds.append(time.perf_counter() - began)


def _narrow_links() -> Iterator[Figure]:
    speeds = {"hub": 1000} | {f"rank {rank}": NARROW_MEGABITS for rank in range(RANKS)}
    with links.hosts(speeds) as hosts, hosts["hub"].entered(), ExitStack() as stack:
        hub, ranks = _hub(stack, hosts["hub"].address), list(hosts.values())[1:]
        direct = _seconds([hub.redis_url] * RANKS, ranks)
        done, beats = threading.Event(), []
        beating = threading.Thread(target=_send_heartbeats, args=(hub, ranks[0], done, beats))
        beating.start()
        stack.callback(beating.join)
        stack.callback(done.set)
        tunnel = _seconds([TunnelUrl(hub)] * RANKS, ranks)
    ours, theirs = (8 * BYTES / 1e6 / seconds for seconds in (tunnel, direct))
    title = f"Tunnel at {NARROW_MEGABITS} Mbit/s"
    yield Figure(f"{title}: speed", ours, "Mbit/s", "direct", theirs, at_least=0.9)
    yield Figure(f"{title}: slowest of {len(beats)} heartbeats", max(beats), "s", at_most=0.5)


def figures() -> Iterator[Figure]:
    yield from _long_links()
    yield from _narrow_links()
