"""One coordinator with 200 workers, while four of them run a job of 32 tasks.

Those four are real. The others are threads that make an idle worker's calls at its pace: a
heartbeat five times in a lease, and a long poll for assignments.
"""

import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from benchmarks.figures import Figure
from benchmarks.jobs import timed
from plait.api.work import PROTOCOL
from plait.transport.server import LocalRedis
from tests.support.cluster import Cluster, eventually

WORKERS, REAL, TASKS, LEASE = 200, 4, 32, 10.0
JOB = {"algorithm": "descent", "tasks": TASKS, "params": {"steps": 100}, "checkpoint_seconds": 1}


class _Crowd:
    """`waits` holds the seconds that each heartbeat took."""

    def __init__(self, cluster: Cluster) -> None:
        self.waits: list[float] = []
        self.stop = threading.Event()
        self._address = cluster.url.removeprefix("http://")
        token = cluster.client.add_site("crowd").token
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def _call(self, line: HTTPConnection, method: str, route: str, body: Any = None) -> Any:
        content = None if body is None else json.dumps(body).encode()
        line.request(method, f"/v1/workers/{route}", content, self._headers)
        answer = line.getresponse()
        assert answer.status == 200, answer.read()
        return json.load(answer)

    def register(self, number: int) -> None:
        about = {"protocol": PROTOCOL, "site": "crowd", "host": "", "slots": 1, "version": ""}
        with closing(HTTPConnection(self._address)) as line:
            self._call(line, "PUT", f"w{number}", about | {"policy": "open", "algorithms": []})

    def beat(self, number: int) -> None:
        self.stop.wait(LEASE / 5 * number / WORKERS)
        with closing(HTTPConnection(self._address)) as line:
            while not self.stop.wait(LEASE / 5):
                start = time.perf_counter()
                self._call(line, "POST", f"w{number}/heartbeat", {})
                self.waits.append(time.perf_counter() - start)

    def poll(self, number: int) -> None:
        tag = ""
        with closing(HTTPConnection(self._address)) as line:
            while not self.stop.is_set():
                tag = self._call(line, "GET", f"w{number}/assignments?wait={LEASE}&tag={tag}")[
                    "tag"
                ]


@contextmanager
def _crowded(cluster: Cluster) -> Iterator[_Crowd]:
    crowd, running = _Crowd(cluster), []
    with ThreadPoolExecutor(2 * WORKERS) as pool:
        try:
            for number in range(WORKERS - REAL):
                crowd.register(number)
                running += [pool.submit(work, number) for work in (crowd.beat, crowd.poll)]
            eventually(lambda: len(crowd.waits) > WORKERS, "the heartbeats")
            yield crowd
        finally:
            crowd.stop.set()
    for thread in running:
        thread.result()


def figures() -> Iterator[Figure]:
    with (
        TemporaryDirectory() as folder,
        LocalRedis() as redis,
        Cluster(Path(folder), redis.url, lease=LEASE) as cluster,
    ):
        for _ in range(REAL):
            cluster.add_worker("busy", slots=TASKS // REAL, wait=False)
        cluster.wait_for_workers()
        alone, expected = timed(cluster, JOB)
        process = psutil.Process(cluster.coordinator.pid)
        with _crowded(cluster) as crowd:
            idle = process.cpu_percent(interval=LEASE / 2)
            crowd.waits.clear()
            beside, result = timed(cluster, JOB)
            waits = [1000 * wait for wait in crowd.waits]
            assert len(cluster.client.workers()) == WORKERS
            lost = cluster.coordinator.log.read_text().count("is lost")
        assert result == expected
        assert {job.attempt for job in cluster.client.jobs()} == {1}
    yield Figure(f"workers lost, of {WORKERS}", lost, "workers", at_most=0)
    yield Figure(f"coordinator's load with {WORKERS} idle workers", idle, "% of a core")
    yield Figure("heartbeat during the job, median", median(waits), "ms")
    slowest = quantiles(waits, n=100)[-1]
    yield Figure("heartbeat during the job, 99th percentile", slowest, "ms", at_most=LEASE * 200)
    name = f"job of {TASKS} tasks among {WORKERS} workers"
    yield Figure(name, beside, "s", f"among {REAL} workers", alone)
