"""The connection classes that Plait gives redis-py, and the options that select them.

They add two things. Each exposes its socket, so that array memory can be sent without a copy. And
over TLS, a cluster node's certificate may name the URL's host instead of the node's own address.
Both are done in `_connect`, the abstract method that every redis-py connection class implements.
"""

import socket
import ssl
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import AbstractConnection, parse_url
from redis.retry import Retry

from plait.errors import InputError

_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
_HOSTNAME_MISMATCH, _IP_ADDRESS_MISMATCH = 62, 64  # OpenSSL's verification codes


class SocketConnection(AbstractConnection):
    """A redis-py connection whose `socket` is set once it has connected."""

    socket: socket.socket

    def _connect(self) -> Any:
        self.socket = super()._connect()  # type: ignore[no-untyped-call, safe-super]
        return self.socket


class _Unix(SocketConnection, redis.UnixDomainSocketConnection):
    pass


class _Relayed(_Unix):
    """Begins by telling the tunnel's relay which shard it wants, and as which user."""

    def __init__(self, request: bytes, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]
        self._request = request

    def _connect(self) -> Any:
        connected = super()._connect()
        connected.sendall(self._request + b"\n")
        return connected


class _Tcp(SocketConnection, redis.Connection):
    pass


class _TcpBelowTls(redis.Connection):
    """redis-py verifies the certificate against `host`, so this changes it once TCP is up."""

    certificate_name: str

    def _connect(self) -> Any:
        connected = super()._connect()  # type: ignore[no-untyped-call]
        self.host = self.certificate_name
        return connected


class _Tls(SocketConnection, redis.SSLConnection, _TcpBelowTls):
    """Accepts a certificate for the host that it dials, or for `url_host`."""

    def __init__(self, url_host: str, **options: Any) -> None:
        super().__init__(**options)
        self._url_host = url_host

    def _connect_expecting(self, name: str) -> Any:
        address, self.certificate_name = self.host, name
        try:
            return super()._connect()
        finally:
            self.host = address

    def _connect(self) -> Any:
        try:
            return self._connect_expecting(self.host)
        except ssl.SSLCertVerificationError as error:
            if self.host == self._url_host or not is_name_mismatch(error):
                raise
        return self._connect_expecting(self._url_host)


def is_name_mismatch(error: BaseException | None) -> bool:
    """Whether a certificate was refused only because it is for another host."""
    return getattr(error, "verify_code", None) in (_HOSTNAME_MISMATCH, _IP_ADDRESS_MISMATCH)


def connection_options(url: str, timeout: float) -> dict[str, Any]:
    """Arguments for a `redis.ConnectionPool`. Override `host` and `port` to reach another node."""
    try:
        options: dict[str, Any] = parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError as error:
        raise InputError(f"not a Redis URL: {error}") from None
    options |= {
        "protocol": 2,
        "decode_responses": False,
        "driver_info": None,
        "retry": Retry(NoBackoff(), 0),
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
    }
    if options.get("connection_class") is redis.UnixDomainSocketConnection:
        return options | {"connection_class": _Unix}
    keepalive = {getattr(socket, k): value for k, value in _KEEPALIVE.items() if hasattr(socket, k)}
    options |= {"socket_keepalive": True, "socket_keepalive_options": keepalive}
    if options.get("connection_class") is redis.SSLConnection:
        return options | {"connection_class": _Tls, "url_host": options.get("host", "localhost")}
    return options | {"connection_class": _Tcp}


def relay_options(path: str, request: bytes, timeout: float) -> dict[str, Any]:
    """The same, for the relay whose socket is at `path`."""
    options = connection_options("unix:///", timeout)
    return options | {"connection_class": _Relayed, "path": path, "request": request}
