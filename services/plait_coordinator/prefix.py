"""Serves the API under a path prefix, such as `/plait`, that a reverse proxy adds.

The prefix is the header `X-Forwarded-Prefix`, or else the path of the public URL. Only `Location`
needs it. The dashboard, `/docs` and the OpenAPI document use relative addresses.
"""

import re
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plait_coordinator.coordinator import Coordinator

# A path, and nothing that a client could take for another host.
_PREFIX = re.compile(r"(/[\w.~%+@:=-]+)+", re.ASCII)


class PrefixMiddleware:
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
