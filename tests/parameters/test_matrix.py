"""Pull, push and the functions, held against one NumPy array."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import InputError, MismatchError, PeerError, UsageError
from plait.parameters import ParameterMatrix, get_function, update_function
from tests.support.ranks import outcomes_of, run_ranks

sides = st.integers(1, 9)
cuts = st.one_of(
    st.just({}),
    st.builds(dict, block=st.tuples(sides, sides)),
    st.builds(dict, partitioning=st.just("hash"), buckets=st.none() | sides),
)
cases = st.tuples(
    st.integers(1, 4), st.tuples(sides, sides), st.sampled_from(["float32", "float64"]), cuts
)

ONE = ["abs", "ceil", "exp", "expm1", "floor", "log", "log10", "log1p", "negative"]
ONE += ["rint", "sign", "sqrt", "square", "tanh"]
TWO = ["add", "subtract", "multiply", "divide", "power", "minimum", "maximum"]
NUMPY = {name: getattr(np, name) for name in ONE + TWO}
UPDATES = [
    ("fill", (2.5,), False, lambda x, _: 2.5),
    ("scale", (-3,), False, lambda x, _: -3 * x),
    ("axpy", (0.5,), True, lambda x, y: x + 0.5 * y),
    ("copy", (), True, lambda x, y: y),
    *[(name, (), False, lambda x, _, f=NUMPY[name]: f(x)) for name in ONE],
    *[(name, (), True, lambda _, y, f=NUMPY[name]: f(y)) for name in ONE],
    *[(name, (1.5,), False, lambda x, _, f=NUMPY[name]: f(x, 1.5)) for name in TWO],
    *[(name, (), True, NUMPY[name]) for name in TWO],
]
GETS = {
    "sum": np.sum,
    "abs_sum": lambda x: np.abs(x).sum(),
    "min": np.min,
    "max": np.max,
    "abs_min": lambda x: np.abs(x).min(),
    "abs_max": lambda x: np.abs(x).max(),
    "nnz": np.count_nonzero,
    "norm": lambda x: np.linalg.norm(x.ravel()),
}


def some_rows(rng, count):
    first = int(rng.integers(count))
    choices = [slice(None), first, slice(first, None, 2), slice(first, None, -2)]
    return [*choices, rng.permutation(count)[: first + 1]][rng.integers(5)]


@settings(max_examples=30)
@given(cases, st.integers(0, 2**32))
def test_pulls_see_exactly_the_pushes_and_assigns_of_earlier_ticks(redis_url, case, seed):
    size, shape, dtype, cut = case

    def body(group):
        rng, expected = np.random.default_rng(seed), np.zeros(shape, dtype)
        matrix = ParameterMatrix(group, "m", shape, dtype, **cut)
        for tick in range(4):
            before = expected.copy()
            for rank in range(size):
                ids = rng.integers(shape[0], size=rng.integers(12))
                deltas = rng.integers(-9, 9, (len(ids), shape[1]))
                np.add.at(expected, ids, deltas)
                if rank == group.rank:
                    matrix.push_async(ids, deltas)
            asked = rng.integers(shape[0], size=[(), (0,), (7,), (2, 3)][tick])
            np.testing.assert_array_equal(matrix.pull(asked), before[asked], strict=True)
            matrix.clock()
            rows, columns = some_rows(rng, shape[0]), slice(rng.integers(shape[1]), None)
            expected[rows, columns] = cells = rng.integers(99, size=expected[rows, columns].shape)
            if group.rank == tick % size:
                matrix.assign(cells, rows, columns)
            matrix.clock()
        np.testing.assert_array_equal(matrix.pull(), expected, strict=True)

    run_ranks(redis_url, size, body)


@settings(max_examples=12)
@given(cases, st.integers(0, 2**32))
def test_every_function_agrees_with_numpy_however_the_matrix_is_cut(redis_url, case, seed):
    size, shape, dtype, cut = case

    def body(group):
        rng = np.random.default_rng(seed)
        x, y = rng.uniform(0.5, 3, (2, *shape)).astype(dtype)
        matrix, other = (ParameterMatrix(group, name, shape, dtype, **cut) for name in "xy")
        other.assign(y)
        for turn, (name, arguments, has_source, oracle) in enumerate(UPDATES):
            rows, row = some_rows(rng, shape[0]), int(rng.integers(shape[0]))
            is_mine, by_matrix = group.rank == turn % size, has_source and rng.random() < 0.3
            if is_mine:
                matrix.assign(x)
            if by_matrix:
                matrix.update(name, *arguments, rows=rows, source=other)
            elif is_mine:
                matrix.update(name, *arguments, rows=rows, source=row if has_source else None)
            matrix.clock()
            expected = x.copy()
            expected[rows] = oracle(x[rows], y[rows] if by_matrix else x[row])
            if is_mine:
                np.testing.assert_allclose(matrix.pull(), expected, rtol=1e-6, err_msg=name)
        x = (x - 2) * (x > 1)
        matrix.clock()
        matrix.assign(x)
        matrix.flush()
        x, rows, row = x.astype(float), some_rows(rng, shape[0]), int(rng.integers(shape[0]))
        for name, oracle in GETS.items():
            assert matrix.get(name, rows=rows) == pytest.approx(oracle(x[rows])), name
        assert matrix.get("dot", rows=rows, source=row) == pytest.approx((x[rows] * x[row]).sum())
        assert matrix.get("dot", source=other) == pytest.approx((x * y).sum())

    run_ranks(redis_url, size, body)


def after(url, size, shape, *update, cut=None, dtype="float32", **options):
    def body(group):
        matrix = ParameterMatrix(group, "m", shape, dtype, **cut or {})
        matrix.update("fill", 7)
        matrix.update(*update, **options)
        matrix.flush()
        return matrix.pull()

    return run_ranks(url, size, body)[0]


@settings(max_examples=8)
@given(cases)
def test_full_updates_use_global_indices(redis_url, case):
    size, shape, dtype, cut = case
    diagonal = np.arange(1, min(shape) + 1)
    expected = np.zeros(shape)
    np.fill_diagonal(expected, diagonal)
    assert (after(redis_url, size, shape, "diag", diagonal, cut=cut) == expected).all()
    assert (after(redis_url, size, shape, "eye", cut=cut) == np.eye(*shape)).all()
    for name in ("random_uniform", "random_normal"):
        whole = after(redis_url, 1, shape, name, seed=3, dtype=dtype)
        assert (after(redis_url, size, shape, name, seed=3, cut=cut, dtype=dtype) == whole).all()


def test_a_diagonal_is_right_past_the_first_row_block(redis_url):
    filled = after(redis_url, 2, (4, 4), "diag", [1, 2, 3, 4], cut={"block": (2, 4)})
    assert (filled == np.diag([1, 2, 3, 4])).all()


def test_random_updates_honour_their_distribution_bounds_and_seed(redis_url):
    from scipy import stats

    shape = (400, 100)
    uniform = after(redis_url, 2, shape, "random_uniform", -2, 5, seed=1)
    normal = after(redis_url, 2, shape, "random_normal", 3, 2, seed=2)
    assert stats.kstest(uniform.ravel(), stats.uniform(-2, 7).cdf).pvalue > 0.01
    assert stats.kstest(normal.ravel(), stats.norm(3, 2).cdf).pvalue > 0.01
    assert abs(np.corrcoef(uniform.ravel(), normal.ravel())[0, 1]) < 0.02
    narrow = after(redis_url, 1, shape, "random_uniform", 0.7, 0.7000002).astype(float)
    assert 0.7 <= narrow.min() < narrow.max() < 0.7000002


def test_aggregates_of_a_row_equal_those_of_the_pulled_row(redis_url):
    def body(group):
        matrix = ParameterMatrix(group, "m", (10, 100), "float64", block=(5, 50))
        matrix.update("random_uniform", rows=0)
        matrix.update("random_normal", rows=1)
        matrix.update("fill", 1, rows=2)
        matrix.flush()
        rows = matrix.pull([0, 1, 2])
        for row, cells in enumerate(rows):
            for name, oracle in GETS.items():
                assert matrix.get(name, rows=row) == pytest.approx(oracle(cells), abs=1e-9)
            assert matrix.get("dot", rows=row, source=1) == pytest.approx(cells @ rows[1])
        assert matrix.get("nnz") == 300

    run_ranks(redis_url, 3, body)


@pytest.mark.parametrize("value", [1e200, 1e-200, 0.0])
def test_a_norm_neither_overflows_nor_vanishes(redis_url, value):
    def body(group):
        matrix = ParameterMatrix(group, "m", (4, 4), "float64")
        matrix.update("fill", value)
        return matrix.get("norm")

    assert run_ranks(redis_url, 2, body) == [pytest.approx(4 * value, abs=0)] * 2


@update_function("test.place")
def place(block, *, step):
    block.values[...] = step * block.rows[:, None] + block.columns


@get_function("test.above", merge=lambda parts: sorted(np.concatenate(parts)))
def above(block, limit):
    return block.values[block.values > limit]


@update_function("test.broken")
@get_function("test.broken")
def broken(block):
    if 3 in block.rows:
        raise KeyError("a secret")
    return 0


def test_a_users_functions_run_by_name_and_a_failed_get_spoils_nothing(redis_url):
    def body(group):
        matrix = ParameterMatrix(group, "m", (4, 3), block=(2, 2))
        matrix.update("test.place", step=10)
        matrix.flush()
        with pytest.raises(UsageError, match=r"'test.broken' raised KeyError at a host$"):
            matrix.get("test.broken")
        return matrix.get("test.above", 21)

    assert run_ranks(redis_url, 2, body) == [[22, 30, 31, 32]] * 2
    with pytest.raises(UsageError, match="built-in"):
        update_function("fill")(place)


def test_an_update_that_fails_at_a_host_ends_the_group(redis_url):
    def body(group):
        matrix = ParameterMatrix(group, "m", (4, 3))
        if group.rank == 0:
            matrix.update("test.broken")
        matrix.flush()
        return matrix.pull()

    first, second = outcomes_of(redis_url, 2, body)
    assert isinstance(second, KeyError)
    assert isinstance(first, PeerError)
    assert str(first).endswith("raised KeyError")


REFUSALS = {
    "'m' has rows 0 to 3, so id 4 is": lambda m: m.push([0, 4], 1.0),
    "id -1 is out of range": lambda m: m.pull([-1]),
    "id 18446744073709551615 is": lambda m: m.pull(np.array([2**64 - 1], np.uint64)),
    "whole numbers, not float64": lambda m: m.pull([0.5]),
    "whole numbers, not bool": lambda m: m.pull([True]),
    r"shape \(2, 3\), not \(2, 2\)": lambda m: m.push([0, 1], np.ones((2, 2))),
    "real numbers": lambda m: m.push([0], 1j),
    "a row twice": lambda m: m.assign(1, [2, 2]),
    "without a step": lambda m: m.assign(1, columns=slice(0, 3, 2)),
    "did you mean 'fill'": lambda m: m.update("fil", 1),
    "missing a required argument": lambda m: m.update("test.place"),
    "takes a number": lambda m: m.update("fill", "1"),
    "diagonal has 3 cells": lambda m: m.update("diag", [1, 2]),
    "low < high": lambda m: m.update("random_uniform", 1, 1),
    "needs `source`": lambda m: m.get("dot"),
    "id 9 is out of range": lambda m: m.update("copy", source=9),
    "names no row": lambda m: m.get("min", rows=[]),
    "cannot send": lambda m: m.update("test.place", step=print),
}


def test_a_refused_call_names_its_cause_and_changes_nothing(redis_url):
    def body(group):
        matrix = ParameterMatrix(group, "m", (4, 3))
        for message, call in REFUSALS.items():
            with pytest.raises(InputError, match=message):
                call(matrix)
        with pytest.raises(InputError, match="differ in group, shape or partitions"):
            matrix.update("copy", source=ParameterMatrix(group, "n", (4, 3), block=(1, 3)))
        matrix.flush()
        assert matrix.get("nnz") == 0
        matrix.close()
        with pytest.raises(UsageError, match="is closed"):
            matrix.pull()

    run_ranks(redis_url, 2, body)


def test_a_matrix_that_is_ill_described_or_differs_between_ranks_is_refused(redis_url):
    def body(group):
        for message, options in {
            "rows of shape": {"shape": (0, 2)},
            r"\(rows, columns\)": {"shape": 5},
            "float32 or float64": {"dtype": "int32"},
            "staleness": {"staleness": -1},
            "partitioning is": {"partitioning": "hash", "block": (1, 1)},
        }.items():
            with pytest.raises(InputError, match=message):
                ParameterMatrix(group, "m", **{"shape": (2, 2)} | options)
        with pytest.raises(MismatchError, match=r"rank 0 made .*\[4, 2\].*rank 1 made .*\[5, 2\]"):
            ParameterMatrix(group, "m", (4 + group.rank, 2))

    run_ranks(redis_url, 2, body)
