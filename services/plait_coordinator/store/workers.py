"""Registered workers, and the sites that are known because a worker of theirs once registered."""

from plait.api.work import Registration
from plait_coordinator.store.database import Database
from plait_coordinator.store.tables import sites, workers


class Workers:
    def __init__(self, database: Database) -> None:
        self._database = database

    def put(self, worker: str, registration: Registration) -> None:
        document = registration.model_dump(mode="json")
        with self._database.transaction():
            self._database.put(workers, {"id": worker, "registration": document})
            self._database.put(sites, {"name": registration.site, "registration": document})

    def delete(self, worker: str) -> None:
        self._database.write(workers.delete().filter_by(id=worker))

    def delete_site(self, site: str) -> None:
        self._database.write(sites.delete().filter_by(name=site))

    def registrations(self) -> dict[str, Registration]:
        rows = self._database.rows(workers.select())
        return {row.id: Registration.model_validate(row.registration) for row in rows}

    def sites(self) -> dict[str, Registration]:
        """Each known site's latest registration."""
        rows = self._database.rows(sites.select())
        return {row.name: Registration.model_validate(row.registration) for row in rows}
