"""A Redis that a failover has made a read-only replica."""

import pytest

from plait_cli.checks import check_cluster
from tests.support.cluster import eventually
from tests.support.servers import demoted

pytestmark = pytest.mark.slow


def wait_for_redis(job):
    def is_waiting():
        return any("read-only replica" in each.reason for each in job.status().waiting_for)

    eventually(is_waiting, "the job to wait for Redis")


def test_jobs_wait_while_redis_is_read_only_and_then_give_the_same_bytes(scene):
    cluster, gate = scene.cluster, scene.gate(1, "reducing", 5)
    running = scene.submit(gate)
    gate.reached()
    with demoted(scene.redis):
        gate.open()
        wait_for_redis(running)
        wait_for_redis(new := scene.submit())
        assert cluster.http.get("/readyz").status_code == 503
        findings = check_cluster(cluster.url, cluster.token, None, None, None)
        [failed] = [finding for finding in findings if finding.verdict == "failed"]
        assert "read-only replica; promote it" in failed.detail
        scene.outlast(1)
        assert (running.status().attempt, new.status().started_at) == (1, None)
    scene.assert_same_bytes(running, after="interrupted")
    scene.assert_same_bytes(new)
    assert (running.status().attempt, new.status().attempt) == (2, 1)
