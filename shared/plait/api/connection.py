"""HTTP calls to the coordinator that ride out its restarts, a proxy's 502s and lost replies.

Every route is safe to call twice, so a call that got no answer is simply made again.
"""

import hashlib
import ssl
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import httpx
from pydantic import BaseModel

from plait.api.errors import ApiError, UnreachableError
from plait.api.work import DIGEST_HEADER
from plait.errors import InputError

Answer = TypeVar("Answer")

_PASSING_STATUSES = (408, 429, 502, 503, 504)
_BLOCK = 1 << 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


class Connection:
    """A call is retried for `patience` seconds; one try may be silent for `timeout` seconds."""

    def __init__(
        self,
        url: str,
        token: str | None,
        ca: str | Path | None = None,
        *,
        patience: float,
        timeout: float = 30.0,
    ) -> None:
        address = _parse(url)
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError("the token holds characters that no token has; copy it again")
        self.url = str(address.copy_with(userinfo=b"")).rstrip("/")
        self.patience = patience
        self.timeout = timeout
        self._http = httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            verify=_trust(address, ca),
            # A proxy named in the environment cannot reach this machine's loopback.
            trust_env=address.host not in ("localhost", "127.0.0.1", "::1"),
        )

    def close(self) -> None:
        self._http.close()

    def call(
        self,
        method: str,
        route: str,
        body: BaseModel | None = None,
        *,
        query: dict[str, Any] | None = None,
        headers: dict[str, str] | None = None,
        patience: float | None = None,
    ) -> bytes:
        """The body of the answer. A `wait` in the query is added to the timeout."""
        query = {name: value for name, value in (query or {}).items() if value is not None}
        content = None if body is None else body.model_dump_json(exclude_unset=True)
        tries = 0

        def once() -> bytes:
            nonlocal tries
            tries += 1
            response = self._http.request(
                method,
                route,
                content=content,
                params=query,
                headers={"Content-Type": "application/json", **(headers or {})},
                timeout=httpx.Timeout(self.timeout, read=self.timeout + query.get("wait", 0)),
            )
            if method == "DELETE" and response.status_code == 404 and tries > 1:
                return b""  # The try whose reply was lost did the deleting.
            return self._accept(response).content

        return self._retry(once, patience)

    def upload(self, route: str, file: IO[bytes], *, patience: float | None = None) -> bytes:
        """PUT the whole of a seekable file, a block at a time."""
        digest = hashlib.sha256()
        for block in _blocks(file):
            digest.update(block)
        headers = {"Content-Length": str(file.tell()), DIGEST_HEADER: digest.hexdigest()}

        def once() -> bytes:
            response = self._http.put(
                route, content=_blocks(file), headers=headers, timeout=self.timeout
            )
            return self._accept(response).content

        return self._retry(once, patience)

    def download(self, route: str, file: IO[bytes], query: dict[str, str] | None = None) -> None:
        """GET into a seekable file, check its digest, and leave the file at its start."""

        def once() -> None:
            file.seek(0)
            file.truncate()
            digest = hashlib.sha256()
            with self._http.stream("GET", route, params=query, timeout=self.timeout) as response:
                for block in self._accept(response).iter_bytes():
                    digest.update(block)
                    file.write(block)
            if response.headers.get(DIGEST_HEADER, digest.hexdigest()) != digest.hexdigest():
                raise ApiError(f"{route} is damaged: its SHA-256 is not the one stored", 500)
            file.seek(0)

        self._retry(once, None)

    def _accept(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        response.read()
        try:
            detail = str(response.json()["detail"])
        except (ValueError, KeyError, TypeError):
            detail = f"{self.url} answered {response.status_code} {response.reason_phrase}"
        raise ApiError(detail, response.status_code)

    def _retry(self, once: Callable[[], Answer], patience: float | None) -> Answer:
        deadline: float | None = None
        pause = _FIRST_PAUSE
        while True:
            try:
                return once()
            except ApiError as error:
                if error.status not in _PASSING_STATUSES:
                    raise
                cause = str(error)
            except httpx.TransportError as error:
                cause = str(error) or type(error).__name__
                if "CERTIFICATE_VERIFY_FAILED" in cause:
                    raise InputError(
                        f"the certificate of {self.url} is not trusted; "
                        f"name its authority's file in PLAIT_CA ({cause})"
                    ) from None
            if deadline is None:
                deadline = time.monotonic() + (self.patience if patience is None else patience)
            if time.monotonic() >= deadline:
                raise UnreachableError(f"cannot reach the coordinator at {self.url}: {cause}")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    yield from iter(partial(file.read, _BLOCK), b"")


def _parse(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise InputError(f"the coordinator's URL is not valid: {error}") from None
    if address.scheme not in ("http", "https") or not address.host:
        raise InputError(f"the coordinator's URL must start with http:// or https://, not {url!r}")
    return address


def _trust(address: httpx.URL, ca: str | Path | None) -> ssl.SSLContext | bool:
    if address.scheme == "http":
        # Loading the usual authorities would cost each task tens of milliseconds. This trusts none.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca is None:
        return True
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise InputError(f"cannot load the certificate authority in {ca}: {error}") from None
