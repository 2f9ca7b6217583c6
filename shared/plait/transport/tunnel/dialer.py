"""Opens the tunnel's WebSocket, or says which hop is in the way and what its owner must do."""

import asyncio
import json
import re
import socket
import time
from contextlib import suppress
from pathlib import Path

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidProxyStatus, InvalidStatus, ProxyError, WebSocketException
from websockets.http11 import Response

from plait.errors import TransportError
from plait.transport import https
from plait.transport.tunnel import GROUPS_QUERY, PATH
from plait.transport.tunnel.multiplexer import MAX_MESSAGE_BYTES

OPEN_SECONDS = 8.0
_PASS_WEBSOCKETS = (
    "ask the hub's operator to have the reverse proxy pass the headers Upgrade and Connection for "
    f"{PATH}, and the network's owner to allow WebSockets to {{host}} or not to inspect that host"
)


class TunnelError(TransportError):
    """The tunnel cannot be opened. `hop` is the part of the way that failed."""

    def __init__(self, hop: str, problem: str, remedy: str) -> None:
        super().__init__(hop, problem, remedy)
        self.hop, self.problem, self.remedy = hop, problem, remedy

    def __str__(self) -> str:
        return f"{self.problem}; {self.remedy}"


class _Connection(ClientConnection):
    def connection_lost(self, exc: Exception | None) -> None:
        # After a failed TLS handshake through a proxy, websockets would log a traceback here.
        if hasattr(self, "recv_messages"):
            super().connection_lost(exc)


class _ConnectWithoutRedirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc


class Dialer:
    """The way to the gateway at the coordinator's `url`. It honours the proxy variables."""

    def __init__(
        self, url: str, token: str | None, ca: str | Path | None, *, for_groups: bool = False
    ) -> None:
        address = https.parse_address(url)
        self.url = str(address.copy_with(userinfo=b"")).rstrip("/")
        self._uri = f"ws{self.url.removeprefix('http')}{PATH}" + f"?{GROUPS_QUERY}" * for_groups
        self._headers = https.authorization(token)
        self._tls = https.tls_context(address, ca) if address.scheme == "https" else None
        self._host = address.host
        self._target = f"{address.host} port {address.port or (443 if self._tls else 80)}"
        self._proxy = https.proxy_for(address)

    async def open(self) -> ClientConnection:
        """A token that is over its limit on requests waits, for up to `OPEN_SECONDS`."""
        deadline = time.monotonic() + OPEN_SECONDS
        while True:
            try:
                return await self._connect()
            except InvalidStatus as error:
                after = "".join(error.response.headers.get_all("Retry-After"))
                is_limited = error.response.status_code == 429 and after.isdecimal()
                if not is_limited or time.monotonic() + int(after) > deadline:
                    raise self._refusal(error.response) from None
                await asyncio.sleep(max(int(after), 1))

    async def _connect(self) -> ClientConnection:
        proxy = self._proxy and self._proxy.url
        if proxy and self._proxy and self._proxy.auth:
            proxy = proxy.copy_with(username=self._proxy.auth[0], password=self._proxy.auth[1])
        try:
            return await _ConnectWithoutRedirects(
                self._uri,
                additional_headers=self._headers,
                compression=None,
                create_connection=_Connection,
                max_size=MAX_MESSAGE_BYTES,
                open_timeout=OPEN_SECONDS,
                ping_interval=None,
                proxy=str(proxy) if proxy else None,
                ssl=self._tls,
            )
        except InvalidStatus:
            raise
        except (OSError, EOFError, ImportError, WebSocketException) as error:
            raise await self._failure(error) from None

    def _refusal(self, response: Response) -> TunnelError:
        status, remedy = response.status_code, _PASS_WEBSOCKETS.format(host=self._host)
        detail = None
        if "application/problem+json" in response.headers.get_all("Content-Type"):
            with suppress(ValueError, LookupError, TypeError):
                detail = json.loads(response.body)["detail"]
        if detail is None:
            problem = f"a proxy answered {status} {response.reason_phrase} for {self.url}{PATH}"
            if status in (502, 503, 504):
                remedy = "ask the hub's operator whether the coordinator and the gateway run"
                return TunnelError("gateway", problem, remedy)
            return TunnelError("websocket", problem, remedy)
        problem = f"{self.url} refused the tunnel: {detail}"
        if status == 426:
            return TunnelError("websocket", problem, remedy)
        if status in (401, 403, 429):
            return TunnelError("token", problem, "the hub's admin manages the tokens")
        remedy = "upgrade the coordinator" if status == 404 else "tell the hub's operator"
        return TunnelError("gateway", problem, remedy)

    async def _failure(self, error: Exception) -> TunnelError:
        if certificate := https.explain_certificate(error):
            problem, _, remedy = certificate.rpartition("; ")
            if "PLAIT_CA" in remedy:
                remedy += ", or, if a proxy inspects TLS, ask the network's owner for its authority"
            return TunnelError("certificate", f"the certificate of {self.url} {problem}", remedy)
        cause = re.sub(r"^\[.*?\] ", "", str(error)) or type(error).__name__
        if self._proxy is not None:
            return await self._failure_with_proxy(error, cause)
        if isinstance(error, socket.gaierror):
            remedy = "check PLAIT_URL; if this network needs a proxy, set HTTPS_PROXY"
            return TunnelError("dns", f"cannot look up {self._host}: {cause}", remedy)
        remedy = (
            "check PLAIT_URL and that the coordinator runs; ask the network's owner to allow "
            f"outbound TCP to {self._target}, or for a proxy to set as HTTPS_PROXY"
        )
        return TunnelError("network", f"cannot reach {self._target}: {cause}", remedy)

    async def _failure_with_proxy(self, error: Exception, cause: str) -> TunnelError:
        assert self._proxy is not None
        url = self._proxy.url
        remedy = f"ask the network's owner to let the proxy CONNECT to {self._target}"
        problem = f"cannot reach {self._target} through the proxy {url}: {cause}"
        if isinstance(error, ImportError):
            remedy = "pip install 'python-socks[asyncio]'"
        elif isinstance(error, InvalidProxyStatus):
            if error.response.status_code in (401, 407):
                problem = f"the proxy {url} wants a valid user name and password"
                remedy = (
                    "ask the network's owner for a login with Basic authentication, and give it "
                    "percent-encoded, as in HTTPS_PROXY=http://USER:PASSWORD@HOST:PORT"
                )
            elif error.response.status_code >= 500:
                remedy = f"check PLAIT_URL and that the hub runs, and then {remedy}"
        elif not isinstance(error, ProxyError):
            port = url.port or {"http": 80, "https": 443}.get(url.scheme, 1080)
            if not await _accepts_connections(url.host, port):
                problem = f"cannot reach the proxy {url}: {cause}"
                remedy = "check HTTPS_PROXY, or ask the network's owner for the proxy's address"
        return TunnelError("proxy", problem, remedy)


async def _accepts_connections(host: str, port: int) -> bool:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), 2)
    except OSError:
        return False
    writer.close()
    return True
