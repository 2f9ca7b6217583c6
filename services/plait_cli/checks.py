"""The checks of `plait doctor`. A finding that is not `ok` has its remedy in `mend`."""

import io
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from plait.api.connection import PROXY_LIMIT_ADVICE, Connection
from plait.api.errors import ApiError, UnreachableError
from plait.api.schemas import RedisStatus, Status, expiry_warning
from plait.api.work import PROTOCOL
from plait.errors import InputError, PlaitError
from plait.policy import load_policy
from plait.transport.https import explain_certificate
from plait.transport.tunnel.dialer import Dialer, TunnelError
from plait.transport.tunnel.relay import Relay
from plait_worker.probes import probe_directly, probe_tunnel

_TIMEOUT_SECONDS, _DIRECT_SECONDS = 5.0, 3.0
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
    url: str,
    token: str | None,
    ca: Path | None,
    site: str | None,
    redis_url: str | None,
    route: str = "auto",
) -> Iterator[Finding]:
    """Check the coordinator, the token and Redis, stopping at a failure that blocks the rest."""
    try:
        connection = Connection(url, token, ca, patience=0, timeout=_TIMEOUT_SECONDS)
        connection.call("GET", "/healthz")
    except PlaitError as error:
        yield _name_the_hop(url, token, ca, error)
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
        yield from _check_routes(status.redis, route, redis_url, ca, Dialer(url, token, ca))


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


def _name_the_hop(url: str, token: str | None, ca: Path | None, error: PlaitError) -> Finding:
    """Why the coordinator does not answer. The tunnel takes the same way, and knows its hops."""
    try:
        with suppress(InputError), closing(Relay(Dialer(url, token, ca))) as relay:
            relay.connect()
    except TunnelError as found:
        if found.hop in ("dns", "network", "certificate", "proxy"):
            check = "proxy" if found.hop == "proxy" else "coordinator"
            return Finding(check, "failed", found.problem, found.remedy)
    mend = "check PLAIT_URL and PLAIT_CA, that the coordinator runs, and that its port is open"
    return Finding("coordinator", "failed", str(error), mend)


def _check_tunnel(dialer: Dialer) -> Finding:
    try:
        with closing(Relay(dialer)) as relay:
            shards = probe_tunnel(relay)
    except TunnelError as error:
        return Finding(error.hop, "failed", error.problem, error.remedy)
    reached = "Redis" if shards == 1 else f"all {shards} shards of Redis"
    return Finding("tunnel", "ok", f"a worker can reach {reached} through {dialer.url}")


def _check_routes(
    status: RedisStatus, route: str, own_url: str | None, ca: Path | None, dialer: Dialer
) -> Iterator[Finding]:
    """Under `auto` one route is enough, and the tunnel is tried only if it is needed.

    An address that the site itself gives for Redis has to work, though.
    """
    direct = [] if route == "tunnel" else list(_check_directly(status, own_url, ca))
    failures = [finding for finding in direct if finding.verdict == "failed"]
    if route == "direct" or (route == "auto" and (own_url or not failures)):
        yield from direct
    elif (tunnel := _check_tunnel(dialer)).verdict == "ok":
        if failures:
            yield Finding("redis", "ok", f"{failures[0].detail}; so a worker takes the tunnel")
        yield tunnel
    else:
        yield from (*failures[:1], tunnel)


def _check_directly(status: RedisStatus, own_url: str | None, ca: Path | None) -> Iterator[Finding]:
    for address, error, asks_for_login in probe_directly(status, own_url, ca, _DIRECT_SECONDS):
        if error is not None:
            mend = "open the way to that port, or set the coordinator's --public-redis-url"
            if certificate := explain_certificate(error):
                mend = certificate.rpartition("; ")[2]
            yield Finding("redis", "failed", f"cannot reach {address} from here: {error}", mend)
        elif asks_for_login:
            yield Finding("redis", "ok", f"{address} answers, and asks for a login")
        else:
            detail = "asks for no login, so whoever reaches it can read and change every stream"
            mend = "set requirepass at the Redis server"
            yield Finding("redis", "warning", f"{address} {detail}", mend)
    if _is_unencrypted(own_url or status.url):
        detail = "Redis is reached without TLS, so logins and each part's sums travel in the clear"
        yield Finding("redis", "warning", detail, "give Redis a tls-port, and use rediss://")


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
