"""The gateway inside a coordinator that serves TLS, before a Redis that has no password."""

import json
import os
import signal
import ssl
import subprocess
import threading
from contextlib import closing, contextmanager

import httpx
import numpy as np
import psutil
import pytest
import redis

import plait
from plait.errors import InputError, TransportError
from plait.transport.server import LocalRedis, free_port
from plait.transport.shards import open_shards
from plait.transport.tunnel.dialer import Dialer
from plait.transport.tunnel.relay import Relay
from tests.support import frontends, servers
from tests.support.cluster import Cluster, TunnelUrl, eventually
from tests.support.command import PLAIT, environment
from tests.support.gates import Gate
from tests.support.proxy import CuttingProxy
from tests.support.ranks import keys_of, new_name, run_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with LocalRedis('requirepass ""') as server:
        yield server


@pytest.fixture(scope="module")
def hub(tmp_path_factory, server):
    """It tells sites an address for Redis at which nothing listens."""
    folder = tmp_path_factory.mktemp("hub")
    tls = servers.Certificates.make(folder)
    settings = {"tls_cert": tls.cert, "tls_key": tls.key, "ca": tls.ca, "lease": 20}
    settings["public_redis_url"] = f"redis://127.0.0.1:{free_port()}"
    with Cluster(folder, f"redis://127.0.0.1:{server.port}", **settings) as hub:
        hub.tokens = {
            role: hub.client.add_token(role, role, "north" if role == "site" else None).token
            for role in ("analyst", "reader", "site")
        }
        eventually(hub.is_ready, "Redis")
        yield hub


@pytest.fixture
def direct(hub):
    with redis.Redis.from_url(hub.redis_url, protocol=2) as client:
        yield client


@contextmanager
def as_task(hub, login):
    """A shard, reached with the site's token and the login in the Redis URL `login`."""
    with (
        closing(Relay(Dialer(hub.url, hub.tokens["site"], hub.ca))) as relay,
        open_shards(relay.url_for(login), 5) as [shard],
    ):
        yield shard


def send(shard, *words):
    return shard.call(lambda client: client.execute_command(*words), 0)


def error_of(call, *arguments):
    with pytest.raises(TransportError) as raised:
        call(*arguments)
    return str(raised.value).lower()


def sums(url, length=1_500_000):
    def body(group):
        return [group.all_reduce(np.arange(n) * (group.rank + 1.0)) for n in (3, length)]

    for totals in run_ranks(url, 3, body):
        for total in totals:
            np.testing.assert_array_equal(total, 6.0 * np.arange(len(total)))


@pytest.mark.smoke
def test_a_bare_group_needs_only_the_url_and_a_token(hub, direct, monkeypatch):
    monkeypatch.setenv("PLAIT_TOKEN", hub.tokens["analyst"])
    monkeypatch.setenv("PLAIT_CA", str(hub.ca))
    sums(f"plait+{hub.url}")
    assert direct.keys() == []


@pytest.mark.parametrize("role", ["reader", "site", "nobody"])
def test_other_tokens_get_no_bare_group(hub, role):
    with pytest.raises(TransportError, match=r"role 'analyst'|not valid") as raised:
        plait.join(TunnelUrl(hub, hub.tokens.get(role, "wrong")), "g", rank=0, size=1)
    assert raised.value.hop == "token"


def test_a_url_without_a_token_is_refused_at_once(hub, monkeypatch):
    monkeypatch.delenv("PLAIT_TOKEN", raising=False)
    with pytest.raises(InputError, match="needs a token"):
        plait.join(f"plait+{hub.url}", "g", rank=0, size=1)


def test_an_analyst_gets_no_tunnel_for_tasks(hub):
    with closing(Relay(Dialer(hub.url, hub.tokens["analyst"], hub.ca))) as relay:
        assert "role 'site'" in error_of(relay.connect)


def test_a_tokens_groups_can_neither_see_nor_touch_other_keys(hub, direct):
    analyst, name = TunnelUrl(hub, hub.tokens["analyst"]), new_name()
    with (
        plait.join(hub.redis_url, name, rank=0, size=1),
        plait.join(TunnelUrl(hub), name, rank=0, size=1),
        open_shards(analyst, 5) as [shard],
    ):
        others = direct.keys()
        assert len(others) == 2
        assert keys_of(analyst, name) == []
        refused = [("XRANGE", key, "-", "+") for key in others] + [("UNLINK", *others)]
        for words in [*refused, ("FLUSHALL",), ("KEYS", "*"), ("ACL", "LIST"), ("INFO",)]:
            with pytest.raises(TransportError, match=r"(?i)no permissions"):
                send(shard, *words)


