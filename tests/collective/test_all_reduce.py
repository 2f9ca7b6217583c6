import functools
import time
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import InputError, MismatchError
from tests.support import routes
from tests.support.ranks import outcomes_of, run_ranks

UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
# A reducer gets smaller chunks, and so more heads.
HEADS_BYTES = 8000 if routes.OF_THE_RUN == "reducer" else 5000
DTYPES = ["float16", "float32", "float64", "int8", "uint16", "int32", "int64", "uint64"]


def in_rank_order(arrays, op):
    arrays = [array for array in arrays if array is not None]
    if op != "mean":
        return functools.reduce(UFUNCS[op], arrays)
    dtype = arrays[0].dtype
    wide = np.promote_types(dtype, "float32") if dtype.kind == "f" else np.dtype("float64")
    mean = functools.reduce(np.add, [array.astype(wide) for array in arrays]) / len(arrays)
    return mean.astype(dtype if dtype.kind == "f" else wide)


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes()


@pytest.mark.smoke
@pytest.mark.parametrize("length", [0, 1, 3, 2048, 8192, 24576])
def test_four_ranks_that_hold_the_indices_get_four_times_the_indices(redis_url, length):
    for total in run_ranks(redis_url, 4, lambda g: g.all_reduce(np.arange(length, dtype=float))):
        assert_same_bits(total, 4.0 * np.arange(length))


@pytest.mark.usefixtures("either_pace")
@settings(max_examples=30)
@given(
    givers=st.lists(st.sampled_from([True, True, True, False]), min_size=1, max_size=5).filter(any),
    nbytes=st.sampled_from([8, 32 << 10, 64 << 10, 128 << 10, 1 << 20, 5 << 20]),
    off_by=st.integers(-1, 1),
    dtype=st.sampled_from(DTYPES),
    op=st.sampled_from(["sum", "mean", "min", "max"]),
    in_place=st.booleans(),
)
def test_every_rank_gets_the_bits_of_a_reduction_in_rank_order(
    redis_url, givers, nbytes, off_by, dtype, op, in_place
):
    rng = np.random.default_rng(nbytes)
    length = nbytes // np.dtype(dtype).itemsize + off_by
    arrays = [(rng.random(length) * 100).astype(dtype) if gives else None for gives in givers]
    expected = in_rank_order(arrays, op)

    def body(group):
        x = None if arrays[group.rank] is None else arrays[group.rank].copy()
        return group.all_reduce(x, op, out=x if in_place and expected.dtype == dtype else None)

    for got in run_ranks(redis_url, len(givers), body):
        assert_same_bits(got, expected)


@pytest.mark.smoke
@pytest.mark.parametrize("length", [1, 300_000])
def test_the_order_of_arrival_does_not_change_the_sum(redis_url, length):
    terms = [1e16, 1.0, -1e16, 1.0]  # 1 in rank order; 0 or 2 in others

    def body(group):
        totals = []
        for late in range(group.size):
            time.sleep(0.02 * ((group.rank - late) % group.size))
            totals.append(set(group.all_reduce(np.full(length, terms[group.rank]))))
        return totals

    assert run_ranks(redis_url, 4, body) == [[{1.0}] * 4] * 4


@pytest.mark.usefixtures("either_pace")
@pytest.mark.parametrize("length", [20_000, 100_000, 700_000])
def test_calls_that_repeat_or_change_their_givers_do_not_mix(redis_url, length):
    absent = [None, None, 2, None, 0, 0, None]
    arrays = np.random.default_rng(0).random((len(absent), 3, length))

    def body(group):
        for gone, terms in zip(absent, arrays, strict=True):
            total = group.all_reduce(None if group.rank == gone else terms[group.rank])
            given = [None if rank == gone else term for rank, term in enumerate(terms)]
            assert_same_bits(total, in_rank_order(given, "sum"))

    run_ranks(redis_url, 3, body)


def test_a_group_keeps_no_array_of_a_call_alive(redis_url):
    def body(group):
        x = np.ones(300_000)
        group.all_reduce(x, out=x)
        gone = weakref.ref(x)
        del x
        return gone() is None

    assert run_ranks(redis_url, 2, body) == [True, True]


def test_all_none_gives_none(redis_url):
    assert run_ranks(redis_url, 4, lambda group: group.all_reduce(None)) == [None] * 4


def test_a_mean_of_float16_does_not_overflow_on_the_way(redis_url):
    means = run_ranks(redis_url, 3, lambda g: g.all_reduce(np.float16([60000]), op="mean"))
    assert [mean.tolist() for mean in means] == [[60000.0]] * 3


def to_bfloat16(x):
    """Round to the nearest float32 with 16 zero bits at its end, ties to even."""
    bits = x.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize("op", ["sum", "mean", "max"])
@pytest.mark.parametrize(("size", "length"), [(1, 9), (2, 1_200_000), (4, 9), (4, 1_200_000)])
def test_a_bfloat16_wire_halves_the_bytes_and_adds_in_float32(redis_url, op, size, length):
    arrays = np.random.default_rng(0).standard_normal((size, length), np.float32)
    expected = to_bfloat16(in_rank_order([to_bfloat16(array) for array in arrays], op))

    def body(group):
        x = arrays[group.rank].copy()
        return group.all_reduce(x, op, out=x, wire="bfloat16"), group.bytes_sent

    for got, sent in run_ranks(redis_url, size, body):
        assert_same_bits(got, expected)
        assert sent < 2 * length + HEADS_BYTES


