import itertools
import subprocess
import sys
import threading

import pytest
import redis

import plait
from plait.errors import GroupTimeoutError, PeerError, TransportError
from plait.tail import DeadTailError
from plait.transport.admin import delete_group
from plait.transport.keys import group_pattern
from plait.transport.server import LocalRedis
from tests.support.cluster import eventually
from tests.support.proxy import CuttingProxy
from tests.support.ranks import new_name, outcomes_of, run_ranks
from tests.support.tails import drain, open_tails, put

CHILD = """
import sys, numpy, plait
with plait.join(sys.argv[1], sys.argv[2], rank=1, size=2) as group:
    tail = plait.Tail(group, "t", (5, 5), staleness=0)
    tail.put(numpy.ones((5, 5)))
    sys.stdin.read()
"""


def test_a_rank_that_is_killed_is_named_and_nothing_more_is_kept_for_it(redis_url):
    name = new_name()
    with (
        subprocess.Popen(
            [sys.executable, "-c", CHILD, redis_url, name], stdin=subprocess.PIPE
        ) as child,
        plait.join(redis_url, name, rank=0, size=2) as group,
    ):
        tail = plait.Tail(group, "t", (5, 5), staleness=0)
        put(tail, 2)
        assert drain(tail) == 3
        child.kill()
        eventually(lambda: tail.stats.stored_entries == 0)
        put(tail, 2)
        with pytest.raises(PeerError, match=r"rank 1 .* died"):
            drain(tail)


def test_a_rank_that_raises_ends_the_wait_of_the_others(redis_url):
    def body(group):
        tail = plait.Tail(group, "t", 3)
        if group.rank == 1:
            raise KeyError
        return tail.wait()

    error, _ = outcomes_of(redis_url, 2, body)
    assert (type(error), error.rank, error.why) == (PeerError, 1, "raised KeyError")


def test_a_rank_that_puts_nothing_in_time_is_named(redis_url):
    has_ended = threading.Event()

    def body(group):
        tail = plait.Tail(group, "t", (5, 5), staleness=0)
        group.channels.membership.timeout = 0.3
        if group.rank == 1:
            return has_ended.wait(20)
        try:
            return put(tail, 1) or drain(tail)
        finally:
            has_ended.set()

    error, _ = outcomes_of(redis_url, 2, body)
    assert (type(error), error.ranks) == (GroupTimeoutError, [1])


def test_marking_the_tail_dead_ends_a_wait_at_the_staleness_bound(redis_url):
    def body(group):
        tail = plait.Tail(group, "t", (5, 5), staleness=0)
        if group.rank == 0:
            put(tail, 1)
            with pytest.raises(DeadTailError):
                drain(tail)
        else:
            eventually(lambda: tail.lag)
            tail.mark_dead()
        return group.all_reduce(1)

    assert run_ranks(redis_url, 2, body) == [2, 2]


@pytest.mark.parametrize("call", [drain, lambda t: put(t, 1), lambda t: t.lag, plait.Tail.wait])
def test_every_call_raises_once_redis_has_lost_the_streams(redis_url, call):
    with open_tails(redis_url, 2, name=(name := new_name())) as (a, b):
        put(a, 1), put(b, 1)
        delete_group(redis_url, name)
        with pytest.raises(TransportError, match="lost the group's streams"):
            call(a)


def test_a_wait_ends_when_redis_is_flushed():
    groups = {}

    def body(group):
        groups[group.rank] = group
        tail = plait.Tail(group, "t", 3)
        if group.rank == 1:
            eventually(lambda: groups[0].waiting_for)
            with redis.Redis.from_url(server.url) as client:
                client.flushall()
        return tail.wait()

    with LocalRedis() as server:
        assert [type(error) for error in outcomes_of(server.url, 2, body)] == [TransportError] * 2


def test_a_missing_entry_is_an_error_and_every_key_expires(redis_url):
    name = new_name()
    with open_tails(redis_url, 2, name=name) as (a, b), redis.Redis.from_url(redis_url) as client:
        put(a, 1, 2)
        keys = list(client.scan_iter(group_pattern(name), count=1000))
        assert all(client.ttl(key) > 0 for key in keys)
        [sums] = [key for key in keys if b"sums" in key]
        client.xdel(sums, "1-0")
        with pytest.raises(TransportError, match="updates from rank 0 are missing"):
            drain(b)


def test_lost_replies_lose_no_update_and_repeat_none(redis_url):
    def body(group):
        tail, total = plait.Tail(group, "t", (5, 5)), 0
        for fill in range(1, 41):
            put(tail, fill)
            total += drain(tail) if fill % 3 == 0 else 0
        tail.finish()
        while tail.wait():
            total += drain(tail)
        return total

    requests = itertools.count(1)
    with CuttingProxy(redis_url, lambda data: b"tail" in data and next(requests) % 7 == 0) as proxy:
        assert run_ranks([proxy.url, redis_url], 2, body) == [1640] * 2
    assert proxy.cuts > 20
