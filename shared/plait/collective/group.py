"""`join` and `Group`: the public interface of the collectives."""

import math
import operator
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any, Self, TypeVar, overload

from numpy.typing import ArrayLike, NDArray

from plait.collective import all_reduce, exchange
from plait.collective.channels import Channels
from plait.collective.communicator import Communicator
from plait.collective.exchange import NOTHING, Payload
from plait.collective.membership import Membership
from plait.errors import InputError, MismatchError
from plait.transport.keys import Keys

T = TypeVar("T")
Checked = TypeVar("Checked")


def _whole(name: str, value: Any, low: int, high: float = math.inf) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}") from None
    if not low <= number < high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high - 1}"
        raise InputError(f"{name} must be {bounds}, not {number}")
    return number


def join(
    url: str, name: str, *, rank: int, size: int, timeout: float | None = 60, attempt: int = 0
) -> "Group":
    """Join the group `name` on the Redis at `url`, and wait until all `size` ranks have.

    `timeout` is the most seconds to wait while nothing arrives; None waits for as long as the other
    ranks are alive. Groups with different `attempt` numbers share nothing.

        with plait.join("redis://127.0.0.1:6379", "run-7", rank=rank, size=2) as group:
            total = group.all_reduce(np.ones(3))  # [2. 2. 2.] on both ranks
    """
    size = _whole("size", size, 1)
    rank = _whole("rank", rank, 0, size)
    if not isinstance(name, str) or not name:
        raise InputError("a group needs a name")
    if timeout is not None and not timeout > 0:
        raise InputError(f"timeout must be above 0 or None, not {timeout}")
    membership = Membership(url, Keys(name, _whole("attempt", attempt, 0)), rank, size, timeout)
    with ExitStack() as on_error:
        group = on_error.enter_context(Group(membership))
        try:
            group._choose_lag()
        finally:
            membership.forget_hello()
        on_error.pop_all()
    return group


class Group:
    """Ranks that talk through Redis streams. All make the same calls in the same order.

    After a `GroupError` the group is unusable. After a `MismatchError` it still works.
    """

    def __init__(self, membership: Membership) -> None:
        self.name, self.rank, self.size = membership.keys.group, membership.rank, membership.size
        self.channels = Channels(membership)
        self._lock = threading.Lock()
        writer = self.channels.writer("collective")
        reader = self.channels.reader("collective", writer)
        self._calls = Communicator(self.rank, self.size, writer, reader)
        self._all_reduce = all_reduce.AllReduce(self._calls)

    def _choose_lag(self) -> None:
        """Use no pipeline lag if Redis is on every rank's machine."""
        is_near = all(shard.is_near() for shard in self.channels.membership.shards)
        if all(self.meet("join", is_near)):
            self._calls.pipeline.lag = 0

    @property
    def bytes_sent(self) -> int:
        """How much this rank has written to Redis, heads included."""
        return self.channels.bytes_sent

    @property
    def waiting_for(self) -> list[int]:
        """The ranks that this one has been waiting for. Any thread may ask."""
        return self.channels.waiting_for

    @overload
    def all_reduce(
        self,
        x: ArrayLike,
        op: str = "sum",
        out: NDArray[Any] | None = None,
        *,
        wire: str | None = None,
    ) -> NDArray[Any]: ...
    @overload
    def all_reduce(
        self,
        x: ArrayLike | None,
        op: str = "sum",
        out: NDArray[Any] | None = None,
        *,
        wire: str | None = None,
    ) -> NDArray[Any] | None: ...
    def all_reduce(
        self,
        x: ArrayLike | None,
        op: str = "sum",
        out: NDArray[Any] | None = None,
        *,
        wire: str | None = None,
    ) -> NDArray[Any] | None:
        """The element-wise sum, mean, min or max of the ranks' arrays, taken in rank order.

        A rank that passes None adds nothing. The result has the arrays' dtype, so integer sums wrap
        as `np.add` does; the mean of integers is float64. `out` is undefined after an error.
        `wire="bfloat16"` halves the bytes of float32: terms and result are rounded to it, and the
        arithmetic between is in float32.
        """
        return self._call(
            lambda: all_reduce.prepare(x, op, out, wire),
            lambda array: self._all_reduce(array, op, out, wire),
        )

    def broadcast(self, x: Any = None, root: int = 0) -> Any:
        """A copy of the root's `x`: an array, or plain values that may hold arrays."""

        def check() -> Payload:
            return Payload.of(x) if self.rank == _whole("root", root, 0, self.size) else NOTHING

        what = f"broadcast(root={root})"
        return self._call(check, lambda own: exchange.gather(self._calls, what, own))[root].value()

    def all_gather(self, x: Any) -> list[Any]:
        """Every rank's `x`, in rank order. They may differ in shape."""
        return self.meet("all_gather", x)

    def meet(self, purpose: str, x: Any = None) -> list[Any]:
        """An `all_gather` that raises `MismatchError` unless all ranks give the same `purpose`."""
        payloads = self._call(
            lambda: Payload.of(x), lambda own: exchange.gather(self._calls, purpose, own)
        )
        return [payload.value() for payload in payloads]

    def scatter(self, pieces: Sequence[Any] | None = None, root: int = 0) -> Any:
        """Returns the root's `pieces[rank]`. No rank is sent another's piece."""

        def check() -> list[Payload]:
            if self.rank != _whole("root", root, 0, self.size):
                return []
            if pieces is None or not isinstance(pieces, Collection) or len(pieces) != self.size:
                raise InputError(f"scatter needs {self.size} pieces at the root, one a rank")
            return [Payload.of(piece) for piece in pieces]

        return self._call(check, lambda own: exchange.scatter(self._calls, root, own)).value()

    def barrier(self) -> None:
        """Return once every rank has called it."""
        self._call(lambda: None, lambda _: self._calls.handshake("barrier", {}))

    def _call(self, check: Callable[[], Checked], run: Callable[[Checked], T]) -> T:
        with self._lock:
            self.channels.check()
            # A call with bad arguments counts too, so that ranks that get out of step notice.
            self._calls.number += 1
            checked, began = check(), time.perf_counter()
            try:
                return run(checked)
            except MismatchError:
                raise
            except BaseException as error:
                self.channels.fail(error)
                raise
            finally:
                self.channels.collective_seconds += time.perf_counter() - began

    def close(self) -> None:
        """Leave the group, without waiting for the others."""
        self.channels.close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.channels.close(error)
