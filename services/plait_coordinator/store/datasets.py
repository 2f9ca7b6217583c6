"""Registered datasets. Each keeps what its inspection found, so that job may be deleted."""

import sqlalchemy as sa

from plait.api.schemas import Dataset
from plait_coordinator.store.database import Database
from plait_coordinator.store.tables import datasets


class Datasets:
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
