"""Shows that a rank's process is alive, and keeps its streams from expiring.

The sign of life is a subscription. The kernel closes it when the process dies, and it stays open
while the process is busy, even with the GIL held, which no heartbeat from a thread would.
"""

import contextlib
import selectors
import socket
import threading
from collections.abc import Sequence
from typing import Any

import redis

from plait.errors import TransportError
from plait.transport.shards import KEY_TTL_SECONDS, Shard

_REFRESH_SECONDS = KEY_TTL_SECONDS / 60
_RETRY_SECONDS = 0.05


class Presence:
    def __init__(self, shards: Sequence[Shard], channel: str) -> None:
        self._shards, self._channel = shards, channel
        connection = self._subscribe()
        self._woken, self._waker = socket.socketpair()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(
            target=self._keep, args=(connection,), name="plait-presence", daemon=True
        )
        self._thread.start()

    def _subscribe(self, patience: float | None = None) -> Any:
        def subscribe(client: Any) -> Any:
            pool = client.connection_pool
            connection = pool.connection_class(**pool.connection_kwargs)
            try:
                connection.send_command("SUBSCRIBE", self._channel)
                connection.read_response()
            except redis.RedisError:
                connection.disconnect()
                raise
            return connection

        return self._shards[0].call(subscribe, patience)

    def _keep(self, connection: Any) -> None:
        while True:
            if connection is not None:
                self._hold(connection.socket)
                connection.disconnect()
            if self._is_closed.wait(_RETRY_SECONDS):
                return
            connection = None
            with contextlib.suppress(TransportError):
                connection = self._subscribe(patience=0)

    def _hold(self, subscription: socket.socket) -> None:
        """Return when closed or cut. Nothing is published, so a readable socket is a cut one."""
        with selectors.DefaultSelector() as selector:
            selector.register(subscription, selectors.EVENT_READ)
            selector.register(self._woken, selectors.EVENT_READ)
            while not selector.select(_REFRESH_SECONDS):
                with contextlib.suppress(TransportError):  # the next read or write reports it
                    for shard in self._shards:
                        shard.refresh()

    def close(self) -> None:
        self._is_closed.set()
        self._waker.send(b"x")
        self._thread.join()
        self._waker.close()
        self._woken.close()
