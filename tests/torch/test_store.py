from datetime import timedelta

import pytest
import redis
import torch.distributed as dist

from plait.errors import GroupTimeoutError, InputError, PeerError, TransportError
from plait.torch.store import RedisStore
from plait.transport.server import LocalRedis
from tests.support.proxy import CuttingProxy
from tests.support.ranks import outcomes_of, run_ranks

pytestmark = pytest.mark.torch


def answers_of(inner):
    store = dist.PrefixStore("p", inner)  # as torch holds it, so that calls pass through C++
    store.set("a", b"\xff\x00")
    store.append("a", "b")
    store.append("fresh", "c")
    store.multi_set(["x", "y"], ["1", ""])
    return [
        store.multi_get(["a", "fresh", "x", "y"]),
        [store.add("n", 5), store.add("n", -7), store.get("n"), store.add("x", 1)],
        [store.check(["a", "y"]), store.check(["a", "unset"])],
        [store.compare_set("c", *pair) for pair in [("no", "1"), ("", "2"), ("", "3"), ("2", "4")]],
        [store.delete_key("a"), store.delete_key("a"), store.check(["a"]), store.num_keys()],
    ]


def test_the_store_answers_as_torchs_own_does(redis_url):
    [answers] = run_ranks(redis_url, 1, lambda group: answers_of(RedisStore(redis_url, group)))
    assert answers == answers_of(dist.HashStore())


def test_every_add_counts_once_though_ranks_race_and_replies_are_lost(redis_url):
    commits = iter(range(10**6))

    def is_every_fifth_commit(request):
        return b"EXEC" in request and next(commits) % 5 == 4

    def count(group):
        store = RedisStore(proxy.url, group)
        return [store.add("n", 1) for _ in range(20)]

    with CuttingProxy(redis_url, is_every_fifth_commit) as proxy:
        counts = run_ranks(proxy.url, 3, count)
    assert proxy.cuts >= 10
    assert sorted(number for numbers in counts for number in numbers) == list(range(1, 61))


def test_a_wait_ends_with_the_key_or_when_nobody_is_left_to_set_it(redis_url):
    def body(group):
        store = RedisStore(redis_url, group)
        if group.rank:
            return store.set("last words", store.get("question") + b"!")
        with pytest.raises(GroupTimeoutError, match=r"set last words within 0\.01 s"):
            store.wait(["last words"], timedelta(seconds=0.01))
        store.set("question", "yes")
        assert store.get("last words") == b"yes!"
        with pytest.raises(InputError, match="does not hold a number"):
            store.add("question", 1)
        return store.get("never set")

    error, _ = outcomes_of(redis_url, 2, body)
    assert (type(error), error.why) == (PeerError, "left")


def test_a_flushed_store_is_an_error_and_not_an_empty_one():
    def body(group):
        store = RedisStore(server.url, group)
        store.add("n", 1)
        with redis.Redis.from_url(server.url) as client:
            client.flushall()
        with pytest.raises(TransportError, match="restarted or flushed"):
            store.add("n", 1)

    with LocalRedis() as server:
        run_ranks(server.url, 1, body)
