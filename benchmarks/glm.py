"""A logistic `glm` from Parquet on two workers, beside scikit-learn on the pooled file.

It writes about 5 GB to the temporary folder.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from benchmarks.figures import Figure
from benchmarks.jobs import SITES, job_on, task_memory, timed, two_sites, watched

ROWS, COLUMNS, REPEATS = 1_000_000, 50, 3
PARAMS = {"formula": "y ~ .", "family": "binomial"}


def simulated_table() -> pl.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(COLUMNS, ROWS))
    y = rng.random(ROWS) < expit(rng.normal(0, 0.3, COLUMNS) @ x)
    return pl.DataFrame({"y": y.astype(np.int8)} | {f"x{n}": row for n, row in enumerate(x)})


def _write_tables(folder: Path) -> None:
    table = simulated_table()
    table.write_parquet(folder / "pooled.parquet")
    for site, part in zip(SITES, table.iter_slices(ROWS // len(SITES)), strict=True):
        part.head(2000).write_parquet(folder / f"idle-{site}.parquet")
        part.write_parquet(folder / f"base-{site}.parquet")
        pl.concat([part] * 10, rechunk=False).write_parquet(folder / f"tenfold-{site}.parquet")


def _scikit_learn(path: Path) -> tuple[float, Any]:
    start = perf_counter()
    table = pl.read_parquet(path)
    model = LogisticRegression(C=np.inf, solver="newton-cholesky")
    model.fit(table.drop("y").to_numpy(), table["y"].to_numpy())
    return perf_counter() - start, model.coef_[0]


def figures() -> Iterator[Figure]:
    idle, base, tenfold = (job_on(name, "glm", PARAMS) for name in ("idle", "base", "tenfold"))
    with two_sites() as cluster:
        _write_tables(cluster.folder)
        ours, theirs = [], []
        for _ in range(REPEATS):
            seconds, result = timed(cluster, base)
            ours.append(seconds)
            seconds, expected = _scikit_learn(cluster.folder / "pooled.parquet")
            theirs.append(seconds)
        estimates = [term["estimate"] for term in result["terms"][1:]]
        np.testing.assert_allclose(estimates, expected, atol=5e-3)  # the peer stops sooner
        name = f"logistic glm, {ROWS:,} x {COLUMNS}, submit to result"
        yield Figure(name, median(ours), "s", "scikit-learn", median(theirs), at_most=0.5)

        seconds, large = watched(cluster, tenfold)
        yield Figure("glm at ten times the rows", seconds, "s", "once", median(ours), at_most=12)

        floor, small = task_memory(cluster, idle), task_memory(cluster, base)
        for peak, rows in ((small, ROWS), (large, 10 * ROWS)):
            above, part = peak - floor, rows // len(SITES) * COLUMNS * 8
            name = f"glm at {rows:,} rows, a task's peak above an idle one"
            yield Figure(name, above / 2**20, "MiB", "its part", part / 2**20, at_most=2.5)
