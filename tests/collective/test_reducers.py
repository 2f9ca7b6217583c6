"""When groups use a reducer, what it sees, and what happens when it is lost."""

import itertools
import signal
import threading
from dataclasses import replace
from urllib.parse import urlsplit

import numpy as np
import pytest
import redis

from benchmarks.relay import DelayingRelay
from plait.collective.routes import reducers, strand
from plait.collective.routes.strand import Strand
from plait.errors import MismatchError, PeerError, TransportError
from plait.reducer import serve
from plait.secure import SiteKey, format_public_key
from plait.transport.admin import REDUCER_USER, AclUsers
from plait.transport.keys import REDUCER_SEATS
from plait.transport.resp import RespConnection
from plait.transport.server import LocalRedis
from plait.transport.shards import Shard, open_shards
from plait.transport.urls import as_user
from tests.support import routes
from tests.support.proxy import CuttingProxy
from tests.support.ranks import new_name, outcomes_of, run_ranks, sealing

TERMS = np.random.default_rng(0).normal(size=(3, 100_000))


@pytest.fixture(scope="module")
def _server():
    with LocalRedis() as server, routes.reducer(server.url) as server.reducer:
        yield server


@pytest.fixture
def server(_server, monkeypatch):
    """It has a reducer, and seems not to be on the ranks' machine."""
    monkeypatch.setenv("PLAIT_SHARED_MEMORY", "off")
    monkeypatch.setenv("PLAIT_REDUCERS", "auto")
    monkeypatch.setattr(Shard, "is_near", lambda _: False)
    _server.reducer.start()
    return _server


@pytest.fixture
def sent(monkeypatch):
    """Each term that went to a reducer, by rank."""
    terms, send = {rank: [] for rank in range(4)}, Strand.send

    def spy(own, head, term, result):
        terms[own._member.rank].append(bytes(term))
        send(own, head, term, result)

    monkeypatch.setattr(Strand, "send", spy)
    return terms


def add_in_place(group, terms=TERMS):
    x = terms[group.rank].copy()
    assert np.array_equal(group.all_reduce(x, out=x), sum(terms))
    return group.route


def at_result(monkeypatch, number, act, rank=0):
    """Call `act` once, when a rank is about to take a strand's result of that number."""
    take, due = Strand.take, [act]

    def interrupted(own):
        if (own._member.rank, own._taken) == (rank, number) and due:
            due.pop()()
        return take(own)

    monkeypatch.setattr(Strand, "take", interrupted)


def test_a_rank_receives_each_byte_once_and_redis_keeps_only_a_window(server, monkeypatch):
    received, receive = {}, RespConnection._receive

    def count(*arguments):
        size, me = receive(*arguments), threading.get_ident()
        received[me] = received.get(me, 0) + size
        return size

    def body(group):
        group.channels.membership.shards[0].round_trip = 0  # which a busy machine would overstate
        assert (group.all_reduce(np.ones(1 << 20)) == 4).all()
        with redis.Redis.from_url(server.url) as client:
            lengths = [client.xlen(key) for key in client.keys(f"plait:{group.name}:*/reduce.*")]
        group.barrier()
        assert len(lengths) == 5
        assert max(lengths) <= 5
        return received[threading.get_ident()] / (8 << 20), group.bytes_sent / (8 << 20)

    monkeypatch.setattr(RespConnection, "_receive", count)
    np.testing.assert_allclose(run_ranks(server.url, 4, body), 1, atol=0.02)


def test_it_is_left_out_where_it_would_not_help(server, sent, monkeypatch):
    run_ranks(server.url, 2, lambda group: group.all_reduce(TERMS))
    run_ranks(server.url, 4, lambda group: group.all_reduce(np.ones(1000)))
    monkeypatch.setattr(Shard, "is_near", lambda _: True)
    assert run_ranks(server.url, 3, add_in_place) == ["redis"] * 3
    assert not any(sent.values())


@pytest.mark.parametrize(("is_near", "slow_rate"), [(True, 1e99), (False, 0)])
def test_a_large_call_shows_which_way_is_worth_trying(server, monkeypatch, is_near, slow_rate):
    monkeypatch.setattr(Shard, "is_near", lambda _: is_near)
    monkeypatch.setattr(reducers, "_SLOW_RATE", slow_rate)

    def body(group):
        before = group.route
        assert (group.all_reduce(np.ones(200_000)) == 3).all()
        return [before, add_in_place(group)]

    expected = ["redis", "reducer"] if is_near else ["reducer", "redis"]
    assert run_ranks(server.url, 3, body) == [expected] * 3


