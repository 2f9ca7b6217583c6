from itertools import pairwise

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import sparse

from plait.errors import InputError, PolicyError
from plait.federation import FederatedMatrix, bind
from plait.policy import GUARDED, OPEN
from tests.support.ranks import run_ranks
from tests.support.splits import cuts

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 6))[:, :5] * (RNG.random((6, 5)) < 0.7)
A, B, V, U = (RNG.normal(size=shape) for shape in ((2, 6), (5, 3), 5, 6))
NINE = np.arange(1, 10).reshape(3, 3)

# Each is run on the federated matrix and on the NumPy array.
EXPRESSIONS = {
    "X'X": lambda x: x.T @ x,
    "XX'": lambda x: x @ x.T,
    "XB": lambda x: x @ B,
    "AX": lambda x: A @ x,
    "sparse AX": lambda x: sparse.csr_array(A) @ x,
    "Xv": lambda x: x @ V,
    "uX": lambda x: U @ x,
    "X'u": lambda x: x.T @ U,
    "vX'": lambda x: V @ x.T,
    "dot": lambda x: (x @ V) @ (x @ V),
    "chain": lambda x: x.T @ (U * (x @ V - 1)),
    "centred": lambda x: (x - x.mean(axis=0)) / (1 + x.std(axis=0)),
    "by row": lambda x: x * U[:, None] + x**2 - abs(-x),
    "ufunc": lambda x: np.exp(x) * x,
    "count": lambda x: (x > 0).sum(axis=0),
    **{
        f"{how} {axis}": lambda x, how=how, axis=axis: getattr(x, how)(axis=axis)
        for how in ("sum", "mean", "var", "min", "max")
        for axis in (None, 0, 1)
    },
}


def on_matrix(url, whole, bounds, body, axis=0, form=np.asarray, policy=OPEN):
    blocks = [form(np.take(whole, range(*pair), axis)) for pair in pairwise(bounds)]

    def run(group):
        return body(FederatedMatrix.from_local(group, blocks[group.rank], axis, policy=policy))

    return run_ranks(url, len(blocks), run, timeout=20)


def plain(value):
    value = value.collect() if isinstance(value, FederatedMatrix) else value
    return value.toarray() if sparse.issparse(value) else np.asarray(value)


def assert_all_equal(answers, expected):
    for answer in answers:
        for name, value in expected.items():
            np.testing.assert_allclose(answer[name], value, atol=1e-12, err_msg=name, strict=True)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@settings(max_examples=5)
@given(bounds=cuts(5))
@example(bounds=[0, 0, 1, 5])
def test_operations_give_what_numpy_gives_on_the_pooled_matrix(redis_url, axis, form, bounds):
    def body(x):
        found = {name: plain(expression(x)) for name, expression in EXPRESSIONS.items()}
        chain = plain(x.mmchain(B, weights=U, y=x @ V))
        return found | {"cov": x.cov(), "quantile": x.quantile([0.3, 1]), "mmchain": chain}

    expected = {name: np.float64(expression(X)) for name, expression in EXPRESSIONS.items()}
    expected |= {"cov": np.cov(X.T), "quantile": np.quantile(X, [0.3, 1], axis=0)}
    expected["mmchain"] = X.T @ (U[:, None] * (X @ B - (X @ V)[:, None]))
    assert_all_equal(
        on_matrix(redis_url, X, [*bounds[:-1], X.shape[axis]], body, axis, form), expected
    )


def test_the_worked_examples_of_three_equal_pieces(redis_url):
    def body(x):
        return (np.tile(np.arange(1, 10), (3, 1)) @ x).tolist(), (x.T @ x).tolist()

    for product, gram in on_matrix(redis_url, np.tile(NINE, (3, 1)), [0, 3, 6, 9], body):
        assert product == [[198, 243, 288]] * 3
        assert gram == [[198, 234, 270], [234, 279, 324], [270, 324, 378]]
    assert on_matrix(redis_url, NINE, [0, 3], lambda x: (x.map.kind, x.sum())) == [("FULL", 45)]


