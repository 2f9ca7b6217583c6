"""Stored jobs and registered datasets."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic import TypeAdapter

from plait.api.schemas import FINAL_STATES, Change, Dataset, State
from plait.spec.harmonising import Harmonising, with_file_names
from plait.spec.job import DatasetSpec, JobSpec, PartSpec
from plait.spec.part import Part
from plait_coordinator.lifecycle.state import JobState
from plait_coordinator.store.database import Database
from plait_coordinator.store.tables import datasets, jobs


@dataclass(frozen=True)
class Submission:
    """An accepted job. `dataset` has the actual parts, with a number for every `shares`."""

    id: str
    spec: JobSpec
    dataset: DatasetSpec | None
    submitted_by: str
    created_at: float
    resumed_from: str | None = None
    registered_rows: dict[str, dict[str, int]] = field(default_factory=dict)
    """For a registered dataset, the rows that each part had then, by site and path."""
    first_job: str | None = None
    """For a resumed job, the one with which the line of resumes began."""
    changes: tuple[Change, ...] = ()
    """What the resumes of that line have changed."""

    @property
    def private_to(self) -> str | None:
        """The token, besides admins', that may see the job. None if all may."""
        return self.submitted_by if self.spec.private else None

    @cached_property
    def shares(self) -> list[tuple[PartSpec, int]]:
        """For each rank, its part and its share's number. Empty if the job reads no data."""
        parts = self.dataset.parts if self.dataset else []
        return [(part, share) for part in parts for share in range(int(part.shares))]

    def part(self, rank: int) -> Part | None:
        if self.dataset is None:
            return None
        part, share = self.shares[rank]
        read = with_file_names(part.read.over(self.dataset.read), part.rename)
        return Part(
            site=part.site,
            path=part.path,
            source=part.source,
            read=read,
            harmonising=Harmonising.of(part, self.dataset, self.dataset.read),
            share=share,
            shares=int(part.shares),
        )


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
_DOCUMENTS = ("submission", "lifecycle")
_PAGE_BYTES = 4 << 20


class JobStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, submission: Submission, state: JobState, key: str | None) -> StoredJob:
        insert = jobs.insert().values(
            id=submission.id,
            idempotency_key=key,
            private_to=submission.private_to,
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

    def private_to(self, job: str) -> str | None:
        rows = self._database.rows(sa.select(jobs.c.private_to).where(jobs.c.id == job))
        return rows[0].private_to if rows else None

    def with_ids(self, ids: Collection[str]) -> list[StoredJob]:
        return self._load(jobs.select().where(jobs.c.id.in_(ids))) if ids else []

    def with_key(self, key: str | None) -> StoredJob | None:
        query = jobs.select().where(jobs.c.idempotency_key == key)
        return None if key is None else next(iter(self._load(query)), None)

    def last_ended(self, limit: int) -> list[str]:
        """The ids of the newest jobs that have ended."""
        query = sa.select(jobs.c.id).where(jobs.c.state.in_(FINAL_STATES))
        rows = self._database.rows(query.order_by(jobs.c.number.desc()).limit(limit))
        return [row.id for row in rows]

    def live(self) -> list[StoredJob]:
        """The jobs that have not ended, oldest first."""
        query = jobs.select().where(jobs.c.state.not_in(FINAL_STATES))
        return self._load(query.order_by(jobs.c.number))

    def oldest(self, limit: int, after: int) -> list[StoredJob]:
        query = jobs.select().where(jobs.c.number > after)
        return self._load(query.order_by(jobs.c.number).limit(limit))

    def page(
        self, limit: int, before: int | None, state: State | None, reader: str | None = None
    ) -> tuple[list[StoredJob], bool]:
        """Jobs, newest first, and whether there are more. A page of large jobs ends early.

        With a `reader`, the jobs that are private to other tokens are left out.
        """
        spec, status = (sa.func.length(sa.cast(jobs.c[name], sa.Text)) for name in _DOCUMENTS)
        size = (spec + status).label("size")
        query = jobs.select().add_columns(size).order_by(jobs.c.number.desc())
        if before is not None:
            query = query.where(jobs.c.number < before)
        if state is not None:
            query = query.where(jobs.c.state == state)
        if reader is not None:
            query = query.where(jobs.c.private_to.is_(None) | (jobs.c.private_to == reader))
        found: list[StoredJob] = []
        total = 0
        with self._database.transaction() as db, db.execute(query.limit(limit + 1)) as rows:
            for row in rows:
                if len(found) == limit or total > _PAGE_BYTES:
                    return found, True
                found.append(_parse(row))
                total += row.size
        return found, False

    def _load(self, query: sa.Executable) -> list[StoredJob]:
        return [_parse(row) for row in self._database.rows(query)]


def _parse(row: sa.Row[Any]) -> StoredJob:
    # A job from before secure sums must go on as it began, or its result's last bits would change.
    spec = {"sums": "plain"} | row.submission["spec"]
    submission = _SUBMISSION.validate_python(row.submission | {"spec": spec})
    return StoredJob(row.number, submission, _STATE.validate_python(row.lifecycle))


def _columns(state: JobState) -> dict[str, Any]:
    return {"state": state.state, "lifecycle": _STATE.dump_python(state, mode="json")}


class DatasetStore:
    """A dataset keeps a copy of what its inspection found, so that job may be deleted."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def put(self, dataset: Dataset) -> None:
        document = dataset.model_dump(mode="json")
        row = {"name": dataset.name, "job": dataset.job, "document": document}
        self._database.put(datasets, row)

    def delete(self, name: str) -> None:
        self._database.write(datasets.delete().filter_by(name=name))

    def get(self, name: str) -> Dataset | None:
        return next(iter(self._load(datasets.select().filter_by(name=name))), None)

    def inspected_by(self, job: str) -> Dataset | None:
        return next(iter(self._load(datasets.select().filter_by(job=job))), None)

    def names(self) -> list[str]:
        return [row.name for row in self._database.rows(sa.select(datasets.c.name))]

    def page(self, limit: int, after: str | None) -> list[Dataset]:
        query = datasets.select().where(datasets.c.name > (after or ""))
        return self._load(query.order_by(datasets.c.name).limit(limit))

    def _load(self, query: sa.Executable) -> list[Dataset]:
        return [Dataset.model_validate(row.document) for row in self._database.rows(query)]
