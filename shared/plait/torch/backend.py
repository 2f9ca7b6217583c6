"""Wraps a group as a torch process group. The methods' names and arguments are torch's."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group
from torch.distributed.distributed_c10d import _world

from plait.collective import Group
from plait.errors import InputError, UsageError
from plait.torch import operations
from plait.torch.point_to_point import PointToPoint
from plait.torch.work import Work, WorkQueue

NAME = "plait"
_MAX_KEPT_WORKS = 1024
_DROPS_WORKS = torch.__version__ < "2.13"

Tensors = list[Tensor]


def _reduction(options: Any, tensors: Sequence[Tensor]) -> str:
    given = getattr(options, "reduceOp", options)
    op: str = "SUM" if given is None else getattr(given, "op", given).name
    for tensor in tensors:
        operations.check_reduction(op, tensor)
    return op


def _root(options: Any) -> int:
    return int(getattr(options, "rootRank", options or 0))


class ProcessGroup(dist.ProcessGroup):
    """Every collective returns at once, and runs after those that were started before it."""

    def __init__(
        self, group: Group, on_close: Callable[[BaseException | None], object] = lambda _: None
    ) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self.group = group
        self.queue = WorkQueue(group)
        self._messages = PointToPoint(group)
        self._on_close = on_close
        self._kept: list[Work] = []
        self._kept_lock = threading.Lock()
        self._name = self._description = group.name

    def _start(self, result: Any, inputs: Tensors, call: Callable[..., None], *rest: Any) -> Work:
        return self._start_each(result, inputs, call, [rest])

    def _start_each(
        self, result: Any, inputs: Tensors, call: Callable[..., object], each: Sequence[Any]
    ) -> Work:
        """One `Work` for a call on each of several lists of arguments."""
        work = self.queue.submit(lambda: [call(self.group, *rest) for rest in each], inputs, result)
        if _DROPS_WORKS:
            self._keep_alive(work)
        return work

    def _one_per_rank(self, tensors: Sequence[Tensor]) -> Tensors:
        if len(tensors) != self.group.size:
            raise InputError(f"{self.group.size} ranks need as many tensors, not {len(tensors)}")
        return list(tensors)

    def _split(self, tensor: Tensor, sizes: Sequence[int] = ()) -> Tensors:
        """Views of a piece for each rank: `sizes` rows each, or else equal numbers of elements."""
        if not tensor.is_contiguous():
            raise InputError("a tensor that holds a piece for each rank must be contiguous")
        if sizes:
            return self._one_per_rank(torch.split(tensor.detach(), list(sizes)))
        length, rest = divmod(tensor.numel(), self.group.size)
        if rest:
            raise InputError(f"{self.group.size} ranks cannot share {tensor.numel()} elements")
        return list(tensor.detach().view(self.group.size, length))

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:  # type: ignore[override]
        each = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        op = _reduction(opts, each)
        work = self._start_each(each, each, operations.all_reduce, [(one, op) for one in each])
        if len(each) == 1 and each[0].shape == (1,) and not each[0].requires_grad:
            self._keep_alive(work)
        return work

    def _keep_alive(self, work: Work) -> None:
        """Hold a reference to a `Work` that torch's C++ side may drop, until it has been awaited.

        Without the Python object, a wait from C++ would never return. Under `join`, DDP drops the
        all-reduce of one number that counts the active ranks. Older versions of torch drop any.
        """
        with self._kept_lock:
            pending = [kept for kept in self._kept if not kept.was_awaited]
            self._kept = [*pending[-_MAX_KEPT_WORKS:], work]

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self.allreduce(tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:  # type: ignore[override]
        op = _reduction(opts, tensors)
        return self._start(tensors, tensors, operations.reduce, *tensors, op, _root(opts))

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:  # type: ignore[override]
        return self._start(tensors, tensors, operations.broadcast, *tensors, _root(opts))

    def allgather(self, outputs: list[Tensors], tensors: Tensors, opts: Any = None) -> Work:  # type: ignore[override]
        targets = self._one_per_rank(*outputs)
        return self._start(targets, tensors, operations.all_gather, targets, *tensors)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor])

    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        """DTensor and the functional collectives gather with this."""
        each = list(zip(map(self._split, outputs), tensors, strict=True))
        return self._start_each(outputs, tensors, operations.all_gather, each)

    def gather(self, outputs: list[Tensors], tensors: Tensors, opts: Any = None) -> Work:  # type: ignore[override]
        targets = self._one_per_rank(*outputs) if self.group.rank == _root(opts) else []
        return self._start(targets, tensors, operations.gather, targets, *tensors, _root(opts))

    def scatter(self, outputs: Tensors, tensors: list[Tensors], opts: Any = None) -> Work:  # type: ignore[override]
        pieces = self._one_per_rank(*tensors) if self.group.rank == _root(opts) else []
        return self._start(outputs, pieces, operations.scatter, *outputs, pieces, _root(opts))

    def reduce_scatter(self, outputs: Tensors, tensors: list[Tensors], opts: Any = None) -> Work:  # type: ignore[override]
        pieces = self._one_per_rank(*tensors)
        op = _reduction(opts, pieces)
        return self._start(outputs, pieces, operations.reduce_scatter, *outputs, pieces, op)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        op = _reduction(opts, tensors)
        pairs = zip(outputs, tensors, strict=True)
        each = [(output, self._split(tensor.contiguous()), op) for output, tensor in pairs]
        return self._start_each(outputs, tensors, operations.reduce_scatter, each)

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        targets, pieces = self._one_per_rank(outputs), self._one_per_rank(tensors)
        return self._start(targets, pieces, operations.all_to_all, targets, pieces)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, received: list[int], sent: list[int], opts: Any = None
    ) -> Work:
        targets, pieces = self._split(output, received), self._split(tensor.contiguous(), sent)
        return self._start([output], pieces, operations.all_to_all, targets, pieces)

    def barrier(self, opts: Any = None) -> Work:
        return self._start([], [], Group.barrier)

    def monitored_barrier(self, timeout: timedelta | None = None, **_: Any) -> None:
        """Lightning calls this. Every wait of a group names the ranks that are late."""
        self.barrier().wait(timeout or timedelta(0))

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        [tensor] = tensors
        return self._messages.send(tensor, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int = 0) -> Work:
        [tensor] = tensors
        return self._messages.receive(tensor, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    # The names that older versions of torch call.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def shutdown(self) -> None:
        self.close(None)

    def abort(self) -> None:
        self.close(UsageError(f"the process group of {self.group.name!r} was aborted"))

    def close(self, error: BaseException | None) -> None:
        self.queue.close(error)
        self._messages.close(error)
        self._on_close(error)


@contextmanager
def _known_to_torch(wrapped: ProcessGroup) -> Iterator[None]:
    """Functional collectives look a group up by its name, and `src=` and `dst=` its ranks."""
    name: Any = f"{NAME}-{id(wrapped)}"  # ranks may be threads of one process
    wrapped.setGroupName(name)
    _register_process_group(name, wrapped)
    _world.pg_group_ranks[wrapped] = {rank: rank for rank in range(wrapped.group.size)}
    try:
        yield
    finally:
        _world.pg_group_ranks.pop(wrapped, None)
        _unregister_process_group(name)


@contextmanager
def process_group(group: Group) -> Iterator[dist.ProcessGroup]:
    """`group` as a torch process group, for DistributedDataParallel inside an algorithm.

    torch turns an error in the backward pass into a bare RuntimeError. The block raises the group's
    own error in its place, so that a job can tell a lost rank from a bug.

        with plait.torch.process_group(task.group) as group:
            model = DistributedDataParallel(model, process_group=group)
    """
    wrapped = ProcessGroup(group)
    try:
        with _known_to_torch(wrapped):
            yield wrapped
    except (Exception, KeyboardInterrupt) as error:  # a handover is not a failure
        wrapped.close(error)
        if type(error) is RuntimeError:
            group.channels.check()  # raises the group's first failure, which may be this one
        raise
    finally:
        wrapped.close(None)
