"""Admits tunnels by their token, and connects each of their pipes to Redis.

A tunnel is for tasks or for bare groups. A task brings the Redis login of its assignment, and the
token adds no right to it. Bare groups get a Redis user that can use only their token's keys.
"""

import asyncio
import json
import logging
import resource
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from pydantic import Field, TypeAdapter, ValidationError
from websockets.asyncio.connection import Connection
from websockets.http11 import Request, Response
from websockets.server import ServerProtocol

from plait.api.errors import ApiError, UnreachableError
from plait.api.schemas import Problem, Role
from plait.errors import TransportError
from plait.transport.tunnel import GROUPS_QUERY, NOT_A_WEBSOCKET, PATH
from plait.transport.tunnel.multiplexer import (
    BLOCK_BYTES,
    MAX_MESSAGE_BYTES,
    Kind,
    Multiplexer,
    Pipe,
    ProtocolError,
)
from plait.transport.urls import USER_PREFIX
from plait_coordinator.gateway.commands import CommandFilter
from plait_coordinator.gateway.upstream import (
    LoginError,
    RedisConnection,
    Upstream,
    key_suffix,
    namespace_of,
)

log = logging.getLogger(__name__)

_MAX_TUNNELS_PER_TOKEN, _MAX_PIPES = 1024, 4096
_MAX_UNREAD_BYTES = 32 << 20
_RECHECK_SECONDS = 5.0
# A bare group's relay is silent while its process holds the GIL, so this is generous.
_SILENCE_SECONDS = 60.0
_Text = Annotated[str, Field(max_length=1024)]
_OPEN: TypeAdapter[tuple[int, str, str]] = TypeAdapter(tuple[int, _Text, _Text])


class Holder(NamedTuple):
    """Whose token it is, and whether the coordinator gives each task a Redis user."""

    name: str
    role: Role
    has_task_users: bool


Identify = Callable[[str], Awaitable[Holder]]
"""Looks up the value of an Authorization header, which counts as one of the token's requests.

Raises `ApiError` or `UnreachableError`.
"""


class Gateway:
    """Use it from one event loop."""

    def __init__(self, redis_url: str, identify: Identify) -> None:
        self._upstream, self._identify = Upstream(redis_url), identify
        self._open_tunnels: Counter[str] = Counter()
        with suppress(ValueError, OSError):  # Each pipe takes a file descriptor.
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def serve(self, client: socket.socket, head: bytes) -> None:
        """Answer the HTTP request `head`, which was read from `client`, and serve its tunnel."""
        loop, protocol = asyncio.get_running_loop(), ServerProtocol(max_size=MAX_MESSAGE_BYTES)
        protocol.receive_data(head)
        with client, suppress(OSError):
            request = next(iter(protocol.events_received()), None)
            if not isinstance(request, Request):
                return
            try:
                tunnel = await self._admit(request)
            except ApiError as error:
                await loop.sock_sendall(client, _problem(protocol, error).serialize())
                return
            self._open_tunnels[tunnel.holder.name] += 1
            try:
                protocol.send_response(response := protocol.accept(request))
                await loop.sock_sendall(client, b"".join(protocol.data_to_send()))
                if response.status_code == 101:
                    _, websocket = await loop.connect_accepted_socket(
                        lambda: Connection(protocol, max_queue=4), client.dup()
                    )
                    await tunnel.run(websocket)
            finally:
                self._open_tunnels[tunnel.holder.name] -= 1

    async def _admit(self, request: Request) -> "_Tunnel":
        target = urlsplit(request.path)
        if not target.path.endswith(PATH):
            raise ApiError(f"the only WebSocket here is {PATH}", 404)
        if not request.headers.get_all("Upgrade"):
            raise ApiError(NOT_A_WEBSOCKET, 426)
        identify = partial(self._identify, ",".join(request.headers.get_all("Authorization")))
        try:
            holder = await identify()
        except UnreachableError:
            raise ApiError("the gateway cannot reach the coordinator", 503) from None
        for_groups = target.query == GROUPS_QUERY
        use, role = ("bare groups", "analyst") if for_groups else ("tasks", "site")
        if holder.role not in ("admin", role):
            raise ApiError(f"{use} need a token with the role {role!r}, not {holder.role!r}", 403)
        if for_groups and not holder.has_task_users:
            raise ApiError("bare groups need Redis ACL users, which this hub does not make", 409)
        if self._open_tunnels[holder.name] >= _MAX_TUNNELS_PER_TOKEN:
            raise ApiError(f"this token has {_MAX_TUNNELS_PER_TOKEN} tunnels open already", 429)
        namespace = namespace_of(holder.name) if for_groups else None
        try:
            await self._upstream.tags(namespace)
        except TransportError as error:
            log.warning("a tunnel is refused: %s", error)
            raise ApiError("the gateway cannot use Redis; see its log", 503) from None
        return _Tunnel(self._upstream, holder, identify, namespace)


