"""A job's history: its events, its log lines and the small documents that tasks record."""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from plait.api.schemas import Event, LogLine
from plait.api.work import Logged, TaskId
from plait_coordinator.lifecycle.events import RecordEvent
from plait_coordinator.lifecycle.state import JobState
from plait_coordinator.store.database import Database
from plait_coordinator.store.tables import events, logs, records


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_event(self, job: str, state: JobState, note: RecordEvent, now: float) -> None:
        site = None if note.rank is None else state.tasks[note.rank].site
        row = {"job": job, "time": now, "attempt": state.attempt or None, "site": site}
        self._database.write(events.insert().values(row | vars(note)))

    def events(self, job: str, limit: int, after: int | None) -> list[Event]:
        return [Event.model_validate(row) for row in self._page(events, job, limit, after)]

    def add_logs(self, task: TaskId, site: str, lines: Sequence[Logged]) -> None:
        """Add the lines that are new. A worker sends them in order, and may send them twice."""
        identity = task._asdict()
        with self._database.transaction() as connection:
            last = connection.scalar(sa.select(sa.func.max(logs.c.number)).filter_by(**identity))
            new = {line.number: line for line in lines if last is None or line.number > last}
            if new:
                rows = [line.model_dump() | identity | {"site": site} for line in new.values()]
                connection.execute(logs.insert(), rows)

    def logs(self, job: str, limit: int, after: int | None) -> list[LogLine]:
        return [LogLine.model_validate(row) for row in self._page(logs, job, limit, after)]

    def put_record(self, job: str, kind: str, name: str, document: Mapping[str, Any]) -> None:
        self._database.put(records, {"job": job, "kind": kind, "name": name, "document": document})

    def records(self, job: str, kind: str) -> dict[str, dict[str, Any]]:
        query = records.select().filter_by(job=job, kind=kind).order_by(records.c.name)
        return {row.name: row.document for row in self._database.rows(query)}

    def copy_records(self, source: str, target: str) -> None:
        for row in self._database.rows(records.select().filter_by(job=source)):
            self.put_record(target, row.kind, row.name, row.document)

    def _page(
        self, table: sa.Table, job: str, limit: int, after: int | None
    ) -> list[dict[str, Any]]:
        query = table.select().where(table.c.job == job, table.c.id > (after or 0))
        rows = self._database.rows(query.order_by(table.c.id).limit(limit))
        return [row._asdict() for row in rows]
