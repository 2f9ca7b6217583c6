"""`join` and `Group`: the public interface of the collectives."""

import math
import operator
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any, Self, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from plait.collective import all_reduce, exchange
from plait.collective.channels import Channels
from plait.collective.communicator import Communicator
from plait.collective.exchange import NOTHING, Payload
from plait.collective.introductions import introduce
from plait.collective.masked import MaskedReduce
from plait.collective.membership import Membership
from plait.collective.routes import choice
from plait.collective.routes.streams import StreamRoute
from plait.errors import InputError, MismatchError, UsageError
from plait.secure.handshake import Handshake, Member, Participant
from plait.transport.keys import Keys

T = TypeVar("T")
Checked = TypeVar("Checked")

_MIN_SECURE_RANKS = 3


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
    url: str,
    name: str,
    *,
    rank: int,
    size: int,
    timeout: float | None = 60,
    attempt: int = 0,
    secure: bool = False,
    member: Member | None = None,
    shared_memory: bool = True,
) -> "Group":
    """Join the group `name` on the Redis at `url`, and wait until all `size` ranks have.

    `timeout` is the most seconds to wait while nothing arrives; None waits for as long as the other
    ranks are alive. Groups with different `attempt` numbers share nothing.

    If any rank sets `secure`, frames are encrypted and no rank sees another's term of a sum. That
    takes at least 3 ranks. A `plait.secure.Member` names this rank's site and the sites it trusts.

    Ranks that are on one host, of one user and of one site run their collectives through shared
    memory, unless any rank turns `shared_memory` off. The results are the same.

        with plait.join("redis://127.0.0.1:6379", "run-7", rank=rank, size=2) as group:
            total = group.all_reduce(np.ones(3))  # [2. 2. 2.] on both ranks
    """
    size = _whole("size", size, 1)
    rank = _whole("rank", rank, 0, size)
    if not isinstance(name, str) or not name:
        raise InputError("a group needs a name")
    if timeout is not None and not timeout > 0:
        raise InputError(f"timeout must be above 0 or None, not {timeout}")
    if secure and size < _MIN_SECURE_RANKS:
        raise InputError(
            f"a secure group needs at least {_MIN_SECURE_RANKS} ranks, since with 2 each can "
            "subtract its own term from a sum; to hide frames from Redis alone, pass "
            "member=plait.secure.Member(site, job, seal=True)"
        )
    attempt = _whole("attempt", attempt, 0)
    keys, member = Keys(name, attempt), member or Member("", b"")
    handshake = Handshake(name, attempt, rank, member, bool(secure))
    offer = handshake.offer | choice.offer(keys, member, bool(shared_memory and not secure))
    membership = Membership(url, keys, rank, size, timeout, offer)
    with ExitStack() as on_error:
        group = on_error.enter_context(Group(membership))
        try:
            group._introduce(handshake)
            membership.finish_joining()
        finally:
            membership.forget_hello()
        on_error.pop_all()
    return group


