"""All-reduce where links are the limit: every host, Redis nodes included, has a link of its own.

It needs what `benchmarks.links` needs. A call's time is that of the slowest rank.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

import numpy as np
import redis

import plait
from benchmarks import links
from benchmarks.figures import Figure
from benchmarks.processes import on_ranks
from plait.transport.server import LocalRedis
from tests.support.servers import form_cluster

_CALLS = 3
_BUS_PORT = 16379
_GLOO = "gloo"


@contextmanager
def _redis(nodes: list[links.Host]) -> Iterator[str]:
    with ExitStack() as stack:
        servers, clients = [], []
        for node in nodes:
            settings = [f"bind {node.address}"]
            if len(nodes) > 1:
                settings += ["cluster-enabled yes", f"cluster-port {_BUS_PORT}"]
            with node.entered():
                server = stack.enter_context(LocalRedis(*settings, password="benchmark"))
                url = server.url.replace("127.0.0.1", node.address)
                clients.append(stack.enter_context(redis.Redis.from_url(url, protocol=2)))
                clients[-1].ping()
            servers.append((node.address, server.port, _BUS_PORT))
        if len(nodes) > 1:
            form_cluster(clients, servers)
        yield url


def _time_calls(
    rank: int, size: int, workers: list[links.Host], url: str, mebibytes: int, wire: str | None
) -> list[float]:
    x, times = np.empty(mebibytes << 18, np.float32), []
    with workers[rank].entered(), ExitStack() as stack:
        if wire == _GLOO:
            import torch
            import torch.distributed as dist

            os.environ["GLOO_SOCKET_IFNAME"] = links.INTERFACE
            dist.init_process_group("gloo", url, rank=rank, world_size=size)
            stack.callback(dist.destroy_process_group)
            barrier, reduce = dist.barrier, lambda: dist.all_reduce(torch.from_numpy(x))
        else:
            group = stack.enter_context(plait.join(url, "links", rank=rank, size=size))
            barrier, reduce = group.barrier, lambda: group.all_reduce(x, out=x, wire=wire)
        for _ in range(_CALLS + 1):
            x.fill(rank + 1)
            barrier()
            began = time.perf_counter()
            reduce()
            times.append(time.perf_counter() - began)
            assert x.min() == x.max() == size * (size + 1) / 2
    return times[1:]


def _milliseconds(
    size: int, megabits: int, mebibytes: int, shards: int, wire: str | None = None
) -> float:
    with links.hosts(dict.fromkeys(map(str, range(size + shards)), megabits)) as made:
        hosts = list(made.values())
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            url = stack.enter_context(_redis(hosts[size:])) if shards else f"file://{folder}/store"
            times = on_ranks(size, _time_calls, hosts[:size], url, mebibytes, wire)
    return 1e3 * float(np.median(np.max(times, axis=0)))


def _gloo(size: int, megabits: int, mebibytes: int) -> float | None:
    return _milliseconds(size, megabits, mebibytes, 0, _GLOO) if find_spec("torch") else None


def figures() -> Iterator[Figure]:
    setting, name = (4, 500, 32), "all-reduce, 4 workers, 32 MiB, 500 Mbit/s links"
    one, four = (_milliseconds(*setting, shards) for shards in (1, 4))
    yield Figure(f"{name}, 4 shards", four, "ms", "1 shard", one, at_most=1 / 2.2)
    yield Figure(f"{name}, 4 shards", four, "ms", "Gloo", _gloo(*setting))

    setting, name = (2, 1000, 64), "all-reduce, 2 workers, 64 MiB, 1 Gbit/s links, bfloat16"
    plain, narrow = (_milliseconds(*setting, 1, wire) for wire in (None, "bfloat16"))
    yield Figure(f"{name}, one Redis", narrow, "ms", "float32", plain, at_most=1 / 1.8)
    narrow = _milliseconds(*setting, 2, "bfloat16")
    yield Figure(f"{name}, 2 shards", narrow, "ms", "Gloo, float32", _gloo(*setting), at_most=1)
