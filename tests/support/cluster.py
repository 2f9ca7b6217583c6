"""A coordinator and workers as real processes, for a test to use and to break.

Workers find the algorithms of `tests.support.trials` by entry point, as they would a user's.
"""

import contextlib
import json
import os
import signal
import ssl
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

from plait.api.client import Client
from plait.transport.shards import find_shards
from plait.transport.urls import trusting
from tests.support.command import ROOT, install_algorithms
from tests.support.postgres import Postgres

TRIALS = ("descent", "misbehave", "files", "laggard")

_MAIN = """
import gc, json, logging, os, pathlib, sys, threading
gc.disable()  # Importing is quicker without it.
# End with the test run, even if that is killed.
threading.Thread(target=lambda: os.read(0, 1) or os.killpg(0, 9), daemon=True).start()
from {package}.settings import {settings}
from {package}.{module} import serve
logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
gc.freeze()
gc.enable()
given = json.loads(sys.argv[1])
given["{folder}"] = pathlib.Path(given["{folder}"])
serve({settings}(**given))
"""
_COORDINATOR = _MAIN.format(
    package="plait_coordinator", module="server", folder="state", settings="Settings"
)
_WORKER = _MAIN.format(
    package="plait_worker", module="service", folder="data", settings="WorkerSettings"
)


