"""A whole cluster on this machine: Redis, a coordinator and one worker a site.

The coordinator's port is bound before anything starts. So all the services can load at the same
time, and a worker that is ready first waits in the socket's backlog. The numeric libraries take
longest, so they begin first, and are loaded once for all the sites.
"""

import os
import signal
import socket
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, Self

from plait.errors import InputError
from plait_cli.child import STOP_SIGNALS, Child, Serve, Surroundings, next_news, undisturbed
from plait_cli.logs import LogLevel
from plait_coordinator.settings import Settings, admin_token
from plait_worker.settings import cpu_count

if TYPE_CHECKING:
    from plait.api.client import Client
    from plait.spec.job import JobSpec

_GRACE_SECONDS = 30.0


@dataclass(frozen=True)
class Site:
    name: str
    data: Path
    slots: int


def sites_for(job: "JobSpec", folder: Path) -> list[Site]:
    """The sites that `job` names, each with `folder` as its data and enough slots."""
    if job.dataset is None:
        return [Site("local", folder, job.tasks or 1)]
    if isinstance(job.dataset, str):
        raise InputError(
            f"--local has no registered dataset {job.dataset!r}: list its parts in the job"
        )
    cpus_each = max(1, cpu_count() // len(job.dataset.parts))
    slots: Counter[str] = Counter()
    for part in job.dataset.parts:
        slots[part.site] += cpus_each if part.shares == "auto" else part.shares
    return [Site(name, folder, count) for name, count in slots.items()]


class LocalCluster:
    """A context manager for the main thread. It leaves no process, and no file outside `state`."""

    url: str
    token: str
    client: "Client"

    def __init__(
        self,
        sites: Sequence[Site],
        *,
        policy: str,
        only_algorithm: str | None = None,
        port: int = 0,
        state: Path | None = None,
        token: str | None = None,
        log_level: LogLevel = LogLevel.ERROR,
    ) -> None:
        self._sites = sites
        self._policy = policy
        self._only_algorithm = only_algorithm
        self._port = port
        self._state = state
        self._given_token = token
        self._log_level = log_level
        self._children: list[Child] = []
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with undisturbed():
            self._stack.close()

    def wait(self) -> NoReturn:
        """Block until a service stops, which raises `PlaitError`, or until Ctrl-C."""
        while True:
            next_news(self._children)

    def _start(self) -> None:
        from plait.transport.server import LocalRedis

        for number in STOP_SIGNALS:
            # Under nohup SIGHUP is ignored, and stays so.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                before = signal.signal(number, signal.default_int_handler)
                self._stack.callback(signal.signal, number, before)
        with undisturbed():
            scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="plait-")))
            self._stack.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
            tempfile.tempdir = str(scratch)
        redis = self._stack.enter_context(LocalRedis())
        surroundings = Surroundings(scratch, self._log_level)
        self._stack.callback(self._stop_children)
        fork_servers = self._start_fork_servers(surroundings)
        self._start_coordinator(redis.url, surroundings)

        from plait.api.client import Client

        # This loads the HTTP libraries, which the workers then inherit.
        self.client = self._stack.enter_context(Client(self.url, self.token, patience=2.0))
        self._start_workers(fork_servers, surroundings)
        starting = set(self._children)
        while starting:
            starting.discard(next_news(self._children))

    def _start_fork_servers(self, surroundings: Surroundings) -> list[socket.socket]:
        """The way to each site's."""
        pairs = [socket.socketpair() for _ in self._sites]
        with ExitStack() as handed_on:
            ours = [self._stack.enter_context(end) for end, _ in pairs]
            theirs = [handed_on.enter_context(end) for _, end in pairs]
            serve = partial(_keep_fork_servers, theirs, self._only_algorithm)
            self._add("fork servers", serve, surroundings)
        return ours

    def _start_coordinator(self, redis_url: str, surroundings: Surroundings) -> None:
        state = self._state or surroundings.scratch / "state"
        self.token = admin_token(state, self._given_token)
        try:
            listener = socket.create_server(("127.0.0.1", self._port), backlog=128)
        except OSError as error:
            reason = os.strerror(error.errno or 0).lower()
            raise InputError(f"cannot listen on port {self._port}: {reason}; see --port") from None
        with listener:
            port = listener.getsockname()[1]
            self.url = f"http://127.0.0.1:{port}"
            settings = Settings(state=state, redis_url=redis_url, port=port, admin_token=self.token)
            self._add("coordinator", partial(_serve_coordinator, settings, listener), surroundings)

    def _start_workers(self, fork_servers: list[socket.socket], surroundings: Surroundings) -> None:
        from plait_worker import service, settings

        for site, fork_server in zip(self._sites, fork_servers, strict=True):
            chosen = settings.Settings(
                url=self.url,
                token=self.token,
                site=site.name,
                data=site.data,
                slots=site.slots,
                policy=self._policy,
                audit_log=self._state and self._state / f"{site.name}.audit.jsonl",
            )
            serve = partial(service.serve, chosen, fork_server=fork_server)
            self._add(f"worker {site.name}", serve, surroundings)

    def _add(self, name: str, serve: Serve, surroundings: Surroundings) -> None:
        with undisturbed():
            self._children.append(Child(name, serve, surroundings))

    def _stop_children(self) -> None:
        # Workers go first, since they checkpoint through the coordinator. Where the state is
        # about to be deleted there is nothing to wait for.
        grace = _GRACE_SECONDS if self._state else 0.0
        for tier in (self._children[2:], self._children[:2]):
            for child in tier if grace else ():
                child.ask_to_stop()
            for child in tier:
                child.end(grace)


def _keep_fork_servers(
    controls: list[socket.socket], only_algorithm: str | None, on_ready: Callable[[], None]
) -> None:
    """They and their tasks are in this process's group, and so end with it at the latest."""
    from plait_worker.launcher import start_fork_servers

    started = start_fork_servers(controls, only_algorithm)
    on_ready()
    started.wait()
    signal.pause()  # A worker that loses its fork server starts another.


def _serve_coordinator(
    settings: Settings, listener: socket.socket, on_ready: Callable[[str], None]
) -> None:
    # FastAPI and SQLAlchemy load here, in the child, while the command starts the workers.
    from plait_coordinator.server import serve

    serve(settings, on_ready, listener)
