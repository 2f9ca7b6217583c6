"""A whole cluster on this machine: Redis, a coordinator, one worker a site, and perhaps a reducer.

The coordinator's port is bound before it starts. So all the services can start at the same time:
a worker that is ready early just waits in the socket's backlog. Importing the numeric libraries
takes longest, so that begins first, and is done once for all the sites.
"""

import math
import os
import secrets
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
from plait_cli.child import STOP_SIGNALS, Serve, ServiceProcess, deferring_stop_signals, next_ready
from plait_cli.logs import LogLevel
from plait_coordinator.settings import Settings, admin_token
from plait_worker import preload

if TYPE_CHECKING:
    from plait.api.client import Client
    from plait.spec.job import JobSpec

_GRACE_SECONDS = 30.0


@dataclass(frozen=True)
class LocalSite:
    name: str
    data: Path
    slots: int


def sites_for(job: "JobSpec", folder: Path) -> list[LocalSite]:
    """The sites that `job` names, each with `folder` as its data and enough slots."""
    from plait_worker.settings import cpu_count

    if job.dataset is None:
        return [LocalSite("local", folder, job.tasks or 1)]
    if isinstance(job.dataset, str):
        raise InputError(
            f"--local has no registered dataset {job.dataset!r}: list its parts in the job"
        )
    cpus_each = max(1, cpu_count() // len(job.dataset.parts))
    slots: Counter[str] = Counter()
    for part in job.dataset.parts:
        slots[part.site] += cpus_each if part.shares == "auto" else part.shares
    return [LocalSite(name, folder, count) for name, count in slots.items()]


class LocalCluster:
    """A context manager for the main thread. It leaves no process, and no file outside `state`.

    Entering it begins to load the libraries, and `start` brings the services up.
    """

    url: str
    token: str
    client: "Client"

    def __init__(
        self,
        *,
        policy: str,
        only_algorithm: str = "",
        port: int = 0,
        state: Path | None = None,
        token: str | None = None,
        log_level: LogLevel = LogLevel.ERROR,
        reducer: bool = False,
    ) -> None:
        self._policy = policy
        self._only_algorithm = only_algorithm
        self._port = port
        self._state = state
        self._given_token = token
        self._log_level = log_level
        self._reducer_password = secrets.token_hex(24) if reducer else None
        self._children: list[ServiceProcess] = []
        self._stack, self._redis = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        try:
            self._prepare()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with deferring_stop_signals():
            self._stack.close()

    def start(self, sites: Sequence[LocalSite]) -> None:
        from plait.transport.server import LocalRedis

        redis_url = self._redis.enter_context(LocalRedis()).url
        self._start_coordinator(redis_url)

        preload.skip_httpx_cli()
        from plait.api.client import Client

        # This loads the HTTP libraries, which the workers then inherit.
        self.client = self._stack.enter_context(Client(self.url, self.token, patience=2.0))
        self._start_workers(sites)
        if self._reducer_password:
            self._start_reducer(redis_url, self._reducer_password)
        starting = set(self._children)
        while starting:
            starting.discard(next_ready(self._children))

    def wait(self) -> NoReturn:
        """Block until a service stops, which raises `PlaitError`, or until Ctrl-C."""
        while True:
            next_ready(self._children)

    def _prepare(self) -> None:
        for number in STOP_SIGNALS:
            # nohup ignores SIGHUP, and that must stay so.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                before = signal.signal(number, signal.default_int_handler)
                self._stack.callback(signal.signal, number, before)
        with deferring_stop_signals():
            scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="plait-")))
            self._stack.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
            tempfile.tempdir = str(scratch)
        self._scratch = scratch
        self._stack.enter_context(self._redis)  # Redis stops after the services.
        self._stack.callback(self._stop_children)
        self._preloading, theirs = map(self._stack.enter_context, socket.socketpair())
        with theirs:
            self._add("fork servers", partial(_preload, theirs, self._only_algorithm))

    def _start_coordinator(self, redis_url: str) -> None:
        state = self._state or self._scratch / "state"
        self.token = admin_token(state, self._given_token)
        try:
            listener = socket.create_server(("127.0.0.1", self._port), backlog=128)
        except OSError as error:
            reason = os.strerror(error.errno or 0).lower()
            raise InputError(f"cannot listen on port {self._port}: {reason}; see --port") from None
        with listener:
            port = listener.getsockname()[1]
            self.url = f"http://127.0.0.1:{port}"
            settings = Settings(
                state=state,
                redis_url=redis_url,
                port=port,
                admin_token=self.token,
                reducer_password=self._reducer_password,
            )
            self._add("coordinator", partial(_serve_coordinator, settings, listener))

    def _start_workers(self, sites: Sequence[LocalSite]) -> None:
        from plait.policy import load_policy
        from plait_worker import service, settings

        if self._state is None and load_policy(self._policy).approval:
            raise InputError("the rule `approval` needs `plait up --state DIR`, to keep decisions")
        fork_servers = preload.request_fork_servers(self._preloading, len(sites))
        for site, fork_server in zip(sites, fork_servers, strict=True):
            chosen = settings.WorkerSettings(
                url=self.url,
                token=self.token,
                site=site.name,
                data=site.data,
                slots=site.slots,
                policy=self._policy,
                audit_log=self._state and self._state / f"{site.name}.audit.jsonl",
                state=self._state or self._scratch,
                probe_route=False,
            )
            serve = partial(service.serve, chosen, fork_server=fork_server)
            with fork_server:
                self._add(f"worker {site.name}", serve)

    def _start_reducer(self, redis_url: str, password: str) -> None:
        from plait.transport.admin import REDUCER_USER
        from plait.transport.urls import as_user

        serve = partial(_serve_reducer, as_user(redis_url, REDUCER_USER, password))
        with deferring_stop_signals():
            # It is not among the children, since the cluster neither waits for it nor needs it.
            reducer = ServiceProcess("reducer", serve, self._scratch, self._log_level)
            self._stack.callback(reducer.end, 0.0)

    def _add(self, name: str, serve: Serve) -> None:
        with deferring_stop_signals():
            self._children.append(ServiceProcess(name, serve, self._scratch, self._log_level))

    def _stop_children(self) -> None:
        # Workers go first, since they checkpoint through the coordinator. Where the state is
        # about to be deleted there is nothing to wait for.
        grace = _GRACE_SECONDS if self._state else 0.0
        for group in (self._children[2:], self._children[:2]):
            for child in group if grace else ():
                child.ask_to_stop()
            for child in group:
                child.end(grace)


def _preload(link: socket.socket, only_algorithm: str, on_ready: Callable[[], None]) -> None:
    """The fork servers and their tasks are in this process's group, and end with it."""
    started = preload.start(link, only_algorithm)
    on_ready()
    started.wait()
    signal.pause()  # A worker that loses its fork server starts another.


def _serve_reducer(url: str, on_ready: Callable[[], None]) -> None:
    from plait.reducer import serve

    serve(url, on_ready, patience=math.inf)  # The coordinator has yet to make its Redis user.


def _serve_coordinator(
    settings: Settings, listener: socket.socket, on_ready: Callable[[str], None]
) -> None:
    # FastAPI and SQLAlchemy load here, in the child, while the command starts the workers.
    from plait_coordinator.server import serve

    serve(settings, on_ready, listener)
