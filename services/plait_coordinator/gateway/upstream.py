"""The gateway's connections to its Redis. A site names a shard by number, never by address."""

import asyncio
import hashlib
import hmac
import itertools
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from redis.asyncio.connection import SSLConnection
from redis.crc import key_slot

from plait.errors import TransportError
from plait.transport.admin import group_rules
from plait.transport.connections import connection_options, is_name_mismatch
from plait.transport.resp import command
from plait.transport.shards import open_shards
from plait.transport.tunnel.multiplexer import BLOCK_BYTES

_CONNECT_SECONDS = 5.0
_MAP_SECONDS = 2.0


class LoginError(Exception):
    """Redis refused a login. The message is its error reply, which holds no password."""


class ShardAddress(NamedTuple):
    address: str
    tag: str


class RedisConnection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def require_ok(self, *words: str) -> None:
        self.writer.write(command(*(word.encode() for word in words)))
        reply = await asyncio.wait_for(self.reader.readline(), _CONNECT_SECONDS)
        if reply.startswith(b"-"):
            # Some of Redis's errors go on to quote the command.
            raise LoginError(reply[1:].decode(errors="replace").split(", with args")[0].strip())
        if reply != b"+OK\r\n":
            raise ConnectionResetError

    async def log_in(self, user: str, password: str) -> None:
        if user or password:
            await self.require_ok("AUTH", *filter(None, [user]), password)


def namespace_of(token_name: str) -> str:
    """The start of the hash tags of one token's bare groups. No job's tag has a letter."""
    return f"g{hashlib.sha256(token_name.encode()).hexdigest()[:16]}."


def key_suffix(namespace: str) -> str:
    """A pattern for the end of every key in a namespace."""
    return f":{{{namespace}*}}"


@lru_cache(maxsize=4096)
def _tag_beside(tag: str, namespace: str) -> str:
    """A tag in the namespace that has the same cluster slot as `tag`."""
    slot, tags = key_slot(tag.encode()), (f"{namespace}{number}" for number in itertools.count())
    return next(other for other in tags if key_slot(other.encode()) == slot)


class Upstream:
    """`url` has the gateway's own login, which it uses only to list shards and to make users."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._options = connection_options(url, _CONNECT_SECONDS)
        self._shards: list[ShardAddress] = []
        self._read_at, self._reading = -_MAP_SECONDS, asyncio.Lock()

    async def tags(self, namespace: str | None) -> list[str]:
        """Each shard's hash tag. While Redis is away they stay as they were, if they are known."""
        async with self._reading:
            if time.monotonic() - self._read_at >= _MAP_SECONDS:
                try:
                    self._shards = await asyncio.to_thread(self._read_shards)
                except TransportError:
                    if not self._shards:
                        raise
                self._read_at = time.monotonic()
        if namespace is None or len(self._shards) == 1:
            return [(namespace or "") + shard.tag for shard in self._shards]
        return [_tag_beside(shard.tag, namespace) for shard in self._shards]

    def _read_shards(self) -> list[ShardAddress]:
        with open_shards(self._url, 0.5 if self._shards else _MAP_SECONDS) as shards:
            return [ShardAddress(shard.address, shard.tag) for shard in shards]

    @asynccontextmanager
    async def connect(self, shard: int) -> AsyncIterator[RedisConnection]:
        """A connection that has not logged in."""
        if not 0 <= shard < len(self._shards):
            raise ConnectionRefusedError
        opening = self._open(self._shards[shard].address)
        connection = RedisConnection(*await asyncio.wait_for(opening, _CONNECT_SECONDS))
        with closing(connection.writer):
            yield connection

    async def _open(self, address: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if "path" in self._options:
            return await asyncio.open_unix_connection(address, limit=BLOCK_BYTES)
        host, _, port = address.rpartition(":")
        options: dict[str, Any] = {"ssl": self._tls, "limit": BLOCK_BYTES}
        try:
            return await asyncio.open_connection(host, port, **options)
        except ssl.SSLCertVerificationError as error:
            if not is_name_mismatch(error):
                raise
        # A cluster node's certificate may name the URL's host instead of the node's address.
        name = self._options["url_host"]
        return await asyncio.open_connection(host, port, server_hostname=name, **options)

    @cached_property
    def _tls(self) -> ssl.SSLContext | None:
        if "url_host" not in self._options:
            return None
        settings = {name: value for name, value in self._options.items() if name.startswith("ssl_")}
        return SSLConnection(**settings).ssl_context.get()

    async def select_database(self, connection: RedisConnection) -> None:
        if database := self._options.get("db"):
            await connection.require_ok("SELECT", str(database))

    async def log_in_to_namespace(self, connection: RedisConnection, namespace: str) -> None:
        """Log in as the user of one token's bare groups, and first create it if need be."""
        own = self._options.get("username") or "", self._options.get("password") or ""
        rules = group_rules(key_suffix(namespace))
        user = f"plait-groups.{namespace.rstrip('.')}"
        # It covers the rules, so that a user with an older release's rules is made anew.
        password = hmac.new(own[1].encode(), " ".join(rules).encode(), "sha256").hexdigest()
        try:
            await connection.log_in(user, password)
        except LoginError:
            await connection.log_in(*own)
            digest = hashlib.sha256(password.encode()).hexdigest()
            await connection.require_ok("ACL", "SETUSER", user, *rules, f"#{digest}")
            await connection.log_in(user, password)
