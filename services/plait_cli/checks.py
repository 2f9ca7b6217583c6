"""The checks of `plait doctor`. A finding that is not `ok` has its remedy in `mend`."""

import io
import os
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import redis

from plait.api.connection import PROXY_LIMIT_ADVICE, Connection
from plait.api.errors import ApiError, UnreachableError
from plait.api.schemas import RedisStatus, Status, expiry_warning
from plait.api.work import PROTOCOL
from plait.errors import InputError, PlaitError
from plait.policy import load_policy
from plait.transport import urls
from plait.transport.connections import connection_options
from plait.transport.https import explain_certificate

_TIMEOUT_SECONDS = 5.0
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_NO_TASK_USERS = (
    "tasks have no Redis users of their own, so every site holds the one Redis password: it can "
    "read and change every job's streams, and revoking its token does not shut it out of Redis"
)


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "warning", "failed"]
    detail: str
    mend: str | None = None


def check_cluster(
    url: str, token: str | None, ca: Path | None, site: str | None, redis_url: str | None
) -> Iterator[Finding]:
    """Check the coordinator, the token and Redis, stopping at a failure that blocks the rest."""
    try:
        connection = Connection(url, token, ca, patience=0, timeout=_TIMEOUT_SECONDS)
        connection.call("GET", "/healthz")
    except PlaitError as error:
        mend = "check PLAIT_URL and PLAIT_CA, that the coordinator runs, and that its port is open"
        yield Finding("coordinator", "failed", str(error), mend)
        return
    if _is_unencrypted(connection.url):
        mend = "give the coordinator --tls-cert and --tls-key, or put a TLS proxy before it"
        detail = f"{connection.url} has no TLS, so tokens and results travel in the clear"
        yield Finding("coordinator", "warning", detail, mend)
    else:
        yield Finding("coordinator", "ok", f"{connection.url} answers")
    try:
        status = Status.model_validate_json(connection.call("GET", "/v1/status"))
        yield from _check_uploads(connection)
    except UnreachableError as error:
        yield Finding("proxy", "failed", str(error), "have the proxy pass on everything under /v1/")
        return
    except ApiError as error:
        mend = "an admin makes one with `plait sites add` or `plait tokens add`; set PLAIT_TOKEN"
        yield Finding("token", "failed", str(error), mend)
        return
    finally:
        connection.close()
    yield _check_token(status, site)
    if warning := expiry_warning(status.expires_at):
        detail = f"{status.name!r} {warning}, on {status.expires_at:%Y-%m-%d at %H:%M} UTC"
        yield Finding("expiry", "warning", detail, "ask the admin for a new token before then")
    yield _check_versions(status)
    if status.redis is not None:
        yield from _check_redis_settings(status.redis)
        yield from _check_shards(status.redis, redis_url, ca)


def _check_uploads(connection: Connection) -> Iterator[Finding]:
    """Send more than nginx's default limit of 1 MiB, to a route that stores nothing."""
    connection.timeout = 30.0
    try:
        connection.upload("/v1/status", io.BytesIO(bytes(2 << 20)))
    except (ApiError, UnreachableError) as error:
        # The coordinator itself refuses this upload too, with another status.
        if getattr(error, "status", None) == 413:
            detail = "a proxy refuses an upload of 2 MiB, so jobs with larger files will fail"
            yield Finding("proxy", "failed", detail, PROXY_LIMIT_ADVICE)


