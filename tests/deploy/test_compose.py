"""docker-compose.yml on a real engine. The tests share one bring-up for each Compose there is."""

import json
import re
import shutil
import subprocess

import httpx
import numpy as np
import pytest
import yaml

from tests.support.cluster import eventually
from tests.support.command import RIDGE, ROOT, assert_is_the_pooled_fit
from tests.support.compose import Stack, compose_programs, output_of

pytestmark = [pytest.mark.slow, pytest.mark.smoke, pytest.mark.timeout(900)]

# As Docker passes the user's proxy in. Nothing listens on the container's own port 9.
DEAD_PROXY = ["-e", "HTTP_PROXY=http://127.0.0.1:9", "-e", "http_proxy=http://127.0.0.1:9"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    shutil.copy(RIDGE / "points.csv", folder)
    # Nearly collinear columns: descent never settles, so a lost or repeated step shows.
    a, noise, y = np.random.default_rng(1).normal(size=(3, 200))
    table = np.column_stack([a, a + 1e-3 * noise, y])
    np.savetxt(folder / "slow.csv", table, delimiter=",", header="a,b,y", comments="")
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def stack(data):
    with Stack(compose_programs()[0], data) as stack:
        yield stack


@pytest.fixture(scope="module")
def ridge_stack(stack, tmp_path_factory):
    """The same stack, where `local` is two workers of the example's image."""
    folder = tmp_path_factory.mktemp("ridge")
    image = f"{stack.name}-ridge"
    recipe = (RIDGE / "Dockerfile").read_text().splitlines()
    assert len(recipe) == 3
    assert recipe[0] == "FROM plait"
    (folder / "Dockerfile").write_text("\n".join([f"FROM {stack.name}", *recipe[1:]]))
    output_of(["docker", "build", "-f", folder / "Dockerfile", "-t", image, RIDGE])
    stack.images.insert(0, image)

    override = {"services": {"local": {"image": image, "environment": {"PLAIT_SLOTS": "1"}}}}
    (folder / "override.yml").write_text(yaml.safe_dump(override))
    stack.environment["COMPOSE_FILE"] += f":{folder / 'override.yml'}"
    stack.compose("up", "-d", "--no-deps", "--scale", "local=2", "local")

    def with_ridge():
        workers = stack.client.workers()
        return [each for each in workers if each.state == "online" and "ridge" in each.algorithms]

    eventually(lambda: len(with_ridge()) == 2, "two workers with ridge", timeout=120)
    return stack


def fit_as_the_readme_says(stack):
    blocks = re.findall(r"```\w*\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    [script] = [block for block in blocks if "curl" in block]
    script = script.replace(":8470", f":{stack.port}")
    script = script.replace("docker compose", " ".join(stack.program))
    printed = output_of(["bash", "-euo", "pipefail", "-c", script], cwd=ROOT, env=stack.environment)
    return json.loads(printed)


def test_the_readmes_curl_call_fits_the_pooled_model(stack):
    assert_is_the_pooled_fit(fit_as_the_readme_says(stack))
    assert next(iter(stack.client.jobs())).sums == "secure"


def test_the_command_line_works_inside_the_coordinators_container(stack):
    listing = stack.compose("exec", "-T", "coordinator", "plait", "workers", "--json")
    policies = {worker["site"]: worker["policy"] for worker in json.loads(listing)}
    assert policies == dict.fromkeys(["biscoe", "dream", "torgersen"], "guarded") | {
        "local": "open"
    }


def test_nothing_is_open_without_a_secret_and_no_secret_is_on_show(stack):
    assert httpx.get(f"http://127.0.0.1:{stack.port}/v1/jobs").status_code == 401
    assert "NOAUTH" in stack.compose("exec", "-T", "redis", "redis-cli", "ping")
    password = stack.compose("exec", "-T", "redis", "cat", "/run/redis/password").strip()
    on_show = json.dumps(stack.containers()) + stack.compose("logs") + stack.compose("config")
    for secret in (stack.token, password):
        assert len(secret) >= 32
        assert secret not in on_show


def test_a_worker_holds_only_its_sites_token_and_keeps_an_audit_log(stack):
    inside = ["exec", "-T", "dream"]
    token = stack.compose(*inside, "sh", "-c", "cat $(find /run -type f -name token)")
    assert stack.token not in token
    bearer = {"Authorization": f"Bearer {token}"}
    assert httpx.get(f"http://127.0.0.1:{stack.port}/v1/tokens", headers=bearer).status_code == 403

    job = fit_as_the_readme_says(stack)
    assert job["formula"] in stack.compose(*inside, "cat", "/state/plait/dream.audit.jsonl")


def test_the_reducer_serves_with_a_redis_user_of_its_own(stack):
    clients = "redis-cli -a $(cat /run/redis/password) client list type pubsub"
    ask = ["exec", "-T", "redis", "sh", "-c", clients]
    eventually(lambda: "user=plait-reducer" in stack.compose(*ask), "the reducer")
    [container] = stack.containers("reducer")
    assert [mount["Destination"] for mount in container["Mounts"]] == ["/run/reducer"]


def test_a_second_start_keeps_the_secrets(stack):
    before = stack.client.tokens()
    for service in ("secrets", "enrol"):
        stack.compose("run", "--rm", "--no-deps", "-T", *DEAD_PROXY, service)
    assert stack.compose("exec", "-T", "coordinator", "plait", "token").strip() == stack.token
    assert stack.client.tokens() == before


def test_services_are_confined_and_only_the_coordinator_is_published_on_loopback(stack):
    running = [each for each in stack.containers() if each["State"]["Running"]]
    assert len(running) >= 6
    published = []
    for container in running:
        assert output_of(["docker", "exec", container["Id"], "id", "-u"]).strip() != "0"
        assert container["HostConfig"]["ReadonlyRootfs"]
        for bindings in container["NetworkSettings"]["Ports"].values():
            published += bindings or []
    assert published == [{"HostIp": "127.0.0.1", "HostPort": str(stack.port)}]


def test_the_coordinators_health_check_passes(stack):
    [coordinator] = stack.containers("coordinator")
    _, *probe = coordinator["Config"]["Healthcheck"]["Test"]
    assert (
        subprocess.run(["docker", "exec", *DEAD_PROXY, coordinator["Id"], *probe]).returncode == 0
    )


def test_a_worker_reaches_the_coordinator_past_the_users_proxy(stack):
    findings = json.loads(
        stack.compose("exec", "-T", *DEAD_PROXY, "dream", "plait", "doctor", "--json")
    )
    assert {each["check"]: each["verdict"] for each in findings}["token"] == "ok"


def test_a_read_only_container_uses_the_loops_that_the_build_compiled(stack):
    program = (
        "from plait.algorithms.graph_embedding.kernel import descend, warm_up; warm_up(); "
        "print(len(descend.stats.cache_hits), len(descend.stats.cache_misses))"
    )
    assert stack.compose("exec", "-T", "local", "python", "-c", program).split() == ["1", "0"]


def test_the_three_line_dockerfile_adds_an_algorithm_that_is_listed_and_runs(ridge_stack):
    [listed] = [each for each in ridge_stack.client.algorithms() if each.name == "ridge"]
    assert listed.sites == ["local"]
    assert "penalty" in listed.params["properties"]

    result = ridge_stack.client.submit(yaml.safe_load((RIDGE / "job.yaml").read_text())).result(60)

    table = np.loadtxt(RIDGE / "points.csv", delimiter=",", skiprows=1)
    x, y = table[:, :2], table[:, 2]
    np.testing.assert_allclose(result["w"], np.linalg.solve(x.T @ x + 5 * np.eye(2), x.T @ y))


def test_a_container_cut_off_its_network_and_reconnected_gives_the_same_bytes(ridge_stack):
    steps = 6000
    job = {
        "algorithm": "ridge",
        "dataset": {"parts": [{"site": "local", "path": "slow.csv", "shares": 2}]},
        "params": {"label": "y", "features": ["a", "b"], "penalty": 0, "max_iter": steps},
    }
    undisturbed = ridge_stack.client.submit(job).result_bytes(400)
    assert not json.loads(undisturbed)["converged"]
    victim = ridge_stack.containers("local")[0]
    [network] = victim["NetworkSettings"]["Networks"]

    handle = ridge_stack.client.submit(job | {"checkpoint_seconds": 0.2})
    next(seen for seen in handle.follow() if seen.checkpoint_step or seen.ended)
    output_of(["docker", "network", "disconnect", network, victim["Id"]])
    try:
        # Each worker has one slot, so the job cannot go on until this one is back.
        cut_off = next(seen for seen in handle.follow() if seen.state != "running")
        assert cut_off.state == "recovering"
        assert 0 < cut_off.checkpoint_step < steps
    finally:
        output_of(["docker", "network", "connect", network, victim["Id"]])

    assert handle.result_bytes(400) == undisturbed
    assert handle.status().attempt >= 2
    [after] = json.loads(output_of(["docker", "inspect", victim["Id"]]))
    assert after["State"]["StartedAt"] == victim["State"]["StartedAt"]


@pytest.mark.exhaustive
def test_every_compose_here_brings_the_file_up_with_secrets_of_its_own(stack, data):
    for program in compose_programs()[1:] or [stack.program]:
        with Stack(program, data) as other:
            assert_is_the_pooled_fit(fit_as_the_readme_says(other))
            assert other.token != stack.token
