import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import plait
from plait.errors import InputError, MismatchError, UsageError
from plait.tail import DeadTailError, MissedUpdatesError
from plait.transport import values
from tests.support.cluster import eventually
from tests.support.ranks import new_name, outcomes_of, run_ranks
from tests.support.tails import drain, held_by_redis, open_tails, put, together


def test_each_consumer_has_a_lag_of_its_own(redis_url):
    with open_tails(redis_url, 2, collapse=False) as (a, b):
        assert (a.lag, b.lag) == (0, 0)
        put(a, 0, 0, 0)
        assert (a.lag, b.lag) == (3, 3)
        assert b.drain_into(np.zeros((5, 5))) == 3
        assert (a.lag, b.lag) == (3, 0)
        put(a, 0)
        assert (a.lag, b.lag) == (4, 1)
        drain(b), drain(a)
        assert (a.lag, b.lag) == (0, 0)
        put(a, 0, 0)
        assert (a.lag, b.lag) == (2, 2)
        drain(b)
        assert (a.lag, b.lag) == (2, 0)
        eventually(lambda: a.stats.lags == {0: 2, 1: 0})


@pytest.mark.parametrize(("fills", "total"), [(range(1, 65), 2080), ([1] * 33, 33)])
def test_unread_entries_collapse_into_their_sum(redis_url, fills, total):
    with open_tails(redis_url, 2, name=(name := new_name())) as (a, b):
        put(a, 1)
        assert (drain(a), drain(b)) == (1, 1)
        put(a, *fills)
        assert a.stats.stored_entries == held_by_redis(redis_url, name)[0] == 1
        assert b.lag == len(fills)
        assert (drain(a), drain(b)) == (total, total)


def test_small_entries_collapse_at_32_into_a_sparse_sum(redis_url):
    encoder, sent = plait.ThresholdEncoder(10_000, 1), np.zeros(10_000)
    with open_tails(redis_url, 1, 10_000) as [tail]:
        for step in range(32):
            assert tail.stats.stored_entries == step
            update = np.float32(np.arange(10_000) == step % 5)
            tail.put(encoder.encode(update))
            sent += update
        assert (tail.stats.stored_entries, tail.stats.stored_bytes) == (1, 5 * 8)
        tail.drain_into(got := np.zeros(10_000))
    assert_array_equal(got, sent)


@pytest.mark.parametrize(("size", "collapse"), [(1, False), (1, True), (2, False), (2, True)])
def test_a_producer_that_makes_no_more_calls_still_trims_what_all_have_read(
    redis_url, size, collapse
):
    bursts = [[v] for v in range(100)] + [range(1, k % 9 + 2) for k in range(18)]
    with open_tails(redis_url, size, name=(name := new_name()), collapse=collapse) as tails:
        for burst in bursts:
            put(tails[0], *burst)
            assert [drain(tail) for tail in tails] == [sum(burst)] * size
        eventually(lambda: held_by_redis(redis_url, name)[0] == 0)


def test_a_straggler_costs_a_few_entries_and_catches_up(redis_url):
    with open_tails(redis_url, 2, name=(name := new_name())) as (a, b):
        for _ in range(1000):
            put(a, 1)
            assert drain(a) == 1
        assert held_by_redis(redis_url, name)[0] <= 3
        assert (b.lag, drain(b), b.lag) == (1000, 1000, 0)


def test_a_late_consumer_is_refused_what_is_gone_and_may_join_from_now(redis_url):
    with open_tails(redis_url, 3, consumers=[0, 1]) as (a, b, late):
        put(a, *[1] * 5)
        assert (drain(a), drain(b)) == (5, 5)
        eventually(lambda: a.stats.stored_entries == 0)
        put(a, 1)
        with pytest.raises(UsageError, match="rank 2 is no consumer"):
            drain(late)
        with pytest.raises(MissedUpdatesError, match="from rank 0 that rank 2 has not drained"):
            late.join()
        late.join(from_now=True)
        put(a, 10, 20)
        assert [drain(tail) for tail in (a, b, late)] == [31, 31, 30]


