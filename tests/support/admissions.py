"""Simulated patients, for the tests of harmonising."""

import numpy as np
import pandas as pd
from dateutil.relativedelta import relativedelta

DERIVE = {"bmi": "weight / (height / 100)^2", "age": "years_between(born, admitted)"}


def patients(rows, seed):
    """A clean table as a site might hold it."""
    rng = np.random.default_rng(seed)
    admitted = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 700, rows), "D")
    table = pd.DataFrame(
        {
            "id": np.arange(rows),
            "born": admitted - pd.to_timedelta(rng.integers(3_000, 32_000, rows), "D"),
            "admitted": admitted,
            "height": rng.normal(171, 9, rows).round(),
            "weight": rng.normal(77, 12, rows).round(1),
            "smoker": rng.choice(["yes", "no"], rows, p=[0.35, 0.65]),
        }
    )
    known = with_derived(table)
    risk = 0.03 * (known.age - 50) + 0.08 * (known.bmi - 26) + 0.7 * (table.smoker == "yes")
    return table.assign(event=(rng.logistic(size=rows) < risk - 0.5).astype(int))


def with_derived(table):
    """What `DERIVE` should give, worked out by pandas and dateutil."""
    pairs = zip(table.born, table.admitted, strict=True)
    ages = [np.nan if pd.isna(born) else relativedelta(day, born).years for born, day in pairs]
    return table.assign(bmi=table.weight / (table.height / 100) ** 2, age=ages)
