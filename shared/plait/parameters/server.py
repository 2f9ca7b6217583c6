"""The partitions that one rank hosts, and the order in which it applies messages. It does no I/O.

Each rank's messages are handled in the order that it sent them, and one that must wait holds up
those behind it. A read waits until the slowest rank is within the staleness bound. At staleness 0,
writes are deferred until every rank has ended that tick, and are then applied in a fixed order. A
read never sees its own tick's pushes, because the reader's next `clock` is behind it in the queue.

Snapshots are copy-on-write: a partition is copied only if it is written while a view of it lives.
"""

import copy
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.errors import InputError
from plait.parameters import functions
from plait.parameters.functions import Block
from plait.parameters.messenger import Message
from plait.parameters.partitions import Ids, PartitionKey, PartitionMap
from plait.transport.values import check as check_sendable

_BARRIERS = ("flush", "snapshot")


def _as_index(positions: Ids) -> slice | Ids:
    """Sorted, distinct positions, as a slice if they are consecutive, since that is quicker."""
    if len(positions) and positions[-1] - positions[0] == len(positions) - 1:
        return slice(positions[0], positions[-1] + 1)
    return positions


class Partition:
    def __init__(self, key: PartitionKey, rows: range | Ids, dtype: np.dtype[Any]) -> None:
        self.key, self._rows = key, rows
        self.values: NDArray[Any] = np.zeros((len(rows), len(key.columns)), dtype)
        self._views: list[weakref.ref[NDArray[Any]]] = []

    @property
    def rows(self) -> Ids:
        rows = self._rows
        return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows

    def positions(self, ids: Ids) -> Ids:
        """Where some of this partition's rows are in `values`."""
        rows = self._rows
        return ids - rows.start if isinstance(rows, range) else np.searchsorted(rows, ids)

    def selected(self, rows: Sequence[int] | Ids) -> Ids:
        """Those of `rows` (sorted ids, or start, stop and step) that lie in this partition."""
        own = self.rows
        if isinstance(rows, np.ndarray):
            return own[np.isin(own, rows)]
        start, stop, step = rows
        return np.asarray(own[(own >= start) & (own < stop) & ((own - start) % step == 0)])

    def shared_view(self) -> NDArray[Any]:
        view = self.values.view()
        view.flags.writeable = False
        self._views = [*(ref for ref in self._views if ref() is not None), weakref.ref(view)]
        return view

    def writable(self) -> NDArray[Any]:
        if not self.values.flags.writeable or any(ref() is not None for ref in self._views):
            self.values = self.values.copy()
        self._views = []
        return self.values


class PartitionStore:
    """Reads take `drafts`: the reader's own deferred updates, which only it sees so far."""

    def __init__(self, layout: PartitionMap, rank: int, dtype: np.dtype[Any]) -> None:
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
        partition.writable()[_as_index(partition.positions(message["ids"]))] += message["deltas"]

    def _overwrite(self, partition: Partition, values: NDArray[Any], message: Message) -> None:
        if message["kind"] == "assign":
            if (piece := message["pieces"].get(partition.key.id)) is not None:
                ids, first, cells = piece
                values[_as_index(partition.positions(ids)), first : first + cells.shape[1]] = cells
        elif len(ids := partition.selected(message["rows"])):
            where = _as_index(partition.positions(ids))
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

    def _with_drafts(self, partition: Partition, drafts: Sequence[Message]) -> NDArray[Any]:
        values = partition.values.copy() if drafts else partition.values
        for draft in drafts:
            self._overwrite(partition, values, draft)
        return values

    def pull(self, id: int, ids: Ids, drafts: Sequence[Message] = ()) -> NDArray[Any]:
        partition = self.partitions[id]
        return self._with_drafts(partition, drafts).take(partition.positions(ids), axis=0)

    def _touched(self, message: Message) -> Iterator[tuple[Partition, Ids]]:
        for partition in self.partitions.values():
            if len(ids := partition.selected(message["rows"])):
                yield partition, ids

    def sources(self, message: Message, drafts: Sequence[Message]) -> dict[int, NDArray[Any]]:
        """The cells of a source row that lies in the same partitions as the call's own rows."""
        row = np.array([message["source_row"]])
        return {p.key.id: self.pull(p.key.id, row, drafts) for p, _ in self._touched(message)}

    def matching(self, message: Message) -> dict[int, NDArray[Any]]:
        """The cells that a call on another matrix of the same layout takes as its source."""
        return {
            partition.key.id: partition.shared_view()
            if len(ids) == len(partition.values)
            else self.pull(partition.key.id, ids)
            for partition, ids in self._touched(message)
        }

    def get(self, message: Message, drafts: Sequence[Message]) -> dict[int, Any]:
        answers = {}
        for partition, ids in self._touched(message):
            cells = self._with_drafts(partition, drafts)[_as_index(partition.positions(ids))]
            cells.flags.writeable = False
            answers[partition.key.id] = self._call(partition, ids, cells, message)
        return answers

    def snapshot(self) -> dict[int, NDArray[Any]]:
        return {id: partition.shared_view() for id, partition in self.partitions.items()}

    def restore(self, saved: Mapping[int, NDArray[Any]]) -> None:
        """Use the saved arrays without a copy. Each is copied when it is first written."""
        own = {id: (p.values.shape, p.values.dtype) for id, p in self.partitions.items()}
        if own != {id: (values.shape, values.dtype) for id, values in saved.items()}:
            raise InputError("the saved partitions are not those that this rank hosts")
        for id, partition in self.partitions.items():
            partition.values = saved[id].view()
            partition.values.flags.writeable = False