def test_a_late_consumer_gets_everything_while_it_is_all_there(redis_url):
    with open_tails(redis_url, 2, consumers=[0]) as (a, late):
        put(a, 1, 2, 3)
        late.join()
        assert (drain(a), drain(late)) == (6, 6)


def test_a_consumer_that_left_cannot_return_to_the_middle_of_a_sum(redis_url):
    with open_tails(redis_url, 2) as (a, b):
        put(a, 1)
        drain(b)
        b.leave()
        put(a, 2, 3)
        with pytest.raises(MissedUpdatesError):
            b.join()
        assert drain(a) == 6
        assert a.stats.stored_entries == 0


def test_a_dead_tail_takes_no_puts_and_gives_up_what_it_has(redis_url):
    with open_tails(redis_url, 2, name=(name := new_name())) as (a, b):
        put(a, 4)
        assert not a.is_dead
        b.mark_dead()
        with pytest.raises(DeadTailError, match="marked dead by rank 1"):
            put(a, 1)
        assert a.is_dead
        assert held_by_redis(redis_url, name)[0] == 1
        assert (b.wait(), drain(b), b.wait()) == (True, 4, False)


def test_a_purge_empties_every_producer_and_tells_those_who_lost_updates(redis_url):
    with open_tails(redis_url, 2, name=(name := new_name())) as (a, b):
        put(a, 1, 2, 3), put(b, 4)
        a.purge()
        assert (a.lag, b.lag, drain(a)) == (0, 0, 0)
        eventually(lambda: held_by_redis(redis_url, name)[0] == 0)
        with pytest.raises(DeadTailError, match="purged by rank 0"):
            drain(b)


def test_an_array_larger_than_a_frame_arrives_whole_and_is_counted(redis_url):
    size = (65 << 20) // 8
    update = np.arange(size, dtype=np.float64)

    def body(group):
        tail = plait.Tail(group, "large", size)
        before = group.bytes_sent
        tail.put(update)
        assert update.nbytes < group.bytes_sent - before < 1.001 * update.nbytes
        tail.drain_into(got := np.zeros(size))
        assert update.nbytes < tail.stats.bytes_read < 1.001 * update.nbytes
        return got

    assert_array_equal(run_ranks(redis_url, 1, body)[0], update)


def test_a_put_takes_a_copy_and_a_drain_fills_any_layout(redis_url):
    with open_tails(redis_url, 1, (2, 3)) as [tail]:
        update = np.arange(6).reshape(2, 3)
        for _ in range(3):
            tail.put(update)
            update *= 2
        tail.drain_into(target := np.ones((3, 2), np.float32).T)
    assert_array_equal(target, 1 + 7 * np.arange(6).reshape(2, 3))


@pytest.mark.parametrize("shape", [(), (0,)])
def test_a_tail_may_be_of_one_number_or_of_none(redis_url, shape):
    with open_tails(redis_url, 1, shape) as [tail]:
        put(tail, *[1] * 40)
        target = np.zeros(shape)
        assert tail.drain_into(target) == 40
    assert_array_equal(target, np.full(shape, 40))


def test_wrong_arguments_are_refused_and_lose_nothing(redis_url):
    frozen = np.zeros((5, 5))
    frozen.flags.writeable = False
    with open_tails(redis_url, 2, producers=[0]) as (a, b):
        put(a, 3)
        for update in (
            np.ones(5),
            np.full((5, 5), np.nan),
            None,
            plait.ThresholdEncoder(1).encode([1]),
        ):
            with pytest.raises(InputError):
                a.put(update)
        for target in (np.zeros(24), np.zeros((5, 5), int), frozen, [0.0] * 25):
            with pytest.raises(InputError):
                b.drain_into(target)
        with pytest.raises(UsageError, match="no producer"):
            put(b, 1)
        assert drain(b) == 3


