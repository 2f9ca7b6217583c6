"""Chooses how this worker's tasks reach Redis: directly, through the tunnel, or not at all.

The worker looks for a route before it registers, again whenever a task or the tunnel loses its
connection, and every few seconds while it has none. A worker without a route gets no task.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn
from urllib.parse import urlsplit

from plait.api.schemas import RedisStatus, Route
from plait.transport import urls
from plait_worker.settings import WorkerSettings

if TYPE_CHECKING:
    from plait.transport.tunnel.relay import Relay

log = logging.getLogger(__name__)

# Enough for TCP, TLS and a command at 300 ms a round trip. `auto` then has the tunnel to turn to.
_DIRECT_SECONDS = {"auto": 1.5, "direct": 5.0}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Router:
    """`route` is the present choice. Setting `in_doubt` has it checked again."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.route: Route = "none" if settings.probe_route else "direct"
        self.in_doubt = threading.Event()
        self._settings = settings
        self._relay: Relay | None = None
        self._last_found: Route = self.route
        self._last_logged = ""

    def url_for(self, assigned: str) -> str:
        """The URL for a task, with the login in its assignment."""
        if self._last_found == "tunnel" and self._relay is not None:
            return self._relay.url_for(assigned)
        if self._settings.redis_url:
            assigned = urls.redirect(assigned, self._settings.redis_url)
        return urls.trusting(assigned, self._settings.ca)

    def watch(
        self, status: Callable[[], RedisStatus], on_change: Callable[[Route], object]
    ) -> NoReturn:
        """Check the route whenever it is in doubt. `status` asks the coordinator about Redis."""
        while True:
            self.in_doubt.wait()
            pause = _FIRST_PAUSE
            while True:
                before, is_found = self.route, self.find(status)
                if self.route != before:
                    on_change(self.route)
                time.sleep(pause)
                if is_found:
                    break
                pause = min(1.5 * pause, _LONGEST_PAUSE)

    def find(self, status: Callable[[], RedisStatus]) -> bool:
        """Try the routes that the settings allow, and say whether one works."""
        self.in_doubt.clear()
        redis = status()
        problems: list[str] = []
        for route in self._candidates(redis):
            problem = self._try_directly(redis) if route == "direct" else self._try_tunnel()
            if problem is None:
                # Redis may have come back between the two tries.
                was_away = problems and (redis.problem or self._last_found == "direct")
                if route == "tunnel" and was_away and self._try_directly(redis) is None:
                    route, problems = "direct", []
                self.route = self._last_found = route
                way = "directly" if route == "direct" else "through the tunnel"
                self._log_once(logging.INFO, "; ".join([f"tasks reach Redis {way}", *problems]))
                return True
            problems.append(problem)
        self.in_doubt.set()
        # If the coordinator cannot use Redis either, that says nothing of this site's route.
        if redis.problem is None and status().problem is None:
            self.route = "none"
            message = "this worker has no route to Redis, and takes no task until it has one"
            self._log_once(logging.WARNING, f"{message}: {'; and '.join(problems)}")
        return False

    def close(self) -> None:
        if self._relay is not None:
            self._relay.close()

    def _candidates(self, redis: RedisStatus) -> list[Route]:
        settings = self._settings
        if settings.route != "auto":
            return [settings.route]
        # At another machine, the hub's loopback address could lead to an unrelated Redis.
        is_hubs_loopback = not settings.redis_url and urlsplit(redis.url).hostname in _LOOPBACK
        if is_hubs_loopback and urlsplit(settings.url).hostname not in _LOOPBACK:
            return ["tunnel", "direct"]
        return ["direct", "tunnel"]

    # These two import redis-py and websockets, which the workers of a local cluster do without.

    def _try_directly(self, redis: RedisStatus) -> str | None:
        from plait_worker.probes import probe_directly

        settings = self._settings
        seconds = _DIRECT_SECONDS[settings.route]
        for reply in probe_directly(redis, settings.redis_url, settings.ca, seconds):
            if reply.error is not None:
                return f"cannot reach Redis at {reply.address} directly: {reply.error}"
        return None

    def _try_tunnel(self) -> str | None:
        from plait.transport.tunnel.dialer import Dialer, TunnelError
        from plait.transport.tunnel.relay import Relay
        from plait_worker.probes import probe_tunnel

        if self._relay is None:
            dialer = Dialer(self._settings.url, self._settings.token, self._settings.ca)
            self._relay = Relay(dialer, self.in_doubt.set)
        try:
            probe_tunnel(self._relay)
        except TunnelError as error:
            return str(error)
        return None

    def _log_once(self, level: int, message: str) -> None:
        if message != self._last_logged:
            self._last_logged = message
            log.log(level, "%s", message)
