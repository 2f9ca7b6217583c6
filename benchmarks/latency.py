"""A small regression over four sites on a running cluster, from submit to result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

from benchmarks.figures import Figure
from benchmarks.jobs import timed
from plait.transport.server import LocalRedis
from tests.support.cluster import Cluster

# The shape of the four-hospital heart-disease study.
ROWS = {"a": 303, "b": 294, "c": 123, "d": 200}
FORMULA = "I(x0 + x1 + x13 > 0) ~ x1 + x2 + x3 + x4 + x5 + C(kind)"


def write_study(folder: Path) -> dict[str, Any]:
    """Write each site's simulated table, and return the job."""
    rng = np.random.default_rng(0)
    for site, rows in ROWS.items():
        table = pl.DataFrame(rng.normal(size=(rows, 14)), [f"x{n}" for n in range(14)])
        table = table.with_columns(kind=rng.integers(1, 5, rows))
        table.write_csv(folder / f"{site}.csv", float_precision=2)
    return {
        "algorithm": "glm",
        "dataset": {"parts": [{"site": site, "path": f"{site}.csv"} for site in ROWS]},
        "params": {"formula": FORMULA, "family": "binomial"},
    }


@contextmanager
def _four_sites() -> Iterator[Callable[[], float]]:
    """A new cluster with nothing compiled yet, as a function that times one job on it."""
    with (
        TemporaryDirectory() as folder,
        LocalRedis() as redis,
        Cluster(folder, redis.url, lease=10) as cluster,
    ):
        environment = {"NUMBA_CACHE_DIR": f"{folder}/compiled"}
        job = write_study(Path(folder))
        for site in ROWS:
            cluster.add_worker(site, wait=False, policy="guarded", environment=environment)
        cluster.wait_for_workers()
        yield lambda: timed(cluster, job)[0]


def figures() -> Iterator[Figure]:
    with _four_sites() as fit:
        first, *later = (fit() for _ in range(11))
    yield Figure("four-site glm, the cluster's first job", first, "s", at_most=1)
    yield Figure("four-site glm, median of 10", median(later), "s", at_most=1)
