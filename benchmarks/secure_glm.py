"""A logistic `glm` over three guarded sites with secure sums, beside the same with plain ones."""

from collections.abc import Iterator
from statistics import median

import numpy as np

from benchmarks.figures import Figure
from benchmarks.glm import COLUMNS, PARAMS, ROWS, simulated_table
from benchmarks.jobs import cluster_of, job_on, timed

SITES = ("a", "b", "c")
REPEATS = 7


def figures() -> Iterator[Figure]:
    job = job_on("base", "glm", PARAMS, SITES)
    seconds: dict[str, list[float]] = {"plain": [], "secure": []}
    with cluster_of(SITES, "guarded") as cluster:
        table = simulated_table()
        for site, part in zip(SITES, table.iter_slices(-(-ROWS // len(SITES))), strict=True):
            part.write_parquet(cluster.folder / f"base-{site}.parquet")
        timed(cluster, job)  # The first job finds nothing cached.
        estimates = {}
        for _ in range(REPEATS):
            for sums, times in seconds.items():
                took, result = timed(cluster, job | {"sums": sums})
                times.append(took)
                estimates[sums] = [term["estimate"] for term in result["terms"]]
    np.testing.assert_allclose(estimates["secure"], estimates["plain"], rtol=1e-10)
    name = f"logistic glm with secure sums, {ROWS:,} x {COLUMNS}, 3 sites"
    plain, secure = map(median, seconds.values())
    yield Figure(name, secure, "s", "plain sums", plain, at_most=1.1)