@pytest.mark.slow
def test_a_far_group_finds_a_reducer_that_started_after_it(server):
    def body(group):
        before = group.route
        if group.rank == 0:
            server.reducer.start()
        group.barrier()
        assert (group.all_reduce(np.ones(140_000)) == 3).all()
        return [before, add_in_place(group)]

    server.reducer.kill()
    with DelayingRelay(server.port, round_trip=0.05) as relay:
        assert run_ranks(relay.reroute(server.url), 3, body) == [["redis", "reducer"]] * 3


@pytest.mark.parametrize(
    ("rates", "was_used", "expected"),
    [
        ({True: 31e6, False: 21e6}, True, True),
        ({True: 31e6, False: 21e6}, False, True),
        ({True: 15e6, False: 20e6}, True, False),
        ({True: 15e6, False: 20e6}, False, False),
        ({True: 100e6, False: 20e6}, True, False),
    ],
)
def test_the_quicker_way_is_kept_unless_a_rate_is_out_of_date(rates, was_used, expected):
    assert reducers.is_quicker(rates, was_used) == expected


@pytest.mark.slow
def test_a_small_sum_on_a_far_link_is_sent_before_anything_is_awaited(server, sent, monkeypatch):
    steps, send, receive = {}, RespConnection.send, RespConnection._receive

    def note(step, method):
        return lambda *a: steps.setdefault(threading.get_ident(), []).append(step) or method(*a)

    def body(group):
        group.all_reduce(np.ones(5000))
        steps[threading.get_ident()] = own = []
        assert set(group.all_reduce(np.ones(5000))) == {4}
        return own.copy()

    monkeypatch.setattr(RespConnection, "send", note("send", send))
    monkeypatch.setattr(RespConnection, "_receive", note("wait", receive))
    with DelayingRelay(server.port, round_trip=0.04) as relay:
        for own in run_ranks(relay.reroute(server.url), 4, body):
            assert own == sorted(own)
    assert sum(map(len, sent[3])) == 2 * 40_000


def test_it_learns_nothing_from_a_masked_sum(server, sent):
    def body(group):
        return [group.all_reduce(np.zeros(30_000, np.uint64)).any() for _ in range(2)]

    assert run_ranks(server.url, 3, body, secure=True) == [[False, False]] * 3
    terms = [np.frombuffer(b"".join(sent[rank]), np.uint64) for rank in range(3)]
    for seen in (*terms, sum(terms), terms[1] + terms[2]):
        assert len(np.unique(seen)) == len(seen) == 60_000
        assert np.unpackbits(seen.view(np.uint8)).mean() == pytest.approx(0.5, abs=0.005)


def test_a_sealed_groups_open_terms_and_a_pinned_groups_sums_never_reach_it(server, sent):
    run_ranks(server.url, 3, add_in_place, members=sealing(3))
    members = [replace(member, key=SiteKey.generate()) for member in sealing(3)]
    pins = {member.site: format_public_key(member.key) for member in members}
    members[2] = replace(members[2], partners=pins)
    words = np.ones(100_000, int)
    run_ranks(server.url, 3, lambda group: group.secure_sum(words), members=members)
    assert not any(sent.values())


@pytest.mark.parametrize("secure", [False, True])
def test_it_serves_again_after_a_mismatch_and_ranks_that_pass_none(server, sent, secure):
    def body(group):
        ones = np.ones(5000, int)
        group.all_reduce(ones)
        with pytest.raises(MismatchError, match=r"rank 1 passed int64 of shape \(4999,\)"):
            group.all_reduce(x := ones[group.rank == 1 :].copy(), out=x)
        assert set(x) == {1}
        assert set(group.all_reduce(ones if group.rank else None)) == {2}
        sent[group.rank].clear()
        return set(group.all_reduce(np.ones(100_000, int) if group.rank else None)), group.route

    assert run_ranks(server.url, 3, body, secure=secure) == [({2}, "reducer")] * 3
    assert sent[1]


