"""Sites whose network reaches only a proxy, and a hub that shows only nginx. It needs root.

    sites --- tinyproxy or Squid --- nginx:443/plait --- coordinator --- Redis Cluster

The sites, the proxies and the hub are each in a network namespace. The sites' has no route to the
hub, and the coordinator and Redis listen only on the hub's loopback.
"""

import json
import socket
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from benchmarks import links
from tests.chaos.jobs import JOBS, write_data
from tests.support import frontends, servers
from tests.support.cluster import Cluster, eventually
from tests.support.command import PLAIT, environment

pytestmark = pytest.mark.slow

SITES = {"north": "open", "south": "open", "west": "guarded"}
NAMES = ["secure glm", "graph_embedding", "mlp on a tail"]
TINYPROXY, SQUID, SQUID_WITHOUT_WEBSOCKETS = 8888, 3128, 3129
NAMED_URL = f"https://{frontends.HUB_NAME}/plait"


def only_proxy(url):
    unset = dict.fromkeys(["no_proxy", "NO_PROXY", "all_proxy", "ALL_PROXY"], "")
    return unset | {"https_proxy": url, "HTTPS_PROXY": url}


def outputs(job):
    return job.result_bytes(120), job.artifacts()


class Study(SimpleNamespace):
    def start_site(self, site, **settings):
        """North's way leads through Squid, and the others' through tinyproxy."""
        proxy, ca, url = self.proxy_url(), self.tls.ca, self.url
        if site == "north":
            proxy, ca, url = self.proxy_url(SQUID, login=""), self.squid_ca, NAMED_URL
        settings |= {"url": url, "ca": ca, "token": self.tokens[site], "policy": SITES[site]}
        with self.hosts["sites"].entered():
            self.hub.add_worker(site, wait=False, environment=only_proxy(proxy), **settings)

    def proxy_url(
        self, port=TINYPROXY, login=f"{frontends.PROXY_USER}:{frontends.PROXY_PASSWORD}@"
    ):
        return f"http://{login}{self.hosts['proxies'].address}:{port}"

    def start_tinyproxy(self):
        with self.hosts["proxies"].entered():
            proxy = frontends.tinyproxy(self.hub.folder, (self.hosts["proxies"].address, TINYPROXY))
            self.tinyproxy = self.stack.enter_context(proxy)

    def wait_for_sites(self):
        def are_online():
            alive = {worker.id for worker in self.hub.workers if worker.alive}
            return alive <= {w.id for w in self.hub.client.workers() if w.state == "online"}

        eventually(are_online, "the sites")

    def doctor(self, proxy, ca, url=None):
        variables = environment(PLAIT_TOKEN=self.tokens["south"], **only_proxy(proxy))
        words = [*PLAIT, "doctor", "--json", "--url", url or self.url, "--ca", ca]
        done = subprocess.run(
            self.hosts["sites"].command(*words), env=variables, capture_output=True
        )
        assert b"Traceback" not in done.stderr
        return [each for each in json.loads(done.stdout) if each["verdict"] == "failed"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The tests themselves run in the hub's namespace."""
    write_data(folder := tmp_path_factory.mktemp("study"))
    with ExitStack() as stack:
        hosts = stack.enter_context(links.hosts(dict.fromkeys(["hub", "proxies", "sites"], 1000)))
        address = hosts["hub"].address
        hosts["sites"].run("ip", "route", "add", "prohibit", address)
        stack.enter_context(hosts["hub"].entered())
        nodes = stack.enter_context(servers.redis_cluster())
        hub = stack.enter_context(Cluster(folder, nodes[0].url, lease=6, task_users="required"))
        tls = servers.Certificates.make(folder, address, frontends.HUB_NAME)
        stack.enter_context(frontends.nginx(folder, (address, 443), hub.url, tls))
        study = Study(hub=hub, hosts=hosts, stack=stack, tls=tls, url=f"https://{address}/plait")
        study.tokens = {site: hub.client.add_site(site).token for site in SITES}
        study.start_tinyproxy()
        with hosts["proxies"].entered():
            squid = frontends.inspecting_squid((hosts["proxies"].address, SQUID), address, tls.ca)
            study.squid_ca = stack.enter_context(squid)

        beside = [hub.add_worker(s, policy=p, route="direct", wait=False) for s, p in SITES.items()]
        hub.wait_for_workers()
        study.direct = {name: outputs(hub.client.submit(JOBS[name])) for name in NAMES}
        for worker in beside:
            worker.process.terminate()
        for site in SITES:
            study.start_site(site)
        eventually(lambda: not any(worker.alive for worker in beside), "the direct workers to go")
        study.wait_for_sites()
        yield study


def test_the_sites_reach_nothing_but_the_proxies_and_find_the_tunnel(study):
    with study.hosts["sites"].entered(), pytest.raises(PermissionError):
        socket.create_connection((study.hosts["hub"].address, 443))
    assert [worker.route for worker in study.hub.client.workers()] == ["tunnel"] * 3


@pytest.mark.parametrize("name", NAMES)
def test_a_job_gives_the_bytes_that_it_gives_directly(study, name):
    job = study.hub.client.submit(JOBS[name])
    assert outputs(job) == study.direct[name]
    assert job.status().attempt == 1


def kill_a_worker(study, worker):
    worker.kill()
    study.start_site(worker.site)


def kill_the_proxy(study, _):
    study.tinyproxy.kill()
    study.tinyproxy.wait()
    study.start_tinyproxy()


def kill_the_coordinator_and_its_gateway(study, _):
    study.hub.coordinator.kill()
    study.hub.start_coordinator()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "kill", [kill_a_worker, kill_the_proxy, kill_the_coordinator_and_its_gateway]
)
def test_a_kill_costs_at_most_an_attempt_and_changes_no_byte(study, name, kill):
    hub = study.hub
    study.wait_for_sites()
    [worker] = [each for each in hub.workers if each.alive and each.site == "south"]
    eventually(lambda: not worker.tasks(), "the last job's task to go")
    job = hub.client.submit(JOBS[name] | {"checkpoint_seconds": 0.5})
    eventually(lambda: any(b"/collective:" in key for key in hub.keys_of(job)), "the first sum")
    # Holding one task still makes sure that the kill comes before the job's end.
    [task] = worker.tasks()
    task.suspend()
    assert job.status().state == "running"
    kill(study, worker)
    if worker.alive:
        task.resume()
    assert outputs(job) == study.direct[name]
    assert job.status().attempt <= 2