@pytest.mark.parametrize(("rows", "columns"), [(10, 100), (100, 10), (1000, 1)])
def test_row_pieces_times_aligned_column_pieces(redis_url, rows, columns):
    x, y = RNG.random((rows, columns)), RNG.random((columns, rows))

    def body(group):
        left = FederatedMatrix.from_local(group, np.split(x, 2)[group.rank])
        right = FederatedMatrix.from_local(group, np.split(y, 2, axis=1)[group.rank], axis=1)
        return (left @ right).collect()

    np.testing.assert_allclose(run_ranks(redis_url, 2, body)[1], x @ y)


@pytest.mark.parametrize("shape", [(10, 100), (100, 10)])
@pytest.mark.parametrize(("split", "axis"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_binding_gives_the_joined_matrix_and_moves_no_data(redis_url, shape, split, axis):
    whole, other = RNG.random(shape), RNG.random(shape)
    pairs = {"ff": (whole, 2 * whole), "fl": (whole, other), "lf": (other, whole)}
    expected = {name: np.concatenate(pair, axis) for name, pair in pairs.items()}
    left = RNG.random(len(expected["ff"]))

    def body(group):
        x = FederatedMatrix.from_local(group, np.split(whole, [3], split)[group.rank], split)
        before = group.bytes_sent
        sides = {"ff": [x, 2 * x], "fl": [x, other], "lf": [other, x]}
        bound = {name: bind(pair, axis) for name, pair in sides.items()}
        assert group.bytes_sent == before
        return {name: plain(z) for name, z in bound.items()} | {"product": left @ bound["ff"]}

    assert_all_equal(run_ranks(redis_url, 2, body), expected | {"product": left @ expected["ff"]})


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_moments_keep_their_digits_near_a_billion(redis_url, form):
    noise = np.round(RNG.normal(size=(50, 3)) * 1024) / 1024
    body = lambda x: (x.var(axis=0, ddof=1), x.cov())  # noqa: E731
    variances, covariance = on_matrix(redis_url, noise + 1e9, [0, 1, 1, 50], body, form=form)[0]
    np.testing.assert_allclose(variances, noise.var(axis=0, ddof=1), rtol=1e-12)
    np.testing.assert_allclose(covariance, np.cov(noise.T), rtol=1e-11)


def test_arithmetic_that_keeps_zeros_keeps_a_matrix_sparse(redis_url):
    def body(x):
        return [sparse.issparse(y.local) for y in (x * V / 2, x + x, np.log1p(abs(x)), x + 1)]

    assert on_matrix(redis_url, X, [0, 6], body, form=sparse.csr_array) == [[True] * 3 + [False]]


@given(st.sampled_from([np.add, lambda x, y: x.T @ y, lambda x, y: bind([x, y], 1), np.matmul]))
def test_operands_that_are_not_aligned_are_an_error(redis_url, operation):
    def body(group):
        x, y = (FederatedMatrix.from_local(group, np.split(NINE, [n])[group.rank]) for n in (1, 2))
        with pytest.raises(InputError, match="not aligned"):
            operation(x, y)

    run_ranks(redis_url, 2, body)


def test_operands_of_the_wrong_shape_are_an_error(redis_url):
    def body(x):
        for operation in (lambda: x @ U, lambda: V @ x, lambda: x + U, lambda: bind([x, A])):
            with pytest.raises(InputError, match="shapes"):
                operation()

    on_matrix(redis_url, X, [0, 2, 6], body)


def test_a_guarded_site_allows_aggregates_and_nothing_row_level(redis_url):
    whole, unit = RNG.normal(size=(40, 3)), np.eye(40)[0]

    def body(x):
        refused = [x.min, x.collect, lambda: x.quantile([0.5]), lambda: x @ x.T]
        refused += [lambda: unit @ x, lambda: x * unit[:, None], lambda: (x @ V[:3]).collect()]
        for operation in refused:
            with pytest.raises(PolicyError, match="row_level"):
                operation()
        return {"mean": x.mean(axis=0), "chain": x.mmchain(V[:3])}

    expected = {"mean": whole.mean(axis=0), "chain": whole.T @ whole @ V[:3]}
    assert_all_equal(on_matrix(redis_url, whole, [0, 20, 40], body, policy=GUARDED), expected)
