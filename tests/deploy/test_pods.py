"""The manifests' pods, run as containers with a read-only root."""

import secrets
import shutil
import subprocess
from functools import partial

import pytest
import yaml

from plait.api.client import Client
from tests.support import images
from tests.support.command import PENGUINS, assert_is_the_pooled_fit
from tests.support.compose import output_of
from tests.support.kubernetes import of_kind, render, workloads
from tests.support.pods import Pods

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def image():
    name = f"plaittest{secrets.token_hex(4)}"
    images.build_plait("-t", name)
    yield name
    subprocess.run(["docker", "rmi", "--no-prune", name], capture_output=True)


@pytest.fixture
def pods(image, tmp_path):
    available = {"plait": image, images.REDIS.official: images.REDIS.resolve()}
    with Pods(tmp_path, available, shutil.copytree(PENGUINS, tmp_path / "data")) as pods:
        keys = ("admin-token", "redis-password", "reducer-password", "postgres-password")
        pods.secrets["plait"] = {key: secrets.token_hex(24) for key in keys}
        yield pods


def ready(*started):
    for pod in started:
        pod.wait_until_ready()
    return started


def enrol(pods, coordinator, site):
    """As the manual says."""
    token = coordinator.run("plait", "tokens", "add", site, "--role", "site", "--site", site)
    pods.secrets["plait-site"] = {"token": token}


def penguins_at(*sites):
    job = yaml.safe_load((PENGUINS / "job.yaml").read_text())
    for part, site in zip(job["dataset"]["parts"], sites, strict=True):
        part["site"] = site
    return job


def test_the_base_and_a_remote_site_run_jobs_and_stop_cleanly(pods):
    base, remote = render("base"), render("overlays/remote-site")
    # The one line that a site's owner must change.
    of_kind(remote, "ConfigMap")[0]["data"]["PLAIT_URL"] = "http://coordinator:8470"
    redis, coordinator = ready(pods.start(base, "redis"), pods.start(base, "coordinator"))
    enrol(pods, coordinator, "local")
    workers = [pods.start(base, "worker")]
    enrol(pods, coordinator, "hospital")
    output_of(["docker", "pause", coordinator.id])
    workers.append(pods.start(remote, "worker"))
    assert not workers[1].passes("readinessProbe")
    output_of(["docker", "unpause", coordinator.id])
    reducer, *_ = ready(pods.start(base, "reducer"), *workers)
    assert "user=plait-reducer" in redis.run("redis-cli", "client", "list", "type", "pubsub")

    with Client(coordinator.url(), pods.secrets["plait"]["admin-token"]) as client:
        job = penguins_at("local", "hospital", "local")
        assert_is_the_pooled_fit(client.submit(job).result(60))
        # k-means runs compiled loops, which need somewhere to be cached.
        params = {"k": 2, "columns": ["body_mass_g"], "where": "body_mass_g > 0"}
        clusters = client.submit(job | {"algorithm": "kmeans", "params": params}).result(180)
        assert sum(clusters["counts"]) == 342

    assert '"algorithm": "glm"' in workers[1].run("cat", "/state/worker-0.audit.jsonl")
    assert [pod.stop() for pod in (*workers, reducer, redis)] == [0, 0, 0, 0]
    assert coordinator.passes("readinessProbe")
    assert coordinator.stop() == 0


def test_the_shards_form_a_cluster_that_runs_a_job_and_mends_itself(pods, image):
    scale = render("overlays/scale")
    shard = partial(pods.start, scale, "redis")
    shards = [shard(ordinal) for ordinal in range(workloads(scale)["redis"]["spec"]["replicas"])]

    # PostgreSQL's image is not run here, so the coordinator keeps to SQLite, and the image only
    # shows that it has the driver which the URL names.
    [container] = workloads(scale)["coordinator"]["spec"]["template"]["spec"]["containers"]
    [database] = [each for each in container["env"] if each["name"] == "PLAIT_DATABASE_URL"]
    load = f"import sqlalchemy; sqlalchemy.create_engine({database['value']!r})"
    output_of(["docker", "run", "--rm", "--network=none", "--entrypoint=python", image, "-c", load])
    database["name"] = "UNUSED_DATABASE_URL"

    coordinator, *_ = ready(pods.start(scale, "coordinator"), *shards)
    enrol(pods, coordinator, "local")
    ready(
        pods.start(scale, "reducer"),
        *[pods.start(scale, "worker", ordinal) for ordinal in range(2)],
    )
    with Client(coordinator.url(), pods.secrets["plait"]["admin-token"]) as client:
        job = penguins_at("local", "local", "local")
        before = client.submit(job)
        assert_is_the_pooled_fit(before.result(60))

        # The new pod starts while the old one holds its address, so it gets another.
        replacement = shard(1)
        shards[1].remove()
        ready(replacement, shards[0], shards[2])
        assert client.submit(job).result_bytes(120) == before.result_bytes()
