"""A `glm` on 5 of the 50 columns of a 2 GiB CSV, beside Polars' read of them plus the same fit.

The fit's time is that of the same job on a Parquet file of those columns. Polars has one thread.
So has a task, but for a second one that hashes the file.

It writes about 2.4 GiB to the temporary folder.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit

from benchmarks.figures import Figure
from benchmarks.jobs import cluster_of, timed, watched

BYTES, COLUMNS, DISTINCT_ROWS, REPEATS = 2 << 30, 50, 46_100, 3
USED = ["y", "x12", "x24", "x36", "x49"]
PARAMS = {"formula": "y ~ " + " + ".join(USED[1:]), "family": "binomial"}
_POLARS = """
import sys, time, polars
start = time.perf_counter()
polars.read_csv(sys.argv[1], columns=sys.argv[2:])
print(time.perf_counter() - start)
"""


def write_tables(folder: Path) -> None:
    """Simulated numbers with 6 decimals. The same rows are written many times, which is quick."""
    rng = np.random.default_rng(0)
    x = {f"x{n}": rng.normal(size=DISTINCT_ROWS).round(6) for n in range(1, COLUMNS)}
    y = rng.random(DISTINCT_ROWS) < expit(sum(0.3 * x[name] for name in USED[1:]))
    table = pl.DataFrame({"y": y.astype(np.int8)} | x)
    header, _, rows = table.write_csv(float_precision=6).encode().partition(b"\n")
    tenth = -(-BYTES // 10 // len(rows))
    for name, copies in (("tenth", tenth), ("whole", 10 * tenth)):
        with (folder / f"{name}.csv").open("wb") as file:
            file.writelines([header, b"\n", *[rows] * copies])
            file.flush()
            os.fsync(file.fileno())
    columns = pl.concat([table.select(USED)] * 10 * tenth)
    columns.write_parquet(folder / "whole.parquet", compression="uncompressed")


def _job(path: str, shares: int = 1) -> dict[str, Any]:
    parts = [{"site": "a", "path": path, "shares": shares}]
    return {"algorithm": "glm", "dataset": {"parts": parts}, "params": PARAMS}


def _polars_seconds(path: Path) -> float:
    command = [sys.executable, "-c", _POLARS, str(path), *USED]
    return float(subprocess.check_output(command, env=os.environ | {"POLARS_MAX_THREADS": "1"}))


def figures() -> Iterator[Figure]:
    jobs = {"whole": _job("whole.csv"), "fit": _job("whole.parquet")}
    jobs |= {"tenth": _job("tenth.csv"), "shares": _job("whole.csv", 2)}
    with cluster_of(["a", "a"]) as cluster:
        write_tables(cluster.folder)
        path = cluster.folder / "whole.csv"
        timed(cluster, jobs["tenth"])  # The first job may have to compile its loops.
        size, (_, peak) = path.stat().st_size, watched(cluster, jobs["whole"])
        times: dict[str, list[float]] = {name: [] for name in (*jobs, "read")}
        estimates = []
        for _ in range(REPEATS):
            times["read"].append(_polars_seconds(path))
            for name, job in jobs.items():
                seconds, result = timed(cluster, job)
                times[name].append(seconds)
                estimates.append([term["estimate"] for term in result["terms"]])
    np.testing.assert_allclose(estimates, [estimates[1]] * len(estimates), rtol=1e-7)
    whole, fit, tenth, shares, read = (median(seconds) for seconds in times.values())
    name = f"glm on 5 of {COLUMNS} columns of a {size / 2**30:.1f} GiB CSV"
    yield Figure(f"{name}, peak", peak / 2**20, "MiB", "the file", size / 2**20, at_most=0.3)
    peer = f"Polars' read ({read:.1f} s) plus the fit"
    yield Figure(name, whole, "s", peer, read + fit, at_most=1.5)
    yield Figure("the same", whole, "s", "a tenth of the rows", tenth, at_most=12)
    yield Figure("the same in two shares", shares, "s", "one share", whole, at_most=0.65)
