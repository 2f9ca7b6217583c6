"""A Redis ACL user for each task.

The user writes only its rank's streams, and reads only those and the ones meant for it or for all.
Its password is derived from a secret and the task, so nothing is stored: a coordinator that has
restarted hands out the same login, and makes the same user on a Redis that has forgotten it.
"""

import hashlib
import hmac
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import redis
from redis.exceptions import ClusterDownError, OutOfMemoryError, ReadOnlyError, TryAgainError

from plait.transport.keys import group_pattern
from plait.transport.shards import Shard
from plait.transport.urls import USER_PREFIX, as_user

Rank = tuple[str, int, int]
"""A group's name, an attempt and a rank."""

# SCAN is not among them: it shows the names of keys outside a user's patterns.
_COMMANDS = (
    *("xadd", "xtrim", "xdel", "unlink", "expire"),
    *("xread", "xrange", "xrevrange", "exists"),
    *("subscribe", "pubsub|numsub", "cluster|slots", "select", "ping"),
)
# Replies that tell of a passing state, and not of what the server allows.
_PASSING = ("BUSY", "MISCONF", "NOREPLICAS")
_PASSING_ERRORS = (OutOfMemoryError, ReadOnlyError, ClusterDownError, TryAgainError)


class TaskUsers:
    """The users of one coordinator. Those of another, on the same Redis, are left alone."""

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()
        self._prefix = f"{USER_PREFIX}{self._derive('owner')[:8]}."

    def url(self, url: str, task: Rank) -> str:
        """`url` with the task's login in place of its own."""
        name = self._name(task)
        return as_user(url, name, self._derive(name))

    def keep(self, shards: Sequence[Shard], tasks: Collection[Rank]) -> str | None:
        """Leave every shard with the users of `tasks` alone. Gives Redis's reason if it refuses.

        Deleting a user also closes its connections.
        """
        for shard in shards:
            if refusal := shard.call(partial(self._keep, tasks)):
                return f"Redis at {shard.address} refuses to manage ACL users: {refusal}"
        return None

    def _keep(self, tasks: Collection[Rank], client: Any) -> str | None:
        wanted = {self._name(task): task for task in tasks}
        # Making and deleting this one shows that the server allows it, even while no task runs.
        trial = f"{self._prefix}trial"
        try:
            present = {name for name in client.acl_users() if name.startswith(self._prefix)}
            batch = client.pipeline(transaction=False)
            batch.execute_command("ACL SETUSER", trial, "reset", "%R~plait:")
            batch.execute_command("ACL DELUSER", trial, *(present - wanted.keys()))
            for name in wanted.keys() - present:
                batch.execute_command("ACL SETUSER", name, *self._rules(wanted[name]))
            # Raised by redis-py, an error would quote its command, and with it a password's hash.
            for reply in batch.execute(raise_on_error=False):
                if isinstance(reply, Exception):
                    raise reply
        except redis.ResponseError as error:
            if isinstance(error, _PASSING_ERRORS) or str(error).startswith(_PASSING):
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
            f"&{keys}{rank}:all:*",
            *(f"+{command}" for command in _COMMANDS),
        ]

    def _name(self, task: Rank) -> str:
        return self._prefix + ".".join(map(str, task))

    def _derive(self, purpose: str) -> str:
        return hmac.new(self._secret, purpose.encode(), "sha256").hexdigest()
