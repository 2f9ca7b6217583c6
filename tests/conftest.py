"""Fixtures for every test: a real Redis, and a check that nothing is left running."""

import os
import threading
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, settings

from plait.transport.admin import check_server
from plait.transport.server import LocalRedis
from plait.transport.shards import Shard
from tests.support import images, servers

settings.register_profile(
    "plait", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("plait")


def pytest_collection_modifyitems(items):
    """The timeout is there to end a hang, so a slow test gets a longer one."""
    for item in items:
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(600))


@contextmanager
def _redis_in_a_container():
    # The reaper is an image of its own, which not every machine can pull.
    os.environ.setdefault("TESTCONTAINERS_RYUK_DISABLED", "true")
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy

    container = (
        DockerContainer(images.REDIS.resolve())
        .with_command(["redis-server", "--protected-mode", "no", "--save", ""])
        .waiting_for(LogMessageWaitStrategy("Ready to accept connections"))
    )
    container.ports[6379] = ("127.0.0.1", None)
    with container:
        yield f"redis://127.0.0.1:{container.get_exposed_port(6379)}"


@contextmanager
def _redis(kind, folder):
    match kind:
        case "container":
            with _redis_in_a_container() as url:
                yield url
        case "local" | "valkey":
            with LocalRedis() if kind == "local" else servers.valkey() as server:
                yield server.url
        case "cluster":
            with servers.redis_cluster() as nodes:
                yield nodes[0].url
        case "tls":
            certificates = servers.Certificates.make(folder)
            with servers.tls_redis(certificates) as url:
                yield f"{url}?ssl_ca_certs={certificates.ca}"
        case _:
            raise ValueError(f"PLAIT_TEST_REDIS cannot be {kind!r}")


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    """In a container where an engine answers, and else local, unless PLAIT_TEST_REDIS chooses."""
    kind = os.environ.get("PLAIT_TEST_REDIS") or (
        "container" if images.engine_answers() else "local"
    )
    with _redis(kind, tmp_path_factory.mktemp("redis")) as url:
        assert check_server(url) == []
        yield url


@pytest.fixture(params=["in lock step", "with a lag"])
def either_pace(request, monkeypatch):
    """Ranks move in lock step when Redis is on their machine, as in tests it always is."""
    monkeypatch.setattr(Shard, "is_near", lambda _: request.param == "in lock step")


@pytest.fixture(autouse=True)
def no_thread_of_a_group_is_left():
    before = set(threading.enumerate())
    yield
    left = [t.name for t in set(threading.enumerate()) - before if t.name.startswith("plait-")]
    assert left == []
