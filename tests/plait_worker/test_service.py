import signal
import subprocess
import sys

import pytest

from plait.errors import InputError
from plait_worker.settings import WorkerSettings
from tests.support.cluster import Cluster, eventually, is_running


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"site": "a/b"}, "is no site name"),
        ({"data": "nowhere"}, "data folder nowhere does not exist"),
        ({"slots": 0}, "at least 1 slot"),
    ],
)
def test_bad_settings_are_refused_by_name(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        WorkerSettings(
            **{"url": "http://127.0.0.1", "token": "t", "site": "a", "data": tmp_path} | change
        )


def test_the_worker_itself_loads_no_numeric_library():
    code = "import sys, plait_worker.service; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "plait_worker.service" in loaded.split()
    assert not {"numpy", "polars", "scipy"} & set(loaded.split())


@pytest.mark.slow
def test_a_worker_waits_for_its_coordinator_and_leaves_nothing_when_it_goes(tmp_path, redis_url):
    with Cluster(tmp_path, redis_url, lease=60) as cluster:
        cluster.coordinator.signal(signal.SIGTERM)
        assert cluster.coordinator.process.wait(30) == 0
        worker = cluster.add_worker("early", wait=False)
        stranger = cluster.add_worker("late", wait=False, token="wrong")
        eventually(lambda: "trying until it answers" in worker.log.read_text())
        cluster.start_coordinator()
        cluster.client.wait_for_sites(["early"], timeout=60)
        assert stranger.process.wait(60) == 1
        assert "token is not valid" in stranger.log.read_text()

        fork_server = worker.fork_server()
        cluster.wait_for_workers()
        worker.signal_all(signal.SIGINT)
        assert worker.process.wait(30) == 0
        assert not is_running(fork_server)
        assert cluster.client.workers() == []
        queued = cluster.client.submit(
            {"algorithm": "inspect", "dataset": {"parts": [{"site": "early", "path": "x.csv"}]}}
        )
        assert queued.status().waiting_for[0].reason == "site 'early' has no worker online"
