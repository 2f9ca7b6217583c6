"""The handshake that starts every collective call.

Each rank posts which call it is making, with its data if that is small, and reads the others'
posts. All ranks see the same posts, so all of them detect a mismatch before any data is used.
Larger data follows in chunks. Posts and chunks travel by the group's `route`.
"""

from plait.collective.reduction import Array, Reduction
from plait.collective.rendezvous import name_ranks
from plait.collective.routes.route import Head, Route
from plait.errors import MismatchError
from plait.transport.frames import Frame
from plait.transport.resp import Buffer


class Communicator:
    """One rank's side of a group's collective calls. `number` counts the calls."""

    def __init__(self, rank: int, size: int, route: Route) -> None:
        self.rank, self.size, self.route = rank, size, route
        self.others = [other for other in range(size) if other != rank]
        self.number = 0
        self.assumption: bytes | None = None
        """A digest for the next post. The call is a mismatch unless all ranks give the same."""

    def handshake(self, what: str, head: Head, data: Buffer = b"") -> list[Frame]:
        """Returns every rank's post, in rank order. `what` must be the same on all of them."""
        return self._check_match(what, self.route.post(self._head(what, head), data))

    def handshake_and_reduce(
        self, what: str, head: Head, reduction: Reduction, x: Array, out: Array
    ) -> list[Frame]:
        """Returns [] if the route has reduced `x` along with the handshake, or else the posts."""
        posts = self.route.post_and_reduce(self._head(what, head), reduction, x, out)
        return posts and self._check_match(what, posts)

    def _head(self, what: str, head: Head) -> Head:
        assumption, self.assumption = self.assumption, None
        head = head | {"call": self.number, "what": what}
        return head if assumption is None else head | {"assumes": assumption}

    def _check_match(self, what: str, posts: list[Frame]) -> list[Frame]:
        if any(head.get("what") != what for head, _ in posts):
            raise mismatch({r: f"called {f.head.get('what')}" for r, f in enumerate(posts)})
        if any(head.get("call") != self.number for head, _ in posts):
            raise mismatch({r: f"made call {f.head.get('call')}" for r, f in enumerate(posts)})
        assumed = [head.get("assumes", b"").hex() for head, _ in posts]
        if len(set(assumed)) > 1:
            raise mismatch({r: f"assumed {a[:8] or 'nothing'}" for r, a in enumerate(assumed)})
        return posts


def mismatch(sides: dict[int, str]) -> MismatchError:
    """An error that says which ranks did what."""
    ranks_by_side: dict[str, list[int]] = {}
    for rank, side in sides.items():
        ranks_by_side.setdefault(side, []).append(rank)
    summary = "; ".join(f"{name_ranks(ranks)} {side}" for side, ranks in ranks_by_side.items())
    return MismatchError(f"the ranks' calls do not match: {summary}")
