"""A job that stands still in mid-run, so that a test can look at its live tasks."""

from contextlib import contextmanager

from tests.support.gates import Gate


@contextmanager
def held_job(cluster, folder, sites=("north", "south"), client=None, **params):
    """Yields the job and the gate at which rank 0 stands, in step 3, until it is opened."""
    gate = Gate(folder, 0, "step", 3)
    job = (client or cluster.client).submit(
        {
            "algorithm": "descent",
            "dataset": {"parts": [{"site": site, "path": "x.csv"} for site in sites]},
            "params": {"column": "x", "gates": [gate.spec]} | params,
            "checkpoint_seconds": 0,
        }
    )
    try:
        gate.reached()
        yield job, gate
    finally:
        gate.open()
        cluster.client.job(job.id).cancel()


def assignments(cluster, worker, token=None):
    """What the coordinator tells a worker."""
    with cluster.http_as(token or cluster.token) as http:
        return http.get(f"/v1/workers/{worker.id}/assignments").raise_for_status().json()["items"]
