"""Two sites have a user's package, and one of them has changed a constant in it."""

import pytest

from plait_worker.task.environment import package_digest
from tests.support.cluster import Cluster
from tests.support.command import install_algorithms

ALGORITHM = """
import os, subprocess, sys
import numba, numpy as np, polars as pl, threadpoolctl
import plait
from probe.constants import SCALE

@plait.algorithm("probe")
def probe(task, params):
    inherited = [sys.executable, "-c", "import os; print(os.environ['OMP_NUM_THREADS'])"]
    return {
        "total": task.group.all_reduce(np.full(1, SCALE)),
        "threads": {
            "polars": pl.thread_pool_size(),
            "numba": numba.get_num_threads(),
            "blas": max(pool["num_threads"] for pool in threadpoolctl.threadpool_info()),
            "subprocess": int(subprocess.check_output(inherited)),
        },
    }
"""


def write_package(folder, scale):
    (folder / "probe").mkdir(parents=True)
    (folder / "probe/__init__.py").touch()
    (folder / "probe/main.py").write_text(ALGORITHM)
    (folder / "probe/constants.py").write_text(f"SCALE = {scale}")
    return folder / "probe"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, redis_url):
    with Cluster(tmp_path_factory.mktemp("environment"), redis_url, lease=20) as cluster:
        for rank in range(2):
            (cluster.folder / f"x{rank}.csv").write_text("x\n1\n")
        for site, scale in (("a", 1.0), ("b", 2.0)):
            write_package(folder := cluster.folder / site, scale)
            install_algorithms(folder, {"probe": "probe.main:probe"})
            variables = {"PYTHONPATH": str(folder), "NUMBA_NUM_THREADS": "4"}
            cluster.add_worker(site, wait=False, environment=variables)
        cluster.wait_for_workers()
        yield cluster


def submit(cluster, sites, **settings):
    dataset = {"parts": [{"site": s, "path": f"x{rank}.csv"} for rank, s in enumerate(sites)]}
    return cluster.client.submit({"algorithm": "probe", "dataset": dataset} | settings)


def digests(job):
    return [task["environment"]["algorithm_sha256"] for task in job.manifest()["tasks"]]


@pytest.mark.parametrize("threads", [1, 3])
def test_every_thread_pool_has_the_jobs_threads(cluster, threads):
    found = submit(cluster, "a", threads=threads).result(60)["threads"]
    assert found == dict.fromkeys(["polars", "numba", "blas", "subprocess"], threads)


def test_different_code_under_one_version_warns_and_shows_in_the_manifest(cluster, caplog):
    job = submit(cluster, "ab")
    assert job.result(60)["total"] == [3.0]
    at_a, at_b = digests(job)
    [warning] = job.manifest()["warnings"]
    assert f"{at_a[:12]} at 'a'; {at_b[:12]} at 'b'" in warning
    assert "the ranks run different code" in caplog.text


def test_the_digest_is_of_the_code_that_the_worker_imported(cluster, tmp_path):
    (cluster.folder / "a/probe/constants.py").write_text("SCALE = 5.0")
    job = submit(cluster, "aa")
    assert job.result(60)["total"] == [2.0]
    assert digests(job) == [package_digest(write_package(tmp_path, 1.0))] * 2
    assert job.status().warnings == []