def test_the_doctor_names_the_hop_that_fails_and_what_to_ask_for(study):
    def failure(*arguments):
        [found] = study.doctor(*arguments)
        assert "wrong" not in str(found)
        return f"{found['check']}: {found['detail']}; {found['mend']}"

    ca, proxy, squid = study.tls.ca, study.proxy_url(), study.proxy_url(SQUID, "")
    assert study.doctor(proxy, ca) == study.doctor(squid, study.squid_ca, NAMED_URL) == []
    assert "allow outbound TCP to 198.18.0.1 port 443" in failure("", ca)
    assert failure(study.proxy_url(9), ca).startswith("proxy: cannot reach the proxy")
    assert "user name and password" in failure(study.proxy_url(login="plait:wrong@"), ca)
    assert "CONNECT to 198.18.0.1 port 8470" in failure(proxy, ca, "https://198.18.0.1:8470")
    assert "if a proxy inspects TLS" in failure(squid, ca, NAMED_URL)

    address = study.hosts["proxies"].address, SQUID_WITHOUT_WEBSOCKETS
    with ExitStack() as stack:
        with study.hosts["proxies"].entered():
            its_ca = stack.enter_context(
                frontends.inspecting_squid(address, "198.18.0.1", ca, False)
            )
        findings = study.doctor(study.proxy_url(SQUID_WITHOUT_WEBSOCKETS, ""), its_ca, NAMED_URL)
    assert [each["check"] for each in findings] == ["redis", "websocket"]
    assert "allow WebSockets to hub.test" in findings[1]["mend"]
