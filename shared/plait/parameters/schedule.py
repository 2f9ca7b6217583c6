"""When a host acts on each message. It does no I/O.

Each rank's messages are taken in the order in which it sent them, and one that must wait holds up
those behind it. A read waits until the slowest rank is within the staleness. At staleness 0, writes
are set aside until every rank has ended their tick, and are then applied in a fixed order. A read
cannot see its own tick, since the reader's next `clock` is behind it in the queue.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from plait.parameters.links import Message
from plait.parameters.store import Store
from plait.transport import values

_MEETINGS = ("flush", "snapshot")


def in_order(writes: Mapping[int, list[Message]]) -> Iterator[Message]:
    """One tick's writes: by rank, except that the ranks' n-th updates or assigns come together.

    So when every rank fills the matrix and then pushes, no fill wipes out another rank's push.
    """
    places: dict[tuple[float, bool, int, int], Message] = {}
    for rank, messages in writes.items():
        done, total = 0, sum(message["kind"] != "push" for message in messages)
        for index, message in enumerate(messages):
            is_update = message["kind"] != "push"
            places[done if done < total else math.inf, is_update, rank, index] = message
            done += is_update
    return (places[place] for place in sorted(places))


class Schedule:
    """`reply` sends a rank the answer to its read. Clocks start from 0 again at each flush."""

    def __init__(
        self, store: Store, size: int, staleness: int | None, reply: Callable[[int, Message], Any]
    ) -> None:
        self.meetings = 0
        self.snapshot: dict[str, Any] = {}
        self._store, self._staleness, self._reply = store, staleness, reply
        self._queues: list[deque[Message]] = [deque() for _ in range(size)]
        self._clocks: list[int] = [0] * size
        self._finished: set[int] = set()
        self._aside: dict[int, dict[int, list[Message]]] = {}

    def receive(self, rank: int, message: Message) -> None:
        self._queues[rank].append(message)
        ready = [rank]
        while ready:
            rank = ready.pop()
            queue = self._queues[rank]
            while queue and not self._must_wait(rank, queue[0]):
                message = queue.popleft()
                self._act(rank, message)
                if message["kind"] in ("clock", "finish"):
                    ready = list(range(len(self._queues)))
            if all(queue and queue[0]["kind"] in _MEETINGS for queue in self._queues):
                self._meet()
                ready = list(range(len(self._queues)))

    def behind(self, rank: int) -> list[int]:
        """The ranks that a read of this one would wait for."""
        if self._staleness is None:
            return []
        least = self._clocks[rank] - self._staleness
        return [r for r, at in enumerate(self._clocks) if at < least and r not in self._finished]

    def _must_wait(self, rank: int, message: Message) -> bool:
        is_read = message["kind"] in ("pull", "get") or "source_row" in message
        return message["kind"] in _MEETINGS or (is_read and bool(self.behind(rank)))

    def _drafts(self, rank: int) -> list[Message]:
        own = self._aside.get(self._clocks[rank], {}).get(rank, ())
        return [message for message in own if message["kind"] != "push"]

    def _act(self, rank: int, message: Message) -> None:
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
                self._aside.setdefault(self._clocks[rank], {}).setdefault(rank, []).append(message)
            case _:
                self._store.write(message)

    def _answer(self, rank: int, request: Message, answer: Message) -> None:
        self._reply(rank, {"kind": "answer", "call": request["call"]} | answer)

    def _get(self, rank: int, message: Message) -> Message:
        try:
            answers = self._store.get(message, self._drafts(rank))
            values.check(answers)
        except Exception as error:  # nothing has changed, so only this call need fail
            return {"error": type(error).__name__}
        return {"answers": copy.deepcopy(answers)}

    def _apply_ended_ticks(self) -> None:
        running = (at for rank, at in enumerate(self._clocks) if rank not in self._finished)
        slowest = min(running, default=math.inf)
        for tick in sorted(tick for tick in self._aside if tick < slowest):
            for message in in_order(self._aside.pop(tick)):
                self._store.write(message)

    def _meet(self) -> None:
        kinds = {queue.popleft()["kind"] for queue in self._queues}
        if kinds == {"flush"}:
            self._clocks, self._finished = [0] * len(self._clocks), set()
        else:
            self.snapshot = {
                "partitions": self._store.snapshot(),
                "clocks": list(self._clocks),
                "finished": sorted(self._finished),
                "aside": _copy_lists(self._aside),
            }
        self.meetings += 1

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        self._store.restore(snapshot["partitions"])
        self._clocks, self._finished = list(snapshot["clocks"]), set(snapshot["finished"])
        self._aside = _copy_lists(snapshot["aside"])


def _copy_lists(aside: dict[int, dict[int, list[Message]]]) -> dict[int, dict[int, list[Message]]]:
    return {tick: {rank: list(own) for rank, own in by.items()} for tick, by in aside.items()}
