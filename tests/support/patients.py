"""A simulated trial, and a way to run built-in algorithms on its parts."""

from itertools import pairwise

import numpy as np
import pandas as pd

from plait import testing
from plait.policy import GUARDED
from plait.task import load_algorithms

ALGORITHMS = load_algorithms()


def trial(rows=200, seed=0):
    """The first 8 rows hold every patient of stage IV, and the first alone is of ward `annex`."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.normal(60, 10, rows),
            "dose": rng.lognormal(size=rows),
            "arm": rng.choice(["control", "drug"], rows),
            "stage": rng.choice(["I", "II", "III"], rows),
            "ward": rng.choice(["east", "west"], rows),
        }
    )
    table["died"] = (rng.logistic(size=rows) < (table.age - 60) / 10).astype(int)
    table.loc[:7, "stage"], table.loc[:7, "died"] = "IV", [0, 1] * 4
    table.loc[0, "ward"] = "annex"
    return table


def dealt(table, sites):
    """The rows dealt out in turn, so that a level of a few rows is rare at every site."""
    return [table[site::sites] for site in range(sites)]


def cut(table, *bounds):
    return [table[begin:end] for begin, end in pairwise([0, *bounds, len(table)])]


def runner(redis_url):
    def run(algorithm, params, parts, policy=GUARDED, **options):
        algorithm = ALGORITHMS[algorithm] if isinstance(algorithm, str) else algorithm
        return testing.run(algorithm, params, parts, policy=policy, redis_url=redis_url, **options)

    return run
