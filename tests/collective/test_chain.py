"""Hosts with several ranks each. Here ranks of different sites stand for hosts apart."""

import numpy as np
import pytest
import redis

from plait.collective.routes import segment
from plait.errors import MismatchError, PeerError
from plait.secure import Member
from plait.transport.server import LocalRedis
from tests.support import routes
from tests.support.ranks import outcomes_of, run_ranks

LONG = 2_000_000


@pytest.fixture(scope="module")
def url():
    with LocalRedis() as server:
        yield server.url


@pytest.fixture(autouse=True)
def allow_shared_memory(monkeypatch):
    routes.take("shared-memory", monkeypatch)
    monkeypatch.setattr("plait.collective.routes.chain._SLOW_BYTES_PER_SECOND", 0)
    monkeypatch.setattr("plait.collective.routes.chain._FAST_BYTES_PER_SECOND", 0)


def at(sites):
    return [Member(site, b"job") for site in sites]


def add(group):
    assert (group.all_reduce(np.full(LONG, group.rank + 1.0)) == sum(range(group.size + 1))).all()
    return group.route


def test_each_host_sends_an_array_once_and_redis_keeps_only_a_window(url):
    def body(group):
        with pytest.raises(MismatchError, match="rank 4 passed"):
            group.all_reduce(np.ones(30_000 if group.rank == 4 else LONG))
        before = group.channels.bytes_sent
        assert [add(group), add(group)] == ["chain of hosts"] * 2
        with redis.Redis.from_url(url) as client:
            lengths = [client.xlen(key) for key in client.keys(f"plait:{group.name}:*chain*")]
        group.barrier()
        assert lengths == [6] * 3
        return round((group.channels.bytes_sent - before) / (8 * LONG), 2)

    assert run_ranks(url, 6, body, members=at("aaabcc")) == [2, 0, 0, 2, 2, 0]


def test_hosts_whose_ranks_alternate_or_lack_room_use_redis(url, monkeypatch):
    assert run_ranks(url, 4, lambda group: group.route, members=at("abab")) == ["redis"] * 4
    monkeypatch.setattr(segment, "FOLDER", "/dev/shm/no such folder")
    assert run_ranks(url, 4, add, members=at("aabb")) == ["redis"] * 4


@pytest.mark.parametrize("rank", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_rank_that_fails_halfway_is_named_by_all(url, rank):
    def body(group):
        add(group)
        if group.rank == rank:
            own = group._calls.route._link._segment
            swap, last = own.swap, own._swaps + 5
            own.swap = lambda: 1 / 0 if own._swaps == last else swap()
        return add(group)

    outcomes = outcomes_of(url, 4, body, members=at("aabb"))
    assert isinstance(outcomes.pop(rank), ZeroDivisionError)
    assert [(type(error), error.rank) for error in outcomes] == [(PeerError, rank)] * 3
