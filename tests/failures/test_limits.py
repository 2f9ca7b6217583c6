"""Redis and disks fill up, and ranks are slow or stand still."""

import contextlib

import psutil
import pytest
import redis

from plait.api.errors import JobError
from tests.support.cluster import eventually

slow = pytest.mark.slow
linux = pytest.mark.skipif(not psutil.LINUX, reason="sets another process's file size limit")


@contextlib.contextmanager
def redis_setting(scene, name, value):
    with redis.Redis.from_url(scene.redis.url, decode_responses=True) as server:
        before = server.config_get(name)[name]
        server.config_set(name, value)
        try:
            yield
        finally:
            server.config_set(name, before)


@contextlib.contextmanager
def no_file_larger_than(size, pid):
    """A disk that is full for large files, which needs no privilege to arrange."""
    process = psutil.Process(pid)
    before = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.rlimit(psutil.RLIMIT_FSIZE, before)


@slow
@pytest.mark.usefixtures("two_sites")
def test_a_full_redis_fails_the_job_by_name_and_it_can_be_resumed(scene):
    gate = scene.gate(1, "reducing", 5)
    job = scene.submit(gate)
    gate.reached()
    with redis_setting(scene, "maxmemory", 1):
        gate.open()
        error = job.wait(60).error
    assert (error.kind, job.status().attempt) == ("RedisFullError", 1)
    scene.assert_same_bytes(job.resume())


@slow
@pytest.mark.usefixtures("two_sites")
def test_a_redis_that_is_full_for_a_moment_costs_nothing(scene):
    gate = scene.gate(1, "reducing", 5)
    job = scene.submit(gate)
    gate.reached()
    with redis.Redis.from_url(scene.redis.url) as server, redis_setting(scene, "maxmemory", 1):
        server.config_resetstat()
        gate.open()
        eventually(lambda: "errorstat_OOM" in server.info("errorstats"), "a write to be refused")
    scene.assert_same_bytes(job)


def warnings_of_redis(scene):
    """The scene's jobs are also warned that they list a file twice."""
    warnings = scene.submit(params={"steps": 1}).wait(60).warnings
    return [warning for warning in warnings if "listed twice" not in warning]


@slow
def test_an_evicting_redis_is_warned_of_at_start_and_with_each_job(scene):
    with redis_setting(scene, "maxmemory-policy", "allkeys-lru"):
        scene.cluster.coordinator.kill()
        scene.cluster.start_coordinator()
        eventually(lambda: "evicts keys" in scene.cluster.coordinator.log.read_text())
        (warning,) = warnings_of_redis(scene)
    assert "set maxmemory-policy to noeviction" in warning
    eventually(lambda: not warnings_of_redis(scene), "the warning to go")


@slow
@linux
@pytest.mark.parametrize("whose", ["coordinator's artifact", "worker's"])
def test_a_full_disk_fails_the_job_by_name_and_tears_no_checkpoint(scene, whose):
    gate = scene.gate(2, "reduced", 2)
    job = scene.submit(gate, params={"steps": 4, "width": 1_500_000})
    task = gate.reached()
    with no_file_larger_than(
        10 << 20, task.pid if whose == "worker's" else scene.cluster.coordinator.pid
    ):
        gate.open()
        with pytest.raises(JobError, match=f"the {whose} disk is full"):
            job.result(60)
    assert job.status().checkpoint_step == 2
    scene.assert_same_bytes(job.resume())


@slow
@pytest.mark.usefixtures("two_sites")
def test_a_rank_that_holds_the_gil_for_five_leases_is_named_and_not_evicted(scene):
    busy = {"how": "hold_gil", "rank": 2, "seconds": 5 * scene.lease}
    job = scene.submit(algorithm="misbehave", params=busy)
    eventually(lambda: [(a.rank, a.site) for a in job.status().waiting_for] == [(2, "south")])
    assert job.result(60) == {"total": [3.0]}
    assert (job.status().attempt, job.status().waiting_for) == (1, [])


@slow
def test_a_job_that_stands_still_fails_and_says_who_stalled(scene):
    asleep = {"how": "sleep", "rank": 1, "seconds": 600}
    with pytest.raises(
        JobError, match="failed: rank 1 at site 'north' stalled: no progress for 3 s"
    ):
        scene.submit(algorithm="misbehave", params=asleep, stall_seconds=3).result(60)
