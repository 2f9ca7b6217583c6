from collections import Counter
from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from plait import arrays
from plait.errors import PolicyError
from plait.federation.design.disclosure import check_exceptions, leverages
from plait.federation.pooling.gate import Gate
from plait.policy import GUARDED, Policy
from tests.support.splits import on_tables

RNG = np.random.default_rng(5)
IDS = np.arange(60)
TABLE = pl.DataFrame(RNG.normal(size=(60, 3)), ["a", "b", "y"]).with_columns(
    id=IDS,
    half=np.where(IDS < 30, "p", "q"),
    late=np.where(IDS < 2, "u", np.where(IDS < 45, "v", "u")),
    outlier=np.where(IDS == 9, 1e6, RNG.normal(size=60)),
)


def matrix(url, wanted, **options):
    """The site with the rows is b."""
    parts = [TABLE[:0], TABLE]
    return on_tables(url, parts, lambda t: t.matrix(wanted, **options).shape, policy=GUARDED)[0]


@pytest.mark.parametrize(
    ("wanted", "options", "culprit"),
    [
        ("y ~ I(a * (id in [7, 8]))", {}, r"'I\(a \* .*' singles out"),
        ("y ~ I(5 + a * (id in [0, 1]))", {}, r"'I\(5 .*' singles out"),
        ("I(y * (id in [7, 8])) ~ a", {}, r"'I\(y .*' singles out"),
        ("y ~ a", {"offset": "b * (id in [7, 8])"}, "'b .*' singles out"),
        ("y ~ I(a * (id <= 8)):pmax(id - 6, 0)", {}, r"'I\(.*\):pmax.*' singles out"),
        ("y ~ I(a * (id <= 31)):half", {"sparse": True}, r"'I\(.*\):half' singles out"),
        ("y ~ half * late", {}, "a level of 'half:late'"),
        ("y ~ a:half:late", {}, "a level of 'half:late'"),
        ("y ~ I(id <= 7) + I(id <= 8)", {}, "computes"),
        ("y ~ a + I(a + 1e-8 * (id == 7))", {}, "computes"),
        ("y ~ I(a + 1e4 * b * (id == 7))", {}, "computes"),
        ("I(a + y * (id == 7)) ~ a", {}, "computes"),
        ("y ~ a", {"weights": "a^2 + 1e9 * (id == 7)"}, "computes"),
        ("y ~ outlier + I(id <= 7) + I(id <= 8)", {}, "computes"),
        (["a"], {"label": "b + 1e9 * y * (id == 7)"}, "computes"),
    ],
)
def test_what_singles_out_a_row_or_two_is_refused(redis_url, wanted, options, culprit):
    with pytest.raises(PolicyError, match=f"site 'b'.*`min_level_count`.*{culprit}"):
        matrix(redis_url, wanted, **options)


@pytest.mark.parametrize(
    ("formula", "width"),
    [
        ("y ~ I(a * (id in [7, 8, 9]))", 2),
        ("I(y > 0) ~ a * half + late + I(b^2) + log(id + 1)", 7),
        ("y ~ a + I(2 * a + 1e6) + I(0 * a)", 4),
        ("I(y > 0) ~ outlier + I(a^2)", 3),
    ],
)
def test_ordinary_formulas_pass(redis_url, formula, width):
    assert matrix(redis_url, formula) == (60, width)


def test_a_stored_encoding_is_held_to_the_same_rules(redis_url):
    def encoding_of(table):
        return table.matrix("y ~ I(a * (id <= 31)):half").encoding

    [encoding] = on_tables(redis_url, [TABLE], encoding_of)
    with pytest.raises(PolicyError, match="singles out"):
        on_tables(redis_url, [TABLE], lambda table: table.encode(encoding), policy=GUARDED)


@given(st.lists(st.sampled_from([0.0, 0.0, 0.0, 1.0, 2.5]), max_size=14), st.integers(0, 5))
def test_exceptions_are_counted_from_the_commonest_value(values, fewest):
    exceptions = len(values) - max(Counter(values).values(), default=0)
    gate = Gate(None, "a", Policy(min_level_count=fewest))
    with pytest.raises(PolicyError) if 0 < exceptions < fewest else nullcontext():
        check_exceptions(gate, [("x", lambda: np.array(values))])


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_leverages_are_those_of_weighted_least_squares(monkeypatch, form):
    monkeypatch.setattr(arrays, "_STRIP_CELLS", 50)
    x, weights = TABLE["a", "b", "y"].to_numpy(), RNG.uniform(0.1, 3, 60)
    root = np.sqrt(weights)
    expected = sm.OLS(root, sm.add_constant(x) * root[:, None]).fit().get_influence()
    block = form(np.column_stack([x[:, 0] + 1e6, IDS, 1e-9 * x[:, 1], x[:, 1]]))
    found = leverages(block, [0, 2, 3], [x[:, 2]], weights)
    np.testing.assert_allclose(found, expected.hat_matrix_diag, rtol=1e-7)
