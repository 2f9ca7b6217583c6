"""A job's attempts get nowhere, or meet other software than the one before."""

import pytest

from plait.api.errors import JobError
from plait_coordinator.lifecycle.rules import ATTEMPTS_WITHOUT_CHECKPOINT
from tests.support.cluster import Cluster, eventually
from tests.support.command import install_algorithms
from tests.support.held import held_job

pytestmark = pytest.mark.slow

UPGRADED = """
import dataclasses
from tests.support import trials
descent = dataclasses.replace(trials.descent, version="2")
"""


@pytest.fixture
def cluster(tmp_path, redis_url):
    (tmp_path / "x.csv").write_text("x\n1\n")
    with Cluster(tmp_path, redis_url, lease=20) as cluster:
        yield cluster


def cancelled_at_a_checkpoint(cluster):
    """The job, whose worker has gone since."""
    worker = cluster.add_worker("north")
    with held_job(cluster, cluster.folder, ["north"]) as (job, _):
        eventually(lambda: job.status().checkpoint_step, "a checkpoint")
        job.cancel()
    stop(worker)
    return job


def stop(worker):
    worker.process.terminate()
    assert worker.process.wait(60) == 0


def test_a_resumed_job_warns_of_another_numeric_environment(cluster):
    job = cancelled_at_a_checkpoint(cluster)
    was = job.manifest()["tasks"][0]["environment"]["scipy"]
    other = cluster.folder / "packages/scipy-0.1.dist-info"
    other.mkdir()
    (other / "METADATA").write_text("Metadata-Version: 2.1\nName: scipy\nVersion: 0.1\n")
    cluster.add_worker("north")
    ended = job.resume().wait(60)
    [warning] = ended.warnings
    assert ended.state == "succeeded"
    assert warning.endswith(f"undisturbed run's: scipy was {was} and is 0.1")


def test_a_checkpoint_is_kept_from_another_version_of_its_algorithm(cluster):
    job = cancelled_at_a_checkpoint(cluster)
    packages = cluster.folder / "packages"
    (packages / "upgraded.py").write_text(UPGRADED)
    install_algorithms(packages, {"descent": "upgraded:descent"})
    worker = cluster.add_worker("north")
    refused = job.resume()
    with pytest.raises(JobError, match=r"from version 1 of its algorithm.*now has version 2"):
        refused.result(60)

    stop(worker)
    install_algorithms(packages, {"descent": "tests.support.trials:descent"})
    cluster.add_worker("north")
    assert refused.resume().wait(60).state == "succeeded"


def test_a_job_whose_attempts_all_end_before_a_checkpoint_is_given_up(cluster):
    cluster.add_worker("north")
    spec = {"algorithm": "misbehave", "tasks": 1, "params": {"how": "lose_redis", "rank": 0}}
    job = cluster.client.submit(spec | {"max_failures": 0}).wait(120)
    assert (job.error.kind, job.attempt) == ("NoProgress", ATTEMPTS_WITHOUT_CHECKPOINT)
    assert "reached no new checkpoint" in job.error.message