def _problem(protocol: ServerProtocol, error: ApiError) -> Response:
    title = protocol.reject(error.status, "").reason_phrase
    problem = Problem(title=title, status=error.status, detail=str(error))
    response = protocol.reject(error.status, problem.model_dump_json())
    del response.headers["Content-Type"]
    response.headers["Content-Type"] = "application/problem+json"
    if error.retry_after is not None:
        response.headers["Retry-After"] = f"{error.retry_after:.0f}"
    return response


class _Tunnel:
    """An admitted tunnel. `namespace` is None if it is for tasks."""

    def __init__(
        self,
        upstream: Upstream,
        holder: Holder,
        identify: Callable[[], Awaitable[Holder]],
        namespace: str | None,
    ) -> None:
        self.holder = holder
        self._upstream, self._identify, self._namespace = upstream, identify, namespace

    async def run(self, websocket: Connection) -> None:
        self._ends = Multiplexer(websocket, _SILENCE_SECONDS, _MAX_UNREAD_BYTES)
        self._ends.start(self._announce_shards())
        self._ends.start(self._end_with_token())
        await self._ends.run(self._on_message)

    async def _announce_shards(self) -> None:
        announced = None
        while True:
            if (tags := await self._upstream.tags(self._namespace)) != announced:
                await self._ends.send(Kind.SHARDS, body=json.dumps(announced := tags).encode())
            await asyncio.sleep(_RECHECK_SECONDS)

    async def _end_with_token(self) -> None:
        """End the tunnel once its token is revoked or expired, but not for want of an answer."""
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            try:
                self.holder = await self._identify()
            except (ApiError, UnreachableError) as error:
                if getattr(error, "status", None) == 401:
                    log.info("the tunnel of %r is closed: %s", self.holder.name, error)
                    self._ends.abort()

    def _on_message(self, kind: int, number: int, body: bytes) -> None:
        if kind != Kind.OPEN:
            return
        if number in self._ends.pipes or len(self._ends.tasks) > _MAX_PIPES:
            raise ProtocolError
        try:
            shard, user, password = _OPEN.validate_json(body)
        except ValidationError:
            raise ProtocolError from None
        self._ends.add_pipe(number, partial(self._connect, shard, user, password))

    async def _connect(self, shard: int, user: str, password: str, pipe: Pipe) -> None:
        suffix = None if self._namespace is None else key_suffix(self._namespace).encode()
        commands = CommandFilter(suffix)
        async with self._upstream.connect(shard) as redis:
            try:
                await self._log_in(redis, user, password)
            except LoginError as error:
                refusal = f"-{error}\r\n".encode()
            else:

                async def write(data: memoryview) -> None:
                    if not redis.writer.is_closing():
                        redis.writer.write(commands.feed(data))
                        await redis.writer.drain()

                await pipe.splice(partial(redis.reader.read, BLOCK_BYTES), write)
                return
        await _refuse_each_command(pipe, commands, refusal)

    async def _log_in(self, redis: RedisConnection, user: str, password: str) -> None:
        if self._namespace is not None:
            await self._upstream.log_in_to_namespace(redis, self._namespace)
        elif self.holder.has_task_users and not user.startswith(USER_PREFIX):
            raise LoginError("NOAUTH the tunnel takes only the login of a task")
        else:
            await redis.log_in(user, password)
        await self._upstream.select_database(redis)


async def _refuse_each_command(pipe: Pipe, commands: CommandFilter, refusal: bytes) -> None:
    """Answer as Redis does without a login. Closing the pipe would look like a cut link."""
    replies: asyncio.Queue[bytes] = asyncio.Queue(16)

    async def write(data: memoryview) -> None:
        before = commands.commands
        commands.feed(data)
        for _ in range(commands.commands - before):
            await replies.put(refusal)

    await pipe.splice(replies.get, write)
