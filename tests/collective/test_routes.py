"""Every route gives the same bits."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.collective.routes import chain, segment
from plait.secure import Member
from tests.collective.test_all_reduce import DTYPES, in_rank_order, to_bfloat16
from tests.support import routes
from tests.support.ranks import run_ranks

ODD_FLOATS = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]
CHAINS = {4: ["abbb"], 5: ["aaaab"], 6: ["aabbaa"]}


@pytest.fixture(scope="module")
def url(redis_url):
    direct = getattr(redis_url, "redis_url", redis_url)
    with routes.reducer(direct), routes.reducer(direct):
        yield redis_url


def on_every_route(url, size, body, *, seal=False):
    """All that `body` returned, on every route. Ranks of different sites count as hosts apart."""
    ways = [(route, "aaaaaa", route.replace("-", " ")) for route in routes.ENVIRONMENTS]
    ways += [("shared-memory", sites, "chain of hosts") for sites in CHAINS.get(size, [])]
    found = []
    for route, sites, name in ways:

        def run(group, name=name):
            result = body(group)
            assert group.route == name
            return result

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(chain, "_MIN_BYTES", 1)
            patch.setattr(chain, "_SLOW_BYTES_PER_SECOND", 0)
            patch.setattr(segment, "_MAX_SLOT_BYTES", 1 << 19)  # so that a sum takes several rounds
            routes.take(route, patch)
            members = [Member(site, b"job", seal=seal) for site in sites]
            found += run_ranks(url, size, run, members=members)
    return found


def draw_terms(size, length, dtype, odd):
    rng = np.random.default_rng([size, length])
    if np.dtype(dtype).kind != "f":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (size, length), dtype)
    terms = rng.normal(size=(size, length)) * 10.0 ** rng.integers(-3, 4, (size, length))
    if odd:
        terms = np.where(rng.random(terms.shape) < 0.7, rng.choice(ODD_FLOATS, terms.shape), terms)
    return terms.astype(dtype)


def assert_equal_bits(url, size, calls):
    cases = []
    for length, kind, op, absent, in_place, odd in calls:
        wire, dtype = (kind, "float32") if kind == "bfloat16" else (None, kind)
        terms = list(draw_terms(size, length, dtype, odd))
        if absent is not None:
            terms[absent] = None
        rounded = to_bfloat16 if wire else np.asarray
        with np.errstate(all="ignore"):
            expected = rounded(in_rank_order([rounded(t) for t in terms if t is not None], op))
        cases.append((terms, op, wire, in_place and expected.dtype == dtype, expected))

    def body(group):
        results = []
        for terms, op, wire, in_place, expected in cases:
            x = None if terms[group.rank] is None else terms[group.rank].copy()
            results.append(group.all_reduce(x, op, x if in_place else None, wire=wire))
            assert results[-1].dtype == expected.dtype
            assert np.array_equal(results[-1], expected, equal_nan=True)
        return [result.tobytes() for result in results]

    for ours, theirs in itertools.pairwise(on_every_route(url, size, body)):
        assert [call for call, a, b in zip(calls, ours, theirs, strict=True) if a != b] == []


CALLS = st.tuples(
    st.sampled_from([1, 7, 5000, 16_257, 70_001, 300_003]),
    st.sampled_from([*DTYPES, "float32", "float64", "bfloat16", "bfloat16"]),
    st.sampled_from(["sum", "sum", "mean", "min", "max"]),
    st.sampled_from([None, None, None, 0, 1, -1]),
    st.booleans(),
    st.booleans(),
)


@pytest.mark.smoke
@settings(max_examples=4 if routes.OF_THE_RUN == "redis" else 30)
@given(size=st.sampled_from([6, 5, 4, 3, 2]), calls=st.lists(CALLS, min_size=5, max_size=5))
def test_an_all_reduce_has_the_bits_of_rank_order_on_every_route(url, size, calls):
    assert_equal_bits(url, size, calls)


def test_the_signs_of_zeros_and_nans_do_not_depend_on_where_chunks_end(url):
    kinds = itertools.product(["float16", "float32", "float64", "bfloat16"], ["sum", "mean", "max"])
    assert_equal_bits(url, 4, [(40_003, *kind, None, True, True) for kind in kinds])


def test_a_masked_sum_has_the_same_bits_on_every_route(url):
    kinds = [(9, "float64"), (6000, "float64"), (60_000, "float32"), (500_001, "int8")]
    cases = [draw_terms(4, length, dtype, False) for length, dtype in kinds]

    def body(group):
        totals = [group.secure_sum(terms[group.rank]) for terms in cases]
        for total, terms in zip(totals, cases, strict=True):
            wide = "f8" if total.dtype.kind == "f" else total.dtype
            assert np.allclose(total, terms.sum(axis=0, dtype=wide), 1e-6, 1e-9)
        return b"".join(total.tobytes() for total in totals)

    assert len(set(on_every_route(url, 4, body, seal=True))) == 1
