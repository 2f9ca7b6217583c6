"""A float32 sum in place on one host, through one Redis, beside Gloo and then the other peers.

The same processes run Plait and Gloo in alternating blocks, so the machine's drift hits both alike.
A call's time is that of the slowest rank, measured from a barrier of the same library.
"""

import tempfile
import time
from collections.abc import Iterable, Iterator
from importlib.util import find_spec

import numpy as np
import redis

import plait
from benchmarks import peers
from benchmarks.figures import Figure
from benchmarks.processes import on_ranks, peak_memory
from plait.transport.server import LocalRedis

KIB, MIB = 1 << 10, 1 << 20
_CALLS_A_BLOCK = {4 * KIB: 40, MIB: 20, 64 * MIB: 4}
_BLOCKS = 6
_PEER_CALLS = {4 * KIB: 40, MIB: 20, 64 * MIB: 5}
_OVER_FLOWER = 20


def _time_calls(
    rank: int, size: int, url: str, store: str, shared_memory: bool
) -> dict[tuple[str, int], list[float]]:
    times: dict[tuple[str, int], list[float]] = {}
    with plait.join(url, "time", rank=rank, size=size, shared_memory=shared_memory) as group:
        assert group.route == ("shared memory" if shared_memory else "redis")
        contenders = {"plait": (group.barrier, lambda x: group.all_reduce(x, out=x))}
        if find_spec("torch"):
            import torch
            import torch.distributed as dist

            torch.set_num_threads(1)
            dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
            contenders["Gloo"] = (dist.barrier, lambda x: dist.all_reduce(torch.from_numpy(x)))
        for nbytes, calls in _CALLS_A_BLOCK.items():
            x = np.empty(nbytes // 4, np.float32)
            for _ in range(_BLOCKS):
                for name, (barrier, reduce) in contenders.items():
                    for call in range(calls + 1):
                        x.fill(rank + 1)
                        barrier()
                        began = time.perf_counter()
                        reduce(x)
                        if call:  # a block's first call warms up
                            times.setdefault((name, nbytes), []).append(time.perf_counter() - began)
                    assert (x == size * (size + 1) / 2).all()
        if "Gloo" in contenders:
            dist.destroy_process_group()
    return times


def _added_memory(rank: int, size: int, url: str) -> int:
    with plait.join(url, "memory", rank=rank, size=size, shared_memory=False) as group:
        x = np.full(512 * MIB // 4, rank + 1, np.float32)
        before = peak_memory()
        group.all_reduce(x, out=x)
        added = peak_memory() - before
        assert x.min() == x.max() == size * (size + 1) / 2
        return added


def medians(size: int, shared_memory: bool, others: Iterable[str]) -> dict[tuple[str, int], float]:
    """Milliseconds by system and bytes, for Plait, Gloo and the `others`."""
    with LocalRedis() as server, tempfile.TemporaryDirectory() as folder:
        ranks = on_ranks(size, _time_calls, server.url, f"{folder}/store", shared_memory)
    median = {
        key: 1e3 * float(np.median(np.max([times[key] for times in ranks], axis=0)))
        for key in ranks[0]
    }
    for peer in others:
        for nbytes, times in peers.seconds(peer, size, _PEER_CALLS).items():
            median[peer, nbytes] = 1e3 * float(np.median(times))
    return median


def amount(nbytes: int) -> str:
    return f"{nbytes // MIB} MiB" if nbytes >= MIB else f"{nbytes // KIB} KiB"


def _speed(size: int) -> Iterator[Figure]:
    median = medians(size, False, peers.NAMES)
    for nbytes in _CALLS_A_BLOCK:
        # From 1 MiB up, Redis's single thread is the limit, so there is no target against Gloo.
        bounds = {"Gloo": 1.0 if nbytes < MIB else None} | dict.fromkeys(peers.NAMES)
        if nbytes == 64 * MIB:
            bounds |= {peer: 1 / _OVER_FLOWER for peer in peers.NAMES if "Flower" in peer}
        name, ours = f"through Redis, {size} workers, {amount(nbytes)}", median["plait", nbytes]
        for peer, bound in bounds.items():
            yield Figure(name, ours, "ms", peer, median.get((peer, nbytes)), at_most=bound)


def _memory(size: int) -> Iterator[Figure]:
    with LocalRedis() as server, redis.Redis.from_url(server.url) as client:
        client.ping()
        before = peak_memory(server.pid)
        added = max(on_ranks(size, _added_memory, server.url))
        in_redis = peak_memory(server.pid) - before
    name = f"all-reduce, {size} workers, 512 MiB in place: memory added to"
    yield Figure(f"{name} a worker", added / MIB, "MiB", at_most=64)
    yield Figure(f"{name} Redis", in_redis / MIB, "MiB", at_most=64)


def figures() -> Iterator[Figure]:
    for size in (2, 4):
        yield from _speed(size)
    for size in (2, 4):
        yield from _memory(size)
