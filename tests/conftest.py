"""Fixtures for every test: a real Redis, and a check that nothing is left running."""

import os
import threading
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, settings

from plait.transport.admin import check_server
from plait.transport.server import LocalRedis
from tests.support import images

settings.register_profile(
    "plait", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("plait")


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


@pytest.fixture(scope="session")
def redis_url():
    """In a container where an engine answers; PLAIT_TEST_REDIS=local asks for a local server."""
    if os.environ.get("PLAIT_TEST_REDIS") != "local" and images.engine_answers():
        with _redis_in_a_container() as url:
            assert check_server(url) == []
            yield url
    else:
        with LocalRedis() as server:
            yield server.url


@pytest.fixture(autouse=True)
def no_thread_of_a_group_is_left():
    before = set(threading.enumerate())
    yield
    left = [t.name for t in set(threading.enumerate()) - before if t.name.startswith("plait-")]
    assert left == []