@pytest.mark.parametrize("secure", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_call_outlives_its_reducer_and_the_group_finds_the_next(server, monkeypatch, secure):
    terms = (TERMS * 1e6).astype(int) if secure else TERMS
    monkeypatch.setattr("plait.collective.routes.transfer._WINDOW_GAIN", 0)
    at_result(monkeypatch, 9, server.reducer.kill)

    def body(group):
        taken = [add_in_place(group, terms)]
        if group.rank == 0:
            server.reducer.start()
        return taken + [add_in_place(group, terms) for _ in range(5)]

    expected = ["redis"] * 4 + ["reducer"] * 2
    assert run_ranks(server.url, 3, body, secure=secure) == [expected] * 3


@pytest.mark.slow
def test_a_frozen_reducer_that_wakes_up_late_changes_nothing(server, monkeypatch):
    process, append = server.reducer.process, strand.append_result
    monkeypatch.setattr("plait.collective.routes.transfer._WINDOW_GAIN", 0)
    at_result(monkeypatch, 9, lambda: process.send_signal(signal.SIGSTOP))
    monkeypatch.setattr(strand, "_SILENT_SECONDS", 0.3)
    monkeypatch.setattr(
        strand, "append_result", lambda *a: append(*a) or process.send_signal(signal.SIGCONT)
    )
    assert run_ranks(server.url, 3, add_in_place) == ["redis"] * 3
    process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_that_fails_halfway_is_named_by_all(server, monkeypatch, rank):
    monkeypatch.setattr("plait.collective.routes.transfer._WINDOW_GAIN", 0)
    at_result(monkeypatch, 9, lambda: 1 / 0, rank)
    outcomes = outcomes_of(server.url, 3, add_in_place)
    assert isinstance(outcomes.pop(rank), ZeroDivisionError)
    assert [(type(error), error.rank) for error in outcomes] == [(PeerError, rank)] * 2


def test_cut_connections_change_nothing(server):
    requests = itertools.count(1)
    with CuttingProxy(server.url, lambda r: b"/reduce." in r and next(requests) % 13 == 0) as proxy:
        run_ranks(proxy.url, 3, add_in_place)
    assert proxy.cuts > 1


def test_tasks_can_use_it_and_it_can_touch_nothing_else_of_theirs(server):
    name, users = new_name(), AclUsers("secret", routes.REDUCER_PASSWORD)
    tasks = [(name, 0, rank) for rank in range(3)]
    with open_shards(server.url, 5) as shards:
        assert users.keep(shards, tasks) is None
    urls = [users.url(server.url, task) for task in tasks]
    assert outcomes_of(urls, 3, add_in_place, name=name) == ["reducer"] * 3

    def may(user, *command):
        return client.execute_command("ACL", "DRYRUN", user, *command) in (b"OK", "OK", True)

    def open_to(user, command, *rest):
        """The writers and readers of the streams on which a user may run a command."""
        return [":".join(key.split(":")[3:5]) for key in keys if may(user, command, key, *rest)]

    with redis.Redis.from_url(server.url) as client:
        keys = sorted(key.decode() for key in client.keys(f"plait:{name}:*"))
        terms, task = [f"{rank}:reducer" for rank in range(3)], urlsplit(urls[1]).username
        assert len(keys) > 8
        assert open_to(REDUCER_USER, "XRANGE", "-", "+") == ["0:all", *terms]
        assert open_to(REDUCER_USER, "XADD", "*", "f", "") == ["0:all"]
        assert open_to(REDUCER_USER, "UNLINK") == []
        assert not may(REDUCER_USER, "SCAN", 0)
        assert set(open_to(task, "XRANGE", "-", "+")) & set(terms) == {terms[1]}
        assert not may(task, "PUBLISH", f"plait:{name}:0:1:all:x", "")
        assert not may(task, "SUBSCRIBE", REDUCER_SEATS[0])


@pytest.mark.slow
def test_a_group_goes_on_if_nobody_answers_at_a_seat(server, monkeypatch):
    monkeypatch.setattr(strand, "_ABSENT_SECONDS", 0.1)
    with redis.Redis.from_url(server.url) as client, client.pubsub() as idler:
        idler.subscribe(*REDUCER_SEATS[:2])
        assert idler.get_message(timeout=5)
        assert run_ranks(server.url, 3, add_in_place) == ["redis"] * 3


@pytest.mark.slow
def test_one_that_cannot_log_in_or_is_far_from_redis_says_so(server):
    with pytest.raises(TransportError, match="invalid username-password"):
        serve(as_user(server.url, REDUCER_USER, "wrong"), patience=0)
    with (
        DelayingRelay(server.port, round_trip=0.02) as relay,
        pytest.raises(TransportError, match="run it beside Redis"),
    ):
        serve(relay.reroute(server.url), patience=0)


@pytest.mark.slow
def test_several_share_the_chunks(server):
    def body(group):
        assert add_in_place(group) == "reducer"
        return [each._taken for each in group._calls.route._transfers._strands]

    with routes.reducer(server.url):
        assert run_ranks(server.url, 3, body) == [[13, 12]] * 3
