"""A tall part is summed by compiled loops."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm

from plait import testing
from plait.algorithms.glm import fit, glm, kernels


@pytest.fixture(autouse=True)
def short_strips(monkeypatch):
    """Each part then has several strips, and a last one that fills no tile."""
    monkeypatch.setattr(fit, "_MIN_ROWS_TO_COMPILE", 1000)
    monkeypatch.setattr(kernels, "STRIP_ROWS", 1024)


def table_of(width):
    rng = np.random.default_rng(width)
    x = rng.normal(size=(4001, width))
    y = rng.logistic(size=len(x)) < x @ rng.normal(0, 0.4, width)
    # Eighths survive the shift of the first column.
    x[:, 0] = np.round(8 * x[:, 0]) / 8
    return x, y, rng.integers(1, 4, len(x))


def fitted(x, y, weights):
    table = pl.DataFrame(x).with_columns(y=y, w=weights)
    formula = "y ~ " + " + ".join(table.columns[:-2])
    params = {"formula": formula, "family": "binomial", "weights": "w"}
    result = testing.run(glm, params, parts=[table[:2500], table[2500:]])
    assert kernels.cross_products.signatures
    return result


@pytest.mark.parametrize("width", [7, 8, 9, 10])
def test_any_width_gives_the_pooled_fit_though_a_column_is_far_from_zero(width):
    x, y, weights = table_of(width)
    family = sm.families.Binomial()
    expected = sm.GLM(y, sm.add_constant(x), family, freq_weights=weights).fit(tol=1e-14)
    x[:, 0] += 1e9
    result = fitted(x, y, weights)
    for field, values in (("estimate", expected.params), ("std_error", expected.bse)):
        found = [term[field] for term in result["terms"][1:]]
        np.testing.assert_allclose(found, values[1:], rtol=1e-8)
    assert result["deviance"] == pytest.approx(expected.deviance, rel=1e-12)


def test_separation_is_noticed():
    x, y, weights = table_of(8)
    x[:, 3] = y & (x[:, 3] > 1)
    [warning] = fitted(x, y, weights)["warnings"]
    assert warning.startswith("separation")
    assert "column_3" in warning
