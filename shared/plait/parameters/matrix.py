"""`ParameterMatrix`: turns calls into messages for the hosts of the partitions that they touch."""

import copy
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from plait.collective import Group
from plait.collective.communicator import mismatch
from plait.errors import InputError, UsageError
from plait.parameters import arguments, functions
from plait.parameters.arguments import Rows
from plait.parameters.client import MatrixClient, Pending
from plait.parameters.functions import Block, Kind
from plait.parameters.messenger import Message
from plait.parameters.partitions import Ids
from plait.parameters.server import PartitionStore
from plait.transport import values


class ParameterMatrix:
    """A matrix of zeros, cut into partitions that the group's ranks host. Every rank makes it.

    With `staleness` s, a read waits while its rank is more than s `clock()` ticks ahead of the
    slowest rank; with None it never waits. At 0 it sees exactly the pushes of earlier ticks,
    applied in (tick, rank) order, so results are reproducible. Use it from one thread at a time.

        table = plait.ParameterMatrix(group, "emb", shape=(100_000, 4))
        table.push([3, 7], 0.5 * table.pull([3, 7]))
        table.clock()
    """

    def __init__(
        self,
        group: Group,
        name: str,
        shape: tuple[int, int],
        dtype: DTypeLike = "float32",
        staleness: int | None = 0,
        *,
        partitioning: Literal["range", "hash"] = "range",
        block: tuple[int, int] | None = None,
        buckets: int | None = None,
    ) -> None:
        if not isinstance(name, str) or not name or "/" in name:
            raise InputError(f"a matrix needs a name without a slash, not {name!r}")
        self._map = arguments.partition_map(name, shape, group.size, partitioning, block, buckets)
        self.name, self.shape, self.dtype = name, self._map.shape, arguments.float_type(dtype)
        self.staleness = None if staleness is None else arguments.whole("staleness", staleness, 0)
        self.partitions = self._map.keys
        self._group, self._is_closed, self._has_finished = group, False, False
        described = {
            "shape": list(self.shape),
            "dtype": self.dtype.name,
            "staleness": self.staleness,
            "partitioning": partitioning,
        }
        first = self.partitions[0].to_json()
        own = f"made {name!r} with {described} in {len(self.partitions)} partitions like {first}"
        group.check_plain_send("a parameter matrix")
        if len(set(sides := group.meet("ParameterMatrix", own))) > 1:
            raise mismatch(dict(enumerate(sides)))
        self._store = PartitionStore(self._map, group.rank, self.dtype)
        self._client = MatrixClient(group, name, self._store, self.staleness)
        group.channels.before_leaving(self.close)
        if group.rank == 0:
            keys = [key.to_json() for key in self.partitions]
            group.channels.record("matrix", name, described | {"partitions": keys})

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError(f"matrix {self.name!r} is closed")

    def _check_active(self) -> None:
        self._check_open()
        if self._has_finished:
            raise UsageError(f"this rank has finished with matrix {self.name!r} until a flush")

    def _ids(self, rows: Rows) -> Ids:
        self._check_active()
        return arguments.row_ids(self.name, rows, self.shape[0])

    def pull(self, ids: Rows = None) -> NDArray[Any]:
        """A copy of these rows, as `array[ids]` would give. None is all of them."""
        return self.pull_async(ids).result()

    def pull_async(self, ids: Rows = None) -> Pending[NDArray[Any]]:
        """Start a pull. It sees what `pull` would have, however late its result is taken."""
        asked = self._ids(ids)
        wanted, back = asked.reshape(-1), None
        if not arguments.is_increasing(wanted):
            wanted, back = np.unique(wanted, return_inverse=True)
        rows = np.empty((len(wanted), self.shape[1]), self.dtype)
        shares = {share.key.id: share for share in self._map.split(wanted)}

        def take(answer: Message) -> None:
            key, where = shares[answer["partition"]]
            rows[where, key.span] = answer["cells"]

        def finish() -> NDArray[Any]:
            return (rows if back is None else rows[back]).reshape(*asked.shape, self.shape[1])

        messages = [
            (key.rank, {"kind": "pull", "partition": key.id, "ids": wanted[where]})
            for key, where in shares.values()
        ]
        return self._client.read(messages, take, finish)

    def push(self, ids: Rows, deltas: ArrayLike) -> None:
        """Add `deltas` to these rows; repeated ids add up. It returns once the hosts have them."""
        self.push_async(ids, deltas).result()

    def push_async(self, ids: Rows, deltas: ArrayLike) -> Pending[None]:
        """Start a push. The arrays may be used again at once, and the result need not be taken."""
        given = self._ids(ids)
        rows = arguments.cells(self.name, deltas, given, self.shape[1], self.dtype)
        touched, sums = arguments.summed(given.reshape(-1), rows)
        messages = []
        for key, where in self._map.split(touched):
            share = {"ids": touched[where], "deltas": np.array(sums[where, key.span], order="C")}
            messages.append((key.rank, {"kind": "push", "partition": key.id} | share))
        return self._client.write(messages)

    def assign(self, cells: ArrayLike, rows: Rows = None, columns: slice | None = None) -> None:
        """Set some rows, or a range of their columns. Each host is sent only its own slices."""
        given = self._ids(rows)
        if not isinstance(columns, slice | None) or (columns and columns.step not in (None, 1)):
            raise InputError(f"columns must be a slice without a step, not {columns!r}")
        span = range(self.shape[1])[columns or slice(None)]
        if not span:
            return
        new = arguments.cells(self.name, cells, given, len(span), self.dtype)
        ids, order = np.unique(given, return_index=True)
        if len(ids) < given.size:
            raise InputError(f"matrix {self.name!r}: an assign names a row twice")
        pieces: list[dict[int, Any]] = [{} for _ in range(self._group.size)]
        for key, where in self._map.split(ids):
            start, stop = max(span.start, key.columns.start), min(span.stop, key.columns.stop)
            if start < stop:
                piece = new[order[where], start - span.start : stop - span.start]
                pieces[key.rank][key.id] = (ids[where], start - key.columns.start, piece)
        self._client.write(enumerate({"kind": "assign", "pieces": own} for own in pieces)).result()

    def update(
        self, name: str, /, *args: Any, rows: Rows = None, source: "Source" = None, **options: Any
    ) -> None:
        """Run an update function on all rows or some, at their hosts. Each call applies once.

        `source` is a second operand: a row's id, or a matrix with the same partitions. With a
        matrix, every rank must make the call, which flushes both matrices and applies once.
        """
        message = self._message("update", name, args, options, rows, source)
        if isinstance(source, ParameterMatrix):
            message["sources"] = self._cells_of(source, message)
            with self._client.paused():
                self._store.write(message)
        else:
            self._client.write(self._to_hosts(message, source)).result()

    def get(
        self, name: str, /, *args: Any, rows: Rows = None, source: "Source" = None, **options: Any
    ) -> Any:
        """A get function's answer over all rows or some. It sees what a pull would.

        `source` is as for `update`, so with a matrix every rank makes the call.
        """
        message = self._message("get", name, args, options, rows, source)
        replies: list[Message] = []
        if isinstance(source, ParameterMatrix):
            message["sources"] = self._cells_of(source, message)
            with self._client.paused():
                own = {"answers": self._store.get(message, ())}
            replies = self._client.meet("the answers", own)
        else:
            self._client.read(self._to_hosts(message, source), replies.append, list).result()
        answers: dict[int, Any] = {}
        for reply in replies:
            if "error" in reply:
                raise UsageError(f"the get function {name!r} raised {reply['error']} at a host")
            answers |= reply["answers"]
        if not answers:
            raise InputError(f"{name}: `rows` names no row")
        return functions.find("get", name).merge([answers[id] for id in sorted(answers)])

    def _message(
        self, kind: Kind, name: str, args: Any, options: Any, rows: Rows, source: "Source"
    ) -> Message:
        self._check_active()
        values.check((args, options))
        cell, first = np.ones((1, 1), self.dtype), np.zeros(1, np.int64)
        sample = Block(cell, first, first, self.shape, None if source is None else cell.copy())
        functions.find(kind, name).check(sample, args, options)
        chosen: Any
        if rows is None or isinstance(rows, slice):
            run = range(self.shape[0])[rows or slice(None)]
            run = run if run.step > 0 else run[::-1]
            chosen = (run.start, run.stop, run.step)
        else:
            chosen = np.unique(self._ids(rows))
        args, options = copy.deepcopy((args, options))
        call = {"name": name, "arguments": args, "options": options}
        return {"kind": kind, "rows": chosen, "sources": {}} | call

    def _to_hosts(self, message: Message, source: int | None) -> list[tuple[int, Message]]:
        """The hosts read a source row themselves if they have it. Otherwise it is pulled first."""
        ranks = range(self._group.size)
        if source is None:
            return [(rank, message) for rank in ranks]
        row, rows = self._ids([arguments.whole("source", source, 0)]), message["rows"]
        targets = rows if isinstance(rows, np.ndarray) else np.arange(*rows)
        if (self._map.band_of(targets) == self._map.band_of(row)).all():
            return [(rank, message | {"source_row": int(row[0])}) for rank in ranks]
        cells = self.pull(row)
        slices: list[dict[int, NDArray[Any]]] = [{} for _ in ranks]
        for key, _ in self._map.split(targets):
            slices[key.rank][key.id] = cells[:, key.span]
        return [(rank, message | {"sources": slices[rank]}) for rank in ranks]

    def _cells_of(self, source: "ParameterMatrix", message: Message) -> dict[int, NDArray[Any]]:
        cuts = [[key.to_json() for key in matrix.partitions] for matrix in (self, source)]
        if source._group is not self._group or source.shape != self.shape or cuts[0] != cuts[1]:
            raise InputError(
                f"matrices {self.name!r} and {source.name!r} differ in group, shape or partitions"
            )
        source._check_active()
        self._client.meet(f"{message['name']} with {source.name!r}")
        with source._client.paused():
            return source._store.matching(message)

    def clock(self) -> None:
        """End this rank's tick. It does not wait."""
        self._check_active()
        self._client.send_to_all("clock")

    def finish(self) -> None:
        """Promise no more calls until the next flush, so that no rank waits for this one."""
        self._check_open()
        self._client.send_to_all("finish")
        self._has_finished = True

    def flush(self) -> None:
        """Every rank calls it. All writes are then visible to all, and the clocks restart at 0."""
        self._check_open()
        self._client.flush()
        self._has_finished = False

    def state_dict(self) -> dict[str, Any]:
        """This rank's partitions and their unapplied writes. Every rank calls it.

        It copies no partition, and changes nothing that a later read sees.
        """
        self._check_open()
        return self._client.snapshot()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a `state_dict`. Every rank calls it, with its own."""
        self._check_open()
        with self._client.paused() as server:
            server.restore(state)
        self._has_finished = self._group.rank in state["finished"]

    def close(self) -> None:
        """Serve until every rank has called it, then free the partitions. Leaving does so too."""
        if not self._is_closed:
            self._is_closed = True
            self._client.close()
            self._store.partitions.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()


Source = int | ParameterMatrix | None
