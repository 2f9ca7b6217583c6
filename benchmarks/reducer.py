"""All-reduce among sites on slow links, with Redis and a reducer on a hub with a fast one.

It needs what `benchmarks.links` needs. The same processes run Plait and then its peer, on the same
links. A call's time is that of the slowest rank, and a figure is the median of the calls.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib.util import find_spec

import numpy as np

import plait
from benchmarks import links
from benchmarks.figures import Figure
from benchmarks.processes import on_ranks
from plait.transport.server import LocalRedis
from tests.support import routes

KIB, MIB = 1 << 10, 1 << 20
_HUB_MEGABITS, _CALLS, _SMALL_CALLS = 10_000, 3, 15
_WITHOUT = "without a reducer"


def _seconds(nbytes: int, rank: int, size: int, barrier: Callable, add: Callable) -> list[float]:
    x, times = np.ones(nbytes // 4, np.float32), []
    add(x[: 16 * KIB])  # opens the connections
    for _ in range(_CALLS if nbytes >= MIB else _SMALL_CALLS):
        x.fill(rank + 1)
        barrier()
        began = time.perf_counter()
        add(x)
        times.append(time.perf_counter() - began)
        assert x.min() == x.max() == size * (size + 1) / 2
    return times


def _plait(rank: int, size: int, url: str, nbytes: int, route: str) -> list[float]:
    os.environ["PLAIT_REDUCERS"] = "off" if route == "redis" else "auto"
    with plait.join(url, route, rank=rank, size=size) as group:
        times = _seconds(nbytes, rank, size, group.barrier, lambda x: group.all_reduce(x, out=x))
        assert group.route == route
        return times


def _gloo(rank: int, size: int, store: str, nbytes: int) -> list[float]:
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = links.INTERFACE
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    try:
        return _seconds(
            nbytes, rank, size, dist.barrier, lambda x: dist.all_reduce(torch.from_numpy(x))
        )
    finally:
        dist.destroy_process_group()


def _time_calls(
    rank: int, size: int, sites: list[links.Host], url: str, store: str, nbytes: int
) -> dict[str, list[float]]:
    with sites[rank].entered():
        route = "reducer" if len(set(sites)) == size else "chain of hosts"
        times = {"plait": _plait(rank, size, url, nbytes, route)}
        if nbytes < MIB:
            times[_WITHOUT] = _plait(rank, size, url, nbytes, "redis")
        elif find_spec("torch"):
            times["Gloo"] = _gloo(rank, size, store, nbytes)
    return times


def _medians(size: int, megabits: int, nbytes: int, ranks_each: int = 1) -> dict[str, float]:
    speeds = {"hub": _HUB_MEGABITS} | dict.fromkeys(map(str, range(size)), megabits)
    with links.hosts(speeds) as made, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        hub, *sites = made.values()
        stack.enter_context(hub.entered())
        server = stack.enter_context(LocalRedis(f"bind 127.0.0.1 {hub.address}"))
        stack.enter_context(routes.reducer(server.url))
        url = server.url.replace("127.0.0.1", hub.address)
        places = [site for site in sites for _ in range(ranks_each)]
        ranks = on_ranks(len(places), _time_calls, places, url, f"{folder}/store", nbytes)
    return {
        name: float(np.median(np.max([times[name] for times in ranks], axis=0)))
        for name in ranks[0]
    }


def figures() -> Iterator[Figure]:
    for size, megabits, mebibytes, of_gloo in [(4, 20, 4, 0.7), (8, 20, 4, 0.6), (4, 100, 16, 0.8)]:
        median = _medians(size, megabits, mebibytes * MIB)
        name, ours = f"reducer, {size} sites, {mebibytes} MiB, {megabits} Mbit/s", median["plait"]
        yield Figure(name, ours, "s", "Gloo", median.get("Gloo"), at_most=of_gloo)
        limit = 8e-6 * mebibytes * MIB / megabits
        yield Figure(name, ours, "s", "the link", limit, at_most=1.2 if megabits == 20 else None)
    median = _medians(8, 20, 16 * KIB)
    ours, theirs = (1e3 * median[name] for name in ("plait", _WITHOUT))
    yield Figure("reducer, 8 sites, 16 KiB, 20 Mbit/s", ours, "ms", _WITHOUT, theirs, at_most=1)
    median = _medians(2, 100, 8 * MIB, ranks_each=3)
    name = "chain of 2 hosts with 3 ranks each, 8 MiB, 100 Mbit/s"
    yield Figure(name, median["plait"], "s", "Gloo", median.get("Gloo"))
