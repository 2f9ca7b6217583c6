"""What happens around every route: the path prefix, the token, its limit, and the body's size."""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plait.api.work import MAX_BODY_BYTES
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.problems import problem
from plait_coordinator.routes.dependencies import Caller, authenticate

_LEASE_CALL = re.compile(r"/v1/workers/([^/]+)(/heartbeat|/assignments)?")
_MIN_LEASE_CALLS_PER_SECOND = 200
_LINGER_SECONDS, _LINGER_IDLE_SECONDS = 30.0, 2.0


@dataclass
class BodyLimit:
    """The largest body allowed. A route that streams to disk raises `limit` before reading."""

    limit: int = MAX_BODY_BYTES
    used: int = 0

    def check(self, size: int) -> None:
        if size > self.limit:
            raise HTTPException(413, f"the body is over its limit of {self.limit >> 20:,} MiB")


class _RevokedError(BaseException):
    """Not an `Exception`, since FastAPI's handlers would think that the response had started."""


class AuthMiddleware:
    """Checks the token before FastAPI reads the body, and counts the body's bytes as they arrive.

    An upload or a long poll can outlast a token, so the token is checked again with each piece of
    the body, and before a GET is answered.
    """

    def __init__(self, app: ASGIApp, coordinator: Coordinator) -> None:
        self._app, self._coordinator = app, coordinator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith("/v1/"):
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        body_limit = scope["plait.body_limit"] = BodyLimit()

        async def counted() -> Message:
            body_limit.check(int(headers.get("Content-Length", 0)))
            message = await receive()
            if body := message.get("body"):
                body_limit.used += len(body)
                body_limit.check(body_limit.used)
                authenticate(self._coordinator, headers)
            return message

        async def checked(message: Message) -> None:
            if message["type"] == "http.response.start":
                if scope["method"] == "GET" and self._refusal(headers):
                    raise _RevokedError
                message["headers"] = [*message["headers"], (b"cache-control", b"no-store")]
            await send(message)

        if (refusal := self._refusal(headers, scope)) is None:
            try:
                await self._app(scope, counted, checked)
            except _RevokedError:
                refusal = self._refusal(headers)
        if refusal is not None:
            await refusal(scope, receive, send)

    def _refusal(self, headers: Headers, to_count: Scope | None = None) -> ASGIApp | None:
        try:
            caller = authenticate(self._coordinator, headers)
            if to_count is not None:
                self._count(caller, to_count)
        except HTTPException as error:
            return problem(error.status_code, error.detail, error.headers)
        return None

    def _count(self, caller: Caller, scope: Scope) -> None:
        """A worker's own calls are counted apart, so that busy tasks cannot cost it its lease."""
        coordinator, worker = self._coordinator, None
        limit = caller.max_requests or coordinator.settings.max_requests
        if (call := _LEASE_CALL.fullmatch(scope["path"])) and scope["method"] != "PUT":
            member = coordinator.workers.members.get(call[1])
            if member and (caller.role == "admin" or caller.site == member.registration.site):
                worker, limit = call[1], max(limit, _MIN_LEASE_CALLS_PER_SECOND)
        coordinator.requests.count((caller.name, worker), limit)


class LingerMiddleware:
    """After an early answer, such as a refusal, reads and discards the rest of the request.

    Closing a connection with unread bytes resets it. A proxy that is still sending the body then
    loses the answer and reports 502, which a client takes for an outage and retries.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(raw=scope.get("headers", []))
        has_more = headers.get("Content-Length", "0") != "0" or "Transfer-Encoding" in headers
        if scope["type"] != "http" or not has_more:
            await self._app(scope, receive, send)
            return

        async def tracked() -> Message:
            nonlocal has_more
            message = await receive()
            has_more = message.get("more_body", False)
            return message

        async def lingering(message: Message) -> None:
            if has_more and message["type"] == "http.response.body":
                await send({**message, "more_body": True})
                if message.get("more_body"):
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LINGER_SECONDS):
                        while has_more:
                            await asyncio.wait_for(tracked(), _LINGER_IDLE_SECONDS)
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, tracked, lingering)


# A path, and nothing that a client could take for another host.
_PREFIX = re.compile(r"(/[\w.~%+@:=-]+)+", re.ASCII)


class PrefixMiddleware:
    """Adds a reverse proxy's path prefix, such as `/plait`, to `Location` headers.

    The prefix is `X-Forwarded-Prefix` or the public URL's path. Web pages use relative addresses.
    """

    def __init__(self, app: ASGIApp, coordinator: Coordinator) -> None:
        self._app = app
        self._public_path = urlsplit(coordinator.settings.public_url or "").path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(raw=scope.get("headers", []))
        prefix = headers.get("X-Forwarded-Prefix", self._public_path).rstrip("/")
        if scope["type"] != "http" or not _PREFIX.fullmatch(prefix):
            await self._app(scope, receive, send)
            return
        # Some proxies pass the prefix on, and so does a client that follows `Location` directly.
        if prefix not in ("/v1", "/dashboard") and f"{scope['path']}/".startswith(f"{prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(prefix)}

        async def send_with_prefix(message: Message) -> None:
            if message["type"] == "http.response.start":
                answer = MutableHeaders(scope=message)
                if location := answer.get("Location"):
                    local = urlsplit(location)._replace(scheme="", netloc="")
                    answer["Location"] = prefix + local.geturl()
            await send(message)

        await self._app(scope, receive, send_with_prefix)
