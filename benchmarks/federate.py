"""A round of `federate` on 4 sites with 11 million weights, beside a round of Flower's FedAvg.

Neither trains. A round's overhead runs from the end of the last site's `train` to the start of the
last site's next. Memory is a task's peak over the whole job, its checkpoint included, less its
resident size after training alone.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import plait
from benchmarks import peers
from benchmarks.figures import Figure
from benchmarks.idle_rounds import WEIGHTS
from benchmarks.processes import on_ranks
from plait.transport.server import LocalRedis
from tests.support.cluster import Cluster

_SITES = ("a", "b", "c", "d")
_BYTES = 4 * WEIGHTS


def _measure(cluster: Cluster, sums: str, **params: object) -> tuple[float, float]:
    """The median overhead in seconds, and the largest task's memory over the weights' bytes."""
    dataset = {"parts": [{"site": site, "path": "rows.csv"} for site in _SITES]}
    job = {"algorithm": "idle_rounds", "dataset": dataset, "sums": sums, "params": params}
    ranks = cluster.client.submit(job).result()["ranks"]
    starts, ends = np.max([rank["spans"] for rank in ranks], axis=0).T
    return float(np.median(starts[1:] - ends[:-1])), max(rank["memory"] for rank in ranks) / _BYTES


def _all_reduce_times(rank: int, size: int, url: str) -> list[float]:
    x, times = np.zeros(WEIGHTS, np.float32), []
    with plait.join(url, "bare", rank=rank, size=size, shared_memory=False) as group:
        for _ in range(9):
            group.barrier()
            began = time.perf_counter()
            group.all_reduce(x, out=x)
            times.append(time.perf_counter() - began)
    return times


def bare_seconds() -> float:
    """An all-reduce of as many bytes through Redis, which is the least that a round can cost."""
    with LocalRedis() as redis:
        return float(np.median(np.max(on_ranks(len(_SITES), _all_reduce_times, redis.url), axis=0)))


def figures() -> Iterator[Figure]:
    point = {"idle_rounds": "benchmarks.idle_rounds:idle_rounds"}
    with (
        TemporaryDirectory() as folder,
        LocalRedis() as redis,
        Cluster(Path(folder), redis.url, lease=30, more_algorithms=point) as cluster,
    ):
        Path(folder, "rows.csv").write_text("x\n1\n2\n")
        for site in _SITES:
            cluster.add_worker(site, slots=1, wait=False)
        cluster.wait_for_workers()
        found = {
            "plain": _measure(cluster, "plain", rounds=10),
            "plain, compressed": _measure(cluster, "plain", rounds=6, compress=True),
            "secure": _measure(cluster, "secure", rounds=5),
            "secure, compressed": _measure(cluster, "secure", rounds=6, compress=True),
            "secure, diloco": _measure(cluster, "secure", rounds=3, strategy="diloco"),
        }
    times = peers.seconds("Flower round", len(_SITES), {_BYTES: 2}).get(_BYTES)
    theirs = float(np.median(times)) if times else None
    for name, (seconds, _) in found.items():
        name = f"round of {WEIGHTS:,} weights, {len(_SITES)} sites, {name}"
        target = 1 / 20 if name.endswith("plain") else None
        yield Figure(name, seconds, "s", "Flower round, plain", theirs, at_most=target)
    for name, (_, memory) in found.items():
        yield Figure(f"a task's memory for rounds, {name}", memory, "x weights", at_most=3)
    yield Figure(f"all-reduce of {WEIGHTS:,} float32 through Redis", bare_seconds(), "s")
    deployed = peers.deployed_round(len(_SITES), WEIGHTS)
    for name in ("plain", "secure"):
        title = f"round of {WEIGHTS:,} weights, {len(_SITES)} sites, {name}"
        yield Figure(title, found[name][0], "s", "Flower's SuperLink, plain", deployed)
