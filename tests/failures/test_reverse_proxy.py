"""A worker, the command and the client behind a path prefix, with nginx's limit of 1 MiB."""

import json
import subprocess
from types import SimpleNamespace

import pytest

from plait.api.client import Client
from plait.api.errors import JobError
from plait.transport.server import LocalRedis
from tests.support.cluster import Cluster, eventually
from tests.support.command import PLAIT, environment
from tests.support.gates import Gate
from tests.support.web import ReverseProxy, serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def behind(tmp_path_factory):
    with (
        LocalRedis() as redis,
        Cluster(tmp_path_factory.mktemp("proxy"), redis.url, lease=20) as cluster,
        serving(proxy := ReverseProxy(cluster.url)) as url,
        Client(f"{url}/plait/", cluster.token) as client,
    ):
        cluster.add_worker("a", url=f"{url}/plait")
        yield SimpleNamespace(proxy=proxy, client=client, token=cluster.token)


def test_a_job_outlasts_a_proxy_that_answers_404(behind, tmp_path):
    gate = Gate(tmp_path, 0, "result", 0)
    job = {"algorithm": "descent", "tasks": 2, "checkpoint_seconds": 0}
    undisturbed = behind.client.submit(job).result_bytes(60)
    handle = behind.client.submit(job | {"params": {"gates": [gate.spec]}})
    gate.reached()
    behind.proxy.is_away = True
    gate.open()
    eventually(lambda: sum(path.endswith("/result") for path in behind.proxy.refused) > 2)
    behind.proxy.is_away = False
    assert handle.result_bytes(60) == undisturbed
    assert handle.status().attempt == 1


def test_a_long_log_passes_the_limit(behind):
    params = {"how": "shout", "rank": 0, "text": "\1" * 8000}
    job = behind.client.submit({"algorithm": "misbehave", "tasks": 1, "params": params})
    job.result(60)
    assert [line.message for line in job.logs()] == [params["text"]] * 100


def test_a_job_over_the_limit_names_the_setting(behind):
    job = behind.client.submit({"algorithm": "files", "tasks": 1, "params": {"megabytes": 2}})
    with pytest.raises(JobError, match="client_max_body_size"):
        job.result(60)


def test_the_doctor_names_the_setting(behind):
    variables = environment(PLAIT_URL=behind.client.url, PLAIT_TOKEN=behind.token)
    done = subprocess.run([*PLAIT, "doctor", "--json"], env=variables, capture_output=True)
    [failed] = [each for each in json.loads(done.stdout) if each["verdict"] == "failed"]
    assert "client_max_body_size" in failed["mend"]
