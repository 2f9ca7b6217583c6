"""What every request passes before a route sees it.

FastAPI reads a body before it looks at a token. So the token is checked here first, and the body is
counted as it comes: a stranger's is never read, and no other beyond its limit. The token is checked
again as the body comes and as a GET is answered, since an upload or a long poll may outlast it.
"""

from dataclasses import dataclass

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plait.api.work import MAX_BODY_BYTES
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.problems import problem
from plait_coordinator.routes.callers import authenticate


@dataclass
class Allowance:
    """The most bytes of a body. A route that streams to disk raises it before reading."""

    limit: int = MAX_BODY_BYTES
    used: int = 0

    def check(self, size: int) -> None:
        if size > self.limit:
            raise HTTPException(413, f"the body is over its limit of {self.limit >> 20:,} MiB")


class _RevokedError(BaseException):
    """Passes the application's own handlers, which take the answer for begun."""


class Gate:
    def __init__(self, app: ASGIApp, coordinator: Coordinator) -> None:
        self._app, self._coordinator = app, coordinator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or not route.startswith("/v1/"):
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        allowance = scope["plait.allowance"] = Allowance()

        async def counted() -> Message:
            allowance.check(int(headers.get("Content-Length", 0)))
            message = await receive()
            if body := message.get("body"):
                allowance.used += len(body)
                allowance.check(allowance.used)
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
