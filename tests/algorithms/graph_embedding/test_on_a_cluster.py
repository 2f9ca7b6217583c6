"""An embedding job under real workers, and what REST and the command line then say of it."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.cluster import Cluster, eventually
from tests.support.graphs import communities, vectors_of

pytestmark = pytest.mark.slow

ODD = "a/b?c=é &d"


def job_of(samples, **more):
    parts = [{"site": "lab", "path": "edges.txt", "shares": 2}]
    params = {"order": "both", "dim": 16, "samples": samples}
    return {"algorithm": "graph_embedding", "dataset": {"parts": parts}, "params": params} | more


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, redis_url):
    folder = tmp_path_factory.mktemp("embedding")
    lines = "".join(communities(200, 4, 2000)).replace(" ", "\t")
    (folder / "edges.txt").write_text(f"{ODD}\t5\n{lines}")
    with Cluster(folder, redis_url) as cluster:
        for _ in range(2):
            cluster.add_worker("lab", slots=1, wait=False)
        cluster.wait_for_workers()
        yield cluster


@pytest.fixture(scope="module")
def finished(cluster, tmp_path_factory):
    job, folder = cluster.client.submit(job_of(50_000)), tmp_path_factory.mktemp("out")
    job.result(100)
    files = {
        name: job.download(name, folder).read_bytes() for name in ("ids.txt", "embeddings.npy")
    }
    return job, *vectors_of(files)


def test_rest_serves_vectors_neighbours_and_partition_keys(cluster, finished):
    from sklearn.metrics.pairwise import cosine_similarity

    job, ids, vectors = finished
    for node in (ids[0], "1", ODD):
        assert job.vector(node) == vectors[ids.index(node)].tolist()
        cosines = dict(zip(ids, cosine_similarity(vectors)[ids.index(node)], strict=True))
        best = sorted(cosines.keys() - {node}, key=cosines.get, reverse=True)[:3]
        assert [(near.node, near.similarity) for near in job.neighbors(node, 3)] == [
            (name, pytest.approx(cosines[name], abs=1e-6)) for name in best
        ]
    assert len(job.neighbors("1", 1000)) == 200
    assert cluster.http.get(f"/v1/jobs/{job.id}/matrices/order2").json()["partitions"] == [
        {"id": 0, "rows": [0, 202], "columns": [0, 8], "rank": 0, "site": "lab"},
        {"id": 1, "rows": [202, 402], "columns": [0, 8], "rank": 1, "site": "lab"},
    ]


def test_rest_says_why_there_is_no_answer(cluster, finished):
    def status(job, **query):
        return cluster.http.get(f"/v1/jobs/{job.id}/neighbors", params=query).status_code

    job = finished[0]
    assert [status(job, node=node) for node in ("01", "", "0\n1")] == [404] * 3
    assert status(job) == status(job, node="1", k=0) == 422
    cancelled = cluster.client.submit(job_of(10**10))
    cancelled.cancel()
    assert status(cancelled, node="1") == 409


def test_the_commands_print_a_vector_and_neighbours(cluster, finished):
    def plait(*words):
        environment = os.environ | {"PLAIT_URL": cluster.url, "PLAIT_TOKEN": cluster.token}
        command = [sys.executable, "-m", "plait_cli", *words]
        return subprocess.check_output(command, env=environment, text=True)

    job, ids, vectors = finished
    printed = np.float32(plait("vector", job.id, ODD).split())
    assert (printed == vectors[ids.index(ODD)]).all()
    assert json.loads(plait("neighbors", job.id, "1", "-k", "2", "--json")) == [
        near.model_dump() for near in job.neighbors("1", 2)
    ]


def test_killing_a_worker_that_hosts_partitions_changes_no_byte(cluster):
    calm = cluster.client.submit(job_of(5_000_000))
    calm.result(100)
    cluster.add_worker("lab", slots=1)
    job = cluster.client.submit(job_of(5_000_000, checkpoint_seconds=0.05))
    eventually(lambda: job.status().checkpoint_step, "a checkpoint")
    cluster.worker_of(job, 1).kill()
    assert job.result_bytes(100) == calm.result_bytes()
    assert job.status().attempt > 1
    assert job.artifacts() == calm.artifacts()
