"""The partitions that one rank hosts, and what each kind of message does to them.

A snapshot copies nothing: it lends out views, and a partition that is written while its view still
lives is copied first.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.errors import InputError
from plait.parameters import functions
from plait.parameters.functions import Block
from plait.parameters.links import Message
from plait.parameters.partitions import Ids, Layout, PartitionKey


def _run_of(positions: Ids) -> slice | Ids:
    """Sorted, distinct positions as a slice where they are one, which NumPy need not gather."""
    if len(positions) and positions[-1] - positions[0] == len(positions) - 1:
        return slice(positions[0], positions[-1] + 1)
    return positions


class Partition:
    def __init__(self, key: PartitionKey, rows: range | Ids, dtype: np.dtype[Any]) -> None:
        self.key, self._rows = key, rows
        self.values: NDArray[Any] = np.zeros((len(rows), len(key.columns)), dtype)
        self._loans: list[weakref.ref[NDArray[Any]]] = []

    @property
    def rows(self) -> Ids:
        rows = self._rows
        return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows

    def positions(self, ids: Ids) -> Ids:
        """Where some of this partition's rows are in `values`."""
        rows = self._rows
        return ids - rows.start if isinstance(rows, range) else np.searchsorted(rows, ids)

    def chosen(self, rows: Sequence[int] | Ids) -> Ids:
        """This partition's among a call's rows, which are sorted ids or (start, stop, step)."""
        own = self.rows
        if isinstance(rows, np.ndarray):
            return own[np.isin(own, rows)]
        start, stop, step = rows
        return np.asarray(own[(own >= start) & (own < stop) & ((own - start) % step == 0)])

    def lend(self) -> NDArray[Any]:
        view = self.values.view()
        view.flags.writeable = False
        self._loans = [*(loan for loan in self._loans if loan() is not None), weakref.ref(view)]
        return view

    def writable(self) -> NDArray[Any]:
        if not self.values.flags.writeable or any(loan() is not None for loan in self._loans):
            self.values = self.values.copy()
        self._loans = []
        return self.values


class Store:
    """Reads take `drafts`: the reader's own updates that the other ranks may not see yet."""

    def __init__(self, layout: Layout, rank: int, dtype: np.dtype[Any]) -> None:
        self._shape = layout.shape
        self.partitions = {
            id: Partition(layout.keys[id], rows, dtype) for id, rows in layout.rows_at(rank).items()
        }

    def write(self, message: Message) -> None:
        if message["kind"] != "push":
            for partition in self.partitions.values():
                self._overwrite(partition, partition.writable(), message)
            return
        partition = self.partitions[message["partition"]]
        # The caller has added up repeated ids, so indexed addition loses nothing.
        partition.writable()[_run_of(partition.positions(message["ids"]))] += message["deltas"]

    def _overwrite(self, partition: Partition, values: NDArray[Any], message: Message) -> None:
        if message["kind"] == "assign":
            if (piece := message["pieces"].get(partition.key.id)) is not None:
                ids, first, cells = piece
                values[_run_of(partition.positions(ids)), first : first + cells.shape[1]] = cells
        elif len(ids := partition.chosen(message["rows"])):
            where = _run_of(partition.positions(ids))
            cells = values[where]
            self._call(partition, ids, cells, message)
            if not isinstance(where, slice):
                values[where] = cells

    def _call(self, partition: Partition, ids: Ids, cells: NDArray[Any], message: Message) -> Any:
        source = message["sources"].get(partition.key.id)
        block = Block(
            cells,
            ids,
            np.arange(partition.key.columns.start, partition.key.columns.stop),
            self._shape,
            None if source is None else np.broadcast_to(source, cells.shape),
        )
        function = functions.find(message["kind"], message["name"])
        return function.run(block, *message["arguments"], **message["options"])

    def _seen(self, partition: Partition, drafts: Sequence[Message]) -> NDArray[Any]:
        values = partition.values.copy() if drafts else partition.values
        for draft in drafts:
            self._overwrite(partition, values, draft)
        return values

    def pull(self, id: int, ids: Ids, drafts: Sequence[Message] = ()) -> NDArray[Any]:
        partition = self.partitions[id]
        return self._seen(partition, drafts).take(partition.positions(ids), axis=0)

    def _touched(self, message: Message) -> Iterator[tuple[Partition, Ids]]:
        for partition in self.partitions.values():
            if len(ids := partition.chosen(message["rows"])):
                yield partition, ids

    def sources(self, message: Message, drafts: Sequence[Message]) -> dict[int, NDArray[Any]]:
        """The cells of a source row that lies in the same partitions as the call's own rows."""
        row = np.array([message["source_row"]])
        return {p.key.id: self.pull(p.key.id, row, drafts) for p, _ in self._touched(message)}

    def matching(self, message: Message) -> dict[int, NDArray[Any]]:
        """The cells that a call on another matrix of the same layout takes as its source."""
        return {
            partition.key.id: partition.lend()
            if len(ids) == len(partition.values)
            else self.pull(partition.key.id, ids)
            for partition, ids in self._touched(message)
        }

    def get(self, message: Message, drafts: Sequence[Message]) -> dict[int, Any]:
        answers = {}
        for partition, ids in self._touched(message):
            cells = self._seen(partition, drafts)[_run_of(partition.positions(ids))]
            cells.flags.writeable = False
            answers[partition.key.id] = self._call(partition, ids, cells, message)
        return answers

    def snapshot(self) -> dict[int, NDArray[Any]]:
        return {id: partition.lend() for id, partition in self.partitions.items()}

    def restore(self, saved: Mapping[int, NDArray[Any]]) -> None:
        """Take over the arrays. Each is copied when it is first written, not all at once."""
        own = {id: (p.values.shape, p.values.dtype) for id, p in self.partitions.items()}
        if own != {id: (values.shape, values.dtype) for id, values in saved.items()}:
            raise InputError("the saved partitions are not those that this rank hosts")
        for id, partition in self.partitions.items():
            partition.values = saved[id].view()
            partition.values.flags.writeable = False
