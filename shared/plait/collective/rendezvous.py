"""How the ranks of a group find each other, even if an earlier run left its keys behind.

Each rank draws a random nonce and posts a *hello* with its *view*: the newest nonce it has seen
from every rank. It is done when all hellos show the same view as its own. That view contains its
new nonce, so a hello from an earlier run cannot match. The run's id is a hash of all the nonces.
"""

import hashlib
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from plait.errors import GroupTimeoutError, MismatchError
from plait.transport import frames
from plait.transport.keys import REDUCER_SEATS, Keys, Stream, taken_seats
from plait.transport.shards import KEY_TTL_SECONDS, Shard

EMPTY_FRAME = frames.encode_preamble({}, 0)
# A poll waits for the next hello of up to this many ranks, one after another, for this long each.
_MAX_AWAITED, _BLOCK_MILLISECONDS = 4, 100


def name_ranks(ranks: Iterable[int]) -> str:
    names = [str(rank) for rank in sorted(ranks)]
    return f"rank {names[0]}" if len(names) == 1 else f"ranks {', '.join(names)}"


def run_id(nonces: list[str]) -> str:
    return hashlib.sha256("".join(nonces).encode()).hexdigest()[:12]


def last_entries(
    shard: Shard,
    keys: list[str],
    first: Callable[[Any], object] = lambda batch: None,
    retry: float | None = None,
) -> list[tuple[bytes, bytes]]:
    """The id and frame of the newest entry in each stream, or an empty frame if there is none.

    `first` may queue commands that run before the reads, in the same round trip.
    """
    return _newest(shard.batch(partial(_queue_reads, keys, first), retry), len(keys))


def _queue_reads(keys: list[str], first: Callable[[Any], object], batch: Any) -> None:
    first(batch)
    for key in keys:
        batch.xrevrange(key, count=1)


def _newest(replies: list[Any], count: int) -> list[tuple[bytes, bytes]]:
    return [
        (found[0][0], found[0][1].get(frames.FIELD, b"")) if found else (b"0", EMPTY_FRAME)
        for found in replies[len(replies) - count :]
    ]


def queue_post(batch: Any, key: str, frame: bytes, *, create: bool) -> None:
    """Queue a write to a stream that keeps only its newest entry."""
    batch.xadd(key, {frames.FIELD: frame}, maxlen=1, approximate=False, nomkstream=not create)
    batch.expire(key, KEY_TTL_SECONDS)


def _post_and_wait(
    key: str, hello: bytes | None, after: dict[str, bytes], batch: Any, find_seats: bool = False
) -> None:
    if find_seats:
        batch.pubsub_numsub(*REDUCER_SEATS)
    if hello is not None:
        queue_post(batch, key, hello, create=True)
    for stream, id in after.items():
        batch.xread({stream: id}, block=_BLOCK_MILLISECONDS)


def hello_key(shard: Shard, keys: Keys, rank: int) -> str:
    return Keys(keys.group, keys.attempt).key(Stream(rank), "hello", shard.tag)


def meet(
    shard: Shard,
    keys: Keys,
    rank: int,
    size: int,
    nonce: str,
    offer: dict[str, Any],
    timeout: float | None,
) -> tuple[list[str], list[dict[str, Any]]]:
    """Wait until all ranks have joined. Returns their nonces and their offers.

    If `offer` has "seats", it fills in those that have a reducer, at no cost in round trips.
    """
    streams = [hello_key(shard, keys, other) for other in range(size)]
    began = time.monotonic()
    others = [other for other in range(size) if other != rank]
    view: list[Any] = [nonce if other == rank else None for other in range(size)]
    posted = {"nonce": nonce, "view": view, "offer": offer}
    unsent: bytes | None = frames.encode_preamble(posted, 0)
    after = {streams[other]: b"0" for other in others[:_MAX_AWAITED]}
    find_seats = "seats" in offer and size > 1
    while True:
        first = partial(_post_and_wait, streams[rank], unsent, after, find_seats=find_seats)
        replies = shard.batch(partial(_queue_reads, streams, first))
        if find_seats:  # No rank is done before this one has posted again, with a whole view.
            offer, find_seats = offer | {"seats": taken_seats(replies[0])}, False
        ids, entries = zip(*_newest(replies, size), strict=True)
        hellos = [frames.decode(entry).head for entry in entries]
        if hellos[rank].get("nonce", nonce) != nonce:
            raise MismatchError(f"another process joined group {keys.group!r} as rank {rank} too")
        view = [
            nonce if other == rank else hello.get("nonce") for other, hello in enumerate(hellos)
        ]
        mine = {"nonce": nonce, "view": view, "offer": offer}
        wrong_size = [r for r, hello in enumerate(hellos) if len(hello.get("view", view)) != size]
        # Post a partial view only to prove to a rank with another size that this hello is new.
        is_news = not hellos[rank] or (mine != posted and (all(view) or wrong_size))
        unsent = frames.encode_preamble(posted := mine, 0) if is_news else None
        conflicts = [other for other in wrong_size if nonce in hellos[other]["view"]]
        late = [other for other in others if hellos[other].get("view") != view]
        if unsent and (conflicts or not late):
            shard.batch(partial(_post_and_wait, streams[rank], unsent, {}))
        for other in conflicts:
            raise MismatchError(
                f"rank {rank} joined group {keys.group!r} with size {size}, "
                f"but rank {other} with size {len(hellos[other]['view'])}"
            )
        if not late and all(view):
            offers = [hello.get("offer", {}) for hello in hellos]
            offers[rank] = offer  # not as Redis gave it back, or Redis could turn sealing off
            return [str(seen) for seen in view], offers
        absent = [other for other in late if not view[other]] or late
        if timeout is not None and time.monotonic() - began > timeout:
            raise GroupTimeoutError(
                f"{name_ranks(absent)} did not join group {keys.group!r} within {timeout:g} s",
                absent,
            )
        after = {streams[other]: ids[other] for other in absent[:_MAX_AWAITED]}
