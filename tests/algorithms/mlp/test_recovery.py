"""`mlp` as a job of real workers."""

import io
from contextlib import suppress

import numpy as np
import pytest

from plait.api.errors import JobError
from plait.task.state import DamagedCheckpointError, StateSaver
from tests.support.cluster import Cluster, eventually
from tests.support.fitted import FEATURES, patients

pytestmark = pytest.mark.slow

SITES = ("north", "south")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, redis_url):
    folder = tmp_path_factory.mktemp("mlp")
    for seed, site in enumerate(SITES):
        patients(seed, rows=200 + 300 * seed).write_parquet(folder / f"{site}.parquet")
    with Cluster(folder, redis_url, lease=3.0) as cluster:
        for site in SITES:
            cluster.add_worker(site, wait=False)
        cluster.wait_for_workers()
        yield cluster


def submit(cluster, checkpoint_seconds, **params):
    parts = [{"site": site, "path": f"{site}.parquet"} for site in SITES]
    job = {
        "algorithm": "mlp",
        "dataset": {"parts": parts},
        "params": {"features": FEATURES} | params,
    }
    return cluster.client.submit(job | {"checkpoint_seconds": checkpoint_seconds})


@pytest.mark.parametrize("exchange", ["allreduce", "tail"])
def test_a_job_repeats_byte_for_byte_through_a_killed_worker(cluster, exchange):
    params = {"label": "grade", "exchange": exchange, "momentum": 0.5, "epochs": 15}
    undisturbed = submit(cluster, 1e6, **params)
    expected = undisturbed.result_bytes(90), undisturbed.artifacts()
    job = submit(cluster, 0, **params)
    eventually(lambda: job.status().step >= 10, "ten steps")
    cluster.worker_of(job, 1).kill()
    cluster.add_worker("south")
    assert (job.result_bytes(90), job.artifacts()) == expected
    starts = [attempt["from_step"] for attempt in job.manifest()["attempts"]]
    assert len(starts) > 1
    assert 0 < starts[1] < 150


def test_a_job_that_diverges_fails_at_once_and_leaves_finite_weights(cluster):
    job = submit(cluster, 0, label="value", learning_rate=3, epochs=7)
    with pytest.raises(JobError, match=r"site '\w+': the loss is not finite at step \d+"):
        job.result_bytes(90)
    assert job.status().attempt == 1
    states = []
    for file in cluster.state.rglob("*.blob"):
        # The others are results, or files of earlier jobs that are being removed.
        with suppress(DamagedCheckpointError, FileNotFoundError):
            (saver := StateSaver({})).restore(io.BytesIO(file.read_bytes()))
            states += [saver.state] if len(saver.state.losses) == 7 else []
    assert len(states) >= len(SITES)
    assert all(np.isfinite(state.weights).all() for state in states)
