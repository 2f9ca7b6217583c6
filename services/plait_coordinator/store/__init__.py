"""The coordinator's lasting state: rows in a SQL database, and files in the artifact folder.

The store is used from the event loop's thread alone, and a transaction never spans an `await`. So
each change is atomic without locks, and what a route has checked still holds when it writes.
"""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from plait_coordinator.store.blobs import UPLOADS, ArtifactFolder, BlobStore
from plait_coordinator.store.database import Database
from plait_coordinator.store.jobs import DatasetStore, JobStore
from plait_coordinator.store.journal import Journal
from plait_coordinator.store.tokens import TokenStore


class CoordinatorStore:
    """Opens the state folder and the database, and brings both up to date."""

    def __init__(self, state: Path, database_url: str | None) -> None:
        self.database = Database(database_url, state / "plait.db")
        self.folder = ArtifactFolder(state / "artifacts")
        self.transaction = self.database.transaction
        self.blobs = BlobStore(self.database, self.folder)
        self.datasets = DatasetStore(self.database)
        self.jobs = JobStore(self.database)
        self.journal = Journal(self.database)
        self.tokens = TokenStore(self.database)
        self.folder.sweep(keep=self.blobs.files())

    def delete_job(self, job: str) -> None:
        with self._even_if_full(job), self.transaction():
            self.blobs.delete_all(job)
            self.jobs.delete(job)

    def delete_upload(self, name: str) -> bool:
        with self._even_if_full(UPLOADS, name):
            return self.blobs.delete(UPLOADS, "file", name)

    def _even_if_full(self, owner: str, name: str | None = None) -> AbstractContextManager[None]:
        if not self.folder.is_full:
            return nullcontext()
        return self.folder.room_for_deleting(self.blobs.unshared_files(owner, name))

    def close(self) -> None:
        self.folder.close()
        self.database.close()
