"""Many puts, from threads and from processes."""

import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import plait
from tests.support.cluster import eventually
from tests.support.ranks import keys_of, new_name
from tests.support.tails import drain, held_by_redis, open_tails, put, together

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("writers", "puts", "collapse", "total"),
    [
        pytest.param(1, 10_000, False, 50_005_000, marks=slow),
        pytest.param(4, 1000, False, 2_002_000, marks=slow),
        (4, 256, True, 131_584),
    ],
)
def test_four_readers_get_all_that_is_put_while_they_drain(
    redis_url, writers, puts, collapse, total
):
    def work(thread):
        tail = tails[thread % 4]
        if thread >= 4:
            put(tail, *range(1, puts + 1))
            return tail.finish()
        # wait() is for the other ranks' puts, and this rank's come from another thread.
        got = 0
        while got < total:
            got += drain(tail)
            if not tail.wait():
                eventually(lambda: tail.lag or got >= total)  # noqa: B023
        return got

    options = {"collapse": collapse, "producers": range(writers), "name": new_name()}
    with open_tails(redis_url, 4, **options) as tails:
        assert together(range(4 + writers), work)[:4] == [total] * 4
        eventually(lambda: held_by_redis(redis_url, options["name"])[0] == 0)


RANK = """
import sys, numpy as np, plait
url, name, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
with plait.join(url, name, rank=rank, size=8) as group:
    tail = plait.Tail(group, "t", 2000, producers=range(4), consumers=range(4, 8))
    total, encoder = np.zeros(2000), plait.ThresholdEncoder(2000, 16)
    if rank < 4:
        for step, update in enumerate(np.random.default_rng(rank).integers(-3, 4, (300, 2000))):
            tail.put(encoder.encode(update * (1 + step % 7 // 6 * 9)) if step % 50 else update)
        tail.put(encoder.residual)
        tail.finish()
    else:
        while tail.wait():
            tail.drain_into(total)
    sys.stdout.buffer.write(total.tobytes())
"""


@slow
def test_four_producer_and_four_consumer_processes_agree_exactly(redis_url):
    steps, name = np.arange(300), new_name()
    factors = np.where((steps % 7 == 6) & (steps % 50 != 0), 10, 1)
    drawn = [np.random.default_rng(rank).integers(-3, 4, (300, 2000)) for rank in range(4)]
    with ExitStack() as stack:
        commands = [[sys.executable, "-c", RANK, redis_url, name, str(rank)] for rank in range(8)]
        ranks = [stack.enter_context(subprocess.Popen(c, stdout=subprocess.PIPE)) for c in commands]
        totals = [np.frombuffer(rank.communicate()[0]) for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * 8
    assert_array_equal(totals[4:], [factors @ sum(drawn)] * 4)
    assert keys_of(redis_url, name) == []


@pytest.mark.parametrize("puts", [600, pytest.param(10_000, marks=slow)])
def test_a_stalled_consumer_costs_a_few_dense_copies_and_catches_up_exactly(redis_url, puts):
    size, name, rng = 30_000, new_name(), np.random.default_rng(0)
    encoder, sent, peak = plait.ThresholdEncoder(size, 1), np.zeros(size), 0
    with open_tails(redis_url, 2, size, name=name) as (busy, stalled):
        got = np.zeros((2, size), np.float32)
        for step in range(puts):
            update = np.zeros(size, np.float32)
            update[rng.integers(size, size=size if step % 97 == 96 else 90)] = rng.choice([-1, 1])
            busy.put(update if step % 500 == 499 else encoder.encode(update))
            sent += update
            if step % 5 == 0:
                busy.drain_into(got[0])
            if step % 37 == 0:
                peak = max(peak, held_by_redis(redis_url, name)[1])
        print(f"peak {peak / got[0].nbytes:.2f} dense copies; {busy.stats}")
        assert peak < 4 * got[0].nbytes
        busy.drain_into(got[0])
        assert stalled.drain_into(got[1]) == puts
    assert_array_equal(got, [sent] * 2)
