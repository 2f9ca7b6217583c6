"""The tables and their coefficients are those of Apache Flink ML's tests."""

import numpy as np
import polars as pl
import pytest

from plait.algorithms.linear import linear
from plait.algorithms.linear.solvers import batch_sizes
from plait.errors import InputError, PolicyError
from plait.policy import GUARDED
from plait.testing import run
from tests.support.splits import split

BINARY = pl.DataFrame({"a": [1, 2, 3, 4, 5, 11, 12, 13, 14, 15]}).with_columns(
    b=2, c=3, d=4, label=pl.col("a") // 10, w=pl.col("a") % 10
)
REGRESSION = pl.DataFrame(
    {
        "a": [2, 3, 4, 2, 2, 4, 1, 5],
        "b": [1, 2, 3, 4, 2, 3, 2, 3],
        "label": [4, 7, 10, 10, 6, 10, 5, 11],
    }
).with_columns(w=1)
KNOWN = [
    ("logistic", 0, 0, [0.525830213029, -0.283952448625, -0.425928672937, -0.567904897249]),
    ("logistic", 0.1, 0, [0.484314119878, -0.258980774299, -0.388471161449, -0.517961548599]),
    ("logistic", 0.1, 1, [0.417397358203, -0.145022247221, -0.312533370832, -0.480044494442]),
    ("hinge", 0, 0, [0.47, -0.273333333333, -0.41, -0.546666666667]),
    ("hinge", 0.1, 0, [0.437418894415, -0.262285385264, -0.393428077896, -0.524570770528]),
    ("hinge", 0.1, 1, [0.426666666667, -0.196666666667, -0.33, -0.463333333333]),
    ("squared", 0, 0, [1.141118778845, 1.829567426644]),
    ("squared", 0.1, 0, [1.165266137037, 1.780613265099]),
]


def descend(parts, options=None, **params):
    return run(linear, {"solver": "sgd"} | params, parts, **(options or {}))


def line(rows, slope, seed=0):
    x = np.random.default_rng(seed).normal(size=rows)
    return pl.DataFrame({"x": x, "label": slope * x})


@pytest.mark.parametrize("bounds", [[0, 3, 5, 8, 10], [0, 0, 1, 1, 10]])
@pytest.mark.parametrize(("loss", "penalty", "l1_ratio", "expected"), KNOWN)
def test_the_defaults_give_the_known_coefficients(loss, penalty, l1_ratio, expected, bounds):
    parts = split(REGRESSION if loss == "squared" else BINARY, bounds)
    result = descend(parts, loss=loss, weights="w", penalty=penalty, l1_ratio=l1_ratio)
    assert result["coefficients"] == pytest.approx(expected, abs=1e-11)
    assert result["intercept"] == 0


@pytest.mark.parametrize("loss", ["logistic", "hinge", "squared"])
def test_more_ranks_than_rows_still_learn(loss):
    table = REGRESSION[:2] if loss == "squared" else BINARY[[0, 5]]
    result = descend(split(table, [0, 1, 2, 2, 2]), loss=loss, weights="w", batch_size=128)
    scores, labels = table.drop("label", "w").to_numpy() @ result["coefficients"], table["label"]
    if loss == "squared":
        assert scores == pytest.approx(labels.to_list(), rel=0.1)
    else:
        assert (scores > 0).tolist() == labels.to_list()


@pytest.mark.parametrize(
    ("batch", "rows", "sizes"),
    [(10, [9, 9, 9], [4, 3, 3]), (2, [9, 9, 9, 0], [1, 1, 1, 0]), (9, [1, 20, 0], [1, 3, 0])],
)
def test_ranks_share_a_batch_and_none_with_rows_goes_without(batch, rows, sizes):
    assert batch_sizes(batch, rows) == sizes


@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_small_part_counts_only_for_its_rows(batch_size):
    parts = [pl.DataFrame({"x": [1] * n, "label": [y] * n}) for n, y in ((10, 10), (90, 0))]
    result = descend(parts, loss="squared", batch_size=batch_size, learning_rate=0.9)
    assert result["coefficients"] == pytest.approx([1])


def test_sorted_rows_and_awkward_units_come_near_the_minimum():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    table = pl.DataFrame({"x": 1e4 * x + 1e6, "label": x + rng.normal(size=1000) > 0.5})
    parts = split(table.sort("label"), [0, 100, 1000])
    result = descend(parts, scale=True, fit_intercept=True, max_iter=100, learning_rate=0.5)
    assert result["objective"] == pytest.approx(run(linear, {}, parts)["objective"], rel=0.02)


def test_it_stops_after_the_step_whose_loss_is_within_tol():
    table = pl.DataFrame({"x": [1], "label": [1]})
    result = descend([table], loss="squared", learning_rate=0.5, tol=1 / 32)
    assert (result["iterations"], result["coefficients"], result["converged"]) == (3, [0.875], True)


def test_huge_margins_do_not_overflow_but_divergence_is_an_error():
    result = descend([BINARY.with_columns(pl.col("a") * 1e6)], weights="w")
    assert result["objective"] > 1e6
    assert "learning_rate" in result["warnings"][0]
    with pytest.raises(InputError, match=r"diverged.*learning_rate"):
        descend([REGRESSION], loss="squared", learning_rate=1e30)


def test_a_run_resumed_within_an_epoch_gives_the_same_bytes():
    parts, params = [line(50, 1), line(70, 2)], {"loss": "squared", "batch_size": 20}
    whole = descend(parts, **params).document
    assert descend(parts, {"fail_at": 8}, **params).document == whole
    assert descend(parts, {"seed": 1}, **params).document != whole


def test_a_guarded_site_refuses_gradients_of_a_few_rows():
    parts = [line(50, 1), line(70, 1)]
    assert descend(parts, {"policy": GUARDED}, loss="squared", batch_size=20)["n"] == 120
    with pytest.raises(PolicyError, match=r"min_rows.*batch_size"):
        descend(parts, {"policy": GUARDED}, loss="squared", batch_size=4)
