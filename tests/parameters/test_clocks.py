"""What a read sees and when, and that each write counts once through cuts and recoveries."""

import itertools
import threading

import numpy as np
import pytest
import redis

import plait
from plait.errors import GroupTimeoutError, PeerError, UsageError
from plait.parameters import ParameterMatrix
from plait.transport.server import LocalRedis
from tests.support.proxy import CuttingProxy
from tests.support.ranks import outcomes_of, run_ranks


def test_every_rank_may_fill_and_push_in_one_tick(redis_url):
    def body(group):
        matrix = ParameterMatrix(group, "m", (3, 2))
        matrix.update("fill", 10.0)
        matrix.push([0, 2, 2], 1.0)
        assert matrix.get("sum") == 60
        matrix.clock()
        return matrix.pull()[:, 0].tolist()

    assert run_ranks(redis_url, 3, body) == [[13, 10, 16]] * 3


def test_pushes_apply_in_rank_order_whatever_order_they_come_in(redis_url):
    deltas = np.float32([1e8, -1e8, 1])

    def body(group):
        matrix = ParameterMatrix(group, "m", (3, 1))
        for turn in (2, 1, 0):
            if group.rank == turn:
                matrix.push(None, deltas[turn])
            group.barrier()
        matrix.clock()
        return matrix.get("min")

    assert deltas[2] + deltas[1] + deltas[0] == 0
    assert run_ranks(redis_url, 3, body) == [1, 1, 1]


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_pull_waits_only_when_it_is_more_than_the_staleness_ahead(redis_url, staleness):
    def body(group):
        matrix = ParameterMatrix(group, "m", (2, 1), staleness=staleness)
        if group.rank == 0:
            for _ in range(staleness):
                matrix.clock()
            assert matrix.pull().sum() == 0
            matrix.clock()
            pending = matrix.pull_async()
        group.barrier()
        if group.rank == 1:
            matrix.push([0, 1], 5)
        else:
            assert not pending.done()
        group.barrier()
        if group.rank == 1:
            return matrix.clock()
        return pending.result().sum()

    assert run_ranks(redis_url, 2, body)[0] == 10


def test_without_staleness_nobody_waits_and_a_push_is_seen_once_it_returns(redis_url):
    def body(group):
        matrix = ParameterMatrix(group, "m", (2, 1), staleness=None)
        if group.rank == 0:
            for _ in range(5):
                matrix.push([0, 1], 1)
                matrix.clock()
            assert matrix.get("sum") == 10
        group.barrier()
        return matrix.get("sum")

    assert run_ranks(redis_url, 2, body) == [10, 10]


@pytest.mark.parametrize("ending", ["finish", "flush", "leave"])
def test_a_rank_that_has_finished_holds_nobody_up(redis_url, ending):
    def body(group):
        matrix = ParameterMatrix(group, "m", (2, 1))
        seen = []
        for _ in range(5 if group.rank else 2):
            matrix.push([0], 1)
            matrix.clock()
            seen.append(matrix.pull(0).item())
        if ending == "finish":
            matrix.finish()
            with pytest.raises(UsageError, match="has finished"):
                matrix.pull()
            group.barrier()
        if ending != "leave":
            matrix.flush()
            assert matrix.get("sum") == 7
        return seen

    assert run_ranks(redis_url, 2, body) == [[2, 4], [2, 4, 5, 6, 7]]


def test_fetching_a_tick_ahead_sees_a_fixed_lag(redis_url):
    def body(group):
        matrix, seen = ParameterMatrix(group, "m", (3, 1)), []
        ahead = matrix.pull_async()
        for _ in range(6):
            now, ahead, deltas = ahead, matrix.pull_async(), np.ones((3, 1), np.float32)
            seen.append(now.result().max())
            matrix.push_async(None, deltas)
            deltas[:] = np.nan
            matrix.clock()
        return seen

    assert run_ranks(redis_url, 3, body) == [[0, 0, 3, 6, 9, 12]] * 3


