"""What every test gets: a real Redis, a place in the run, and a check that it leaves no thread."""

import gc
import os
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager, nullcontext

import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from plait.transport.admin import check_server
from plait.transport.server import LocalRedis, free_port
from plait.transport.shards import Shard
from tests.support import images, routes, servers
from tests.support.cluster import Cluster, TunnelUrl

settings.register_profile(
    "plait", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("plait")

# Without cached bytecode, every process that the tests start would compile its imports anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Ranks in tests are all on one host, so they would leave Redis out of most tests of it.
os.environ.update(routes.ENVIRONMENTS[routes.OF_THE_RUN])

# The session fixtures that start a cluster. Each pytest worker that uses one starts its own.
SHARED_CLUSTERS = {"_shared_cluster", "_shared_scene", "enrolled", "strict_study"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing makes millions of objects that last, so the garbage collector should skip them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        # The ranks and the pytest workers fill the cores, and idle BLAS threads would spin on them.
        threadpool_limits(1)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if getattr(config.option, "loadgroup", False):
        _group_for_workers(items)
    for item in items:
        # The timeout is there to end a hang, so a slow test gets a longer one.
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(600))


def _group_for_workers(items):
    """Give each file to one pytest worker, and the files that share a cluster to the same one.

    Groups that are likely to take long come first, so that the workers finish together.
    """
    shared = {
        item.path: name for item in items for name in SHARED_CLUSTERS & set(item.fixturenames)
    }
    groups = defaultdict(list)
    for item in items:
        name = shared.get(item.path) or item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(name))
        groups[name].append(item)

    def likely_length(name):
        has_own_timeout = any(item.get_closest_marker("timeout") for item in groups[name])
        return name in SHARED_CLUSTERS, has_own_timeout, len(groups[name])

    order = sorted(groups, key=likely_length, reverse=True)
    items[:] = [item for name in order for item in groups[name]]


@contextmanager
def _redis_in_a_container():
    # The reaper is an image of its own, which not every machine can pull.
    os.environ.setdefault("TESTCONTAINERS_RYUK_DISABLED", "true")
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy

    # A published port would send every command through Docker's proxy process.
    image, port = images.REDIS.resolve(), free_port()
    container = (
        DockerContainer(image, network_mode="host")
        .with_command(["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""])
        .waiting_for(LogMessageWaitStrategy("Ready to accept connections"))
    )
    with container:
        yield f"redis://127.0.0.1:{port}"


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
        case "tunnel":
            with LocalRedis() as server, Cluster(folder, server.url) as hub:
                yield TunnelUrl(hub)
        case _:
            raise ValueError(f"PLAIT_TEST_REDIS cannot be {kind!r}")


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    """In a container if Docker can run one, and otherwise local, unless PLAIT_TEST_REDIS is set."""
    kind = os.environ.get("PLAIT_TEST_REDIS") or (
        "container" if images.REDIS.is_available() else "local"
    )
    with _redis(kind, tmp_path_factory.mktemp("redis")) as url:
        direct = getattr(url, "redis_url", url)
        assert check_server(direct) == []
        with routes.reducer(direct) if routes.OF_THE_RUN == "reducer" else nullcontext():
            yield url


@pytest.fixture(params=["in lock step", "with a lag"])
def either_pace(request, monkeypatch):
    """Ranks move in lock step when Redis is on their machine, as in tests it always is."""
    monkeypatch.setattr(Shard, "is_near", lambda _: request.param == "in lock step")


@pytest.fixture
def over_redis(monkeypatch):
    """For a test of what the ranks write to each other in Redis, whatever the run's route."""
    routes.take("redis", monkeypatch)


@pytest.fixture(autouse=True)
def no_thread_of_a_group_is_left():
    before = set(threading.enumerate())
    yield
    left = [t.name for t in set(threading.enumerate()) - before if t.name.startswith("plait-")]
    assert left == []
