"""A secure sum of 16 million float32 on 4 ranks, beside a round of Flower's SecAgg+.

Both systems add the same standard normal terms. An error is the largest distance from their sum in
float64. A call's time is that of the slowest rank.
"""

import time
from collections.abc import Iterator

import numpy as np

import plait
from benchmarks import peers
from benchmarks.figures import Figure
from benchmarks.processes import on_ranks
from plait.transport.server import LocalRedis

_RANKS, _LENGTH, _CALLS = 4, 16_000_000, 5
_PEER = "Flower SecAgg+"


def _term(rank: int) -> np.ndarray:
    return np.random.default_rng(rank).standard_normal(_LENGTH, np.float32)


def _time_calls(rank: int, size: int, url: str) -> tuple[list[float], float]:
    """Every call joins a new group, so its time includes agreeing on keys, as Flower's does."""
    x, total, times = _term(rank), np.empty(_LENGTH, np.float32), []
    with plait.join(url, "start", rank=rank, size=size) as start:
        for _ in range(_CALLS):
            start.barrier()
            began = time.perf_counter()
            with plait.join(url, "secure", rank=rank, size=size, secure=True) as group:
                group.all_reduce(x, out=total)
                times.append(time.perf_counter() - began)
        start.barrier()
    if rank:
        return times, 0.0
    exact = sum(_term(other).astype(np.float64) for other in range(size))
    return times, float(np.abs(total - exact).max())


def figures() -> Iterator[Figure]:
    with LocalRedis() as server:
        times, errors = zip(*on_ranks(_RANKS, _time_calls, server.url), strict=True)
    seconds = float(np.median(np.max(times, axis=0)))
    theirs = peers.secure_round(_RANKS, _LENGTH)
    name = f"secure sum, {_RANKS} workers, {_LENGTH:,} float32"
    yield Figure(name, seconds, "s", _PEER, theirs.get("seconds"), at_most=0.1)
    growing = theirs["seconds"] - theirs["fixed_seconds"] if theirs else None
    yield Figure(name, seconds, "s", f"{_PEER}, less a round of one number", growing)
    yield Figure(f"{name}: largest error", max(errors), "", _PEER, theirs.get("error"), at_most=1)
