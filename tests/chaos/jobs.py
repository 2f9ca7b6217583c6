"""The jobs that chaos is let loose on. A new algorithm joins with a line in `JOBS`.

Each should run for about a second, so that a fault can land in any of its phases. A `model` is
the name of another job here, which is run first.
"""

import numpy as np
import polars as pl

from tests.support.scene import SITES

GUARDED_SITE = "west"
FEATURES = [f"x{number}" for number in range(12)]
FORMULA = f"y ~ {' + '.join(FEATURES)} + C(group)"
MLP = {"label": "y", "features": FEATURES, "hidden": 16, "epochs": 2, "batch_size": 512}
MANY_FITS = {"se": "HC3", "tests": "lr", "by": "group"}
SGD = {"solver": "sgd", "scale": True, "max_iter": 300, "learning_rate": 0.01, "tol": 0}


def _job(algorithm, file, **params):
    parts = [{"site": site, "path": f"{rank}.{file}"} for rank, site in enumerate(SITES)]
    return {"algorithm": algorithm, "dataset": {"parts": parts}, "params": params}


def _secure(job):
    """The job with its second part at a third site, which is guarded."""
    first, second, third = job["dataset"]["parts"]
    parts = [first, second | {"site": GUARDED_SITE}, third]
    return job | {"dataset": {"parts": parts}, "sums": "secure"}


def _at_one_site(job):
    """The job with all of its parts at one site, so that its ranks share memory."""
    parts = [part | {"site": SITES[0]} for part in job["dataset"]["parts"]]
    return job | {"dataset": {"parts": parts}}


JOBS = {
    "descent": _job("descent", "parquet", steps=60, pause=0.01, column="x0"),
    "wide descent": _job("descent", "parquet", steps=5, width=300_000),
    "rounds": _job("rounds", "parquet", rounds=30, pause=0.01, column="x0"),
    "glm": _job("glm", "parquet", formula=FORMULA, family="binomial"),
    "describe": _job("describe", "parquet", by="group", compare=True, medians=["x0"]),
    "cox": _job("cox", "parquet", formula="Surv(abs(x0), y) ~ x1 + x2 + strata(group)", tests="lr"),
    "kaplan_meier": _job("kaplan_meier", "parquet", time="abs(x0)", event="y", by="group"),
    "mixed": _job("mixed", "parquet", formula=f"{FORMULA} + (1 | site)", family="binomial"),
    "linear mixed": _job("mixed", "parquet", formula="x0 ~ x1 + y + (1 | site)"),
    "linalg": _job("linalg", "parquet", op="cov", columns=FEATURES),
    "pca": _job("pca", "parquet", columns=FEATURES),
    "kmeans": _job("kmeans", "parquet", k=6, columns=FEATURES, max_iter=40),
    "linear": _job(
        "linear",
        "parquet",
        loss="logistic",
        label="y",
        features=FEATURES,
        penalty=0.01,
        l1_ratio=0.5,
    ),
    "linear by sgd": _job("linear", "parquet", loss="squared", label="y", features=FEATURES, **SGD),
    "trees": _job("trees", "parquet", label="y", rounds=30, depth=4, subsample=0.8, validation=0.1),
    "trees by folds": _job(
        "trees", "parquet", label="y", rounds=5, folds=2, search={"depth": [2, 3]}
    ),
    "glm by site folds": _job("glm", "parquet", formula=FORMULA, family="binomial", folds="site"),
    "evaluate": _job("evaluate", "parquet", model="glm", calibration=10),
    "inspect": _job("inspect", "parquet"),
    "mlp": _job("mlp", "parquet", **MLP),
    "mlp on a tail": _job("mlp", "parquet", exchange="tail", momentum=0.5, **MLP),
    "graph_embedding": _job("graph_embedding", "edges", order="both", dim=16, samples=600_000),
}
JOBS |= {
    f"secure {name}": _secure(JOBS[name])
    for name in ("glm", "mixed", "describe", "pca", "kmeans", "linear", "trees", "evaluate")
}
JOBS["secure glm of many fits"] = _secure(
    _job("glm", "parquet", formula="y ~ x0 + rcs(x1, 3)", family="binomial", **MANY_FITS)
)
JOBS["secure cox"] = _secure(
    _job("cox", "parquet", formula="Surv(abs(x0), y) ~ x1 + x2 + group + strata(site)", tests="lr")
)
JOBS["secure kaplan_meier"] = _secure(JOBS["kaplan_meier"])
JOBS |= {f"one-site {name}": _at_one_site(JOBS[name]) for name in ("wide descent", "glm", "mlp")}
JOBS["secure glm by QR"] = _secure(_job("glm", "parquet", formula=f"{FORMULA} + I(2 * x0)"))


def write_data(folder):
    """A table and an edge list for each rank."""
    rng = np.random.default_rng(0)
    for rank in range(len(SITES)):
        rows = 8000 * (rank + 1)
        x = rng.normal(size=(rows, len(FEATURES)))
        table = pl.DataFrame(x, schema=FEATURES).with_columns(
            y=pl.Series(rng.logistic(size=rows) < x[:, :4].sum(axis=1), dtype=pl.Int8),
            group=pl.Series(rng.choice(["a", "b", "c"], rows)),
        )
        table.write_parquet(folder / f"{rank}.parquet")
        sources = rng.integers(2000, size=8000)
        targets = (sources + rng.geometric(0.1, size=sources.size)) % 2000
        np.savetxt(folder / f"{rank}.edges", np.column_stack([sources, targets]), fmt="%d")
