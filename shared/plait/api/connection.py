"""HTTP calls to the coordinator, retried through restarts, proxy errors and lost replies.

Every route is safe to call twice, so a call that got no answer is simply made again. An answer
that is not the coordinator's own counts as no answer: while the coordinator is away, a proxy in
front of it may send any status, even 404 or 200.
"""

import hashlib
import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from plait.api.errors import ApiError, UnreachableError
from plait.api.schemas import Problem
from plait.api.work import DIGEST_HEADER
from plait.errors import InputError
from plait.transport.https import (
    authorization,
    explain_certificate,
    parse_address,
    proxy_for,
    tls_context,
)

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

PROXY_LIMIT_ADVICE = "raise the proxy's limit on request bodies (in nginx, client_max_body_size)"

_TEMPORARY_STATUSES = (408, 429, 502, 503, 504)
_BLOCK = 1 << 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_WARN_AFTER_SECONDS = 10.0
# The coordinator closes an idle connection after 75 s, and so does nginx.
_KEEP_ALIVE = httpx.Limits(max_connections=100, max_keepalive_connections=20, keepalive_expiry=60)


class Connection:
    """A failing call is retried for `patience` seconds. Each try has a `timeout` in seconds."""

    min_patience_with_limits = 10.0
    """A request that got 429 had no effect, so even a call with no patience is made again."""

    def __init__(
        self,
        url: str,
        token: str | None,
        ca: str | Path | None = None,
        *,
        patience: float,
        timeout: float = 30.0,
    ) -> None:
        address = parse_address(url)
        headers = authorization(token)
        self.url = str(address.copy_with(userinfo=b"")).rstrip("/")
        self.patience = patience
        self.timeout = timeout
        self._has_answered = False
        proxy = proxy_for(address)
        self._via = f" through the proxy {proxy.url}" if proxy else ""
        try:
            transport = httpx.HTTPTransport(
                verify=tls_context(address, ca), proxy=proxy, limits=_KEEP_ALIVE
            )
        except ImportError:
            raise InputError(
                f"to reach {self.url}{self._via}, pip install socksio; "
                f"to go there directly, add {address.host} to NO_PROXY"
            ) from None
        self._http = httpx.Client(
            base_url=address,
            headers=headers,
            transport=transport,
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

        def attempt() -> bytes:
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
            tries -= response.status_code == 429
            return self._accept(response).content

        try:
            return self._retry(attempt, patience)
        except ApiError as error:
            if method == "DELETE" and error.status == 404 and tries > 1:
                return b""  # The try whose reply was lost did the deleting.
            raise

    def upload(self, route: str, file: IO[bytes], *, patience: float | None = None) -> bytes:
        """PUT the whole of a seekable file, a block at a time."""
        digest = hashlib.sha256()
        for block in _blocks(file):
            digest.update(block)
        headers = {"Content-Length": str(file.tell()), DIGEST_HEADER: digest.hexdigest()}

        def attempt() -> bytes:
            response = self._http.put(
                route, content=_blocks(file), headers=headers, timeout=self.timeout
            )
            return self._accept(response).content

        return self._retry(attempt, patience)

    def download(self, route: str, file: IO[bytes], query: dict[str, str] | None = None) -> None:
        """GET into a seekable file, check its digest, and leave the file at its start."""

        def attempt() -> None:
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

        self._retry(attempt, None)

    def _accept(self, response: httpx.Response) -> httpx.Response:
        """Return the coordinator's successful response, and raise for any other."""
        status, kind = response.status_code, response.headers.get("Content-Type", "")
        is_file_or_json = DIGEST_HEADER in response.headers or kind.startswith("application/json")
        if status == 204 or (response.is_success and is_file_or_json):
            self._has_answered = True
            return response
        if kind.startswith("application/problem+json"):
            with suppress(ValidationError):
                detail = Problem.model_validate_json(response.read()).detail
                after = response.headers.get("Retry-After", "")
                raise ApiError(detail, status, int(after) if after.isdecimal() else None)
        answer = f"{status} {response.reason_phrase}"
        if status in (413, 414, 431):  # The request is too large, and would be on another try.
            advice = f"; {PROXY_LIMIT_ADVICE}" if status == 413 else ""
            raise ApiError(f"a proxy in front of {self.url} answered {answer}{advice}", status)
        if response.has_redirect_location:
            answer += f", pointing to {response.headers['Location']}"
        raise UnreachableError(f"a proxy or another server answered {answer}")

    def _retry(self, attempt: Callable[[], Answer], patience: float | None) -> Answer:
        patience = self.patience if patience is None else patience
        failed_at, limited_at, pause, has_warned = None, None, _FIRST_PAUSE, False
        while True:
            try:
                return attempt()
            except (ApiError, UnreachableError, httpx.TransportError) as error:
                if isinstance(error, ApiError) and error.status not in _TEMPORARY_STATUSES:
                    raise
                if isinstance(error, ApiError) and error.status == 429:
                    limited_at = limited_at or time.monotonic()
                    waited = time.monotonic() - limited_at
                    if waited >= max(patience, self.min_patience_with_limits):
                        raise
                    # Spread out, so that a site's tasks do not all come back at once.
                    time.sleep((error.retry_after or 1) + random.SystemRandom().random() / 4)
                    continue
                certificate = explain_certificate(error)
                # Where calls have worked before, this may be a proxy's fallback certificate.
                if certificate and not self._has_answered and patience < math.inf:
                    raise InputError(f"the certificate of {self.url} {certificate}") from None
                cause = f"its certificate {certificate}" if certificate else str(error)
                cause = cause or type(error).__name__
            message = f"cannot reach the coordinator at {self.url}{self._via}: {cause}"
            failed_at = failed_at or time.monotonic()
            waited = time.monotonic() - failed_at
            if waited >= patience:
                raise UnreachableError(message)
            if waited > _WARN_AFTER_SECONDS and not has_warned:
                has_warned = True
                log.warning("%s; still trying", message)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    yield from iter(partial(file.read, _BLOCK), b"")
