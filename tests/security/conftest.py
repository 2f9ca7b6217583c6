import pytest

from plait.transport.server import LocalRedis
from tests.support.cluster import Cluster


@pytest.fixture(scope="session")
def enrolled(tmp_path_factory):
    """A cluster whose sites north and south each run one worker under the site's own token."""
    folder = tmp_path_factory.mktemp("enrolled")
    with LocalRedis() as redis, Cluster(folder, redis.url, lease=20, max_upload=20) as cluster:
        cluster.redis, cluster.tokens = redis, {}
        for site in ("north", "south"):
            cluster.tokens[site] = cluster.client.add_site(site).token
            (folder / site).mkdir()
            (folder / site / "x.csv").write_text("x,other\n1,2\n3,4\n")
            cluster.add_worker(
                site,
                folder / site,
                wait=False,
                token=cluster.tokens[site],
                audit_log=folder / f"{site}.audit",
            )
        cluster.wait_for_workers()
        yield cluster
