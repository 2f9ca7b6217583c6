"""Stores a tail's entries in Redis as chunks, and fetches them.

A producer appends its puts to one stream. Sums that replace some of them go to a second stream, so
a consumer that keeps up never downloads them. Both are on the producer's lane. An entry's first
chunk has the head, and later chunks have only data.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from plait.collective.channels import Channels
from plait.errors import TransportError
from plait.tail.update import Update
from plait.transport import frames
from plait.transport.frames import Frame
from plait.transport.keys import Stream
from plait.transport.shards import Shard
from plait.transport.writer import StreamWriter

Log = Literal["puts", "sums"]

# With its head, a chunk stays within one of Redis's size classes.
CHUNK_BYTES = (1 << 20) - 512
_PAGE_BYTES = 8 << 20
_MAX_PAGE_CHUNKS = 1024


class ChunkRange(NamedTuple):
    """Consecutive chunks of one of a producer's streams."""

    producer: int
    log: Log
    chunks: range


def chunks_of(update: Update) -> int:
    return max(-(-update.nbytes // CHUNK_BYTES), 1)


class TailStreams:
    """Writes this rank's streams of a tail, and reads those of every producer."""

    def __init__(self, channels: Channels, channel: str, size: int) -> None:
        self.bytes_read = 0
        self._channels, self._member, self._channel = channels, channels.membership, channel
        self._rank = self._member.rank
        self.writers: dict[Log, StreamWriter] = {
            "puts": channels.writer(f"{channel}/puts"),
            "sums": channels.writer(f"{channel}/sums"),
        }
        self.page = min(_PAGE_BYTES // min(8 * size + 1, CHUNK_BYTES), _MAX_PAGE_CHUNKS)

    def _shard(self, producer: int) -> Shard:
        return self._member.shards[producer % len(self._member.shards)]

    def _key(self, producer: int, log: Log) -> str:
        tag = self._shard(producer).tag
        return self._member.keys.key(Stream(producer), f"{self._channel}/{log}", tag)

    def append(self, log: Log, update: Update, puts: tuple[int, int], stop: int) -> range:
        """Send an entry that covers these puts and ends at position `stop`. Awaits no ack."""
        head: dict[str, Any] = {"entry": [*puts, stop, update.nbytes, update.form]}
        count, number = chunks_of(update), 0
        for index in range(count):
            data = update.data[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES].data
            number = self.writers[log].send(None, {} if index else head, data, lane=self._rank)
        return range(number - count + 1, number + 1)

    def release(self, through: int) -> None:
        """Let the next put, or `trim`, remove this rank's chunks up to a position."""
        self.writers["puts"].release(None, through, lane=self._rank)

    def trim(self) -> None:
        self.writers["puts"].trim()

    def delete(self, spans: Iterable[ChunkRange]) -> None:
        """Remove chunks from anywhere in this rank's streams."""
        numbers: dict[Log, list[str]] = {}
        for span in spans:
            numbers.setdefault(span.log, []).extend(f"{number}-0" for number in span.chunks)
        if numbers:
            keys = {self._key(self._rank, log): ids for log, ids in numbers.items()}
            self._shard(self._rank).batch(lambda b: [b.xdel(key, *keys[key]) for key in keys])

    def _ask(self, spans: Sequence[ChunkRange], batch: Any) -> None:
        for producer, log, chunks in spans:
            batch.xrange(self._key(producer, log), chunks[0], chunks[-1])

    def fetch(self, spans: Sequence[ChunkRange]) -> dict[ChunkRange, list[Frame]]:
        """Every chunk of the spans, in one round trip for each shard."""
        fetched = {}
        for shard in self._member.shards:
            here = [span for span in spans if self._shard(span.producer) is shard]
            replies = shard.batch(functools.partial(self._ask, here)) if here else []
            for span, reply in zip(here, replies, strict=True):
                if [number for number, _ in reply] != [b"%d-0" % n for n in span.chunks]:
                    raise TransportError(f"updates from rank {span.producer} are missing in Redis")
                entries = [fields.get(frames.FIELD, b"") for _, fields in reply]
                self.bytes_read += sum(map(len, entries))
                channel = f"{self._channel}/{span.log}"
                stream = Stream(span.producer, None, span.producer)
                fetched[span] = [
                    self._channels.decode(channel, stream, number, entry)
                    for number, entry in zip(span.chunks, entries, strict=True)
                ]
        return fetched
