"""Jobs: what was submitted, which never changes, and the lifecycle's state, which does."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic import TypeAdapter

from plait.api.schemas import FINAL_STATES, State
from plait.spec.job import DatasetSpec, JobSpec
from plait.spec.part import Part
from plait_coordinator.lifecycle.state import JobState
from plait_coordinator.store.database import Database
from plait_coordinator.store.tables import jobs


@dataclass(frozen=True)
class Submission:
    """An accepted job. In `dataset` a name has been looked up and every `shares` is a number."""

    id: str
    spec: JobSpec
    dataset: DatasetSpec | None
    submitted_by: str
    created_at: float
    resumed_from: str | None = None

    def parts(self) -> list[Part]:
        """The part of each rank, or nothing if the job reads no data."""
        if self.dataset is None:
            return []
        return [
            Part(
                site=part.site,
                path=part.path,
                read=part.read.over(self.dataset.read),
                share=share,
                shares=int(part.shares),
            )
            for part in self.dataset.parts
            for share in range(int(part.shares))
        ]


class StoredJob(NamedTuple):
    """`number` gives the order of submission."""

    number: int
    submission: Submission
    state: JobState

    @property
    def id(self) -> str:
        return self.submission.id


_SUBMISSION = TypeAdapter(Submission)
_STATE = TypeAdapter(JobState)


class Jobs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, submission: Submission, state: JobState, key: str | None) -> StoredJob:
        insert = jobs.insert().values(
            id=submission.id,
            idempotency_key=key,
            submission=_SUBMISSION.dump_python(submission, mode="json"),
            **_columns(state),
        )
        (row,) = self._database.rows(insert.returning(jobs.c.number))
        return StoredJob(row.number, submission, state)

    def save(self, job: str, state: JobState) -> None:
        self._database.write(jobs.update().where(jobs.c.id == job).values(_columns(state)))

    def delete(self, job: str) -> None:
        self._database.write(jobs.delete().where(jobs.c.id == job))

    def get(self, job: str) -> StoredJob | None:
        return next(iter(self._load(jobs.select().where(jobs.c.id == job))), None)

    def with_key(self, key: str) -> StoredJob | None:
        return next(iter(self._load(jobs.select().where(jobs.c.idempotency_key == key))), None)

    def live(self) -> list[StoredJob]:
        """The jobs that have not ended, oldest first."""
        query = jobs.select().where(jobs.c.state.not_in(FINAL_STATES))
        return self._load(query.order_by(jobs.c.number))

    def oldest(self, limit: int, after: int) -> list[StoredJob]:
        query = jobs.select().where(jobs.c.number > after)
        return self._load(query.order_by(jobs.c.number).limit(limit))

    def newest(self, limit: int, before: int | None, state: State | None) -> list[StoredJob]:
        query = jobs.select().order_by(jobs.c.number.desc()).limit(limit)
        if before is not None:
            query = query.where(jobs.c.number < before)
        if state is not None:
            query = query.where(jobs.c.state == state)
        return self._load(query)

    def _load(self, query: sa.Executable) -> list[StoredJob]:
        return [
            StoredJob(
                row.number,
                _SUBMISSION.validate_python(row.submission),
                _STATE.validate_python(row.lifecycle),
            )
            for row in self._database.rows(query)
        ]


def _columns(state: JobState) -> dict[str, Any]:
    return {"state": state.state, "lifecycle": _STATE.dump_python(state, mode="json")}
