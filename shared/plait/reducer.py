"""A reducer: a process beside Redis that does the arithmetic of groups' all-reduces.

It takes one of the numbered *seats*, by subscribing to that seat's channel on every shard. A group
sees which seats are taken, and publishes there the key of each strand that it wants served. The
reducer keeps nothing, so it may be killed at any time. `plait.collective.routes.strand` describes
the streams.
"""

import copy
import logging
import random
import selectors
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from typing import Any, NoReturn

import numpy as np
import redis

from plait.collective.membership import Presence
from plait.collective.reduction import Reduction, result_dtype
from plait.collective.routes.strand import CLOSED, append_result, has_subscriber
from plait.errors import TransportError
from plait.transport import frames
from plait.transport.frames import Frame
from plait.transport.keys import (
    REDUCER,
    REDUCER_SEATS,
    Stream,
    parse_results_key,
    serving_channel,
    taken_seats,
)
from plait.transport.reader import StreamReader
from plait.transport.shards import RETRY_SECONDS, Shard, open_shards
from plait.transport.urls import check_url
from plait.transport.values import memory_of

log = logging.getLogger(__name__)

_MAX_STRANDS, _MAX_RANKS = 256, 4096
_RETRY_SECONDS = 0.2
_MAX_ROUND_TRIP, _PINGS = 0.01, 10
# After this much silence, and as often again, it checks that a strand is still wanted.
_IDLE_SECONDS = 3.0
_SAME_ON_ALL_RANKS = ("call", "op", "dtype", "wire", "length")


class _GroupHasGone(Exception):
    pass


@np.errstate(all="ignore")
def reduce_terms(terms: Sequence[Frame]) -> bytes:
    """The frame with a chunk's result. A rank that has no term sends no data."""
    calls = {tuple(head[field] for field in _SAME_ON_ALL_RANKS) for head, _ in terms}
    if len(calls) > 1:
        raise ValueError("the ranks' calls do not match")
    call, op, dtype, wire, length = calls.pop()
    contributors = [rank for rank, (_, data) in enumerate(terms) if data]
    reduction = Reduction(op, np.dtype(dtype), wire, contributors)
    arrays = [np.frombuffer(terms[rank].data, reduction.term_dtype) for rank in contributors]
    if {len(array) for array in arrays} != {length}:
        raise ValueError("a term has the wrong length")
    result = memory_of(reduction.fold(arrays, np.empty(length, result_dtype(reduction.dtype, op))))
    return frames.encode_preamble({"call": call}, len(result)) + result


def _serve_strand(shard: Shard, key: str) -> None:
    """Anyone may have published `key`. Only the group can have written the streams it names."""
    keys, channel, tag = parse_results_key(key)
    [(_, fields)] = shard.call(lambda client: client.xrange(key, "1-0", "1-0"))
    size = min(frames.decode(fields[frames.FIELD]).head["size"], _MAX_RANKS + 1)
    first, *rest = (Stream(rank, REDUCER) for rank in range(size))
    shard = copy.copy(shard)
    shard.tag, number, checked = tag, 2, time.monotonic()

    def idle(_: Collection[int], silent: float) -> None:
        nonlocal checked
        if min(silent, time.monotonic() - checked) > _IDLE_SECONDS:
            checked = time.monotonic()
            if not has_subscriber(shard, key):
                raise _GroupHasGone

    with ExitStack() as stack:
        stack.callback(lambda: append_result(shard, key, number, frames.encode_preamble(CLOSED, 0)))
        if size > _MAX_RANKS:
            raise ValueError("the group is too large")
        stack.enter_context(closing(Presence([shard], serving_channel(key))))
        reader = stack.enter_context(closing(StreamReader([shard], keys, channel, idle)))
        log.info("serving %d ranks of group %r", size, keys.group)
        while True:
            # A reader that waits for several streams polls them, so between calls it waits for one.
            terms = reader.receive_each([first]) + reader.receive_each(rest)
            taken = min(head["taken"] for head, _ in terms)
            append_result(shard, key, number, reduce_terms(terms), kept=taken + 2)
            number += 1


class _Strands:
    """A thread for each strand that is being served."""

    def __init__(self) -> None:
        self._keys: set[tuple[str, bytes]] = set()

    def start(self, shard: Shard, key: bytes) -> None:
        if (shard.address, key) not in self._keys and len(self._keys) < _MAX_STRANDS:
            self._keys.add((shard.address, key))
            threading.Thread(target=self._run, args=(shard, key), daemon=True).start()

    def _run(self, shard: Shard, key: bytes) -> None:
        try:
            _serve_strand(shard, key.decode())
        except Exception as error:
            # A group goes on without the reducer. And on a cluster all shards get every request.
            log.debug("left the strand %r: %r", key[:200], error)
        finally:
            self._keys.remove((shard.address, key))


def _round_trip(client: Any) -> float:
    began = time.perf_counter()
    client.ping()
    return time.perf_counter() - began


def _take_seat(shards: Sequence[Shard], stack: ExitStack) -> dict[Any, Shard]:
    """Returns each shard by its subscription."""

    def counts() -> Any:
        return shards[0].call(lambda client: client.pubsub_numsub(*REDUCER_SEATS))

    for shard in shards:
        if all(shard.call(_round_trip) > _MAX_ROUND_TRIP for _ in range(_PINGS)):
            raise TransportError(
                f"Redis at {shard.address} takes over {1000 * _MAX_ROUND_TRIP:g} ms to answer, so "
                "this reducer would slow groups down; run it beside Redis"
            )
    if not (free := sorted(set(range(len(REDUCER_SEATS))) - set(taken_seats(counts())))):
        raise TransportError(f"this Redis already has {len(REDUCER_SEATS)} reducers")
    seat, subscriptions = random.choice(free), {}
    for shard in shards:
        connection: Any = shard.connect()
        stack.callback(connection.disconnect)
        connection.send_command("SUBSCRIBE", REDUCER_SEATS[seat])
        connection.read_response()
        subscriptions[connection] = shard
    if counts()[seat][1] > 1:
        raise TransportError("another reducer took the same seat")
    log.info("reducer %d serves the groups on Redis at %s", seat, shards[0].address)
    return subscriptions


def _listen(subscriptions: dict[Any, Shard], strands: _Strands) -> NoReturn:
    with selectors.DefaultSelector() as selector:
        for connection in subscriptions:
            selector.register(connection.socket, selectors.EVENT_READ)
        while True:
            for connection, shard in subscriptions.items():
                while connection.can_read(0):
                    strands.start(shard, connection.read_response()[2])
            selector.select()


def serve(
    url: str, on_ready: Callable[[], object] = lambda: None, patience: float = RETRY_SECONDS
) -> NoReturn:
    """Serve for ever. It raises only if it cannot begin within `patience` seconds."""
    check_url(url)
    strands, deadline, problem = _Strands(), time.monotonic() + patience, ""
    has_begun = False
    while True:
        try:
            with ExitStack() as stack:
                shards = stack.enter_context(open_shards(url, RETRY_SECONDS))
                subscriptions, problem = _take_seat(shards, stack), ""
                if not has_begun:
                    has_begun = True
                    on_ready()
                _listen(subscriptions, strands)
        except (TransportError, redis.RedisError, OSError) as error:
            if not has_begun and time.monotonic() > deadline:
                raise TransportError(str(error)) from error
            if has_begun and problem != (problem := str(error)):
                log.warning("groups go on without this reducer until Redis is back: %s", error)
        time.sleep(random.uniform(0.5, 1.5) * _RETRY_SECONDS)