@pytest.mark.parametrize("login", ["redis://", "redis://default:x@", "redis://plait-task.a:b@"])
def test_a_sites_token_alone_runs_no_command(hub, login):
    with as_task(hub, login) as shard, pytest.raises(TransportError, match="refused a command"):
        send(shard, "DBSIZE")


def test_a_task_has_the_rights_of_its_user_and_cannot_become_another(hub, direct):
    direct.execute_command("ACL SETUSER", "plait-task.t", "on", ">p", "+exists", "~own")
    with as_task(hub, "redis://plait-task.t:p@") as shard:
        assert send(shard, "EXISTS", "own") == 0
        assert "no permissions" in error_of(send, shard, "EXISTS", "other")
        for words in [("RESET",), ("AUTH", "default", "x")]:
            assert "cannot reach" in error_of(send, shard, *words)


def test_a_shard_that_does_not_exist_leads_nowhere(hub):
    with as_task(hub, "redis://") as shard:
        for wrong in (1, -1):
            shard._pool.connection_kwargs["request"] = json.dumps([wrong, "", ""]).encode()
            shard._pool.reset()
            assert "cannot reach" in error_of(send, shard, "PING")


def test_a_revoked_token_loses_its_tunnel(hub):
    token = hub.client.add_token("leaver", "analyst").token
    with open_shards(TunnelUrl(hub, token), 30) as [shard]:
        hub.client.revoke_token("leaver")
        with pytest.raises(TransportError, match="cannot reach"):
            send(shard, "XREAD", "BLOCK", 0, "STREAMS", f"plait:k:{{{shard.tag}}}", 0)
        assert "cannot reach" in error_of(send, shard, "PING")


@pytest.fixture(params=["embedded", "alone"])
def either_gateway(request, hub):
    """The URL of a gateway."""
    if request.param == "embedded":
        yield hub.url
        return
    with frontends.gateway(hub, port := free_port()):
        yield f"http://127.0.0.1:{port}"


def test_an_expired_token_loses_its_tunnel_and_is_told_why(hub, either_gateway):
    token = hub.client.add_token(new_name(), "analyst", expires_in_days=3 / 86_400).token
    url = TunnelUrl(hub, token, either_gateway)
    with open_shards(url, 30) as [shard]:
        blocking = ("XREAD", "BLOCK", 0, "STREAMS", f"plait:k:{{{shard.tag}}}", 0)
        assert "closed" in error_of(send, shard, *blocking)
    assert "expired on" in error_of(lambda: plait.join(url, "g", rank=0, size=1))


def test_opening_a_tunnel_counts_as_a_request_and_waits_for_the_limit(hub, either_gateway):
    token = hub.client.add_token(new_name(), "analyst", max_requests=1).token
    headers = {"Authorization": f"Bearer {token}", "Upgrade": "websocket", "Connection": "Upgrade"}
    trust = ssl.create_default_context(cafile=hub.ca)
    with httpx.Client(headers=headers, verify=trust, trust_env=False) as http:
        answers = (http.get(f"{either_gateway}/v1/tunnel") for _ in range(100))
        refused = next(answer for answer in answers if answer.status_code == 429)
    assert (refused.headers["Retry-After"], "--max-requests" in refused.text) == ("1", True)
    with open_shards(TunnelUrl(hub, token, either_gateway), 5) as [shard]:
        assert all(send(shard, "PING") for _ in range(100))


def test_a_cut_tunnel_reconnects_and_resends(hub):
    passed = 0

    def every_few_megabytes(data):
        nonlocal passed
        passed += len(data)
        return passed % 9_000_000 < len(data) and proxy.cuts < 4

    with CuttingProxy(hub.url, every_few_megabytes) as proxy:
        sums(TunnelUrl(hub, url=proxy.url))
        assert proxy.cuts >= 3


def test_redis_sees_a_site_go(hub, direct):
    def connections():
        return [each for each in direct.client_list() if each["user"].startswith("plait-groups")]

    with CuttingProxy(hub.url) as proxy, open_shards(TunnelUrl(hub, url=proxy.url), 5) as [shard]:
        send(shard, "PING")
        assert connections()
        proxy.cut_all()
        eventually(lambda: not connections(), "the gateway to close its connections", timeout=5)


def test_a_slow_reader_stalls_no_other_and_grows_no_memory(hub, direct):
    coordinator = psutil.Process(hub.coordinator.pid)
    with open_shards(TunnelUrl(hub), 30) as [shard]:
        direct.xadd(key := f"plait:big:{{{shard.tag}}}", {"f": os.urandom(4 << 20)})
        entry = send(shard, "XRANGE", key, "-", "+")
        before, slow = coordinator.memory_info().rss, shard.connect()
        slow.send_packed_command(slow.pack_commands([("XRANGE", key, "-", "+")] * 50))
        for _ in range(10):
            assert send(shard, "XRANGE", key, "-", "+") == entry
        assert max(int(each["omem"]) for each in direct.client_list()) > 150 << 20
        assert coordinator.memory_info().rss - before < 20 << 20
        assert all(slow.read_response()[0][1][1] == entry[0][1][b"f"] for _ in range(50))
        slow.disconnect()
        direct.delete(key)


