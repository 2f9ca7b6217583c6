"""A table with a label of each kind, for tests of fitted models."""

import numpy as np
import polars as pl

FEATURES = ["a", "b", "c"]


def patients(seed=0, rows=90):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3)) * [1, 2, 1] + [0, 5, -1]
    value = x @ [1, -0.5, 0.2] + 2.7 + rng.normal(size=rows)
    return pl.DataFrame(x, FEATURES, orient="row").with_columns(
        ward=np.resize(["east", "north", "west"], rows),
        w=rng.uniform(0.5, 2, rows),
        value=value,
        visits=rng.poisson(np.exp(value / 3)),
        ill=(value > 0) * 1,
        grade=np.array(["high", "low", "mid"])[np.digitize(value, [-0.7, 0.7])],
    )