def read_only(array):
    array.flags.writeable = False
    return array


LAYOUTS = {
    "strided": lambda a: a[::2, ::3],
    "reversed": lambda a: a[::-1],
    "transposed": lambda a: a.T,
    "big-endian": lambda a: a.astype(">f8"),
    "0-d": lambda a: np.array(a[1, 1]),
    "read-only": read_only,
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "list": lambda a: a[:3, :3].tolist(),
}


@pytest.mark.parametrize("side", [6, 400])
def test_any_layout_reduces_as_numpy_would_and_stays_untouched(redis_url, side):
    def make(rank, layout):
        return LAYOUTS[layout](np.arange(side * side, dtype=float).reshape(side, side) * (rank + 1))

    def body(group):
        for layout in LAYOUTS:
            x = make(group.rank, layout)
            expected = np.asarray(6 * np.array(make(0, layout), "float64"))
            assert_same_bits(group.all_reduce(x), expected)
            np.testing.assert_array_equal(x, make(group.rank, layout))
            if layout in ("strided", "reversed", "transposed", "big-endian", "0-d"):
                assert group.all_reduce(x, out=x) is x
                np.testing.assert_array_equal(x, expected)

    run_ranks(redis_url, 3, body)


def test_ranks_may_differ_in_byte_order_and_layout(redis_url):
    x = np.arange(6.0).reshape(2, 3)
    forms = [x, x.astype(">f8"), np.asfortranarray(x)]
    for total in run_ranks(redis_url, 3, lambda group: group.all_reduce(forms[group.rank])):
        assert_same_bits(total, 3 * x)


def test_out_may_overlap_the_input(redis_url):
    def body(group):
        memory = np.arange(400_001.0)
        return group.all_reduce(memory[:-1], out=memory[1:])

    for total in run_ranks(redis_url, 2, body):
        assert_same_bits(total, 2 * np.arange(400_000.0))


MISMATCHES = {
    "length": (lambda g: g.all_reduce(np.ones(3)), "(3,)", "(4,)"),
    "shape at equal bytes": (lambda g: g.all_reduce(np.ones((2, 2))), "(2, 2)", "(4,)"),
    "dtype at equal bytes": (lambda g: g.all_reduce(np.ones(4, "int64")), "int64", "float64"),
    "past the one-hop limit": (lambda g: g.all_reduce(np.ones(10**6)), "(1000000,)", "(4,)"),
    "operation": (lambda g: g.all_reduce(np.ones(4), op="max"), "max", "sum"),
    "barrier": (lambda g: g.barrier(), "barrier", "all_reduce"),
    "broadcast": (lambda g: g.broadcast(np.ones(10**6), root=2), "broadcast", "all_reduce"),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch_is_raised_on_every_rank_and_the_group_goes_on(redis_url, case):
    odd_call, odd_side, usual_side = MISMATCHES[case]

    def body(group):
        call = odd_call if group.rank == 2 else lambda g: g.all_reduce(np.ones(4))
        with pytest.raises(MismatchError) as raised:
            call(group)
        return str(raised.value), int(group.all_reduce(1))

    for message, count in run_ranks(redis_url, 3, body):
        usual, odd = message.split("; ")
        assert "ranks 0, 1" in usual
        assert usual_side in usual
        assert "rank 2" in odd
        assert odd_side in odd
        assert count == 3


@pytest.mark.smoke
@pytest.mark.usefixtures("either_pace")
@pytest.mark.parametrize("odd", [None, 3, 70_000, 700_001])
def test_chunks_sent_ahead_of_a_mismatch_are_never_used(redis_url, odd):
    def body(group):
        x = np.full(odd or 1 if group.rank == 1 else 700_000, 5.0)
        call = group.barrier if group.rank == 1 and not odd else lambda: group.all_reduce(x, out=x)
        with pytest.raises(MismatchError):
            call()
        return set(x), set(group.all_reduce(np.ones(700_000)))

    assert run_ranks(redis_url, 3, body) == [({5.0}, {3.0})] * 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"x": [1.0], "op": "product"}, "unknown op 'product'"),
        ({"x": [1.0], "wire": "int8"}, "unknown wire 'int8'"),
        ({"x": [1.0], "wire": "bfloat16"}, "for float32 arrays, not float64"),
        ({"x": ["a"]}, "<U1"),
        ({"x": [1j]}, "complex128"),
        ({"x": [True]}, "sum of bool"),
        ({"x": [[1], [1, 2]]}, "needs an array"),
        ({"x": np.ma.masked_array([1.0], [True])}, "mask"),
        ({"x": [1.0], "out": np.zeros(2)}, r"out is float64 \(2,\)"),
        ({"x": [1], "op": "mean", "out": np.zeros(1, int)}, "result is float64"),
        ({"x": [1.0], "out": read_only(np.zeros(1))}, "writable"),
    ],
)
def test_bad_arguments_are_refused_by_name(redis_url, arguments, cause):
    with pytest.raises(InputError, match=cause):
        run_ranks(redis_url, 1, lambda group: group.all_reduce(**arguments))


def test_a_call_that_one_rank_had_refused_is_not_paired_with_its_next(redis_url):
    def body(group):
        if group.rank == 1:
            with pytest.raises(InputError):
                group.all_reduce(["text"])
        return group.all_reduce([1.0])

    assert [type(outcome) for outcome in outcomes_of(redis_url, 2, body)] == [MismatchError] * 2