def test_a_gateway_alone_serves_a_cluster_through_its_own_restart_and_the_coordinators(tmp_path):
    port, has_joined, is_back = free_port(), threading.Barrier(3), threading.Event()

    def body(group):
        group.barrier()
        has_joined.wait(60)
        is_back.wait(60)
        return group.all_reduce(np.ones(2_000_000)).sum()

    with servers.redis_cluster() as nodes, Cluster(tmp_path, nodes[0].url) as hub:
        url, totals = TunnelUrl(hub, url=f"http://127.0.0.1:{port}"), []
        ranks = threading.Thread(target=lambda: totals.extend(run_ranks(url, 2, body)))
        with frontends.gateway(hub, port):
            ranks.start()
            has_joined.wait(60)
            hub.coordinator.kill()
            hub.start_coordinator()
        with frontends.gateway(hub, port) as gateway:
            is_back.set()
            ranks.join()
            gateway.send_signal(signal.SIGTERM)
            assert gateway.wait(30) == 0
        assert totals == [4e6, 4e6]
        assert all(hub.on_shards(lambda c: [c.info("commandstats")["cmdstat_xadd"]["calls"] > 8]))


def test_the_gateway_reaches_a_cluster_over_tls(tmp_path):
    tls = servers.Certificates.make(tmp_path, "localhost")
    with servers.tls_cluster(tls, "localhost") as url, Cluster(tmp_path, url, ca=tls.ca) as hub:
        sums(TunnelUrl(hub), 300_000)


def doctor(hub, *flags, url=None):
    variables = environment(PLAIT_URL=url or hub.url, PLAIT_TOKEN=hub.tokens["site"])
    command = [*PLAIT, "doctor", "--json", "--ca", hub.ca, *flags]
    findings = json.loads(subprocess.run(command, env=variables, capture_output=True).stdout)
    return {each["check"]: each for each in findings}


def failed(findings):
    return [check for check, each in findings.items() if each["verdict"] == "failed"]


@pytest.mark.smoke
def test_a_worker_gets_no_task_until_it_has_a_route(hub, tmp_path):
    job = {"algorithm": "descent", "tasks": 1}
    cut_off = hub.add_worker("north", token=hub.tokens["site"], route="direct")
    assert [(each.state, each.route) for each in hub.client.workers()] == [("no_route", "none")]
    assert "has no route to Redis" in cut_off.log.read_text()
    waiting = hub.client.submit(job)
    assert "no route to Redis" in waiting.status().waiting_for[0].reason
    assert failed(doctor(hub, "--route", "direct")) == ["redis"]
    assert failed(findings := doctor(hub)) == []
    assert findings["tunnel"]["verdict"] == "ok"

    hub.add_worker("north", token=hub.tokens["site"])
    assert waiting.wait(60).attempt == 1
    assert {each.route for each in hub.client.workers()} == {"none", "tunnel"}

    gate = Gate(tmp_path, 0, "reducing", 5)
    held = hub.client.submit(job | {"tasks": 2, "params": {"gates": [gate.spec]}})
    gate.reached()
    hub.coordinator.kill()
    hub.start_coordinator()
    gate.open()
    assert held.result_bytes(60) == hub.client.submit(job | {"tasks": 2}).result_bytes(60)
    assert held.status().attempt <= 2


def test_a_reverse_proxy_that_drops_websockets_is_named_and_its_repair_is_noticed(hub, tmp_path):
    address = ("127.0.0.1", free_port())
    url = f"http://127.0.0.1:{address[1]}/plait"
    plain = "location /plait/ { proxy_pass http://127.0.0.1:8470/; client_max_body_size 0; }"

    def state():
        return next(each.state for each in hub.client.workers() if each.site == "south")

    with frontends.nginx(tmp_path, address, hub.url, location=plain):
        assert "Upgrade" in doctor(hub, url=url)["websocket"]["mend"]
        hub.add_worker("south", url=url)
        assert state() == "no_route"
    with frontends.nginx(tmp_path, address, hub.url):
        eventually(lambda: state() == "online", "the worker to find the tunnel")
    with frontends.nginx(tmp_path, address, hub.url, location=plain):
        eventually(lambda: state() == "no_route", "the worker to miss the tunnel")
