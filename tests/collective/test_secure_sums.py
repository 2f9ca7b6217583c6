"""Secure sums and ORs on a real Redis, against exact arithmetic."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait.collective.communicator import Communicator
from plait.collective.masked import MaskedReduce
from plait.errors import InputError, MismatchError, UsageError
from plait.secure import Member, scales, session
from tests.support.ranks import new_name, outcomes_of, run_ranks, sealing


def secure_sum(url, terms, before=lambda group: None):
    """The sum of one term for each rank, after checking that all ranks got the same bits."""

    def body(group):
        before(group)
        return group.secure_sum(terms[group.rank])

    totals = run_ranks(url, len(terms), body, members=sealing(len(terms)))
    assert len({total.tobytes() for total in totals}) == 1
    assert (totals[0].dtype, totals[0].shape) == (terms[0].dtype, terms[0].shape)
    return totals[0]


def assert_nearly_exact(total, terms):
    """Up to 7 terms are each rounded to 2^-57 of the largest, and then the total is rounded."""
    for found, column in zip(total.tolist(), np.transpose(terms).tolist(), strict=True):
        if not all(map(math.isfinite, column)):
            np.testing.assert_equal(found, sum(x for x in column if not math.isfinite(x)))
            continue
        exact = sum(map(Fraction, column))
        allowed = len(column) * Fraction(max(map(abs, column))) / 2**57 + abs(exact) / 2**53
        assert abs(Fraction(found) - exact) <= allowed, column


def spread_over_scales(seed, size, length):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(size, length)) * 10.0 ** rng.uniform(-150, 150, length)


SCALED = st.builds(lambda m, e: m * 10.0**e, st.floats(-10, 10), st.integers(-150, 150))
ODD = st.sampled_from([0.0, -0.0, 5e-324, -3e-310, math.nan, math.inf, -math.inf, 16.0, -1 / 16])


@settings(max_examples=20)
@given(st.data(), st.integers(1, 5))
def test_float64_sums_are_nearly_exact_at_any_scale(redis_url, data, size):
    column = st.lists(SCALED | ODD | st.floats(-1e300, 1e300), min_size=size, max_size=size)
    terms = np.transpose(data.draw(st.lists(column, min_size=1, max_size=30)))
    assert_nearly_exact(secure_sum(redis_url, terms), terms)


@pytest.mark.usefixtures("either_pace")
def test_each_entry_of_a_long_float64_array_has_its_own_scale(redis_url):
    terms = spread_over_scales(0, 3, 60_000)
    terms[:, ::7] = 0
    terms[1, 5::1000], terms[2, 5::3000] = np.inf, -np.inf
    total = secure_sum(redis_url, terms)
    assert_nearly_exact(total[::5], terms[:, ::5])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(total, terms.astype(np.longdouble).sum(axis=0), rtol=1e-9)


def test_the_ends_of_float64s_range_add_as_they_do_in_a_plain_sum(redis_url):
    largest, tiny = np.finfo(float).max, 5e-324
    columns = [
        ([largest, largest, 0], np.inf),
        ([-largest, -largest, -largest], -np.inf),
        ([largest, largest, -largest], largest),
        ([tiny, tiny, 3 * tiny], 5 * tiny),
        ([np.nextafter(16, 0)] * 3, 3 * np.nextafter(16, 0)),
        ([np.inf, -np.inf, 1], np.nan),
        ([np.inf, np.inf, -largest], np.inf),
        ([0, 0, 0], 0),
    ]
    total = secure_sum(redis_url, np.transpose([terms for terms, _ in columns]))
    np.testing.assert_array_equal(total, [expected for _, expected in columns])


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("length", [100, 50_000])
def test_narrow_floats_give_the_rounded_exact_sum(redis_url, dtype, length):
    terms = np.random.default_rng(0).normal(size=(4, length)).astype(dtype)
    terms[0, :3], terms[1, 1:4] = np.inf, [np.nan, -np.inf, -np.inf]
    with np.errstate(invalid="ignore"):
        expected = terms.sum(axis=0, dtype="f8").astype(dtype)
    np.testing.assert_array_equal(secure_sum(redis_url, terms), expected)


def test_a_short_float32_array_has_a_scale_for_each_entry_and_zeros_stay_zero(redis_url):
    terms = np.array([[1e-30, 1e30, 0]] * 3, "f4")
    np.testing.assert_array_equal(secure_sum(redis_url, terms), terms[0] * 3)
    assert not secure_sum(redis_url, np.zeros((3, 5000), "f4")).any()


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "i8", "u8"])
@pytest.mark.parametrize("shape", [(), (0, 2), (7, 3), (200_000,)])
def test_integers_add_exactly_and_wrap(redis_url, dtype, shape):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    terms = rng.integers(info.min, info.max, (3, *shape), dtype, endpoint=True)
    np.testing.assert_array_equal(secure_sum(redis_url, terms), terms.sum(axis=0, dtype=dtype))


def test_the_bits_depend_on_neither_the_order_of_the_ranks_nor_earlier_sums(redis_url):
    terms = spread_over_scales(1, 3, 300) * [[1], [1e-9], [1e-17]]
    totals = [secure_sum(redis_url, order) for order in itertools.permutations(terms)]
    for factor in (0, 1, 17, 1e-40, np.nan):
        earlier = terms * factor
        totals.append(secure_sum(redis_url, terms, lambda g, x=earlier: g.secure_sum(x[g.rank])))
    assert len({total.tobytes() for total in totals}) == 1


@pytest.fixture
def masks(monkeypatch):
    """The key of every keystream that a rank added, and of every one that a rank subtracted."""
    used, add_keystreams = {np.add: [], np.subtract: []}, session._add_keystreams

    def spy(words, keys):
        for key, operation in keys:
            used[operation].append(key)
        add_keystreams(words, keys)

    monkeypatch.setattr(session, "_add_keystreams", spy)
    return used


def test_a_search_that_misses_a_scale_is_redone_and_shows_nothing(redis_url, monkeypatch, masks):
    terms = spread_over_scales(2, 3, 50)
    expected = secure_sum(redis_url, terms)
    largest, add, missed, totals = scales.ScaleSearch.largest, MaskedReduce._add, set(), []

    def too_low_at_first(search, own, add):
        found = largest(search, own, add)
        found[0] -= search not in missed
        missed.add(search)
        return found

    def spy(masked, words):
        totals.append(add(masked, words))
        return totals[-1]

    monkeypatch.setattr(scales.ScaleSearch, "largest", too_low_at_first)
    monkeypatch.setattr(MaskedReduce, "_add", spy)
    for _ in range(2):
        assert secure_sum(redis_url, terms).tobytes() == expected.tobytes()
    sums = {total.tobytes(): total for total in totals if total.dtype == np.uint64}.values()
    first, second = (total for total in sums if total[-1])
    assert (first != second).all()  # the failed totals of two runs are unrelated noise
    assert len(set(masks[np.add])) == len(masks[np.add])


@pytest.mark.usefixtures("over_redis")
def test_no_mask_is_used_twice_in_any_call_or_attempt(redis_url, masks):
    def body(group):
        for _ in range(2):
            group.all_reduce(np.ones(3))
            group.all_reduce(np.ones(100_000, int))
            group.all_reduce(None if group.rank else np.ones(3))
            group.all_reduce([True], "max")
            with pytest.raises(MismatchError):
                group.all_reduce(np.ones(group.rank + 1))

    name = new_name()
    for attempt in (0, 0, 1):
        run_ranks(redis_url, 3, body, name=name, secure=True, attempt=attempt)
    for keys in masks.values():
        assert len(set(keys)) == len(keys) > 100


def test_a_mask_does_not_repeat_within_a_long_array():
    words = np.zeros(300_000, np.uint64)
    session.SessionKeys(0, {1: b"secret"}, b"", b"").mask(words, "label")
    assert len(np.unique(words)) == len(words)


@pytest.mark.usefixtures("over_redis")
def test_what_a_rank_receives_is_noise_even_after_it_removes_its_own_masks(redis_url, monkeypatch):
    received, handshake = [], Communicator.handshake

    def spy(calls, what, head, data=b""):
        posts = handshake(calls, what, head, data)
        if calls.rank == 0 and "dtype" in head:
            received.extend(np.frombuffer(post.data, np.uint64).copy() for post in posts)
        return posts

    monkeypatch.setattr(Communicator, "handshake", spy)

    def body(group):
        group.all_reduce(np.zeros(4000, np.uint64))
        return group.channels.membership.session

    keys = run_ranks(redis_url, 3, body, secure=True)[0]
    label = (2, 0, "secure all_reduce(sum)", {"dtype": "<u8", "shape": (4000,)})
    for other in (1, 2):
        shared = {other: keys._pair_secrets[other]}
        session.SessionKeys(0, shared, b"", keys._transcript).mask(received[other], *label)
        assert np.unpackbits(received[other].view(np.uint8)).mean() == pytest.approx(0.5, abs=0.01)
    assert not (received[1] + received[2]).any()  # so it did remove all that it could


def test_an_or_does_not_show_how_many_said_yes(redis_url, monkeypatch):
    totals, add = [], MaskedReduce._add
    monkeypatch.setattr(MaskedReduce, "_add", lambda m, w: totals.append(w := add(m, w)) or w)
    ayes = np.repeat(np.arange(4), 2000)

    def body(group):
        return group.all_reduce(group.rank < ayes, "max"), group.all_reduce(
            group.rank < ayes, "min"
        )

    for some, every in run_ranks(redis_url, 3, body, secure=True):
        np.testing.assert_array_equal(some, ayes > 0)
        np.testing.assert_array_equal(every, ayes == 3)
    for count in (1, 2, 3):
        bits = np.unpackbits(totals[0][ayes == count].view(np.uint8)).reshape(-1, 64)
        np.testing.assert_allclose(bits.mean(axis=0), 0.5, atol=0.08)


def test_a_gram_matrix_takes_two_rounds_and_a_large_one_few_bytes(redis_url):
    def cost(group, columns):
        rng = np.random.default_rng(group.rank)
        x = rng.normal(size=(300, columns)) * np.geomspace(0.1, 100, columns)
        steps, sent = [], []
        for weight in (1, 0.8):
            before = group.bytes_sent
            group.secure_sum(gram := weight * x.T @ x)
            steps.append(group._masked._step)
            sent.append((group.bytes_sent - before) / gram.nbytes)
        return steps, sent

    small, large = run_ranks(redis_url, 3, lambda g: (cost(g, 52), cost(g, 500)), secure=True)[0]
    assert small[0] == [2, 2]
    assert max(large[0]) <= 6
    assert large[1][0] < 5
    assert large[1][1] < 2.5


def test_a_mean_leaves_out_ranks_that_pass_none_and_out_may_be_the_input(redis_url):
    def body(group):
        x, large = np.full((2, 2), group.rank + 1.0), np.full(200_000, group.rank, np.int32)
        assert group.all_reduce(None) is None
        assert group.all_reduce(x if group.rank else None, "mean").tolist() == [[2.5] * 2] * 2
        assert group.all_reduce([group.rank + 1, 1], "mean").tolist() == [2.0, 1.0]
        assert group.all_reduce([True] if group.rank else None, "min").tolist() == [True]
        assert set(group.all_reduce(large if group.rank < 2 else None)) == {1}
        assert group.all_reduce(x, out=x) is x
        assert x.tolist() == [[6.0] * 2] * 2

    run_ranks(redis_url, 3, body, secure=True)


@pytest.mark.parametrize(
    ("odd", "says"),
    [
        (np.ones((2, 3)), r"rank 1 passed float64 of shape \(2, 3\)"),
        (np.ones(6, "f4"), "rank 1 passed float32"),
        (np.ones(300_000, "i8"), "rank 1 passed int64"),
    ],
)
def test_arguments_that_differ_raise_on_every_rank_and_the_group_goes_on(redis_url, odd, says):
    def body(group):
        with pytest.raises(MismatchError, match=says):
            group.all_reduce(odd if group.rank == 1 else np.ones(6))
        return group.all_reduce(np.ones(6)).tolist()

    assert run_ranks(redis_url, 3, body, secure=True) == [[3.0] * 6] * 3


PLAIN_SENDS = {
    "broadcast": lambda group: group.broadcast(1),
    "all_gather": lambda group: group.all_gather(1),
    "scatter": lambda group: group.scatter([1, 2, 3]),
    "the max of numbers": lambda group: group.all_reduce([1.0], "max"),
    "a tail": lambda group: plait.Tail(group, "t", 3),
    "a parameter matrix": lambda group: plait.ParameterMatrix(group, "m", (3, 3)),
}


def declared_calls(group):
    group.barrier()
    assert group.reveal("ranks", group.rank) == [0, 1, 2]
    assert group.deal("letters", "abc", root=1) == "abc"[group.rank]
    assert group.secure_any([group.rank == 1, False]).tolist() == [True, False]
    assert group.secure_sum(2) == 6


def test_secure_mode_refuses_every_send_that_is_not_a_sum_or_declared(redis_url):
    def body(group):
        before = group.bytes_sent
        for what, send in PLAIN_SENDS.items():
            with pytest.raises(UsageError, match=f"secure mode, and {what} would show"):
                send(group)
        assert group.bytes_sent == before
        declared_calls(group)

    run_ranks(redis_url, 3, body, secure=True)


def test_the_callback_hears_of_plain_sends_alone_and_may_stop_them(redis_url):
    def refuse(what):
        raise InputError(what)

    def body(group):
        group.on_plain_send, before = refuse, group.bytes_sent
        for what, send in (PLAIN_SENDS | {"all_reduce": lambda g: g.all_reduce(1)}).items():
            with pytest.raises(InputError, match=what):
                send(group)
        assert group.bytes_sent == before
        declared_calls(group)

    run_ranks(redis_url, 3, body, members=sealing(3))


def test_secure_mode_cannot_begin_while_a_tail_could_still_send(redis_url):
    def body(group):
        plait.Tail(group, "t", 3)
        with pytest.raises(UsageError, match="before any tail"):
            group.enter_secure_mode()

    run_ranks(redis_url, 2, body, members=sealing(2))


def test_a_group_without_keys_says_so(redis_url):
    def body(group):
        assert not group.has_keys
        calls = (group.secure_sum, group.secure_any, group.shared_key)
        for call in (*calls, lambda _: group.enter_secure_mode()):
            with pytest.raises(UsageError, match="needs keys"):
                call("x")

    run_ranks(redis_url, 2, body, members=[Member("a", b"job")] * 2)


def test_two_ranks_are_too_few_for_a_secure_group(redis_url):
    for outcome in outcomes_of(redis_url, 2, print, secure=True):
        assert isinstance(outcome, InputError)
        assert "at least 3 ranks" in str(outcome)
