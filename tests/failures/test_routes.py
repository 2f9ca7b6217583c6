"""Jobs that lose their reducer, and jobs whose tasks share memory."""

from pathlib import Path

import pytest
from redis import Redis

from tests.support.routes import EVERY_ROUTE
from tests.support.scene import ONE_SITE, SITES, open_scene

pytestmark = pytest.mark.slow

WIDE = {"width": 200_000}


@pytest.fixture(scope="module")
def _scene(tmp_path_factory):
    with open_scene(tmp_path_factory.mktemp("routes"), 10.0, EVERY_ROUTE) as scene:
        yield scene


@pytest.fixture
def scene(_scene, tmp_path):
    _scene.folder, _scene.sites = tmp_path, SITES
    yield _scene
    _scene.mend()
    _scene.assert_clean()


def test_a_job_goes_on_without_its_reducer_in_the_same_attempt(scene):
    gate = scene.gate(1, "reducing", 5)
    job = scene.submit(gate, params=WIDE)
    gate.reached()
    with Redis.from_url(scene.redis.url) as server:
        assert server.pubsub_channels(f"plait-reducer:serving:*{job.id}*")
    scene.reducer.kill()
    gate.open()
    scene.assert_same_bytes(job)


def test_one_sites_tasks_share_memory_recover_and_give_the_bytes_of_two_sites(scene):
    scene.undisturbed(**WIDE)
    scene.sites = ONE_SITE
    gate = scene.gate(1, "reducing", 5)
    job = scene.submit(gate, params=WIDE)
    task = gate.reached()
    segments = [Path(part.path) for part in task.memory_maps() if part.path.startswith("/dev/shm/")]
    task.kill()
    scene.assert_same_bytes(job, after="crashed")
    assert {path.exists() for path in segments} == {False}
