"""A logistic `mixed` model from Parquet on two workers, beside R's `glmer` on the pooled table.

It needs Rscript with lme4. `glmer` is slow, so it is timed once, and without reading its file.
"""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl

from benchmarks.figures import Figure
from benchmarks.jobs import SITES, job_on, timed, two_sites

ROWS, GROUPS, COLUMNS, REPEATS = 100_000, 5_000, 5, 3
FORMULA = f"y ~ {' + '.join(f'x{n}' for n in range(COLUMNS))} + (1 | id)"
_GLMER = f"""
suppressMessages(library(lme4))
d <- read.csv(commandArgs(TRUE))
seconds <- system.time(m <- glmer({FORMULA}, d, binomial))[["elapsed"]]
cat(seconds, fixef(m), VarCorr(m)$id)
"""


def _simulated_table(times: int) -> pl.DataFrame:
    rng, rows = np.random.default_rng(0), times * ROWS
    x, ids = rng.normal(size=(COLUMNS, rows)), rng.integers(times * GROUPS, size=rows)
    eta = np.linspace(-0.5, 0.6, COLUMNS) @ x + rng.normal(-0.5, 0.8, times * GROUPS)[ids]
    y = (rng.logistic(size=rows) < eta).astype(np.int8)
    return pl.DataFrame({"id": ids, "y": y} | {f"x{n}": row for n, row in enumerate(x)})


def _write_tables(folder: Path) -> None:
    _simulated_table(1).write_csv(folder / "pooled.csv")
    for name, times in (("base", 1), ("tenfold", 10)):
        table = _simulated_table(times)
        for at, site in enumerate(SITES):
            part = table.filter(pl.col("id") % len(SITES) == at)
            part.write_parquet(folder / f"{name}-{site}.parquet")


def _glmer(path: Path) -> list[float]:
    """Its seconds, and then its coefficients and variance."""
    command = ["Rscript", "-", str(path)]
    printed = subprocess.run(command, input=_GLMER, text=True, capture_output=True, check=True)
    return [float(number) for number in printed.stdout.split()]


def figures() -> Iterator[Figure]:
    params = {"formula": FORMULA, "family": "binomial"}
    base, tenfold = (job_on(name, "mixed", params) for name in ("base", "tenfold"))
    with two_sites() as cluster:
        _write_tables(cluster.folder)
        runs = [timed(cluster, base) for _ in range(REPEATS)]
        ours, result, theirs = median(seconds for seconds, _ in runs), runs[0][1], None
        if shutil.which("Rscript"):
            theirs, *expected = _glmer(cluster.folder / "pooled.csv")
            found = [*(term["estimate"] for term in result["terms"]), result["variances"]["id"]]
            np.testing.assert_allclose(found, expected, atol=1e-3)
        name = f"logistic mixed model, {ROWS:,} rows in {GROUPS:,} groups, submit to result"
        yield Figure(name, ours, "s", "glmer", theirs, at_most=0.2)
        seconds = median(timed(cluster, tenfold)[0] for _ in range(REPEATS))
        yield Figure(
            "mixed at ten times the rows and groups", seconds, "s", "once", ours, at_most=12
        )
