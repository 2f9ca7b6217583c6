import numpy as np
import pandas as pd
import pytest

from tests.support.cluster import Cluster, eventually


@pytest.fixture(scope="session")
def tables():
    rng = np.random.default_rng(5)
    made = {}
    for site, rows in (("north", 150), ("south", 90)):
        x = rng.normal(size=rows)
        made[site] = pd.DataFrame({"x": x, "y": (rng.logistic(size=rows) < x).astype(int)})
    return made


@pytest.fixture(scope="session")
def _shared_cluster(tmp_path_factory, redis_url, tables):
    folder = tmp_path_factory.mktemp("cluster")
    with Cluster(folder, redis_url, lease=20) as cluster:
        for site, table in tables.items():
            (folder / site).mkdir()
            table.to_csv(folder / site / "study.csv", index=False)
            (folder / site / "link.csv").symlink_to(folder / "coordinator.log")
        (folder / "policy.yaml").write_text(
            "algorithms: [cox, glm, inspect, kaplan_meier, misbehave, files]"
        )
        cluster.add_worker("north", folder / "north", wait=False)
        cluster.add_worker("south", folder / "south", policy=folder / "policy.yaml")
        yield cluster


@pytest.fixture
def cluster(_shared_cluster):
    """Site north is open and south is not. A test must leave no task and no key in Redis."""
    yield _shared_cluster
    jobs = list(_shared_cluster.client.jobs())
    assert [job.id for job in jobs if not job.ended] == []
    eventually(lambda: not any(worker.tasks() for worker in _shared_cluster.workers), "tasks to go")
    eventually(lambda: not any(map(_shared_cluster.keys_of, jobs[:5])), "keys to go")


@pytest.fixture
def study():
    """A job over both sites."""
    return {
        "algorithm": "glm",
        "dataset": {"parts": [{"site": site, "path": "study.csv"} for site in ("north", "south")]},
        "params": {"formula": "y ~ x", "family": "binomial"},
    }
