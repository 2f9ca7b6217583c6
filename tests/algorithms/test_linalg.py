import io
import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from scipy import sparse

from plait import testing
from plait.algorithms.linalg import linalg
from plait.errors import InputError, PolicyError
from plait.policy import GUARDED
from tests.support.splits import cuts, split

RNG = np.random.default_rng(4)
TABLE = pl.DataFrame(RNG.random((24, 5)), schema=list("abcwy"))
COLUMNS = ["c", "a", "b"]
X, W, Y = TABLE.select(COLUMNS).to_numpy(), TABLE["w"].to_numpy(), TABLE["y"].to_numpy()
A, B, V = RNG.random((2, 24)), RNG.random((3, 2)), RNG.random(3)
PARTS = split(TABLE, [0, 12, 24])
CASES = [
    *(({"op": op}, getattr(X, op)(axis=0)) for op in ("sum", "mean", "min", "max")),
    ({"op": "sum", "axis": None}, X.sum()),
    ({"op": "var"}, X.var(axis=0, ddof=1)),
    ({"op": "cov", "ddof": 0}, np.cov(X.T, ddof=0)),
    ({"op": "tsmm", "transposed": False}, X.T @ X),
    ({"op": "tsmm", "transposed": True}, X @ X.T),
    ({"op": "mmchain", "operand": B.tolist()}, X.T @ X @ B),
    ({"op": "mmchain", "operand": V.tolist(), "weights": "w", "y": "y"}, X.T @ (W * (X @ V - Y))),
    ({"op": "left_multiply", "operand": A.tolist()}, A @ X),
    ({"op": "left_multiply", "operand": A[0].tolist()}, A[0] @ X),
    ({"op": "right_multiply", "operand": B.tolist()}, X @ B),
]


def value(url, params, parts=PARTS, **options):
    params = {"columns": COLUMNS} | params
    return np.array(testing.run(linalg, params, parts, redis_url=url, **options)["value"])


@settings(max_examples=4)
@given(bounds=cuts(24))
def test_any_split_by_rows_gives_numpys_answers(redis_url, bounds):
    for params, expected in CASES:
        np.testing.assert_allclose(
            value(redis_url, params, split(TABLE, bounds)), expected, strict=True
        )


def test_a_split_by_columns_gives_numpys_answers(redis_url):
    parts = [TABLE.select(list(names)) for names in ("aw", "bc", "y")]
    for params, expected in [*CASES, ({"op": "tsmm"}, X @ X.T)]:
        np.testing.assert_allclose(
            value(redis_url, params, parts, axis="columns"), expected, strict=True
        )


def saved(write):
    sink = io.BytesIO()
    write(sink)
    return sink.getvalue()


def left_multiply(url, content):
    return value(url, {"op": "left_multiply", "operand": {"file": "a"}}, inputs={"a": content})


@pytest.mark.parametrize(
    "write",
    [
        lambda sink: np.save(sink, A),
        lambda sink: sparse.save_npz(sink, sparse.coo_array(A)),
        lambda sink: np.savetxt(sink, A, delimiter=","),
        lambda sink: sink.write(json.dumps(A.tolist()).encode()),
    ],
    ids=["npy", "npz", "csv", "json"],
)
def test_an_operand_can_be_an_uploaded_file(redis_url, write):
    np.testing.assert_allclose(left_multiply(redis_url, saved(write)), A @ X)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (saved(lambda sink: np.save(sink, np.array([{}]))), "is not a .npy"),
        (saved(lambda sink: np.save(sink, A))[:-9], "is not a .npy"),
        (b"a,b\n1,2\n", "only numbers"),
        (b"1,nan\n", "missing or infinite"),
        (b"1,2\n3,4\n", r"24 columns, not one of shape \(2, 2\)"),
        (b"", "24 numbers"),
    ],
    ids=["pickle", "cut short", "header", "nan", "shape", "empty"],
)
def test_a_bad_file_is_refused(redis_url, content, cause):
    with pytest.raises(InputError, match=cause):
        left_multiply(redis_url, content)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"op": "mmchain"}, "needs an `operand`"),
        ({"op": "sum", "operand": [1]}, "not for sum"),
        ({"op": "mmchain", "operand": [[1], [1, 2]]}, "different lengths"),
    ],
)
def test_params_that_do_not_suit_the_operation_are_refused(params, cause):
    with pytest.raises(InputError, match=cause):
        linalg.parse(params)


def test_a_guarded_site_gives_moments_but_no_rows(redis_url):
    np.testing.assert_allclose(value(redis_url, {"op": "cov"}, policy=GUARDED), np.cov(X.T))
    unit = {"op": "left_multiply", "operand": np.eye(24)[0].tolist()}
    for params in ({"op": "max"}, {"op": "tsmm", "transposed": True}, unit):
        with pytest.raises(PolicyError, match="row_level"):
            value(redis_url, params, policy=GUARDED)
