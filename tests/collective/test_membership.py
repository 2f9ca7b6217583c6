"""Ranks that leave, raise, die or come back."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import redis

import plait
from plait.errors import (
    GroupTimeoutError,
    InputError,
    MismatchError,
    PeerError,
    TransportError,
    UsageError,
)
from plait.transport.admin import delete_group
from plait.transport.server import free_port
from plait.transport.shards import find_shards
from tests.support.ranks import keys_of, new_name, outcomes_of, rank_process, run_ranks, some_ranks


@pytest.mark.parametrize(("error", "why"), [(None, "left"), (KeyError("cell"), "raised KeyError")])
def test_the_others_name_a_rank_that_goes_but_not_its_errors_text(redis_url, error, why):
    name = new_name()

    def body(group):
        if group.rank != 2:
            return group.all_reduce(np.ones(3))
        if error:
            raise error
        return None

    for outcome in outcomes_of(redis_url, 3, body, name=name)[:2]:
        assert isinstance(outcome, PeerError)
        assert (outcome.rank, str(outcome)) == (2, f"rank 2 of group {name!r} {why}")
    assert keys_of(redis_url, name) == []


@pytest.mark.smoke
@pytest.mark.usefixtures("over_redis")
def test_a_rank_killed_in_the_middle_of_a_reduction_is_named_by_all(redis_url):
    name = new_name()
    dies_at_its_tenth_write = (
        "from plait.transport.writer import StreamWriter as W\n"
        "append = W.append\n"
        "die = lambda: os.kill(os.getpid(), signal.SIGKILL)\n"
        "W.append = lambda w, *a, **k: die() if w.sent == 10 else append(w, *a, **k)\n"
        "group.all_reduce(np.ones(2_000_000))"
    )
    with rank_process(redis_url, name, 3, 4, dies_at_its_tenth_write) as process:
        outcomes = some_ranks(
            redis_url, name, range(3), 4, lambda g: g.all_reduce(np.ones(2_000_000))
        )
        assert process.wait() == -signal.SIGKILL
    assert [(type(e), e.rank, e.why) for e in outcomes] == [(PeerError, 3, "died")] * 3
    assert keys_of(redis_url, name) == []


def test_a_rank_that_holds_the_gil_is_awaited_and_not_taken_for_dead(redis_url):
    name, awaited, done = new_name(), set(), threading.Event()

    def body(group):
        def look():
            while not done.wait(0.05):
                awaited.update(group.waiting_for)

        looker = threading.Thread(target=look)
        looker.start()
        try:
            return int(group.all_reduce(1))
        finally:
            done.set()
            looker.join()

    # A call through PyDLL keeps the GIL.
    busy = "ctypes.PyDLL(None).sleep(3); group.all_reduce(1); group.close()"
    with rank_process(redis_url, name, 1, 2, busy) as process:
        assert some_ranks(redis_url, name, [0], 2, body) == [2]
        assert process.wait() == 0
    assert awaited == {1}


def test_a_silent_rank_is_named_at_the_timeout_and_the_group_stays_failed(redis_url):
    timed_out = threading.Event()

    def body(group):
        if group.rank == 1:
            return timed_out.wait(30)
        for _ in range(2):
            with pytest.raises(GroupTimeoutError, match="heard nothing from rank 1 for 1 s"):
                group.barrier()
        return timed_out.set()

    assert run_ranks(redis_url, 2, body, timeout=1) == [None, True]


@pytest.mark.parametrize("length", [3, 700_000])
def test_a_timeout_names_every_late_rank_and_no_other(redis_url, length):
    timed_out = threading.Barrier(5, timeout=30)

    def body(group):
        try:
            return None if group.rank in (1, 4) else group.all_reduce(np.ones(length))
        finally:
            timed_out.wait()

    outcomes = outcomes_of(redis_url, 5, body, timeout=1)
    assert [outcomes[rank].ranks for rank in (0, 2, 3)] == [[1, 4]] * 3


@pytest.mark.parametrize("length", [3, 700_000])
def test_a_rank_that_raises_is_named_while_another_is_still_late(redis_url, length):
    has_failed = threading.Event()

    def body(group):
        if group.rank == 1:
            return has_failed.wait(10)
        if group.rank == 2:
            raise KeyError
        try:
            return group.all_reduce(np.ones(length))
        finally:
            has_failed.set()

    error, was_told_in_time, _ = outcomes_of(redis_url, 3, body)
    assert (error.rank, error.why, was_told_in_time) == (2, "raised KeyError", True)


@pytest.mark.smoke
def test_a_name_used_again_after_a_crash_reads_nothing_of_the_old_run(redis_url):
    name = new_name()
    crash = "group.all_reduce([100.0]); group.barrier(); os._exit(0)"
    with (
        rank_process(redis_url, name, 0, 2, crash) as a,
        rank_process(redis_url, name, 1, 2, crash) as b,
    ):
        assert (a.wait(), b.wait()) == (0, 0)
    left = keys_of(redis_url, name)
    assert left
    for shard in find_shards(getattr(redis_url, "redis_url", redis_url)):  # not by the tunnel
        own = shard.call(lambda client: list(client.scan_iter(f"plait:{name}:*")))
        assert all(shard.call(lambda client, key=key: client.ttl(key)) > 0 for key in own)
        shard.close()

    totals = outcomes_of(redis_url, 2, lambda g: g.all_reduce([1.0]).tolist(), name=name)
    assert totals == [[2.0], [2.0]]
    delete_group(redis_url, name)
    assert keys_of(redis_url, name) == []


def test_the_hello_of_a_rank_that_died_while_joining_is_not_taken_for_a_live_one(redis_url):
    name = new_name()
    with rank_process(redis_url, name, 1, 2, "") as process:
        while not keys_of(redis_url, name):
            assert process.poll() is None
    with pytest.raises(GroupTimeoutError, match="rank 1 did not join"):
        plait.join(redis_url, name, rank=0, size=2, timeout=0.3)
    assert run_ranks(redis_url, 2, lambda group: int(group.all_reduce(1)), name=name) == [2, 2]


def test_a_name_serves_one_run_straight_after_another(redis_url):
    name = new_name()

    def runs(rank):
        totals = []
        for run in range(15):
            with plait.join(redis_url, name, rank=rank, size=3) as group:
                totals.append(int(group.all_reduce(run)))
        return totals

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(runs, range(3))) == [list(range(0, 45, 3))] * 3
    assert keys_of(redis_url, name) == []


@pytest.mark.smoke
def test_groups_with_awkward_names_do_not_touch_each_other(redis_url):
    name = new_name()
    with plait.join(redis_url, f"{name}:0", rank=0, size=1):
        run_ranks(redis_url, 2, lambda group: group.barrier(), name=f"{name}*{{é}}")
        delete_group(redis_url, name)
        assert len(keys_of(redis_url, f"{name}:0")) == 1


def test_ranks_that_disagree_on_the_size_are_told(redis_url):
    name = new_name()
    with ThreadPoolExecutor(2) as pool:
        joins = [pool.submit(plait.join, redis_url, name, rank=r, size=2 + r) for r in range(2)]
    for attempt in joins:
        with pytest.raises(MismatchError, match=r"size 2.*size 3|size 3.*size 2"):
            attempt.result()


def test_a_closed_group_says_so(redis_url):
    with plait.join(redis_url, new_name(), rank=0, size=1) as group:
        pass
    with pytest.raises(UsageError, match="closed"):
        group.barrier()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"rank": 2}, "rank must be from 0 to 1"),
        ({"rank": "0"}, "whole number"),
        ({"size": 0}, "size must be at least 1"),
        ({"timeout": 0}, "timeout"),
        ({"name": ""}, "name"),
        ({"url": "http://127.0.0.1"}, "not a Redis URL"),
    ],
)
def test_join_refuses_bad_arguments(redis_url, arguments, cause):
    with pytest.raises(InputError, match=cause):
        plait.join(**{"url": redis_url, "name": "g", "rank": 0, "size": 2} | arguments)


def test_an_absent_redis_is_named_without_its_password():
    port = free_port()
    with pytest.raises(TransportError, match=f"cannot reach Redis at 127.0.0.1:{port}") as raised:
        plait.join(f"redis://:hunter2@127.0.0.1:{port}", "g", rank=0, size=1)
    assert "hunter2" not in str(raised.value)
    assert isinstance(raised.value.__cause__, redis.ConnectionError)
