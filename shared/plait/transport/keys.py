"""The name of every Redis key.

    plait:GROUP:ATTEMPT:WRITER:READER:RUN/CHANNEL:{TAG}

A stream has one writer and is addressed to one reader or to `all`, so ACL key patterns can limit
what a rank writes and reads. RUN differs each time the ranks join, so the keys of an earlier run
are never read. A *lane* is an index into the list of shards, and TAG hashes to that lane's shard.
READER is `reducer` in a stream of terms for a reducer.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote, unquote

REDUCER = -1
"""A `Stream`'s reader, if that is a reducer."""
REDUCER_CHANNEL = "reduce."
"""How the name of each channel that a reducer serves begins."""
REDUCER_SEATS = tuple(f"plait-reducer:seat:{number}" for number in range(16))
"""Pub/sub channels. Each reducer subscribes to one, and is asked for its service there."""

_RESULTS_KEY = re.compile(r"plait:([^:]+):(\d+):0:all:(\w+)/(reduce\.[\d.]+):\{(.+)\}")


class Stream(NamedTuple):
    """One of a channel's streams. A `reader` of None means all ranks."""

    writer: int
    reader: int | None = None
    lane: int = 0


def _escape(name: str) -> str:
    return quote(name, safe="")


def group_pattern(group: str, attempt: int | None = None) -> str:
    """Matches every key of a group, or of one of its attempts."""
    return f"plait:{_escape(group)}:{'' if attempt is None else f'{attempt}:'}*"


@dataclass(frozen=True)
class Keys:
    """The keys of one attempt of a group."""

    group: str
    attempt: int
    run: str = ""

    @property
    def _prefix(self) -> str:
        return f"plait:{_escape(self.group)}:{self.attempt}"

    def key(self, stream: Stream, channel: str, tag: str) -> str:
        reader = {None: "all", REDUCER: "reducer"}.get(stream.reader, stream.reader)
        return f"{self._prefix}:{stream.writer}:{reader}:{self.run}/{_escape(channel)}:{{{tag}}}"

    def presence(self, rank: int, nonce: str) -> str:
        """The pub/sub channel to which a rank's process stays subscribed while it lives."""
        return f"{self._prefix}:{rank}:all:{nonce}"

    def run_pattern(self) -> str:
        return f"{self._prefix}:*:{self.run}/*"


def parse_results_key(key: str) -> tuple[Keys, str, str]:
    """The keys, channel and tag of a stream for a reducer's results."""
    if not (found := _RESULTS_KEY.fullmatch(key)):
        raise ValueError("not the key of a reducer's results")
    group, attempt, run, channel, tag = found.groups()
    return Keys(unquote(group), int(attempt), run), channel, tag


def serving_channel(results_key: str) -> str:
    """The pub/sub channel to which a reducer stays subscribed while it serves that stream."""
    return f"plait-reducer:serving:{results_key}"


def taken_seats(subscribers: Iterable[tuple[object, int]]) -> list[int]:
    """The seats that have a reducer, from the reply to PUBSUB NUMSUB on `REDUCER_SEATS`."""
    return [seat for seat, (_, count) in enumerate(subscribers) if count]
