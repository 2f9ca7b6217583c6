"""A rank's side of a *strand*: the streams through which one reducer serves a group on one shard.

Each rank writes its terms to a stream of its own, and all read the results from one stream. That
stream is rank 0's. Its first entry gives the group's size, and the reducer appends the rest.

Entry ids are fixed, so Redis takes only one entry for each place. If the reducer has gone, rank 0
writes `CLOSED` in the place of the next result. Either that or the result gets there first, and so
all ranks stop at the same chunk, even if the reducer was merely slow.
"""

from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import redis

from plait.background import in_background
from plait.collective.channels import Channels
from plait.collective.membership import Presence
from plait.collective.routes.route import Head
from plait.errors import TransportError
from plait.transport import frames
from plait.transport.keys import REDUCER, REDUCER_SEATS, Stream, serving_channel
from plait.transport.reader import StreamReader
from plait.transport.resp import Buffer
from plait.transport.shards import KEY_TTL_SECONDS, Shard

CLOSED = {"closed": True}
_TAKEN = "equal or smaller"
# How long rank 0 waits for a result if no reducer is at work on the strand, and if one is.
_ABSENT_SECONDS, _SILENT_SECONDS = 0.5, 10.0


def append_result(shard: Shard, key: str, number: int, frame: bytes, kept: int = 0) -> None:
    """Write an entry unless its place is taken, and trim those before `kept`."""

    def write(client: Any) -> None:
        words = ("XADD", key, "NOMKSTREAM", "MINID", kept, f"{number}-0", frames.FIELD, frame)
        try:
            client.execute_command(*words)
        except redis.ResponseError as error:
            if _TAKEN not in str(error):
                raise

    shard.call(write)


def has_subscriber(shard: Shard, channel: str) -> bool:
    return bool(shard.call(lambda client: client.pubsub_numsub(channel))[0][1])


class Strand:
    """`send` a term, and later `take` its result. Terms are open: a reducer has no keys."""

    def __init__(self, channels: Channels, name: str, lane: int, seat: int) -> None:
        self._member = member = channels.membership
        self._lane, self._shard = lane, member.shards[lane]
        self._results = Stream(0, None, lane)
        self._key = member.keys.key(self._results, name, self._shard.tag)
        self._taken, self._watch = 0, channels.watch()
        self._writer = channels.writer(name)
        self._writer.sealer = None
        self._reader = StreamReader(member.shards, member.keys, name, self._idle)
        self._resources = ExitStack()
        self._resources.callback(self._writer.close)
        self._resources.callback(self._reader.close)
        channels.on_close(self.close)
        self._opened = None
        if member.rank == 0:
            self._opened = in_background(partial(self._ask_reducer, seat))
            self._resources.callback(self._opened.exception)
            # The reducer serves for as long as this subscription lasts.
            self._resources.callback(Presence([self._shard], self._key).close)
        self._reader.skip(self._results)

    def _ask_reducer(self, seat: int) -> None:
        first = {frames.FIELD: frames.encode_preamble({"size": self._member.size}, 0)}

        def ask(client: Any) -> None:
            batch = client.pipeline(transaction=False).xadd(self._key, first, "1-0")
            batch.expire(self._key, KEY_TTL_SECONDS).publish(REDUCER_SEATS[seat], self._key)
            # If this login may not publish, no reducer comes, and the strand is soon closed.
            reply = batch.execute(raise_on_error=False)[0]
            if isinstance(reply, Exception) and _TAKEN not in str(reply):
                raise reply

        self._shard.call(ask)
        self._shard.track(self._key)

    def send(self, head: Head, term: Buffer, result: memoryview) -> None:
        """Write a term, and ask for its result, which `take` will put in `result`."""
        self._writer.send(REDUCER, head | {"taken": self._taken}, term, lane=self._lane)
        preamble = frames.encode_preamble({"call": head["call"]}, len(result))
        self._reader.request(self._results, preamble, result)
        self._reader.flush()

    def take(self) -> bool:
        """Wait for the oldest term's result. Returns False if the strand was closed instead."""
        if (unexpected := self._reader.take()) is None:
            self._taken += 1
            self._writer.release(REDUCER, self._taken, self._lane)
        elif unexpected.head != CLOSED:
            raise TransportError("a reducer's result is not the one that was due")
        return unexpected is None

    def wait_for_acks(self) -> None:
        self._writer.wait_for_acks()

    def _idle(self, _: Collection[int], silent: float) -> None:
        self._writer.wait_for_acks()
        if self._opened is None:
            self._watch([0], silent)  # Rank 0 ends the wait, or says why it cannot.
            return
        self._opened.result()
        if self._has_lost_reducer(silent):
            append_result(
                self._shard, self._key, self._taken + 2, frames.encode_preamble(CLOSED, 0)
            )
        self._watch(self._member.others, silent)

    def _has_lost_reducer(self, silent: float) -> bool:
        if silent > min(_SILENT_SECONDS, (self._member.timeout or float("inf")) / 2):
            return True
        is_overdue = silent > _ABSENT_SECONDS + 3 * self._shard.round_trip
        return is_overdue and not has_subscriber(self._shard, serving_channel(self._key))

    def close(self) -> None:
        self._resources.close()
