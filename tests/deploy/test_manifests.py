"""The Kubernetes manifests, as a real API server judges them."""

import pytest

from plait_worker.settings import WorkerSettings
from tests.support.kubernetes import OVERLAYS, ApiServer, of_kind, render, workloads

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("apiserver")) as server:
        yield server.start()


def pod_spec(objects, name):
    return workloads(objects)[name]["spec"]["template"]["spec"]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_applies_strictly_and_without_a_warning(server, overlay):
    objects = render(overlay)
    done = server.apply(objects)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("serverside-applied") == len(objects)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"readynessProbe": {}}, "readynessProbe"), ({"securityContext": {}}, "PodSecurity")],
)
def test_the_server_does_refuse_a_typo_and_a_breach_of_the_profile(server, change, complaint):
    objects = render("base")
    pod_spec(objects, "worker")["containers"][0].update(change)
    done = server.apply(objects)
    assert done.returncode != 0
    assert complaint in done.stderr


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_pods_have_probes_resources_and_time_to_hand_over_and_no_secret_is_shipped(overlay):
    objects = render(overlay)
    assert of_kind(objects, "Secret") == []
    assert pod_spec(objects, "worker")["terminationGracePeriodSeconds"] > WorkerSettings.grace
    for name in workloads(objects):
        [container] = pod_spec(objects, name)["containers"]
        assert container["readinessProbe"]
        assert container["resources"]["requests"].keys() >= {"cpu", "memory"}
        assert container["resources"]["limits"]["memory"]


def allowed_flows(objects):
    """(from, to, port) for what the network policies let pass between the namespace's pods."""
    labels = {n: w["spec"]["template"]["metadata"]["labels"] for n, w in workloads(objects).items()}

    def selects(selector, pod):
        return (
            selector is not None and selector.get("matchLabels", {}).items() <= labels[pod].items()
        )

    def open_ports(pod, direction, side, peer):
        policies = [each["spec"] for each in of_kind(objects, "NetworkPolicy")]
        own = [each for each in policies if selects(each["podSelector"], pod)]
        assert any(direction.title() in each["policyTypes"] for each in own)
        return {
            port["port"]
            for policy in own
            for rule in policy.get(direction, [])
            if side not in rule
            or any(selects(each.get("podSelector"), peer) for each in rule[side])
            for port in rule["ports"]
        }

    return {
        (a, b, port)
        for a in labels
        for b in labels
        for port in open_ports(a, "egress", "to", b) & open_ports(b, "ingress", "from", a)
    }


def test_the_network_policies_allow_what_plait_needs_and_no_more():
    base = {
        ("worker", "coordinator", 8470),
        ("worker", "redis", 6379),
        ("coordinator", "redis", 6379),
        ("reducer", "redis", 6379),
    }
    assert allowed_flows(render("base")) == base
    extra = {("coordinator", "postgres", 5432), ("redis", "redis", 16379)}
    assert allowed_flows(render("overlays/scale")) == base | extra
    assert allowed_flows(render("overlays/remote-site")) == set()


def test_a_remote_site_runs_only_a_worker():
    objects = render("overlays/remote-site")
    assert list(workloads(objects)) == ["worker"]
    assert of_kind(objects, "Service") == []


def test_a_remote_site_may_dial_one_port_and_a_hub_publishes_only_its_ingress():
    def ports_of_worker(overlay):
        policies = {p["metadata"]["name"]: p for p in of_kind(render(overlay), "NetworkPolicy")}
        return [
            each["port"] for rule in policies["worker"]["spec"]["egress"] for each in rule["ports"]
        ]

    assert ports_of_worker("overlays/remote-site") == [443]
    assert ports_of_worker("overlays/remote-site-direct") == [8470, 6379]
    hub = render("overlays/public-hub")
    assert allowed_flows(hub) == allowed_flows(render("base"))
    assert [each for each in of_kind(hub, "Service") if "type" in each["spec"]] == []
    [ingress] = of_kind(hub, "Ingress")
    [rule], [tls] = ingress["spec"]["rules"], ingress["spec"]["tls"]
    assert tls["hosts"] == [rule["host"]]
    assert {path["backend"]["service"]["name"] for path in rule["http"]["paths"]} == {"coordinator"}


def test_a_coordinator_starts_while_its_disk_is_full_or_redis_is_away():
    [container] = pod_spec(render("base"), "coordinator")["containers"]
    probes = [probe for name, probe in container.items() if name.endswith("Probe")]
    assert [probe["httpGet"]["path"] for probe in probes] == ["/healthz"] * 3