class Group:
    """Ranks that meet in Redis. All make the same calls in the same order.

    After a `GroupError` the group is unusable. After a `MismatchError` it still works.
    """

    def __init__(self, membership: Membership) -> None:
        self.name, self.rank, self.size = membership.keys.group, membership.rank, membership.size
        self.channels = Channels(membership)
        self._lock = threading.Lock()
        self._streams = StreamRoute(self.channels)
        self._calls = Communicator(self.rank, self.size, self._streams)
        self._all_reduce = all_reduce.AllReduce(self._calls)
        self._masked: MaskedReduce | None = None
        self._is_secure = False
        self.revealed: list[str] = []
        """The names of what this rank has declared that it shows, for the audit log."""
        self.members: list[Participant] = []
        """Each rank's site and `about`, from the `member` that it joined with."""
        self.on_plain_send: Callable[[str], object] = lambda what: None
        """Called with the name of any send that secure mode would refuse or mask. It may raise."""

    def _introduce(self, handshake: Handshake) -> None:
        membership = self.channels.membership
        introductions = introduce(self._calls, self._streams, membership, handshake)
        self.members = [Participant(other.site, dict(other.about)) for other in introductions]
        self._calls.route = choice.choose(self._calls, self._streams, self.channels, introductions)
        if membership.session is not None:
            self._masked = MaskedReduce(self._calls, membership.session)
        if any(other.wants_secure_mode for other in introductions):
            self.enter_secure_mode()

    @property
    def has_keys(self) -> bool:
        """Whether the ranks agreed on keys. Then all frames are sealed, and sums can be masked."""
        return self._masked is not None

    @property
    def is_secure(self) -> bool:
        """Whether `all_reduce` is masked, and other sends are refused unless they are declared."""
        return self._is_secure

    def enter_secure_mode(self) -> None:
        """Set `is_secure` for good. It sends nothing, so call it at the same point on all ranks."""
        self._need_keys("secure mode")
        if self.channels.names:
            raise UsageError("secure mode must begin before any tail or parameter matrix is made")
        self._is_secure = True

    def shared_key(self, label: str | bytes) -> bytes:
        """32 bytes that all ranks know and Redis does not. They differ in every attempt."""
        if (session := self.channels.membership.session) is None:
            raise self._no_keys("shared_key")
        return session.shared_key(label)

    def _need_keys(self, what: str) -> MaskedReduce:
        if self._masked is None:
            raise self._no_keys(what)
        return self._masked

    def _no_keys(self, what: str) -> UsageError:
        return UsageError(f"{what} needs keys, and no rank of group {self.name!r} asked for them")

    def check_plain_send(self, what: str) -> None:
        """Call this before sending anything that shows one rank's data to another."""
        if self._is_secure:
            raise UsageError(
                f"group {self.name!r} is in secure mode, and {what} would show one rank's data to "
                "the others; use a sum, or reveal(what, value) for what all ranks may see"
            )
        self.on_plain_send(what)

    @property
    def bytes_sent(self) -> int:
        """How much this rank has written to Redis or to shared memory, heads included."""
        return self.channels.bytes_sent + self.channels.bytes_shared

    @property
    def route(self) -> str:
        """The way that a large all-reduce would take now, such as "redis" or "shared memory"."""
        return self._calls.route.name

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

        In secure mode terms are masked, `wire` has no effect, and min and max take only booleans.
        """

        def check() -> NDArray[Any] | None:
            array = all_reduce.prepare(x, op, out, wire)
            if op in ("sum", "mean") or array is None or array.dtype.kind == "b":
                self.on_plain_send(f"all_reduce({op})")
            else:
                self.check_plain_send(f"the {op} of numbers")
            return array

        if self._is_secure:
            return self._call(check, lambda array: self._need_keys(op)(array, op, out))
        return self._call(check, lambda array: self._all_reduce(array, op, out, wire))

    def save_round_trips(self) -> None:
        """From now on, a plain sum takes one round trip up to the size at which a secure one does.

        It sends nothing, so call it at the same point on all ranks.
        """
        self._all_reduce.widen()

    def secure_sum(self, x: ArrayLike, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """The sum of the ranks' arrays, with each term masked. It needs `has_keys`.

        Integers add exactly, and wrap. The bits of a sum of floats depend only on the terms.
        """
        return self._masked_call("secure_sum", x, "sum", out)

    def secure_any(self, flags: ArrayLike) -> NDArray[np.bool_]:
        """For each flag, whether any rank set it, but not which or how many. Needs `has_keys`."""
        return self._masked_call("secure_any", np.asarray(flags, bool), "max", None)

    def _masked_call(
        self, name: str, x: ArrayLike, op: str, out: NDArray[Any] | None
    ) -> NDArray[Any]:
        masked = self._need_keys(name)
        result = self._call(
            lambda: all_reduce.prepare(x, op, out, None), lambda array: masked(array, op, out)
        )
        if result is None:
            raise InputError(f"{name} needs an array, and every rank passed None")
        return result

    def broadcast(self, x: Any = None, root: int = 0) -> Any:
        """A copy of the root's `x`: an array, or plain values that may hold arrays."""

        def check() -> Payload:
            self.check_plain_send("broadcast")
            return Payload.of(x) if self.rank == _whole("root", root, 0, self.size) else NOTHING

        what = f"broadcast(root={root})"
        return self._call(check, lambda own: exchange.gather(self._calls, what, own))[root].value()

    def all_gather(self, x: Any) -> list[Any]:
        """Every rank's `x`, in rank order. They may differ in shape."""
        return self.gather_data("all_gather", x)

    def gather_data(self, purpose: str, x: Any) -> list[Any]:
        """`meet` for values that nobody has declared public, so secure mode refuses it."""

        def check() -> Payload:
            self.check_plain_send(purpose)
            return Payload.of(x)

        return self._gather(purpose, check)

    def reveal(self, what: str, value: Any) -> list[Any]:
        """An `all_gather` of something that all ranks may see, which works in secure mode too.

        `what` names it, and must be the same on all ranks.
        """
        self.note_reveal(what)
        return self.meet(what, value)

    def note_reveal(self, what: str) -> None:
        if what not in self.revealed:
            self.revealed.append(what)

    def meet(self, purpose: str, x: Any = None) -> list[Any]:
        """`reveal`, as Plait's own code calls it."""
        return self._gather(purpose, lambda: Payload.of(x))

    def _gather(self, purpose: str, check: Callable[[], Payload]) -> list[Any]:
        payloads = self._call(check, lambda own: exchange.gather(self._calls, purpose, own))
        return [payload.value() for payload in payloads]

    def scatter(self, pieces: Sequence[Any] | None = None, root: int = 0) -> Any:
        """Returns the root's `pieces[rank]`. No rank is sent another's piece."""
        return self._scatter("scatter", pieces, root, is_declared=False)

    def deal(self, purpose: str, pieces: Sequence[Any] | None = None, root: int = 0) -> Any:
        """A `scatter` of pieces that their ranks may see, which works in secure mode too."""
        return self._scatter(purpose, pieces, root, is_declared=True)

    def _scatter(
        self, what: str, pieces: Sequence[Any] | None, root: int, *, is_declared: bool
    ) -> Any:
        def check() -> list[Payload]:
            if not is_declared:
                self.check_plain_send(what)
            if self.rank != _whole("root", root, 0, self.size):
                return []
            if pieces is None or not isinstance(pieces, Collection) or len(pieces) != self.size:
                raise InputError(f"scatter needs {self.size} pieces at the root, one a rank")
            return [Payload.of(piece) for piece in pieces]

        return self._call(check, lambda own: exchange.scatter(self._calls, what, root, own)).value()

    def assume(self, digest: bytes) -> None:
        """Make the next call raise `MismatchError` on all ranks, unless all gave this digest."""
        self._calls.assumption = digest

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