def _is_unencrypted(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme in ("http", "redis") and parts.hostname not in _LOOPBACK


def _check_token(status: Status, site: str | None) -> Finding:
    detail = f"{status.name!r} has the role {status.role}"
    detail += f", for site {status.site!r}" if status.site else ""
    mend = f"use the token from `plait sites add {site}`"
    if site is None or status.site == site:
        return Finding("token", "ok", detail)
    if status.role == "admin":
        return Finding("token", "warning", f"{detail}, which is more than a worker needs", mend)
    return Finding("token", "failed", f"{detail}, and cannot run a worker of {site!r}", mend)


def _check_versions(status: Status) -> Finding:
    ours = version("plait")
    detail = f"Plait is {ours} here and {status.version} at the coordinator"
    if status.protocol != PROTOCOL:
        detail += f", with the protocols {PROTOCOL} and {status.protocol}"
        return Finding("versions", "failed", detail, "upgrade the older")
    if status.version != ours:
        return Finding("versions", "warning", detail, "install the same release everywhere")
    return Finding("versions", "ok", detail)


def _check_redis_settings(status: RedisStatus) -> Iterator[Finding]:
    if status.problem is not None:
        detail = f"the coordinator cannot use Redis: {status.problem}"
        yield Finding("redis", "failed", detail, "mend Redis, or the coordinator's Redis URL")
        return
    for warning in status.warnings:
        yield Finding("redis", "warning", warning, "change that at the Redis server")
    if status.task_users:
        yield Finding(
            "task users", "ok", "each task gets a Redis user, which ends with its attempt"
        )
    else:
        mend = "let the coordinator's Redis user run ACL, and start it with --task-users required"
        yield Finding("task users", "warning", _NO_TASK_USERS, mend)


def _check_shards(status: RedisStatus, own_url: str | None, ca: Path | None) -> Iterator[Finding]:
    """Connect to each shard without a login. A request for one proves that it can be reached."""
    url = urls.trusting(urls.anonymous(own_url or status.url), ca)
    options = connection_options(url, _TIMEOUT_SECONDS)
    host, port = options.get("host", "localhost"), options.get("port", 6379)
    places = {options.get("path") or f"{host}:{port}": options}
    for shard in status.shards if len(status.shards) > 1 else ():
        host, _, port = shard.rpartition(":")
        places[shard] = options | {"host": host, "port": int(port)}
    for address, place in places.items():
        yield _ping_redis(address, place)
    if _is_unencrypted(url):
        detail = "Redis is reached without TLS, so logins and each part's sums travel in the clear"
        yield Finding("redis", "warning", detail, "give Redis a tls-port, and use rediss://")


def _ping_redis(address: str, options: dict[str, object]) -> Finding:
    pool = redis.ConnectionPool(**options)  # type: ignore[arg-type]
    try:
        redis.Redis(connection_pool=pool).ping()
    except (redis.AuthenticationError, redis.exceptions.NoPermissionError):
        return Finding("redis", "ok", f"{address} answers, and asks for a login")
    except (redis.RedisError, OSError) as error:
        mend = "open the way to that port, or set the coordinator's --public-redis-url"
        if certificate := explain_certificate(error):
            mend = certificate.rpartition("; ")[2]
        return Finding("redis", "failed", f"cannot reach {address} from here: {error}", mend)
    finally:
        pool.disconnect()
    detail = f"{address} asks for no login, so whoever reaches it can read and change every stream"
    return Finding("redis", "warning", detail, "set requirepass at the Redis server")


def check_data(folder: Path) -> Finding:
    """Looks at names and permissions, and opens no file."""
    if not folder.is_dir():
        return Finding("data", "failed", f"{folder} is not a folder", "mend --data, or its mount")
    unreadable: list[str] = []
    files = 0
    walk = os.walk(folder, onerror=lambda error: unreadable.append(error.filename))
    for place, _, names in walk:
        paths = [Path(place, name) for name in names]
        unreadable += [str(path) for path in paths if not os.access(path, os.R_OK)]
        files += len(paths)
    if unreadable:
        detail = f"{unreadable[0]} cannot be read" + f", nor {len(unreadable) - 1} more" * (
            len(unreadable) > 1
        )
        return Finding("data", "failed", detail, f"give user {os.getuid()} leave to read it")
    if not files:
        return Finding("data", "warning", f"{folder} is empty", "check --data, or its mount")
    return Finding("data", "ok", f"{folder} holds {files:,} readable file{'s' * (files > 1)}")


def check_policy(name: str) -> Finding:
    try:
        policy = load_policy(name)
    except InputError as error:
        return Finding("policy", "failed", str(error), "mend the file, or use `guarded`")
    if policy.row_level:
        detail = f"{name} lets values of single rows leave the site"
        return Finding("policy", "warning", detail, "use `guarded`, unless the cluster is your own")
    return Finding("policy", "ok", f"{name} refuses whatever is known to show single rows")
