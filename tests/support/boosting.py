"""Simulated tables for `trees`, and XGBoost as the oracle."""

import json

import numpy as np
import pandas as pd
import xgboost

from plait.predict import load_model, predict

OBJECTIVES = {
    "logistic": "binary:logistic",
    "squared": "reg:squarederror",
    "softmax": "multi:softprob",
    "poisson": "count:poisson",
}
NUMBERS, FACTORS = ["a", "b", "gappy", "spiky"], ["ward", "arm"]
FEATURES = NUMBERS + FACTORS


def simulated(rows=1500, seed=0):
    """It has a label for each loss, named after the loss. A missing `gappy` raises them all."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 3)), columns=NUMBERS[:3])
    table["spiky"] = rng.lognormal(size=rows) * (rng.random(rows) < 0.2)
    table["ward"], table["arm"] = rng.choice(list("abcdefg"), rows), rng.choice(list("xyz"), rows)
    table.loc[rng.random(rows) < 0.2, "gappy"] = np.nan
    table.loc[rng.random(rows) < 0.1, "ward"] = None
    signal = table.a * table.b + table.gappy.fillna(1.5) + np.log1p(table.spiky)
    signal += table.ward.isin(["b", "e", "f"]) - 1.0 * (table.arm == "y") - 0.5
    table["logistic"] = np.where(rng.logistic(size=rows) < signal, "yes", "no")
    table["squared"] = signal + rng.normal(size=rows)
    table["softmax"] = np.digitize(signal + rng.normal(size=rows), [-0.5, 1])
    table["poisson"] = rng.poisson(np.exp(signal / 3))
    table["w"] = rng.uniform(0.5, 3, rows)
    return table


def saved(result):
    return json.loads(result.artifacts["model.json"])["result"]


def margins(result, rows, **options):
    return np.array(predict(load_model(result.artifacts), rows, **options)["scores"])


def exported(result):
    return xgboost.Booster({"nthread": 1}, model_file=bytearray(result.artifacts["xgboost.json"]))


def with_categories(result, table):
    """The model's features, with its levels as categories."""
    variables = saved(result)["encoding"]["variables"]
    frame = table[[coded["name"] for coded in variables]].copy()
    for coded in variables:
        if "levels" in coded:
            column = frame[coded["name"]]
            known = column.where(column.isin(coded["levels"]))
            frame[coded["name"]] = pd.Categorical(known, categories=coded["levels"] or [""])
    return frame


def matrix(frame, label=None, **options):
    return xgboost.DMatrix(frame, label, enable_categorical=True, nthread=1, **options)


def fit_xgboost(data, params, **settings):
    """XGBoost under the params of `trees`."""
    settings = {
        "objective": OBJECTIVES[params.get("loss", "logistic")],
        "max_depth": params.get("depth", 6),
        "eta": params.get("learning_rate", 0.1),
        "lambda": params.get("penalty", 1),
        "nthread": 1,
        **({"num_class": 3} if params.get("loss") == "softmax" else {}),
        **settings,
    }
    return xgboost.train(settings, data, params.get("rounds", 100))
