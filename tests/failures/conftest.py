"""One cluster that each test may break, and that is mended before the next."""

import pytest

from tests.support.scene import SITES, open_scene


@pytest.fixture(scope="session")
def _shared_scene(tmp_path_factory):
    with open_scene(tmp_path_factory.mktemp("scene"), lease=3.0) as scene:
        yield scene


@pytest.fixture
def scene(_shared_scene, tmp_path):
    scene = _shared_scene
    scene.folder, scene.jobs = tmp_path, []
    yield scene
    scene.mend()
    for job in scene.jobs:
        job.cancel()
    scene.assert_clean()


@pytest.fixture
def two_sites(scene, monkeypatch):
    """For a test that needs a second site, or the ranks' messages in Redis, on any route."""
    monkeypatch.setattr(scene, "sites", SITES)
