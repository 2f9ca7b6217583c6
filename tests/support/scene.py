"""A cluster that is made to be broken and mended: its own Redis, a spare worker, and proxies."""

import signal
import time
from contextlib import contextmanager

from redis import Redis

from plait.transport.server import LocalRedis
from tests.support import routes
from tests.support.cluster import Cluster, eventually
from tests.support.gates import Gate
from tests.support.gateway import Gateway

SITES = ("north", "north", "south")
ONE_SITE = ("north",) * 3


class Scene:
    """Ranks 0 and 1 are at site north, where either of two workers can hold both; 2 is at south.

    Workers reach the coordinator through the gateway `front`, and Redis through `wire`. Their
    groups take the routes that `environment` allows. With `wants_reducer`, mending starts one.
    """

    def __init__(self, cluster, redis, front, wire, environment):
        self.cluster, self.redis, self.front, self.wire = cluster, redis, front, wire
        self.client, self.lease = cluster.client, cluster.lease
        self.folder, self.jobs = cluster.folder, []
        self._undisturbed = {}
        self.environment, self.reducer = environment, routes.Reducer(redis.url)
        self.wants_reducer = environment["PLAIT_REDUCERS"] == "always"
        self.sites = ONE_SITE if routes.OF_THE_RUN == "shared-memory" else SITES
        """Where `submit` puts the ranks."""
        self._slots = self.sites.count("north")
        self.policies = dict.fromkeys(SITES, "open")
        """Each site's policy. A site that is added here gets one worker."""

    def mend(self):
        self.front.mend()
        self.wire.mend()
        if not self.cluster.coordinator.alive:
            self.cluster.start_coordinator()
        for site in set(SITES):
            (self.cluster.folder / f"{site}.csv").write_text(f"x\n1\n{len(site)}\n")
        for worker in self.workers():
            self.thaw(worker)
        self.add_missing_workers()
        self.cluster.wait_for_workers()
        eventually(lambda: self._online() == {w.id for w in self.workers()}, "the workers")
        eventually(self.cluster.is_ready, "Redis")
        if self.wants_reducer:
            self.reducer.start()
            eventually(lambda: routes.count_reducers(self.redis.url), "the reducer")

    def workers(self, site=None):
        return [w for w in self.cluster.workers if w.alive and site in (None, w.site)]

    def add_missing_workers(self):
        settings = {"url": self.front.url, "redis_url": self.wire.url}
        settings |= {"environment": self.environment, "slots": self._slots}
        for site, policy in self.policies.items():
            for _ in range((SITES.count(site) or 1) - len(self.workers(site))):
                self.cluster.add_worker(site, wait=False, policy=policy, **settings)

    def gate(self, rank, moment, step=0):
        return Gate(self.folder, rank, moment, step)

    def submit(self, *gates, algorithm="descent", params=None, **settings):
        if algorithm == "descent":
            params = {"column": "x", "gates": [gate.spec for gate in gates]} | (params or {})
        places = zip(self.sites, SITES, strict=True)
        parts = [{"site": site, "path": f"{file}.csv"} for site, file in places]
        dataset = {"parts": parts}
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

    def assert_clean(self):
        """No task is left running, and Redis holds no key."""
        eventually(lambda: not any(worker.tasks() for worker in self.workers()), "tasks to go")
        with Redis.from_url(self.redis.url) as server:
            eventually(lambda: server.dbsize() == 0, "keys to go", timeout=20)

    def outlast(self, seconds):
        """Let a fault last for longer than `seconds`. Here time itself is what is being tested."""
        time.sleep(seconds + 0.5)

    def freeze(self, worker):
        worker.signal_all(signal.SIGSTOP)

    def thaw(self, worker):
        worker.signal_all(signal.SIGCONT)

    def _online(self):
        return {worker.id for worker in self.client.workers() if worker.state == "online"}


@contextmanager
def open_scene(folder, lease, environment=routes.ENVIRONMENTS[routes.OF_THE_RUN]):
    with (
        LocalRedis() as redis,
        Cluster(
            folder, redis.url, lease=lease, reducer_password=routes.REDUCER_PASSWORD
        ) as cluster,
        Gateway(cluster.url) as front,
        Gateway(redis.url) as wire,
    ):
        scene = Scene(cluster, redis, front, wire, environment)
        try:
            scene.mend()
            yield scene
        finally:
            scene.reducer.kill()