@pytest.mark.parametrize("staleness", [0, 1, None])
def test_four_ranks_reach_the_exact_count_while_replies_are_dropped(redis_url, staleness):
    requests, armed = itertools.count(), threading.Event()
    lost = {b"XADD": 0, b"XREAD": 0}

    def should_cut(request):
        if not (armed.is_set() and b"matrix" in request and next(requests) % 23 == 0):
            return False
        lost[b"XADD" if b"XADD" in request else b"XREAD"] += 1
        return True

    def body(group):
        matrix = ParameterMatrix(group, "m", (8, 4), staleness=staleness)
        armed.set()
        for _ in range(20):
            matrix.push([0, 2, 4, 6, 6], 1)
            matrix.clock()
            matrix.pull([1, 6])
        matrix.flush()
        return matrix.pull()

    with CuttingProxy(redis_url, should_cut) as proxy:
        pulled = run_ranks(proxy.url, 4, body)
    assert min(proxy.cuts, *lost.values()) >= 10
    assert (np.array(pulled) == np.array([80, 0, 80, 0, 80, 0, 160, 0])[:, None]).all()


def test_redis_holds_a_window_however_large_the_messages():
    shape = (1 << 14, 1 << 10)

    def body(group):
        matrix = ParameterMatrix(group, "m", shape, block=(shape[0] // 2, shape[1]))
        matrix.push(None, np.arange(shape[1]))
        matrix.clock()
        assert (matrix.pull() == 2 * np.arange(shape[1])).all()

    with LocalRedis() as server, redis.Redis.from_url(server.url) as client:
        client.config_set("maxmemory", "24mb")
        run_ranks(server.url, 2, body)
        assert client.info("stats")["total_net_input_bytes"] > 128 << 20
        assert "errorstat_OOM" not in client.info("errorstats")


def test_a_ranks_own_partitions_are_reached_without_redis(redis_url):
    def body(group):
        matrix = ParameterMatrix(group, "m", (2, 1000), staleness=None)
        before = group.bytes_sent
        matrix.push([group.rank], 1)
        return matrix.pull([group.rank]).sum(), group.bytes_sent - before

    assert run_ranks(redis_url, 2, body) == [(1000, 0)] * 2


def test_a_pull_names_a_host_that_raised_and_a_rank_that_never_ticks(redis_url):
    def raising(group):
        matrix = ParameterMatrix(group, "m", (2, 1), staleness=None)
        if group.rank == 1:
            raise OSError
        while True:
            matrix.pull()

    def stuck(group):
        matrix = ParameterMatrix(group, "m", (3, 1))
        if group.rank == 2:
            return gave_up.wait(20)
        matrix.clock()
        try:
            return matrix.pull(0)
        finally:
            gave_up.set()

    error = outcomes_of(redis_url, 2, raising)[0]
    assert isinstance(error, PeerError)
    assert (error.rank, error.why) == (1, "raised OSError")
    gave_up = threading.Event()
    errors = outcomes_of(redis_url, 3, stuck, timeout=1.5)[:2]
    assert next(e.ranks for e in errors if isinstance(e, GroupTimeoutError)) == [2]


def test_a_state_dict_holds_only_own_partitions_and_outlives_later_writes(redis_url):
    def body(group):
        matrix = ParameterMatrix(group, "m", (4, 2), staleness=None, block=(1, 2))
        matrix.push(None, 1)
        saved = matrix.state_dict()
        assert list(saved["partitions"]) == [group.rank, group.rank + 2]
        for _ in range(2):
            matrix.push(None, 50)
            matrix.load_state_dict(saved)
            assert matrix.get("sum") == 16
            group.barrier()

    run_ranks(redis_url, 2, body)


@plait.algorithm("walk")
def walk(task, params):
    """Ticks every third step, so that most checkpoints find pushes that are not yet applied."""
    matrix = ParameterMatrix(task.group, "w", (6, 2), partitioning="hash", buckets=4)
    matrix.update("random_normal", seed=1)
    matrix.flush()
    state = task.state(matrix=matrix, seen=0.0)
    for step in task.steps(7):
        ids = task.rng.integers(6, size=4)
        matrix.push_async(ids, np.sin(pulled := matrix.pull(ids)))
        state.seen += float(pulled.sum())
        if step == 3:
            matrix.update("scale", 0.9)
        if step % 3 == 2:
            matrix.clock()
    matrix.flush()
    return {"w": matrix.pull(), "seen": state.seen}


def test_a_job_records_its_keys_and_gives_the_same_bytes_from_any_checkpoint(redis_url):
    calm = plait.testing.run(walk, tasks=3, redis_url=redis_url)
    for step in (1, 3, 4):
        assert plait.testing.run(walk, tasks=3, fail_at=step, redis_url=redis_url) == calm
    record = calm.records["matrix", "w"]
    assert record["shape"] == [6, 2]
    assert record["partitions"][3] == {"id": 3, "bucket": 3, "columns": [0, 2], "rank": 0}
