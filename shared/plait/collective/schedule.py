"""The order in which a collective call moves data that is too large for its opening.

The data is cut into chunks, which move in rounds, and each round passes through the call's stages.
The first stage only writes. Each later one takes an entry from every other rank, which the stage
before wrote, and only then may it write; in the last round it may take fewer. No two stages write
to one stream.

A stage runs `lag` rounds behind the one before, so no rank gets further ahead than that. Reading
from everyone also shows how far everyone has read, so a writer trims with no acknowledgements.

Over a network the lag keeps a link busy both ways. On one machine it is 0: there the cost is in
copying, which is quickest when so few chunks are under way that they stay in the processor's cache.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

Read = tuple[int, int | None, memoryview]
"""An entry's writer, the reader that it is meant for or None, and where its data goes."""

EMPTY = memoryview(bytearray())
_ROUND_BYTES = 2 << 20
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 32 << 10, 512 << 10
# Redis allocates an entry by size class, so chunk and head together stay under a power of two.
_HEAD_ROOM_BYTES = 512


class Stage(NamedTuple):
    """What to do with a round, given its number, and what that will read, in order."""

    act: Callable[[int], None]
    reads: Callable[[int], Iterable[Read]] = lambda _: ()


Step = tuple[Stage, int]


def chunk_bytes(per_round: int) -> int:
    """The size of a chunk when a rank writes `per_round` of them a round."""
    size = _ROUND_BYTES >> (per_round - 1).bit_length()
    return min(max(size, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES) - _HEAD_ROOM_BYTES


def longest_chunk(size: int, per_round: int) -> int:
    """`chunk_bytes`, with the head's room too if one round then moves all `size` bytes."""
    chunk = chunk_bytes(per_round)
    return chunk + _HEAD_ROOM_BYTES if size <= (chunk + _HEAD_ROOM_BYTES) * per_round else chunk


def network_lag(ranks: int) -> int:
    """The lag that keeps a full round's bytes ahead."""
    return max(_ROUND_BYTES // (ranks * _MAX_CHUNK_BYTES), 1)


def steps(rounds: int, stages: Sequence[Stage], lag: int) -> Iterator[Step]:
    for tick in range(rounds + (len(stages) - 1) * lag):
        for at, stage in enumerate(stages):
            if 0 <= (turn := tick - at * lag) < rounds:
                yield stage, turn


def window(stages: int, lag: int) -> int:
    """When a stage writes a round, all ranks have read what it wrote this many rounds before.

    An entry is read `lag * stages + 1` steps after it is written, and what its reader writes next
    takes as long to come back. The first stage reads nothing, and so knows it one step later.
    """
    return -(-(2 * (lag * stages + 1) + 1) // stages)
