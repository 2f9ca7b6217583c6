"""The names of the files in the artifact folder.

Several rows may name one file, as when a job resumes another or is given an upload. The file goes
with the last of them.
"""

from collections.abc import Collection
from functools import partial
from typing import Literal

import sqlalchemy as sa

from plait.api.schemas import Artifact
from plait_coordinator.lifecycle.state import Checkpoint
from plait_coordinator.store.database import Database
from plait_coordinator.store.folder import Blob, Folder
from plait_coordinator.store.tables import blobs

Kind = Literal["result", "artifact", "checkpoint", "input", "file"]

# The owner of uploaded files. Every other owner is a job's id.
UPLOADS = "uploads"
RESULT = "result.json"


def checkpoint_name(checkpoint: Checkpoint, rank: int | str) -> str:
    return f"{checkpoint.attempt}/{checkpoint.step}/{rank}"


class Blobs:
    def __init__(self, database: Database, folder: Folder) -> None:
        self._database = database
        self._folder = folder

    def get(self, owner: str, kind: Kind, name: str) -> Blob | None:
        found = self._select(blobs.c.owner == owner, blobs.c.kind == kind, blobs.c.name == name)
        return found.get(name)

    def named(self, owner: str, kind: Kind) -> dict[str, Blob]:
        return self._select(blobs.c.owner == owner, blobs.c.kind == kind)

    def listing(self, owner: str, kind: Kind) -> list[Artifact]:
        return [
            Artifact(name=name, size=blob.size, sha256=blob.sha256)
            for name, blob in sorted(self.named(owner, kind).items())
        ]

    def files(self) -> set[str]:
        return {row.file for row in self._database.rows(sa.select(blobs.c.file))}

    def unshared_files(self, owner: str, name: str | None = None) -> list[str]:
        """The files that only this owner's rows name, or only its row called `name`."""
        own = sa.and_(blobs.c.owner == owner, sa.true() if name is None else blobs.c.name == name)
        shared = sa.select(blobs.c.file).where(~own).correlate(None)
        query = sa.select(blobs.c.file).where(own, blobs.c.file.not_in(shared))
        return [row.file for row in self._database.rows(query)]

    def put(self, owner: str, kind: Kind, name: str, blob: Blob) -> None:
        with self._database.transaction():
            old = self.get(owner, kind, name)
            self._database.put(blobs, {"owner": owner, "kind": kind, "name": name, **vars(blob)})
            self._release([old.file] if old else [])

    def delete(self, owner: str, kind: Kind, name: str) -> bool:
        return self._delete(blobs.c.owner == owner, blobs.c.kind == kind, blobs.c.name == name)

    def delete_all(self, owner: str) -> None:
        self._delete(blobs.c.owner == owner)

    def keep_checkpoints(self, job: str, keep: Collection[Checkpoint]) -> None:
        others = [~blobs.c.name.startswith(checkpoint_name(kept, "")) for kept in keep]
        self._delete(blobs.c.owner == job, blobs.c.kind == "checkpoint", *others)

    def _select(self, *where: sa.ColumnElement[bool]) -> dict[str, Blob]:
        rows = self._database.rows(blobs.select().where(*where))
        return {row.name: Blob(row.file, row.size, row.sha256) for row in rows}

    def _delete(self, *where: sa.ColumnElement[bool]) -> bool:
        with self._database.transaction():
            gone = self._database.rows(blobs.delete().where(*where).returning(blobs.c.file))
            self._release([row.file for row in gone])
        return bool(gone)

    def _release(self, files: list[str]) -> None:
        if not files:
            return
        shared = self._database.rows(sa.select(blobs.c.file).where(blobs.c.file.in_(files)))
        for file in set(files) - {row.file for row in shared}:
            self._database.after_commit(partial(self._folder.remove, file))
