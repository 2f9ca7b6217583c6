"""`kmeans` from Parquet on two workers, beside scikit-learn's Lloyd on the pooled file.

Both start from the same centres, take the same iterations and use two cores. It writes about 5 GB
to the temporary folder.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import polars as pl
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from benchmarks.figures import Figure
from benchmarks.jobs import SITES, job_on, task_memory, timed, two_sites, watched

ROWS, COLUMNS, K, ITERATIONS, REPEATS = 1_000_000, 50, 10, 20, 3


def _write_tables(folder: Path) -> Any:
    """Clusters that overlap so much that the centres never rest. Gives the first centres."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(COLUMNS, ROWS))
    x += rng.normal(0, 0.1, (COLUMNS, K))[:, rng.integers(K, size=ROWS)]
    table = pl.DataFrame({f"x{n}": row for n, row in enumerate(x)})
    table.write_parquet(folder / "pooled.parquet")
    for site, part in zip(SITES, table.iter_slices(ROWS // len(SITES)), strict=True):
        part.head(2000).write_parquet(folder / f"idle-{site}.parquet")
        part.write_parquet(folder / f"base-{site}.parquet")
        pl.concat([part] * 10, rechunk=False).write_parquet(folder / f"tenfold-{site}.parquet")
    return table.head(K).to_numpy()


def _scikit_learn(path: Path, init: Any) -> tuple[float, float, Any]:
    """The seconds to read and fit, those to fit, and the model."""
    start = perf_counter()
    x = pl.read_parquet(path).to_numpy(order="c")
    read = perf_counter()
    with threadpool_limits(len(SITES)):
        model = KMeans(K, init=init, n_init=1, max_iter=ITERATIONS, tol=0, algorithm="lloyd").fit(x)
    return perf_counter() - start, perf_counter() - read, model


def figures() -> Iterator[Figure]:
    with two_sites() as cluster:
        init = _write_tables(cluster.folder)
        params = {"k": K, "init": init.tolist(), "max_iter": ITERATIONS}
        idle, base, tenfold = (job_on(n, "kmeans", params) for n in ("idle", "base", "tenfold"))
        times = []
        for _ in range(REPEATS):
            seconds, result = timed(cluster, base)
            *peer, model = _scikit_learn(cluster.folder / "pooled.parquet", init)
            times.append((seconds, *peer))
        np.testing.assert_allclose(result["centers"], model.cluster_centers_, atol=1e-9)
        assert result["iterations"] == model.n_iter_ == ITERATIONS
        ours, theirs, fit_alone = map(median, zip(*times, strict=True))
        name = f"kmeans, {ROWS:,} x {COLUMNS}, k = {K}, {ITERATIONS} iterations, submit to result"
        yield Figure(name, ours, "s", "scikit-learn, read and fit", theirs, at_most=0.8)
        yield Figure(name, ours, "s", "scikit-learn, fit alone", fit_alone)

        seconds, large = watched(cluster, tenfold)
        yield Figure("kmeans at ten times the rows", seconds, "s", "once", ours, at_most=12)

        floor = task_memory(cluster, idle)
        small = task_memory(cluster, job_on("base", "kmeans", {"k": K, "max_iter": 2}))
        for peak, rows, start in ((small, ROWS, "k-means++"), (large, 10 * ROWS, "given centres")):
            above, part = (peak - floor) / 2**20, rows // len(SITES) * COLUMNS * 8 / 2**20
            name = f"kmeans at {rows:,} rows from {start}, a task's peak above an idle one"
            yield Figure(name, above, "MiB", "its part", part, at_most=2.5)
