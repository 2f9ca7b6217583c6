"""docker-compose.tls.yml on a real engine, with a remote site that is a process on this machine."""

import shutil
import ssl
import subprocess

import httpx
import pytest
import yaml

from plait.api.client import Client
from plait.transport.server import free_port
from tests.support import images
from tests.support.command import PENGUINS, PLAIT, ROOT, assert_is_the_pooled_fit, environment
from tests.support.compose import Stack, compose_programs, output_of
from tests.support.servers import Certificates

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_a_remote_site_joins_a_job_through_the_one_port(tmp_path):
    tls, port = Certificates.make(tmp_path), free_port()
    tls.key.chmod(0o600)
    shutil.chown(tls.key, 1000)
    url, programs = f"https://127.0.0.1:{port}", compose_programs()
    stack = Stack(programs[0], PENGUINS)
    stack.environment["COMPOSE_FILE"] += f":{ROOT / 'docker-compose.tls.yml'}"
    stack.environment |= {
        "PLAIT_PUBLIC_URL": url,
        "PLAIT_TLS_BIND": "127.0.0.1",
        "PLAIT_TLS_PORT": str(port),
        "PLAIT_CERTS": str(tmp_path),
        "PLAIT_NGINX_IMAGE": images.nginx(),
    }
    for program in programs:
        output_of([*program, "config", "-q"], cwd=ROOT, env=stack.environment)
    job = yaml.safe_load((PENGUINS / "job.yaml").read_text())
    job["dataset"]["parts"][0]["site"] = "zurich"

    with stack, Client(url, stack.token, ca=tls.ca) as client:
        site = client.add_site("zurich")
        variables = environment(PLAIT_TOKEN=site.token, PLAIT_CA=tls.ca, XDG_STATE_HOME=tmp_path)
        command = [*PLAIT, "worker", "--url", site.url, "--site", "zurich", "--data", PENGUINS]
        with subprocess.Popen(command, env=variables) as worker:
            try:
                assert_is_the_pooled_fit(client.submit(job).result(120))
                routes = {each.site: each.route for each in client.workers()}
            finally:
                worker.terminate()
        assert (routes["zurich"], routes["dream"]) == ("tunnel", "direct")

        trust = ssl.create_default_context(cafile=tls.ca)
        with httpx.Client(base_url=url, verify=trust, trust_env=False) as anyone:
            answers = [anyone.get(path).status_code for path in ("/", "/metrics", "/v1/tunnel")]
        assert answers == [200, 404, 401]
