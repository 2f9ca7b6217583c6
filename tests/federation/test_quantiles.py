import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.federation.pooling.gate import Gate
from plait.federation.pooling.quantiles import quantiles
from plait.policy import OPEN
from tests.support.ranks import run_ranks

VALUES = st.floats(-1e300, 1e300) | st.sampled_from([0.0, -0.0, 1.0, 5e-324, 1e9 + 0.1, np.nan])
PROBABILITIES = [0, 0.01, 0.25, 0.5, 2 / 3, 1]


@settings(max_examples=40)
@given(st.lists(st.tuples(*[st.lists(VALUES, max_size=9)] * 2), min_size=1, max_size=3))
def test_quantiles_are_exactly_those_of_the_pooled_values(redis_url, parts):
    def body(group):
        return quantiles(
            Gate(group, "a", OPEN),
            [np.array(own, float) for own in parts[group.rank]],
            PROBABILITIES,
        )

    found = run_ranks(redis_url, len(parts), body)
    for at in range(2):
        pooled = [value for part in parts for value in part[at] if not np.isnan(value)]
        for result in found:
            np.testing.assert_array_equal(
                result[at], np.quantile(pooled or [np.nan], PROBABILITIES)
            )


def test_many_columns_take_narrower_histograms_and_stay_exact(redis_url):
    table = np.random.default_rng(0).normal(size=(200, 30))
    parts = np.hsplit(table, [1])
    found = run_ranks(
        redis_url, 2, lambda g: quantiles(Gate(g, "a", OPEN), list(parts[g.rank]), PROBABILITIES)
    )
    np.testing.assert_array_equal(found[0], np.quantile(table, PROBABILITIES, axis=1).T)
