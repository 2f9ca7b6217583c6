"""A coordinator on a small file system that another writer fills. Mounting it needs root."""

import subprocess
from contextlib import suppress

import pytest

from tests.support.bodies import registration
from tests.support.cluster import Cluster, eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def disk(tmp_path):
    (state := tmp_path / "state").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", state], check=True)
    yield state
    subprocess.run(["umount", "--lazy", state], check=True)


def fill(disk):
    with suppress(OSError), (disk / "other").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def test_deleting_makes_room_and_readiness_follows_the_disk(disk, tmp_path, redis_url):
    with Cluster(tmp_path, redis_url, lease=600, database_url=None) as cluster:
        http, spec = cluster.http, {"algorithm": "fit", "tasks": 2}
        http.put("/v1/workers/w", json=registration("north"))
        jobs = [cluster.client.submit(spec).cancel().id for _ in range(3)]
        http.put("/v1/files/large", content=bytes(8 << 20)).raise_for_status()
        eventually(cluster.is_ready)

        fill(disk)
        assert http.post("/v1/jobs", json=spec).status_code == 503
        assert not (disk / "artifacts/reserve").exists()
        for job in jobs:
            fill(disk)
            assert "disk is full" in http.get("/readyz").json()["detail"]
            assert http.delete(f"/v1/jobs/{job}").status_code == 204
        (disk / "artifacts/reserve-for-deleting").unlink()
        fill(disk)
        assert http.delete("/v1/files/large").status_code == 204
        assert cluster.is_ready()
        assert http.post("/v1/jobs", json=spec).status_code == 201

        (disk / "other").unlink()
        eventually(lambda: len(list(disk.glob("artifacts/reserve*"))) == 2, "the reserves")
