"""A Cox model from Parquet on two workers, beside R's `coxph` on the pooled rows.

R's time is that of the call alone, without reading the file. It needs R with the package survival,
and writes about 2 GB to the temporary folder.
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

ROWS, COLUMNS, REPEATS = 1_000_000, 20, 3
TERMS = " + ".join(f"x{number}" for number in range(COLUMNS))
MODELS = {
    "stratified by site": f"Surv(time, event) ~ {TERMS} + strata(site)",
    "with one baseline": f"Surv(time, event) ~ {TERMS}",
}
_COXPH = """
library(survival)
given <- commandArgs(TRUE)
columns <- strsplit(given[2], " ")[[1]]
cells <- readBin(given[1], "double", file.size(given[1]) / 8)
pooled <- as.data.frame(matrix(cells, ncol = length(columns), dimnames = list(NULL, columns)))
seconds <- system.time(fit <- coxph(as.formula(given[3]), pooled))[["elapsed"]]
cat(format(c(seconds, coef(fit)), digits = 15))
"""


def simulated_part(rows: int, seed: int) -> pl.DataFrame:
    """About 60% of the rows end in an event. Times are continuous, so hardly any are tied."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(COLUMNS, rows))
    death = rng.exponential(np.exp(-np.linspace(-0.3, 0.3, COLUMNS) @ x))
    censoring = rng.exponential(1.6, rows)
    outcome = {"time": np.minimum(death, censoring), "event": (death < censoring).astype(np.int8)}
    return pl.DataFrame(outcome | {f"x{number}": row for number, row in enumerate(x)})


def _write_parts(folder: Path, name: str, rows: int) -> None:
    for seed, site in enumerate(SITES):
        part = simulated_part(rows // len(SITES), seed)
        part.write_parquet(folder / f"{name}-{site}.parquet", compression="uncompressed")


def _coxph(folder: Path, formula: str) -> tuple[float, list[float]]:
    parts = (pl.read_parquet(folder / f"base-{site}.parquet") for site in SITES)
    pooled = pl.concat(part.with_columns(site=number) for number, part in enumerate(parts))
    pooled.cast(pl.Float64).to_numpy().T.tofile(folder / "pooled.bin")
    (folder / "coxph.R").write_text(_COXPH)
    command = ["Rscript", "coxph.R", "pooled.bin", " ".join(pooled.columns), formula]
    printed = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
    seconds, *estimates = map(float, printed.split())
    return seconds, estimates


def figures() -> Iterator[Figure]:
    with two_sites() as cluster:
        _write_parts(cluster.folder, "base", ROWS)
        _write_parts(cluster.folder, "tenfold", 10 * ROWS)
        for name, formula in MODELS.items():
            base, tenfold = (job_on(n, "cox", {"formula": formula}) for n in ("base", "tenfold"))
            runs = [timed(cluster, base) for _ in range(REPEATS)]
            ours, theirs = median(seconds for seconds, _ in runs), None
            if shutil.which("Rscript"):
                theirs, expected = _coxph(cluster.folder, formula)
                estimates = [term["estimate"] for term in runs[0][1]["terms"]]
                np.testing.assert_allclose(estimates, expected, atol=1e-6)
            title = f"cox {name}, {ROWS:,} x {COLUMNS}, submit to result"
            yield Figure(title, ours, "s", "coxph", theirs, at_most=0.5)
            # Sorting ten times as many rows takes 11.7 times as many comparisons.
            seconds, _ = timed(cluster, tenfold)
            yield Figure(
                f"cox {name}, at ten times the rows", seconds, "s", "once", ours, at_most=12
            )
