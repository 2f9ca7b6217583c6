"""The loss of a Redis Cluster's shard, and of PostgreSQL, in the middle of a job."""

import pytest
import redis

from tests.support import servers
from tests.support.cluster import Cluster, eventually
from tests.support.held import held_job
from tests.support.postgres import Postgres

pytestmark = pytest.mark.slow

WIDE = {"sites": ["north"] * 3, "width": 600_000, "steps": 6}


def undisturbed(cluster, folder, **params):
    (cluster.folder / "x.csv").write_text("x\n1\n")
    cluster.add_worker("north", slots=3)
    (folder / "first").mkdir()
    with held_job(cluster, folder / "first", **params) as (job, gate):
        gate.open()
        return job.result_bytes(60), job.artifacts()


def test_a_job_recovers_from_the_loss_of_a_shard_with_the_same_bytes(tmp_path):
    with servers.redis_cluster() as nodes, Cluster(tmp_path, nodes[0].url, lease=20) as cluster:
        expected = undisturbed(cluster, tmp_path, **WIDE)
        for node in nodes[:2]:  # the one in the URL, and another
            (folder := tmp_path / str(node.port)).mkdir()
            with held_job(cluster, folder, **WIDE) as (job, gate):
                with redis.Redis.from_url(node.url) as shard:
                    assert shard.keys(f"*{job.id}*")
                    assert sum(job.id in user for user in shard.acl_users()) == 3
                node.kill()
                gate.open()
                eventually(lambda job=job: job.status().state == "recovering", "the attempt's end")
                eventually(lambda: not cluster.is_ready(), "the coordinator to notice")
                node.restart()
                assert (job.result_bytes(90), job.artifacts()) == expected
                assert job.manifest()["attempts"][-1]["from_step"] >= 2


def test_a_job_outlives_a_crash_of_postgresql_and_then_of_the_coordinator(tmp_path, redis_url):
    with (
        Postgres() as database,
        Cluster(tmp_path, redis_url, lease=20, database_url=database.url) as cluster,
    ):
        expected = undisturbed(cluster, tmp_path, sites=["north"] * 2)
        with held_job(cluster, tmp_path, ["north"] * 2) as (job, gate):
            database.kill()
            assert cluster.http.get("/v1/jobs").status_code == 503
            database.start()
            assert job.status().state == "running"
            cluster.coordinator.kill()
            cluster.start_coordinator()
            gate.open()
            assert (job.result_bytes(90), job.artifacts()) == expected
        assert not (cluster.state / "plait.db").exists()
        assert database.password not in cluster.coordinator.log.read_text()
