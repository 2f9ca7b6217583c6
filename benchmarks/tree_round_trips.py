"""What one tree of depth 6 costs three far sites, counted in round trips of 150 ms.

A figure is the time that more trees add, divided by that round trip. So it includes the time spent
computing, and the votes on checkpoints.
"""

from collections.abc import Iterator
from time import perf_counter

import numpy as np

import plait
from benchmarks.figures import Figure
from benchmarks.relay import DelayingRelay
from benchmarks.round_trips import ROUND_TRIP
from plait.algorithms.trees import trees
from plait.algorithms.trees.warm_up import warm_up
from plait.policy import GUARDED, OPEN, Policy
from plait.transport.server import LocalRedis

DEPTH, MORE_TREES = 6, 6


def _round_trips(url: str, features: int, policy: Policy) -> float:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(features, 6000))
    table = {f"x{n}": row for n, row in enumerate(x)}
    table["label"] = rng.logistic(size=x.shape[1]) < x[:3].sum(axis=0)
    parts = [{name: column[site::3] for name, column in table.items()} for site in range(3)]
    seconds = []
    for rounds in (2, 2 + MORE_TREES):
        start = perf_counter()
        params = {"rounds": rounds, "depth": DEPTH}
        plait.testing.run(trees, params, parts, policy=policy, redis_url=url)
        seconds.append(perf_counter() - start)
    return (seconds[1] - seconds[0]) / MORE_TREES / ROUND_TRIP


def figures() -> Iterator[Figure]:
    warm_up()
    with LocalRedis() as redis, DelayingRelay(redis.port, ROUND_TRIP) as relay:
        _round_trips(redis.url, 3, GUARDED)  # This makes the imports that would slow a first job.
        for name, features, policy, target in (
            ("30 features of 32 bins, secure", 30, GUARDED, DEPTH + 1),
            ("3 features of 256 bins, plain", 3, OPEN, DEPTH + 1),
            ("50 features of 256 bins, plain, in chunks", 50, OPEN, None),
        ):
            trips = _round_trips(relay.reroute(redis.url), features, policy)
            yield Figure(f"a tree of depth {DEPTH}, {name}", trips, "round trips", at_most=target)
