"""`trees` from Parquet on two workers, beside XGBoost's `hist` on two threads and the pooled file.

Both read the file and grow the same number of trees, to the same depth on 256 bins. It writes
about 2.5 GB to the temporary folder.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import polars as pl
import xgboost

from benchmarks.figures import Figure
from benchmarks.jobs import SITES, job_on, timed, two_sites, watched

ROWS, COLUMNS, ROUNDS, DEPTH, REPEATS = 1_000_000, 50, 100, 6, 3
PARAMS = {"rounds": ROUNDS, "depth": DEPTH, "learning_rate": 0.1, "bins": 256}


def write_tables(folder: Path) -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((COLUMNS, ROWS), np.float32)
    signal = np.linspace(0.5, 0, COLUMNS) @ x + x[0] * x[1] + np.sin(2 * x[2]) + np.abs(x[3]) - 1
    label = (rng.logistic(size=ROWS) < signal).astype(np.int8)
    table = pl.DataFrame({f"x{n}": row for n, row in enumerate(x)} | {"label": label})
    table.write_parquet(folder / "pooled.parquet")
    for site, part in zip(SITES, table.iter_slices(ROWS // len(SITES)), strict=True):
        part.head(2000).write_parquet(folder / f"idle-{site}.parquet")
        part.write_parquet(folder / f"base-{site}.parquet")
        pl.concat([part] * 10, rechunk=False).write_parquet(folder / f"tenfold-{site}.parquet")


def _xgboost(path: Path) -> tuple[float, float]:
    """The seconds to read and fit, and then the log loss."""
    start = perf_counter()
    table = pl.read_parquet(path)
    x, label = table.drop("label").to_numpy(order="c"), table["label"].to_numpy()
    data = xgboost.QuantileDMatrix(x, label, max_bin=PARAMS["bins"], nthread=len(SITES))
    settings = {"objective": "binary:logistic", "tree_method": "hist", "nthread": len(SITES)}
    settings |= {"max_depth": DEPTH, "eta": PARAMS["learning_rate"]}
    booster = xgboost.train(settings, data, ROUNDS)
    seconds = perf_counter() - start
    return seconds, float(booster.eval(data).rpartition(":")[2])


def figures() -> Iterator[Figure]:
    with two_sites() as cluster:
        write_tables(cluster.folder)
        idle = job_on("idle", "trees", PARAMS | {"depth": 1})
        base, tenfold = (job_on(name, "trees", PARAMS) for name in ("base", "tenfold"))
        timed(cluster, idle)  # A new installation compiles the loops once.
        times = []
        for _ in range(REPEATS):
            seconds, result = timed(cluster, base)
            peer, loss = _xgboost(cluster.folder / "pooled.parquet")
            times.append((seconds, peer))
        np.testing.assert_allclose(result["history"][-1]["loss"], loss, rtol=0.005)
        ours, theirs = map(median, zip(*times, strict=True))
        name = f"trees, {ROWS:,} x {COLUMNS}, {ROUNDS} of depth {DEPTH}, submit to result"
        yield Figure(name, ours, "s", "XGBoost, read and fit", theirs, at_most=1)

        seconds, large = watched(cluster, tenfold)
        yield Figure("trees at ten times the rows", seconds, "s", "once", ours, at_most=12)

        floor, small = watched(cluster, idle)[1], watched(cluster, base)[1]
        for peak, rows in ((small, ROWS), (large, 10 * ROWS)):
            above, part = (peak - floor) / 2**20, rows // len(SITES) * COLUMNS * 4 / 2**20
            name = f"trees at {rows:,} rows, a task's peak above an idle one"
            yield Figure(name, above, "MiB", "its part as float32", part, at_most=1.5)
