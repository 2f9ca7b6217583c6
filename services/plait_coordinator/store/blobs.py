"""The artifact folder's files, and the database rows that give each an owner and a name.

A file is written once, under a random name, and its row only after it is complete and on disk. So a
crash can leave an orphan file, which the next start deletes, but never a row with a partial file.
Several rows may refer to one file, as when a job resumes another. It is deleted with the last.
"""

import asyncio
import errno
import hashlib
import os
import shutil
import uuid
from collections.abc import AsyncIterable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Literal

import sqlalchemy as sa

from plait.api.schemas import Artifact
from plait.errors import PlaitError
from plait_coordinator.lifecycle.state import Checkpoint
from plait_coordinator.store.database import Database
from plait_coordinator.store.tables import blobs

# Room that uploads must leave, so that the database can still record why a job failed.
_RESERVE = 4 << 20
_BLOCK = 1 << 20
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SUFFIX = ".blob"


class ArtifactDiskFullError(PlaitError):
    """The artifact folder has no room for a file."""


@dataclass(frozen=True)
class Blob:
    """A whole file in the folder."""

    file: str
    size: int
    sha256: str


class ArtifactFolder:
    """Receives and removes files without holding up the event loop."""

    def __init__(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self._root = root
        self._remover = ThreadPoolExecutor(1, "remover")
        self._reserve, self._reserve_for_deleting = root / "reserve", root / "reserve-for-deleting"
        self.restore_reserves()

    def close(self) -> None:
        self._remover.shutdown()

    def path(self, blob: Blob) -> Path:
        return self._root / blob.file

    async def receive(self, chunks: AsyncIterable[bytes], size: int | None) -> Blob:
        """Write a stream to a new file. `size` is its length, if the sender has told it."""
        name = uuid.uuid4().hex + _SUFFIX
        digest, block = hashlib.sha256(), bytearray()

        def write(file: IO[bytes], last: bool) -> None:
            self._require_room(len(block))
            digest.update(block)
            file.write(block)
            block.clear()
            if last:
                self._sync(file)

        try:
            self._require_room(size or 0)
            with (self._root / name).open("xb") as file:
                async for chunk in chunks:
                    block += chunk
                    if len(block) >= _BLOCK:
                        await asyncio.to_thread(write, file, False)
                await asyncio.to_thread(write, file, True)
                return Blob(name, file.tell(), digest.hexdigest())
        except BaseException as error:
            self.remove(name)
            if isinstance(error, OSError) and error.errno in _FULL:
                raise ArtifactDiskFullError(
                    f"the coordinator's artifact disk is full ({error.strerror}); "
                    "delete old jobs or give it more room"
                ) from None
            raise

    def remove(self, file: str) -> None:
        self._remover.submit((self._root / file).unlink, missing_ok=True)

    def sweep(self, keep: Collection[str]) -> None:
        """Remove the files that no row names."""
        for path in self._root.glob(f"*{_SUFFIX}"):
            if path.name not in keep:
                self.remove(path.name)

    @property
    def is_full(self) -> bool:
        """Whether the disk of the artifacts, or of the database beside them, is out of room."""
        return min(self._free(), shutil.disk_usage(self._root.parent).free) < _RESERVE + _BLOCK

    def restore_reserves(self) -> None:
        """Make the files that set room aside, if they are missing or short and there is room."""
        for path, size in ((self._reserve_for_deleting, _BLOCK), (self._reserve, _RESERVE)):
            with suppress(OSError):
                is_whole = path.exists() and path.stat().st_size == size
                if not is_whole and self._free() > 2 * (_RESERVE + size):
                    path.write_bytes(os.urandom(size))

    def release_reserve(self) -> None:
        """Hand the database the room that was set aside, if something else has filled the disk."""
        if self.is_full:
            self._reserve.unlink(missing_ok=True)

    @contextmanager
    def room_for_deleting(self, files: Collection[str]) -> Iterator[None]:
        """Deleting rows takes room. So remove their files first, and lend the last reserve."""
        for path in (self._reserve_for_deleting, *(self._root / file for file in files)):
            path.unlink(missing_ok=True)
        try:
            yield
        finally:
            with suppress(OSError):  # As much as fits, before another writer takes it.
                self._reserve_for_deleting.write_bytes(os.urandom(_BLOCK))

    def _free(self) -> int:
        return shutil.disk_usage(self._root).free

    def _require_room(self, size: int) -> None:
        if self._free() - size < _RESERVE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _sync(self, file: IO[bytes]) -> None:
        file.flush()
        os.fsync(file.fileno())
        folder = os.open(self._root, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


Kind = Literal["result", "artifact", "checkpoint", "input", "file"]

# The owner of uploaded files. Every other owner is a job's id.
UPLOADS = "uploads"
RESULT = "result.json"


SharedFile = Literal["model", "shared"]
SHARED_FILES: tuple[SharedFile, ...] = ("model", "shared")


def checkpoint_name(checkpoint: Checkpoint, rank: int | str) -> str:
    """The name of a rank's file, or of one of the `SHARED_FILES`."""
    return f"{checkpoint.attempt}/{checkpoint.step}/{rank}"


class BlobStore:
    def __init__(self, database: Database, folder: ArtifactFolder) -> None:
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
