"""When ranks share memory, and what is left when they have gone."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from plait.collective.routes import segment
from plait.errors import InputError, MismatchError, PeerError, UsageError
from plait.secure import Member
from tests.support import routes
from tests.support.ranks import keys_of, new_name, outcomes_of, rank_process, run_ranks, some_ranks

LONG = 700_001


@pytest.fixture(autouse=True)
def allow_shared_memory(monkeypatch):
    routes.take("shared-memory", monkeypatch)


def route_and_sum(group):
    return group.route, set(group.all_reduce(np.ones(LONG)))


def held_by_this_process():
    """Its eventfds, and its descriptors and mappings of files in the segments' folder."""
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    names = links + Path("/proc/self/maps").read_text().splitlines()
    return sorted(name for name in names if segment.FOLDER in name or "eventfd" in name)


def test_every_collective_of_one_hosts_ranks_leaves_redis_out(redis_url):
    def value(rank):
        return np.random.default_rng(rank).random(LONG >> 8 * rank)

    def body(group):
        before = group.channels.bytes_sent
        assert route_and_sum(group) == ("shared memory", {3.0})
        np.testing.assert_equal(group.all_gather(value(group.rank)), [value(r) for r in range(3)])
        np.testing.assert_equal(group.broadcast(value(0)), value(0))
        np.testing.assert_equal(group.scatter([*map(value, range(3))], 1), value(group.rank))
        with pytest.raises(MismatchError, match="rank 1 passed float64 of shape"):
            group.all_reduce(np.ones(LONG + (group.rank == 1)))
        group.barrier()
        assert group.bytes_sent > 8 * LONG
        return group.channels.bytes_sent - before

    held = held_by_this_process()
    assert run_ranks(redis_url, 3, body) == [0] * 3
    assert held_by_this_process() == held


def test_a_post_may_be_longer_than_a_slot(redis_url, monkeypatch):
    monkeypatch.setattr(segment, "_MAX_SLOT_BYTES", 1024)
    words = ["a", "b" * 5000, "c" * 20_000]

    def body(group):
        return group.all_gather(words[group.rank]), group.all_reduce(np.arange(999)).tolist()

    assert run_ranks(redis_url, 3, body) == [(words, list(range(0, 2997, 3)))] * 3


def test_a_sealed_group_of_one_site_masks_its_sums_there_too(redis_url):
    def body(group):
        return group.route, set(group.secure_sum(np.full(LONG // 4, 0.5)))

    members = [Member("a", b"job", seal=True)] * 3
    assert run_ranks(redis_url, 3, body, members=members) == [("shared memory", {1.5})] * 3


@pytest.mark.parametrize(
    "options",
    [
        {"shared_memory": False},
        {"secure": True},
        {"members": [Member(site, b"job") for site in "aab"]},
    ],
    ids=["turned off", "secure", "two sites"],
)
def test_ranks_that_may_not_share_memory_stay_on_redis(redis_url, options):
    assert run_ranks(redis_url, 3, lambda group: group.route, **options) == ["redis"] * 3


def test_the_process_of_another_user_is_given_no_segment(monkeypatch):
    me, main = os.geteuid(), threading.current_thread()
    monkeypatch.setattr(os, "geteuid", lambda: me + (threading.current_thread() is not main))
    with segment.new_segment(2) as address, pytest.raises(OSError, match="not handed over"):
        segment.Segment(address, 1, 2, print)
    own = segment.host_id("site")
    monkeypatch.setattr(os, "geteuid", lambda: me + 1)
    assert segment.host_id("site") != own
    with segment.new_segment(2) as address, pytest.raises(OSError, match="another user"):
        segment.Segment(address, 1, 2, print)


@pytest.mark.parametrize(
    "obstacle",
    [
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))",
        pytest.param("import mmap; mmap.mmap = lambda *_: open('/')", marks=pytest.mark.slow),
        pytest.param("os.environ['PLAIT_SHARED_MEMORY'] = 'off'", marks=pytest.mark.slow),
    ],
    ids=["no room", "cannot map", "turned off"],
)
def test_one_rank_without_shared_memory_means_redis_for_all(redis_url, obstacle):
    name, body = new_name(), "group.all_reduce(np.ones(700_001)); group.close()"
    with rank_process(redis_url, name, 0, 2, body, before=obstacle) as process:
        assert some_ranks(redis_url, name, [1], 2, route_and_sum) == [("redis", {2.0})]
        assert process.wait() == 0


@pytest.mark.slow
@pytest.mark.smoke
def test_a_killed_rank_is_named_by_all_and_leaves_no_segment(redis_url):
    name = new_name()
    dies_at_its_third_swap = (
        "from plait.collective.routes.segment import Segment as S\n"
        "swap = S.swap\n"
        "S.swap = lambda s: os.kill(os.getpid(), signal.SIGKILL) if s._swaps == 2 else swap(s)\n"
        "group.all_reduce(np.ones(2_000_000))"
    )

    def body(group):
        paths = [Path(part.path) for part in psutil.Process().memory_maps()]
        assert {path.exists() for path in paths if path.is_relative_to(segment.FOLDER)} == {False}
        group.all_reduce(np.ones(2_000_000))

    with rank_process(redis_url, name, 0, 3, dies_at_its_third_swap) as process:
        outcomes = some_ranks(redis_url, name, [1, 2], 3, body)
        assert process.wait() == -signal.SIGKILL
    assert [(type(e), e.rank, e.why) for e in outcomes] == [(PeerError, 0, "died")] * 2
    assert keys_of(redis_url, name) == []


def test_closing_a_group_from_another_thread_ends_its_wait(redis_url):
    has_ended = threading.Event()

    def body(group):
        if group.rank:
            return has_ended.wait(30)
        (closer := threading.Timer(0.05, group.close)).start()
        try:
            return group.barrier()
        finally:
            closer.join()
            has_ended.set()

    assert isinstance(outcomes_of(redis_url, 2, body)[0], UsageError)


def test_a_misspelt_setting_is_refused(redis_url, monkeypatch):
    monkeypatch.setenv("PLAIT_SHARED_MEMORY", "of")
    with pytest.raises(InputError, match="PLAIT_SHARED_MEMORY must be"):
        run_ranks(redis_url, 1, print)
