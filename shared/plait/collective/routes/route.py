"""What the collectives ask of a route."""

from typing import Any, Protocol

from plait.collective.reduction import Array, Reduction
from plait.transport.frames import Frame
from plait.transport.keys import Stream
from plait.transport.resp import Buffer

Head = dict[str, Any]


class Route(Protocol):
    """One rank's side. All ranks post first, and go on to `move` or `reduce` if the posts match."""

    @property
    def name(self) -> str: ...

    def post(self, head: Head, data: Buffer) -> list[Frame]:
        """Every rank's post, in rank order."""

    def move(
        self,
        call: int,
        outgoing: dict[int | None, memoryview],
        incoming: dict[Stream, memoryview],
        longest: int,
        pieces: int,
    ) -> None:
        """Send `outgoing`, by reader or to all, and fill `incoming`.

        Over all ranks there are this many `pieces`, and the `longest` has that many bytes.
        """

    def reduce(self, call: int, reduction: Reduction, x: Array, out: Array) -> None:
        """Reduce flat arrays in chunks. `x` is empty if this rank has no term, and may be `out`."""

    def post_and_reduce(
        self, head: Head, reduction: Reduction, x: Array, out: Array
    ) -> list[Frame]:
        """`post`, and perhaps `reduce` on the guess that all posts match, to save a round trip.

        Returns [] if it has reduced. Otherwise it returns the posts, and has left `out` alone.
        """

    def prefers_chunks(self, call: int, reduction: Reduction, length: int) -> bool:
        """Whether `post_and_reduce` is quicker even for an array that would fit in the post."""
