import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from plait.algorithms.pca import pca
from plait.errors import DataError, InputError, PolicyError
from plait.policy import GUARDED
from plait.testing import run
from tests.support.splits import cuts, split


def cloud(seed=0, rows=40):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, 4)) @ rng.normal(size=(4, 4)) + [1, -20, 0, 300]


@settings(max_examples=20)
@given(st.integers(0, 99), cuts(40), st.integers(1, 4), st.booleans(), st.booleans())
def test_any_split_gives_the_pooled_components_with_their_signs(seed, bounds, count, scale, thin):
    x = cloud(seed)
    x[::3, 0] = 0
    parts = split(sparse.csr_array(x) if thin else x, bounds)
    result = run(pca, {"n_components": count, "scale": scale}, parts)
    pooled = PCA(count, svd_solver="full").fit(StandardScaler(with_std=scale).fit_transform(x))
    np.testing.assert_allclose(result["components"], pooled.components_, atol=1e-8)
    np.testing.assert_allclose(result["explained_variance"], pooled.explained_variance_, rtol=1e-7)
    np.testing.assert_allclose(
        result["explained_variance_ratio"], pooled.explained_variance_ratio_, rtol=1e-7
    )
    np.testing.assert_allclose(result["mean"], x.mean(axis=0), rtol=1e-12)


def test_an_offset_of_a_billion_costs_no_digits():
    x = cloud() + 1e9
    result, pooled = run(pca, {}, [x[:1], x[1:]]), PCA(svd_solver="full").fit(x - 1e9)
    np.testing.assert_allclose(result["explained_variance"], pooled.explained_variance_, rtol=1e-9)
    np.testing.assert_allclose(result["components"], pooled.components_, atol=1e-9)


@pytest.mark.parametrize("cut", [1, 7, 20, 33])
def test_of_entries_that_tie_the_first_is_positive(cut):
    x = cloud()[:, :2]
    components = run(pca, {"scale": True}, [x[:cut], x[cut:]])["components"]
    assert [first for first, _ in components] == pytest.approx([0.5**0.5] * 2)


def test_incomplete_rows_and_flat_components_are_reported():
    table = pl.DataFrame({"a": [1.0, 2, None, 6], "b": [5.0] * 4})
    result = run(pca, {"scale": True}, [table])
    assert result["explained_variance"] == pytest.approx([1.5, 0])
    assert (result["n"], result["dropped"], len(result["warnings"])) == (3, 1, 2)


@pytest.mark.parametrize("scale", [False, True])
def test_columns_that_vary_only_by_rounding_explain_no_share(scale):
    parts = [{"a": [0.3, 0.1 + 0.2], "b": [0.1] * 2}, {"a": [0.3], "b": [0.1]}]
    result = run(pca, {"scale": scale}, parts)
    assert result["explained_variance_ratio"] == [None, None]
    assert result["warnings"] == [
        "no column varies, to rounding, so there is no variance to explain"
    ]


@pytest.mark.parametrize(
    ("params", "x", "error", "message"),
    [
        ({"n_components": 5}, cloud(), InputError, "only 4 components"),
        ({}, cloud(rows=1), DataError, "two rows"),
        ({}, cloud() * 1e200, DataError, "'x1'"),
        ({"columns": ["x1", "X1"]}, cloud(), InputError, "twice"),
        ({}, sparse.eye_array(3, 5001, format="csr"), InputError, "5,000 columns"),
    ],
)
def test_what_cannot_be_done_is_refused(params, x, error, message):
    with pytest.raises(error, match=message):
        run(pca, params, [x])


def test_a_guarded_site_needs_three_rows_for_each_column():
    assert run(pca, {}, [cloud()], policy=GUARDED).document == run(pca, {}, [cloud()]).document
    with pytest.raises(PolicyError, match="max_parameters_per_row"):
        run(pca, {}, [cloud(rows=11)], policy=GUARDED)
