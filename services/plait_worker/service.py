"""Runs a worker in this process.

The worker itself computes nothing and imports no numeric library, so its heartbeats go on however
busy its tasks are.
"""

import logging
import queue
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import closing
from importlib.metadata import version

from plait.api.schemas import AlgorithmInfo
from plait.api.work import PROTOCOL, Registration
from plait.errors import PolicyError
from plait.policy import GUARDED, OPEN, Policy, load_policy
from plait_worker.link import Link
from plait_worker.settings import Settings
from plait_worker.slots import Slots

log = logging.getLogger(__name__)


def serve(
    settings: Settings,
    on_ready: Callable[[], None] | None = None,
    fork_server: socket.socket | None = None,
) -> None:
    """Work until SIGTERM or SIGINT, then hand the tasks over. A second signal ends it at once.

    `fork_server` leads to one that has been started already.
    """
    logging.getLogger("httpx").setLevel(logging.WARNING)
    policy = load_policy(settings.policy)
    # This queue alone may be used from a signal handler. None means "stop".
    endings: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: endings.put(None))
    links: list[Link] = []

    def in_background(work: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                endings.put(error)

        threading.Thread(target=run, name=work.__name__, daemon=True).start()

    def start() -> None:
        link = Link(settings, slots, _registration(settings, policy, slots.catalogue()))
        in_background(slots.keep_fork_server)
        link.register()
        links.append(link)
        in_background(link.keep_lease)
        in_background(link.take_assignments)
        log.info("worker %s serves site %r from %s", link.id, settings.site, settings.data)
        if on_ready is not None:
            on_ready()

    def drain() -> None:
        slots.drain(settings.grace)
        endings.put(None)

    with closing(Slots(settings, policy, fork_server)) as slots:
        in_background(start)
        if (error := _next(endings)) is None:
            in_background(drain)
            _next(endings)
    for link in links:
        link.leave()
    if error is not None:
        raise error


def _next(endings: "queue.SimpleQueue[BaseException | None]") -> BaseException | None:
    while True:
        try:
            # A signal that lands on another thread is handled only once this one wakes.
            return endings.get(timeout=0.2)
        except queue.Empty:
            continue


def _registration(
    settings: Settings, policy: Policy, algorithms: list[AlgorithmInfo]
) -> Registration:
    refused = []
    for info in algorithms:
        try:
            policy.check_algorithm(settings.site, info.name, builtin=info.builtin)
        except PolicyError:
            refused.append(info.name)
    return Registration(
        protocol=PROTOCOL,
        site=settings.site,
        host=socket.gethostname(),
        slots=settings.slots,
        version=version("plait"),
        policy={OPEN: "open", GUARDED: "guarded"}.get(policy, "custom"),
        algorithms=algorithms,
        refused=refused,
    )
