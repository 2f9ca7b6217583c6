"""Redis goes away, replies are lost, and a proxy answers 502."""

import pytest
import redis

from plait.api.client import Client
from tests.support.cluster import eventually

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("moment", "step"),
    [
        ("reducing", 5),
        pytest.param("setup", 0, marks=slow),
        pytest.param("saving", 5, marks=slow),
        pytest.param("result", 0, marks=slow),
    ],
)
@pytest.mark.parametrize("how", ["restart", "flush"])
@pytest.mark.usefixtures("two_sites")
def test_redis_loses_everything(scene, how, moment, step):
    gate = scene.gate(0, moment, step)
    job = scene.submit(gate, max_failures=0)
    gate.reached()
    if how == "restart":
        scene.redis.restart()
    else:
        with redis.Redis.from_url(scene.redis.url) as server:
            server.flushall()
    gate.open()
    scene.assert_same_bytes(job, after="interrupted")


@slow
@pytest.mark.usefixtures("two_sites")
def test_jobs_wait_visibly_while_redis_is_down_and_spend_no_attempts(scene):
    gate = scene.gate(1, "reducing", 5)
    job = scene.submit(gate, max_failures=0)
    gate.reached()
    scene.redis.kill()
    try:
        gate.open()
        waiting = eventually(
            lambda: (now := job.status()).state == "recovering" and now.waiting_for
        )
        assert waiting[0].reason.startswith("Redis is away")
        assert not scene.cluster.is_ready()
        scene.outlast(1)
    finally:
        scene.redis.restart()
    scene.assert_same_bytes(job, after="interrupted")
    assert job.status().attempt == 2


@pytest.mark.parametrize(
    "request_part",
    [b"/start ", b"/checkpoints/6 ", b"/artifacts/w.npy ", b"/result ", b'"succeeded"', b"/assign"],
)
def test_the_coordinators_reply_is_lost(scene, request_part):
    cuts = scene.front.cuts
    fired = scene.front.strike(lambda request: request_part in request, cut=True)
    job = scene.submit()
    scene.assert_same_bytes(job)
    assert fired.wait(60)
    eventually(lambda: scene.front.cuts > cuts, "the reply to be cut")


def test_log_lines_whose_reply_is_lost_are_not_kept_twice(scene):
    fired = scene.front.strike(lambda request: b'"line 7"' in request, cut=True)
    job = scene.submit(algorithm="misbehave", params={"how": "talk"})
    job.result(60)
    assert fired.is_set()
    assert [line.message for line in job.logs()][:-1] == [f"line {n}" for n in range(1200)]


def test_a_client_whose_replies_are_lost_makes_one_job_and_deletes_it_once(scene):
    known, cuts = {job.id for job in scene.client.jobs()}, scene.front.cuts
    with Client(scene.front.url, scene.cluster.token) as client:
        scene.front.strike(lambda request: request.startswith(b"POST /v1/jobs"), cut=True)
        job = client.submit({"algorithm": "descent", "tasks": 1})
        job.wait()
        assert {job.id for job in client.jobs()} - known == {job.id}
        scene.front.strike(lambda request: request.startswith(b"DELETE"), cut=True)
        job.delete()
    assert scene.front.cuts == cuts + 2


@pytest.mark.usefixtures("two_sites")
def test_the_reply_to_a_write_to_redis_is_lost(scene):
    gate = scene.gate(1, "reducing", 5)
    job = scene.submit(gate)
    gate.reached()
    cuts = scene.wire.cuts
    scene.wire.strike(lambda request: b"XADD" in request, cut=True)
    gate.open()
    scene.assert_same_bytes(job)
    assert scene.wire.cuts == cuts + 1


@slow
def test_a_proxy_answers_502_for_longer_than_the_lease_and_the_stall_limit(scene):
    gate = scene.gate(1, "step", 5)
    job = scene.submit(gate, max_failures=0, stall_seconds=3 * scene.lease)
    gate.reached()
    scene.front.answer_502()
    gate.open()
    scene.outlast(4 * scene.lease)
    assert scene.front.refusals > 30
    scene.front.mend()
    scene.assert_same_bytes(job, after="worker_lost")
    assert len(scene.workers()) == 3
