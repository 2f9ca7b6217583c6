"""The route on which reducers do the arithmetic of an all-reduce, wherever that is quicker.

Through a reducer a rank sends an array once and receives it once. Among themselves, P ranks each
receive it 2(P - 1)/P times, or P - 1 times if it is small. But Redis has more to copy, so a reducer
helps only if the ranks' links are the limit. The other collectives stay on the streams, and so does
whatever is left of an all-reduce when its reducer is lost.

Now and then the ranks end a call with a *review*, in which they compare how quick it was and which
reducers they see. All that steers this route is common knowledge, so the ranks always agree on it.
"""

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from plait.background import in_background
from plait.collective.channels import Channels
from plait.collective.reduction import Array, Reduction
from plait.collective.routes.route import Head
from plait.collective.routes.streams import StreamRoute
from plait.collective.routes.transfer import Transfers
from plait.transport.frames import Frame
from plait.transport.keys import REDUCER_SEATS, taken_seats

MIN_RANKS = 3
# What a small array must save each rank, to make up for the way to the reducer and back.
_MIN_SAVED_BYTES = 16 << 10
# Only a call of this size shows a link's speed.
_TIMED_BYTES = 1 << 20
# A rank that reduces fewer bytes a second is most likely held back by a link.
_SLOW_RATE = 25e6
_MAX_CALLS_BETWEEN_REVIEWS = 512


def common_seats(seen: Iterable[Sequence[int]]) -> list[int]:
    """The seats in which every rank saw a reducer."""
    return sorted(set(range(len(REDUCER_SEATS))).intersection(*seen))


def is_quicker(rates: dict[bool, float], was_used: bool) -> bool:
    """Whether to use reducers, from the latest rates with and without them."""
    rate, other = rates[was_used], rates.get(not was_used, 0.0)
    if rate > 2 * other:  # The route cannot explain that, so the other rate is out of date.
        return rate < _SLOW_RATE
    return was_used == (rate >= other)


class ReducerRoute:
    """A `Route`. `always` uses reducers whether or not they are quicker."""

    def __init__(
        self, streams: StreamRoute, channels: Channels, seats: list[int], *, always: bool
    ) -> None:
        self._streams, self._channels, self._seats, self._always = streams, channels, seats, always
        self.post, self.move = streams.post, streams.move
        self._is_wanted = always or streams.pipeline.lag > 0
        self._transfers: Transfers | None = None
        if seats and self._is_wanted:  # for a strand's writer and reader, and rank 0's presence
            channels.membership.shards[0].open_ahead(2 if streams.rank else 3)
        self._changes = self._losses = 0
        self._has_lost = False
        self._seen: Future[list[int]] | None = None
        self._rates: dict[bool, float] = {}
        self._next_review, self._review_interval = 0, 1

    @property
    def name(self) -> str:
        return "reducer" if self._seats and self._is_wanted else self._streams.name

    def _could_serve(self, reduction: Reduction, length: int) -> bool:
        """A sealed group's terms go to a reducer only if they are masked."""
        saved = (self._streams.size - 2) * length * reduction.term_dtype.itemsize
        is_large = length > 0 if self._always else saved >= _MIN_SAVED_BYTES
        return is_large and (reduction.is_masked or self._channels.membership.session is None)

    def _serves(self, reduction: Reduction, length: int) -> bool:
        return bool(self._seats) and self._is_wanted and self._could_serve(reduction, length)

    def prefers_chunks(self, call: int, reduction: Reduction, length: int) -> bool:
        if self._streams.wrong_guesses:
            return False
        if self._has_lost and call >= self._next_review:  # Only a call in chunks has a review.
            return self._could_serve(reduction, length)
        return self._serves(reduction, length)

    def reduce(self, call: int, reduction: Reduction, x: Array, out: Array) -> None:
        began = self._begin_call(call, reduction, len(out))
        if self._serves(reduction, len(out)):
            self._finish(self._start(call, reduction, x, out), call, reduction, x, out)
        else:
            self._streams.reduce(call, reduction, x, out)
        self._end_call(call, reduction, len(out), began)

    def post_and_reduce(
        self, head: Head, reduction: Reduction, x: Array, out: Array
    ) -> list[Frame]:
        streams, call = self._streams, head["call"]
        began = self._begin_call(call, reduction, len(out))
        if streams.wrong_guesses or not self._serves(reduction, len(out)):
            posts = streams.post_and_reduce(head, reduction, x, out)
        else:
            head = streams.start_guess(head, 0)
            transfers = self._start(call, reduction, x, out)
            if posts := streams.check_guess(head):
                transfers.close()
            else:
                self._finish(transfers, call, reduction, x, out)
        if not posts:
            self._end_call(call, reduction, len(out), began)
        return posts

    def _start(self, call: int, reduction: Reduction, x: Array, out: Array) -> Transfers:
        # A wrong guess leaves the ranks' streams of terms out of step, so they start new ones.
        name = f"{self._changes}.{self._streams.wrong_guesses}"
        if self._transfers is None or self._transfers.name != name:
            if self._transfers is not None:
                self._transfers.close()
            self._transfers = Transfers(self._channels, name, self._seats)
        self._transfers.start(call, reduction, x, len(out))
        return self._transfers

    def _finish(
        self, transfers: Transfers, call: int, reduction: Reduction, x: Array, out: Array
    ) -> None:
        if (done := transfers.finish(call, reduction, x, out)) < len(out):
            transfers.close()
            self._losses += 1
            self._use([])
            self._has_lost = True
            self._plan_review(call, 2 << self._losses)
            self._streams.reduce(call, reduction, x[done:], out[done:])

    def _use(self, seats: list[int]) -> None:
        self._changes += seats != self._seats
        self._seats, self._has_lost = seats, self._has_lost and not seats

    def _plan_review(self, call: int, interval: int) -> None:
        self._review_interval = min(interval, _MAX_CALLS_BETWEEN_REVIEWS)
        self._next_review = call + self._review_interval

    def _is_review_due(self, call: int, reduction: Reduction, length: int) -> bool:
        is_timed = length * reduction.term_dtype.itemsize >= _TIMED_BYTES
        is_due = call >= self._next_review and (is_timed or self._has_lost)
        return is_due and self._could_serve(reduction, length)

    def _find_seats(self) -> list[int]:
        shard = self._channels.membership.shards[0]
        return taken_seats(shard.call(lambda client: client.pubsub_numsub(*REDUCER_SEATS)))

    def _begin_call(self, call: int, reduction: Reduction, length: int) -> float:
        """On a far link it looks for reducers during the call, which saves a round trip."""
        is_far = self._channels.membership.shards[0].is_far
        is_due = is_far and self._is_review_due(call, reduction, length)
        self._seen = in_background(self._find_seats) if is_due else None
        return time.perf_counter()

    def _end_call(self, call: int, reduction: Reduction, length: int, began: float) -> None:
        if not self._is_review_due(call, reduction, length):
            return
        self._plan_review(call, 2 * self._review_interval)
        size = length * reduction.term_dtype.itemsize
        rate = size / (time.perf_counter() - began)
        seats = self._find_seats() if self._seen is None else self._seen.result()
        heads = [head for head, _ in self.post({"call": call, "rate": rate, "seats": seats}, b"")]
        was_used = self._serves(reduction, length)
        self._use(common_seats(head["seats"] for head in heads))
        if size >= _TIMED_BYTES and self._seats and not self._always:
            # The rank that came last did not wait for the others, so its rate is the true one.
            self._rates[was_used] = max(head["rate"] for head in heads)
            self._is_wanted = is_quicker(self._rates, was_used)
