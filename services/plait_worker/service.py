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
from pathlib import Path

from plait.api.schemas import AlgorithmInfo
from plait.api.work import PROTOCOL, Registration
from plait.errors import InputError, PolicyError
from plait.policy import Policy, load_policy
from plait.spec.sources import load_queries
from plait_worker.approvals import Approvals
from plait_worker.coordinator_client import CoordinatorClient
from plait_worker.reviews import Reviews
from plait_worker.settings import WorkerSettings
from plait_worker.site_database import SiteDatabase, default_state_folder
from plait_worker.slots import Slots

log = logging.getLogger(__name__)


def serve(
    settings: WorkerSettings,
    on_ready: Callable[[], None] | None = None,
    fork_server: socket.socket | None = None,
) -> None:
    """Work until SIGTERM or SIGINT, then hand the tasks over. A second signal ends it at once.

    `fork_server` is the control socket of a fork server that is already running.
    """
    logging.getLogger("httpx").setLevel(logging.WARNING)
    policy = load_policy(settings.policy)
    _check_key(settings, policy)
    if settings.sources:
        load_queries(Path(settings.sources))
    database = SiteDatabase(settings.state or default_state_folder(), settings.site)
    if policy.approval or policy.min_difference:
        database.create()
    # Reasons to stop: a thread's error, or None. SimpleQueue is safe to use in a signal handler.
    stops: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stops.put(None))
    registered: list[CoordinatorClient] = []

    def in_background(work: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                stops.put(error)

        threading.Thread(target=run, name=work.__name__, daemon=True).start()

    def start() -> None:
        reviews = Reviews(Approvals(database), policy, slots.report_now.set)
        if policy.approval:
            in_background(reviews.watch)
        client = CoordinatorClient(
            settings, slots, reviews, _registration(settings, policy, slots.algorithms())
        )
        in_background(slots.supervise_fork_server)
        if settings.probe_route:
            slots.router.find(client.redis_status)
        client.register(slots.router.route)
        registered.append(client)
        in_background(client.send_heartbeats)
        in_background(client.poll_assignments)

        def watch_route() -> None:
            slots.router.watch(client.redis_status, client.register)

        if settings.probe_route:
            in_background(watch_route)
        log.info("worker %s serves site %r from %s", client.id, settings.site, settings.data)
        if on_ready is not None:
            on_ready()

    def drain() -> None:
        slots.drain(settings.grace)
        stops.put(None)

    with closing(Slots(settings, policy, fork_server)) as slots:
        in_background(start)
        if (error := _next_stop(stops)) is None:
            in_background(drain)
            _next_stop(stops)
    for client in registered:
        client.leave()
    if error is not None:
        raise error


def _check_key(settings: WorkerSettings, policy: Policy) -> None:
    if settings.key is None:
        if policy.partners is not None:
            raise InputError(
                "the policy has `partners`, so the site needs a key of its own; "
                "make one with `plait key FILE`, and give it as --key FILE"
            )
        return
    from plait.secure import format_public_key, load_key  # This imports NumPy.

    public = format_public_key(load_key(settings.key))
    log.info("the site's public key is %s", public)
    if (policy.partners or {}).get(settings.site, public) != public:
        log.warning("`partners` gives this site another key, so its jobs will be refused")
    if Path(settings.key).resolve().is_relative_to(Path(settings.data).resolve()):
        log.warning("the key is in the data folder, which jobs can read; move it elsewhere")


def _next_stop(stops: "queue.SimpleQueue[BaseException | None]") -> BaseException | None:
    while True:
        try:
            # A signal that lands on another thread is handled only once this one wakes.
            return stops.get(timeout=0.2)
        except queue.Empty:
            continue


def _registration(
    settings: WorkerSettings, policy: Policy, algorithms: list[AlgorithmInfo]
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
        policy=policy.name,
        algorithms=algorithms,
        refused=refused,
        needs_approval=policy.approval,
    )