def in_order(writes: Mapping[int, list[Message]]) -> Iterator[Message]:
    """One tick's writes in rank order, except that all ranks' n-th updates or assigns go together.

    That way, if every rank fills the matrix and then pushes, no fill erases another rank's push.
    """
    places: dict[tuple[float, bool, int, int], Message] = {}
    for rank, messages in writes.items():
        done, total = 0, sum(message["kind"] != "push" for message in messages)
        for index, message in enumerate(messages):
            is_update = message["kind"] != "push"
            places[done if done < total else math.inf, is_update, rank, index] = message
            done += is_update
    return (places[place] for place in sorted(places))


class MatrixServer:
    """`reply` sends a rank the answer to its read. Clocks start from 0 again at each flush."""

    def __init__(
        self,
        store: PartitionStore,
        size: int,
        staleness: int | None,
        reply: Callable[[int, Message], Any],
    ) -> None:
        self.barriers_passed = 0
        self.snapshot: dict[str, Any] = {}
        self._store, self._staleness, self._reply = store, staleness, reply
        self._queues: list[deque[Message]] = [deque() for _ in range(size)]
        self._clocks: list[int] = [0] * size
        self._finished: set[int] = set()
        self._deferred: dict[int, dict[int, list[Message]]] = {}

    def receive(self, rank: int, message: Message) -> None:
        self._queues[rank].append(message)
        ready = [rank]
        while ready:
            rank = ready.pop()
            queue = self._queues[rank]
            while queue and not self._must_wait(rank, queue[0]):
                message = queue.popleft()
                self._handle(rank, message)
                if message["kind"] in ("clock", "finish"):
                    ready = list(range(len(self._queues)))
            if all(queue and queue[0]["kind"] in _BARRIERS for queue in self._queues):
                self._pass_barrier()
                ready = list(range(len(self._queues)))

    def behind(self, rank: int) -> list[int]:
        """The ranks that a read by `rank` would wait for."""
        if self._staleness is None:
            return []
        least = self._clocks[rank] - self._staleness
        return [r for r, at in enumerate(self._clocks) if at < least and r not in self._finished]

    def _must_wait(self, rank: int, message: Message) -> bool:
        is_read = message["kind"] in ("pull", "get") or "source_row" in message
        return message["kind"] in _BARRIERS or (is_read and bool(self.behind(rank)))

    def _drafts(self, rank: int) -> list[Message]:
        own = self._deferred.get(self._clocks[rank], {}).get(rank, ())
        return [message for message in own if message["kind"] != "push"]

    def _handle(self, rank: int, message: Message) -> None:
        if "source_row" in message:
            message = message | {"sources": self._store.sources(message, self._drafts(rank))}
        match message["kind"]:
            case "clock":
                self._clocks[rank] += 1
                self._apply_ended_ticks()
            case "finish":
                self._finished.add(rank)
                self._apply_ended_ticks()
            case "pull":
                cells = self._store.pull(message["partition"], message["ids"], self._drafts(rank))
                self._answer(rank, message, {"partition": message["partition"], "cells": cells})
            case "get":
                self._answer(rank, message, self._get(rank, message))
            case _ if self._staleness == 0:
                self._deferred.setdefault(self._clocks[rank], {}).setdefault(rank, []).append(
                    message
                )
            case _:
                self._store.write(message)

    def _answer(self, rank: int, request: Message, answer: Message) -> None:
        self._reply(rank, {"kind": "answer", "call": request["call"]} | answer)

    def _get(self, rank: int, message: Message) -> Message:
        try:
            answers = self._store.get(message, self._drafts(rank))
            check_sendable(answers)
        except Exception as error:  # nothing has changed, so only this call need fail
            return {"error": type(error).__name__}
        return {"answers": copy.deepcopy(answers)}

    def _apply_ended_ticks(self) -> None:
        running = (at for rank, at in enumerate(self._clocks) if rank not in self._finished)
        slowest = min(running, default=math.inf)
        for tick in sorted(tick for tick in self._deferred if tick < slowest):
            for message in in_order(self._deferred.pop(tick)):
                self._store.write(message)

    def _pass_barrier(self) -> None:
        kinds = {queue.popleft()["kind"] for queue in self._queues}
        if kinds == {"flush"}:
            self._clocks, self._finished = [0] * len(self._clocks), set()
        else:
            self.snapshot = {
                "partitions": self._store.snapshot(),
                "clocks": list(self._clocks),
                "finished": sorted(self._finished),
                "aside": _copy_lists(self._deferred),
            }
        self.barriers_passed += 1

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        self._store.restore(snapshot["partitions"])
        self._clocks, self._finished = list(snapshot["clocks"]), set(snapshot["finished"])
        self._deferred = _copy_lists(snapshot["aside"])


def _copy_lists(
    deferred: dict[int, dict[int, list[Message]]],
) -> dict[int, dict[int, list[Message]]]:
    return {tick: {rank: list(own) for rank, own in by.items()} for tick, by in deferred.items()}
