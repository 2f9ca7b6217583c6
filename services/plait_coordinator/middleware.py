"""What happens to a request before a route sees it: the path prefix, the token and the size."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plait.api.work import MAX_BODY_BYTES
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.problems import problem
from plait_coordinator.routes.dependencies import authenticate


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

        if (refusal := self._refusal(headers)) is None:
            try:
                await self._app(scope, counted, checked)
            except _RevokedError:
                refusal = self._refusal(headers)
        if refusal is not None:
            await refusal(scope, receive, send)

    def _refusal(self, headers: Headers) -> ASGIApp | None:
        try:
            authenticate(self._coordinator, headers)
        except HTTPException as error:
            return problem(error.status_code, error.detail, error.headers)
        return None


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