@pytest.mark.parametrize(
    "options", [{"shape": (-1,)}, {"shape": 1.5}, {"staleness": -1}, {"consumers": [1]}]
)
def test_wrong_settings_are_refused(redis_url, options):
    with pytest.raises(InputError, match=f"{next(iter(options))} takes"):
        run_ranks(redis_url, 1, lambda group: plait.Tail(group, "t", **{"shape": 3} | options))


def test_ranks_that_disagree_on_the_shape_all_learn_of_it(redis_url):
    for error in outcomes_of(redis_url, 2, lambda group: plait.Tail(group, "t", 3 + group.rank)):
        assert isinstance(error, MismatchError)
        assert "rank 0 made a tail with shape (3,); rank 1 made a tail with shape (4,)" in str(
            error
        )


def test_lock_step_applies_updates_in_step_and_rank_order_however_they_arrive(redis_url):
    rng = np.random.default_rng(0)
    updates = np.float32(
        rng.standard_normal((40, 3, 50)) * 10.0 ** rng.integers(-6, 6, (40, 3, 50))
    )

    def body(group):
        tail, total, seen = plait.Tail(group, "t", 50, staleness=0), np.zeros(50, np.float32), {}
        for step in range(40):
            tail.put(updates[step, group.rank])
            if (step + 1) % (1, 4, 40)[group.rank] == 0:
                tail.drain_into(total)
                seen[step] = total.copy()
        assert tail.stats.merges == 0
        return seen

    expected = np.cumsum(updates.reshape(120, 50), axis=0)[2::3]
    for seen in run_ranks(redis_url, 3, body):
        for step, total in seen.items():
            assert_array_equal(total, expected[step])


@pytest.mark.parametrize("staleness", [0, 3])
@pytest.mark.parametrize("release", ["put", "finish", "leave the group"])
def test_a_drain_waits_only_beyond_the_staleness_bound(redis_url, staleness, release):
    groups, drains = {}, []

    def body(group):
        groups[group.rank] = group
        tail = plait.Tail(group, "t", (5, 5), staleness=staleness)
        if group.rank == 1:
            eventually(lambda: groups[0].waiting_for == [1])
            assert tail.lag == staleness + 1
            {"put": lambda: put(tail, 10), "finish": tail.finish}.get(release, group.close)()
            return eventually(lambda: len(drains) > staleness)
        for _ in range(staleness + 1):
            put(tail, 1)
            drains.append(drain(tail))
        return drains

    assert run_ranks(redis_url, 2, body)[0] == [1] * staleness + [11 if release == "put" else 1]


@pytest.mark.parametrize("staleness", [None, 0, 2])
def test_ranks_that_finish_at_different_steps_all_get_everything(redis_url, staleness):
    def body(group):
        tail, total = plait.Tail(group, "t", (5, 5), staleness=staleness), 0
        for _ in range(10 * group.rank):
            put(tail, 1)
            total += drain(tail)
        tail.finish()
        while tail.wait():
            total += drain(tail)
        return total

    assert run_ranks(redis_url, 3, body) == [30] * 3


@pytest.mark.parametrize("staleness", [None, 0])
def test_a_checkpoint_keeps_what_is_unread_and_changes_nothing(redis_url, staleness):
    def saved(tail):
        values.dump(tail.state_dict(), sink := io.BytesIO())
        return values.load(io.BytesIO(sink.getvalue()))

    def go_on(a, b):
        assert (a.lag, b.lag) == (3, 5)
        put(a, 32), put(b, 64, 128)
        return drain(a), drain(b), a.lag, b.lag

    with open_tails(redis_url, 2, staleness=staleness) as (a, b):
        put(a, 1), put(b, 2)
        drain(a)
        put(a, 4, 8), put(b, 16)
        states = dict(enumerate(together([a, b], saved)))
        assert go_on(a, b) == (252, 255, 0, 0)
    with open_tails(redis_url, 2, staleness=staleness) as tails:
        put(tails[0], 1000)
        together(range(2), lambda rank: tails[rank].load_state_dict(states[rank]))
        assert go_on(*tails) == (252, 255, 0, 0)
