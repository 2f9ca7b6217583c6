"""Groups whose Redis is far away, where ranks do in the background what they otherwise wait for."""

import time

import numpy as np
import pytest

from benchmarks.relay import DelayingRelay
from plait.errors import MismatchError, PeerError
from plait.transport.resp import RespConnection
from plait.transport.server import LocalRedis
from tests.support.ranks import outcomes_of, run_ranks


@pytest.fixture(scope="module")
def far_url():
    with LocalRedis() as redis, DelayingRelay(redis.port, round_trip=0.04) as relay:
        yield relay.reroute(redis.url)


@pytest.mark.usefixtures("over_redis")
def test_a_small_sum_is_one_write_and_one_read_however_the_ranks_arrive(far_url, monkeypatch):
    sends, send = [], RespConnection.send
    monkeypatch.setattr(RespConnection, "send", lambda *args: sends.append(1) or send(*args))

    def body(group):
        assert group.channels.membership.shards[0].is_far
        time.sleep(0.15 * group.rank)
        return group.all_reduce([group.rank + 1.0]).tolist()

    assert run_ranks(far_url, 4, body) == [[10.0]] * 4
    assert len(sends) == 4 * 2 * 2  # the ranks' introductions, and the sum


@pytest.mark.usefixtures("over_redis")
def test_one_far_rank_makes_all_ranks_keep_more_chunks_in_flight():
    x = np.arange(5_000_000.0)  # More than the window, so that entries are trimmed.

    def body(group):
        assert (group.all_reduce(x * (group.rank + 1)) == 3 * x).all()
        return group._streams.pipeline.lag

    with LocalRedis() as redis, DelayingRelay(redis.port, round_trip=0.1) as relay:
        near, far = run_ranks([redis.url, relay.reroute(redis.url)], 2, body)
    assert near == far >= 12


def test_a_rank_that_leaves_right_after_its_last_sum_fails_nobody(far_url):
    def body(group):
        time.sleep(0.4 * (group.rank == 2))
        return group.all_reduce([1]).tolist()

    assert run_ranks(far_url, 3, body, secure=True) == [[3]] * 3


def test_a_rank_that_fails_is_noticed(far_url):
    outcomes = outcomes_of(far_url, 3, lambda group: group.barrier() if group.rank else 1 / 0)
    assert [(type(error), error.rank) for error in outcomes[1:]] == [(PeerError, 0)] * 2


@pytest.mark.slow
def test_a_rank_that_dies_is_noticed(far_url):
    def body(group):
        if group.rank:
            return group.barrier()
        membership = group.channels.membership
        membership.finish_joining()
        membership._status = {"cause": 0, "why": "left"}  # so that it posts none
        return membership._release.close()

    _, error = outcomes_of(far_url, 2, body)
    assert (type(error), error.why) == (PeerError, "died")


@pytest.mark.parametrize("length", [3, 300_000])
@pytest.mark.parametrize("secure", [False, True])
def test_a_call_is_void_on_all_ranks_if_they_assume_different_things(redis_url, secure, length):
    def body(group):
        group.assume(b"same")
        first = group.all_reduce(np.ones(length))
        group.assume(b"odd" if group.rank == 1 else b"even")
        with pytest.raises(MismatchError, match="rank 1 assumed"):
            group.all_reduce(np.ones(length))
        return {*first.tolist(), *group.all_reduce(np.full(length, 2.0)).tolist()}

    assert run_ranks(redis_url, 3, body, secure=secure) == [{3.0, 6.0}] * 3
