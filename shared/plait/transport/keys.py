"""The name of every Redis key.

    plait:GROUP:ATTEMPT:WRITER:READER:RUN/CHANNEL:{TAG}

A stream has one writer and is addressed to one reader or to `all`, so ACL key patterns can limit
what a rank writes and reads. RUN differs each time the ranks join, so the keys of an earlier run
are never read. A *lane* is an index into the list of shards, and TAG hashes to that lane's shard.
"""

from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote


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
        reader = "all" if stream.reader is None else stream.reader
        return f"{self._prefix}:{stream.writer}:{reader}:{self.run}/{_escape(channel)}:{{{tag}}}"

    def presence(self, rank: int, nonce: str) -> str:
        """The pub/sub channel to which a rank's process stays subscribed while it lives."""
        return f"{self._prefix}:{rank}:all:{nonce}"

    def run_pattern(self) -> str:
        return f"{self._prefix}:*:{self.run}/*"
