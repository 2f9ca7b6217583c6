"""What the coordinator does in Redis: delete old keys, check the server, and manage task users."""

import hashlib
import hmac
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import redis
from redis.exceptions import ClusterDownError, OutOfMemoryError, ReadOnlyError, TryAgainError

from plait.errors import TransportError
from plait.transport.keys import group_pattern
from plait.transport.server import OLDEST_SUPPORTED, OLDEST_USABLE, parse_version
from plait.transport.shards import Shard, open_shards
from plait.transport.urls import USER_PREFIX, as_user

Rank = tuple[str, int, int]
"""A group's name, an attempt and a rank."""

# SCAN is left out, because it shows the names of keys outside a user's patterns.
_COMMANDS = (
    *("xadd", "xtrim", "xdel", "unlink", "expire"),
    *("xread", "xrange", "xrevrange", "exists"),
    *("subscribe", "pubsub|numsub", "cluster|slots", "select", "ping"),
)
# A selector, so that a rank may publish nothing but its requests to reducers.
_ASK_REDUCERS = "(resetchannels &plait-reducer:seat:* +publish)"
REDUCER_USER = "plait-reducer"
REDUCER_RULES = (
    *("%R~plait:*:reducer:*/reduce.*", "~plait:*:0:all:*/reduce.*", "&plait-reducer:*"),
    *("+xread", "+xrange", "+xadd", "+subscribe", "+pubsub|numsub"),
    *("+cluster|slots", "+select", "+ping"),
)
"""A reducer may read the terms that are addressed to it, and write results."""
# Errors that mean a temporary state, and not that the server forbids ACL commands.
_TEMPORARY_CODES = ("BUSY", "MISCONF", "NOREPLICAS")
_TEMPORARY_ERRORS = (OutOfMemoryError, ReadOnlyError, ClusterDownError, TryAgainError)
_RETRY_SECONDS = 2.0


def delete_group(url: str, name: str, attempt: int | None = None) -> None:
    """Delete the keys of a group, or of one of its attempts."""
    with open_shards(url, _RETRY_SECONDS) as shards:
        for shard in shards:
            shard.delete_matching(group_pattern(name, attempt))


def _info(client: Any) -> dict[str, Any]:
    try:
        return dict(client.info())
    except redis.ResponseError:  # a service that hides INFO
        return {}


def _try_write(key: str, tasks_share_login: bool, client: Any) -> None:
    """Send a write that stores nothing. Redis refuses it whenever it would refuse a task's."""
    try:
        client.xadd(key, {"f": ""}, nomkstream=True)
    except redis.exceptions.NoPermissionError:
        if tasks_share_login:
            raise
        client.unlink(key)  # the one write that a coordinator's own login must have


def check_server(url: str, *, tasks_share_login: bool = True) -> list[str]:
    """Warnings about settings that would hurt jobs.

    Raises `TransportError` if Redis cannot be reached, is too old or refuses writes.
    """
    warnings = []
    with open_shards(url, _RETRY_SECONDS) as shards:
        for shard in shards:
            info = shard.call(_info)
            version = str(info.get("redis_version", "7.0"))
            too_old = f"Redis at {shard.address} is version {version}; Plait needs 7.0 or newer"
            if parse_version(version) < OLDEST_USABLE:
                raise TransportError(too_old)
            if parse_version(version) < OLDEST_SUPPORTED:
                warnings.append(too_old)
            shard.call(partial(_try_write, f"plait::probe:{{{shard.tag}}}", tasks_share_login))
            policy = info.get("maxmemory_policy", "noeviction")
            if policy != "noeviction":
                warnings.append(
                    f"Redis at {shard.address} evicts keys (maxmemory-policy {policy}), so jobs "
                    "restart whenever it fills up; set maxmemory-policy to noeviction"
                )
    return warnings


def group_rules(key_suffix: str) -> list[str]:
    """The ACL rules of a user for bare groups, whose keys all end in a pattern.

    Beyond a task's commands, it has those of PyTorch's store, and SCAN to delete a group's keys.
    """
    commands = (*_COMMANDS, "@hash", "@transaction", "scan")
    access = (f"~plait:*{key_suffix}", "&plait:*", _ASK_REDUCERS)
    return ["reset", "resetchannels", "on", *access, *(f"+{command}" for command in commands)]


class AclUsers:
    """A Redis ACL user for each task of one coordinator. Other coordinators' are left alone.

    A user may write only its rank's streams, and read only those addressed to its rank or to all.
    Its password is derived from a secret and the task, so nothing is stored: a restarted
    coordinator hands out the same login, and can create the same user on a restarted Redis.

    With a `reducer_password` there is also a user for reducers.
    """

    def __init__(self, secret: str, reducer_password: str | None = None) -> None:
        self._secret, self._reducer_password = secret.encode(), reducer_password
        self._prefix = f"{USER_PREFIX}{self._derive('owner')[:8]}."

    def url(self, url: str, task: Rank) -> str:
        """`url` with the task's login in place of its own."""
        name = self._name(task)
        return as_user(url, name, self._derive(name))

    def keep(self, shards: Sequence[Shard], tasks: Collection[Rank]) -> str | None:
        """Create the users of `tasks` on every shard, and delete and disconnect all others.

        Returns Redis's reason if it refuses.
        """
        for shard in shards:
            if refusal := shard.call(partial(self._keep, tasks)):
                return f"Redis at {shard.address} refuses to manage ACL users: {refusal}"
        return None

    def _keep(self, tasks: Collection[Rank], client: Any) -> str | None:
        wanted = {self._name(task): task for task in tasks}
        # A trial user shows whether the server allows ACL commands, even while no task runs.
        trial = f"{self._prefix}trial"
        try:
            present = {name for name in client.acl_users() if name.startswith(self._prefix)}
            batch = client.pipeline(transaction=False)
            batch.execute_command("ACL SETUSER", trial, "reset", "%R~plait:")
            batch.execute_command("ACL DELUSER", trial, *(present - wanted.keys()))
            for name in wanted.keys() - present:
                batch.execute_command("ACL SETUSER", name, *self._rules(wanted[name]))
            if self._reducer_password:
                digest = hashlib.sha256(self._reducer_password.encode()).hexdigest()
                login = ("reset", "resetchannels", "on", f"#{digest}")
                batch.execute_command("ACL SETUSER", REDUCER_USER, *login, *REDUCER_RULES)
            # An error raised by redis-py would quote the command, which has a password's hash.
            for reply in batch.execute(raise_on_error=False):
                if isinstance(reply, Exception):
                    raise reply
        except redis.ResponseError as error:
            if isinstance(error, _TEMPORARY_ERRORS) or str(error).startswith(_TEMPORARY_CODES):
                raise
            return str(error)
        return None

    def _rules(self, task: Rank) -> list[str]:
        group, attempt, rank = task
        keys = group_pattern(group, attempt).removesuffix("*")
        digest = hashlib.sha256(self._derive(self._name(task)).encode()).hexdigest()
        return [
            *("reset", "resetchannels", "on", f"#{digest}"),
            *(f"~{keys}{rank}:*", f"%R~{keys}*:{rank}:*", f"%R~{keys}*:all:*"),
            *(f"&{keys}{rank}:all:*", _ASK_REDUCERS),
            *(f"+{command}" for command in _COMMANDS),
        ]

    def _name(self, task: Rank) -> str:
        return self._prefix + ".".join(map(str, task))

    def _derive(self, purpose: str) -> str:
        return hmac.new(self._secret, purpose.encode(), "sha256").hexdigest()
