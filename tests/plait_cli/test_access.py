import json

import pytest

from plait.transport.server import LocalRedis, free_port
from tests.support import servers
from tests.support.cluster import Cluster, eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = {"task_users": "off", "public_url": "https://plait.example"}
    with (
        LocalRedis("maxmemory-policy allkeys-lru") as redis,
        Cluster(tmp_path_factory.mktemp("access"), redis.url, **settings) as cluster,
    ):
        eventually(cluster.is_ready, "Redis")
        yield cluster


@pytest.fixture
def run(plait, cluster):
    return lambda *words, token=cluster.token: plait(
        *words, PLAIT_URL=cluster.url, PLAIT_TOKEN=token
    )


def faults(done):
    findings = json.loads(done.out)
    assert all(each["mend"] for each in findings if each["verdict"] != "ok")
    return [f"{f['verdict']}: {f['detail']}. {f['mend']}" for f in findings if f["verdict"] != "ok"]


def test_a_site_is_added_listed_and_removed(run):
    variable, *words = run("sites", "add", "oslo").out.split()
    assert " ".join(words) == "plait worker --url https://plait.example --site oslo --data ."
    token = variable.removeprefix("PLAIT_TOKEN=")
    assert run("sites").out.splitlines()[1].split() == ["oslo", "0", "oslo"]
    assert "'site' may not" in run("sites", token=token).err
    assert run("sites", "remove", "oslo").status == 0
    assert "revoked" in run("sites", token=token).err


def test_a_token_is_added_listed_and_revoked(run):
    token = run("tokens", "add", "board", "--role", "reader").out.strip()
    assert run("jobs", token=token).status == 0
    assert [each["role"] for each in json.loads(run("tokens", "--json").out)] == ["reader"]
    assert "needs it" in run("tokens", "add", "x", "--role", "site").err
    assert run("tokens", "revoke", "board").status == 0
    assert run("jobs", token=token).status == 1


def test_the_doctor_says_what_eviction_and_a_shared_password_cost(run):
    done = run("doctor", "--json")
    eviction, users = faults(done)
    assert done.status == 0
    assert "set maxmemory-policy to noeviction" in eviction
    assert "every site holds the one Redis password" in users
    assert "Mend: let the coordinator's Redis user run ACL" in run("doctor").out


def test_the_doctor_names_each_fault_and_its_remedy(run, cluster, tmp_path):
    def failure(*flags, **options):
        done = run("doctor", "--json", *flags, **options)
        assert done.status == 1
        [found] = [fault for fault in faults(done) if fault.startswith("failed")]
        return found

    assert "check PLAIT_URL" in failure("--url", f"http://127.0.0.1:{free_port()}")
    assert "plait tokens add" in failure(token="wrong")
    analyst = cluster.client.add_token("ada", "analyst").token
    assert "plait sites add oslo" in failure("--site", "oslo", token=analyst)
    cluster.client.revoke_token("ada")
    assert "--public-redis-url" in failure("--redis-url", f"redis://127.0.0.1:{free_port()}")
    with servers.tls_redis(servers.Certificates.make(tmp_path)) as url:
        assert "certificate in PLAIT_CA" in failure("--redis-url", url)
    assert "is not a folder" in failure("--data", tmp_path / "none")
    assert "use `guarded`" in failure("--policy", "lax")
    (tmp_path / "dangling.csv").symlink_to(tmp_path / "none")
    assert "dangling.csv cannot be read" in failure("--data", tmp_path)


def test_the_doctor_warns_of_a_redis_that_asks_for_no_login(run):
    with LocalRedis('requirepass ""') as server:
        done = run("doctor", "--json", "--redis-url", server.url)
    assert any("asks for no login" in fault for fault in faults(done))