def eventually(look, what="the condition", timeout=60):
    """The first true value that `look` gives."""
    deadline = time.monotonic() + timeout
    while not (seen := look()):
        assert time.monotonic() < deadline, f"waited {timeout} s in vain for {what}"
        time.sleep(0.02)
    return seen


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_no_fork_server(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return "plait_worker.forkserver" not in process.cmdline()
    return True


class Service:
    """A process with whatever it starts. `log` is the file of all that they print."""

    def __init__(self, program, settings, log, environment=None):
        self.settings, self.log = settings, log
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-c", program, json.dumps(settings, default=str)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | (environment or {}),
                start_new_session=True,
            )
        self.pid = self.process.pid

    @property
    def alive(self):
        return self.process.poll() is None

    def require_alive(self):
        assert self.alive, self.log.read_text()

    def signal(self, number):
        self.process.send_signal(number)

    def signal_all(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def kill(self):
        """SIGKILL for the process alone, and none for its children."""
        self.process.kill()
        self.process.wait()

    def close(self):
        if self.alive:
            self.signal_all(signal.SIGKILL)
        self.process.wait()
        self.process.stdin.close()


class WorkerProcess(Service):
    @property
    def site(self):
        return self.settings["site"]

    @property
    def id(self):
        """The id that it has registered under, or None until it has."""
        lines = [line.split() for line in self.log.read_text().splitlines()]
        return next((words[3] for words in lines if words[2::2][:2] == ["worker", "serves"]), None)

    def fork_server(self):
        return min(psutil.Process(self.pid).children(), key=_is_no_fork_server, default=None)

    def tasks(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            server = self.fork_server()
            return [task for task in server.children() if is_running(task)] if server else []
        return []


class TunnelUrl(str):
    """The URL of a cluster's tunnel, for bare groups. `redis_url` is the server behind it."""

    def __new__(cls, cluster, token=None, url=None):
        address = (url or cluster.url).replace("://", f"://{token or cluster.token}@")
        self = super().__new__(cls, f"plait+{address}" + f"?ca={cluster.ca}" * bool(cluster.ca))
        self.redis_url = cluster.redis_url
        return self

    def __reduce__(self):
        return str, (str(self),)


class Cluster:
    """Other keywords are the coordinator's settings. Clients and workers share its `ca`.

    With PLAIT_TEST_DATABASE=postgres it has a PostgreSQL server of its own. Given a `TunnelUrl`, it
    uses the Redis behind that, and its workers take the tunnel.
    """

    def __init__(self, folder, redis_url, lease=2.0, more_algorithms=None, **settings):
        self.more_algorithms = more_algorithms or {}
        self._route = {"route": "tunnel"} if isinstance(redis_url, TunnelUrl) else {}
        redis_url = getattr(redis_url, "redis_url", redis_url)
        self.folder, self.redis_url, self.lease = Path(folder), redis_url, lease
        self.state = self.folder / "state"
        self.token = settings.setdefault("admin_token", os.urandom(12).hex())
        self.ca = settings.get("ca")
        self.workers = []
        self._settings = {"state": self.state, "redis_url": redis_url, "port": 0} | settings
        self._exits = contextlib.ExitStack()

    def __enter__(self):
        points = {name: f"tests.support.trials:{name}" for name in TRIALS}
        points["rounds"] = "tests.support.in_rounds:rounds"
        install_algorithms(self.folder / "packages", points | self.more_algorithms)
        with self._exits:
            self._choose_database()
            self.start_coordinator()
            self.client = self._exits.enter_context(Client(self.url, self.token, ca=self.ca))
            self.http = self._exits.enter_context(self.http_as(self.token))
            self._exits = self._exits.pop_all()
        return self

    def __exit__(self, *_):
        self._exits.close()

    def _choose_database(self):
        kind = os.environ.get("PLAIT_TEST_DATABASE") or "sqlite"
        assert kind in ("sqlite", "postgres"), f"PLAIT_TEST_DATABASE cannot be {kind!r}"
        if kind == "postgres" and "database_url" not in self._settings:
            self._settings["database_url"] = self._exits.enter_context(Postgres()).url

    def http_as(self, token):
        """A new HTTP client that sends `token`, or none."""
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.ca:
            trust.load_verify_locations(self.ca)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=trust
        )

    def is_ready(self):
        """Whether the coordinator answers, and reaches its database and Redis."""
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success
        return False

    def start_coordinator(self):
        """Start it, or after a kill start it again at the same address."""
        address = self.state / "url"
        address.unlink(missing_ok=True)
        settings = self._settings | {"lease": self.lease}
        self.coordinator = Service(_COORDINATOR, settings, self.folder / "coordinator.log")
        self._exits.callback(self.coordinator.close)
        eventually(lambda: self.coordinator.require_alive() or address.exists(), "the coordinator")
        self.url = address.read_text().strip()
        self._settings["port"] = httpx.URL(self.url).port

    def add_worker(self, site, data=None, *, wait=True, environment=None, **settings):
        """Keywords are the worker's settings. Unless `wait`, see `wait_for_workers`."""
        defaults = {"url": self.url, "token": self.token, "slots": 2, "policy": "open"}
        defaults |= self._route
        settings = defaults | {"site": site, "ca": self.ca, "data": data or self.folder} | settings
        path = os.pathsep.join(map(str, [self.folder / "packages", ROOT]))
        log = self.folder / f"worker-{len(self.workers)}-{site}.log"
        variables = {"PYTHONPATH": path, "XDG_STATE_HOME": str(self.folder / "sites")}
        worker = WorkerProcess(_WORKER, settings, log, variables | (environment or {}))
        self._exits.callback(worker.close)
        self.workers.append(worker)
        if wait:
            self.wait_for_workers()
            worker.require_alive()
        return worker

    def wait_for_workers(self):
        eventually(lambda: all(w.id for w in self.workers if w.alive), "the workers to register")

    def worker_of(self, job, rank):
        """The worker that holds a rank of a job."""
        holder = job.status().tasks[rank].worker
        return next(worker for worker in self.workers if worker.id == holder)

    def keys_of(self, job):
        """The names of a job's keys in Redis."""
        return self.on_shards(lambda server: server.keys(f"*{job.id}*"))

    def on_shards(self, ask):
        """The lists that `ask` gets from each of Redis's shards, joined."""
        found = []
        for shard in find_shards(trusting(self.redis_url, self.ca)):
            with contextlib.closing(shard):
                found += shard.call(ask)
        return found
