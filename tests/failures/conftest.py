"""One cluster that each test may break, and that is mended before the next."""

import signal
import time

import pytest

from plait.transport.server import LocalRedis
from tests.support.cluster import Cluster, eventually
from tests.support.gates import Gate
from tests.support.gateway import Gateway

LEASE = 3.0
SITES = ("north", "north", "south")


class Scene:
    """Ranks 0 and 1 are at site north, where either of two workers can hold both; 2 is at south.

    Workers reach the coordinator through the gateway `front`, and Redis through `wire`.
    """

    def __init__(self, cluster, redis, front, wire):
        self.cluster, self.redis, self.front, self.wire = cluster, redis, front, wire
        self.client, self.lease = cluster.client, cluster.lease
        self.folder, self.jobs = None, []
        self._undisturbed = {}

    def mend(self):
        self.front.mend()
        self.wire.mend()
        if not self.cluster.coordinator.alive:
            self.cluster.start_coordinator()
        for site in SITES[:1] + SITES[2:]:
            (self.cluster.folder / f"{site}.csv").write_text(f"x\n1\n{len(site)}\n")
        self.add_missing_workers()
        self.cluster.wait_for_workers()
        eventually(lambda: self._online() == {w.id for w in self.workers()}, "the workers")
        eventually(self.client.ready, "Redis")

    def workers(self, site=None):
        return [w for w in self.cluster.workers if w.alive and site in (None, w.site)]

    def add_missing_workers(self):
        for site in set(SITES):
            for _ in range(SITES.count(site) - len(self.workers(site))):
                self.cluster.add_worker(
                    site, wait=False, url=self.front.url, redis_url=self.wire.url
                )

    def gate(self, rank, moment, step=0):
        return Gate(self.folder, rank, moment, step)

    def submit(self, *gates, algorithm="descent", params=None, **settings):
        if algorithm == "descent":
            params = {"column": "x", "gates": [gate.spec for gate in gates]} | (params or {})
        dataset = {"parts": [{"site": site, "path": f"{site}.csv"} for site in SITES]}
        job = {"algorithm": algorithm, "dataset": dataset, "params": params}
        self.jobs.append(self.client.submit(job | {"checkpoint_seconds": 0} | settings))
        return self.jobs[-1]

    def undisturbed(self, steps=12, width=8):
        """The result and artifacts of a run that meets no fault, and takes no checkpoint."""
        if (steps, width) not in self._undisturbed:
            job = self.submit(params={"steps": steps, "width": width}, checkpoint_seconds=1e6)
            self._undisturbed[steps, width] = (job.result_bytes(60), job.artifacts())
        return self._undisturbed[steps, width]

    def assert_same_bytes(self, job, after=None):
        """The job ends as an undisturbed one does, and its events show the setback `after`."""
        outputs = (job.result_bytes(90), job.artifacts())
        params = job.status().spec["params"]
        assert outputs == self.undisturbed(params.get("steps", 12), params.get("width", 8))
        kinds = [event.kind for event in job.events()]
        assert after in kinds if after else kinds == ["queued", "running", "succeeded"]

    def outlast(self, seconds):
        """Let a fault last for longer than `seconds`. Here time itself is what is being tested."""
        time.sleep(seconds + 0.5)

    def freeze(self, worker):
        worker.signal_all(signal.SIGSTOP)

    def thaw(self, worker):
        worker.signal_all(signal.SIGCONT)

    def _online(self):
        return {worker.id for worker in self.client.workers() if worker.state == "online"}


@pytest.fixture(scope="session")
def _shared_scene(tmp_path_factory):
    with (
        LocalRedis() as redis,
        Cluster(tmp_path_factory.mktemp("scene"), redis.url, lease=LEASE) as cluster,
        Gateway(cluster.url) as front,
        Gateway(redis.url) as wire,
    ):
        yield Scene(cluster, redis, front, wire)


@pytest.fixture
def scene(_shared_scene, tmp_path):
    """A test must leave no task running, and no key in Redis."""
    scene = _shared_scene
    scene.folder, scene.jobs = tmp_path, []
    scene.mend()
    yield scene
    scene.front.mend()
    if not scene.cluster.coordinator.alive:
        scene.cluster.start_coordinator()
    for job in scene.jobs:
        job.cancel()
    for worker in scene.workers():
        scene.thaw(worker)
    eventually(lambda: not any(worker.tasks() for worker in scene.workers()), "tasks to go")
    eventually(lambda: not any(map(scene.cluster.keys_of, scene.jobs)), "keys to go", timeout=20)
