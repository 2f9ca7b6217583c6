"""The files that a job reads from the coordinator: uploads, and other jobs' artifacts."""

from plait.errors import InputError
from plait.spec.job import JobSpec
from plait.spec.strict import json_levels, suggest
from plait_coordinator.store import Store
from plait_coordinator.store.blobs import UPLOADS, Kind
from plait_coordinator.store.folder import Blob


def pin_input(store: Store, job: str, name: str, source: str | None) -> Blob:
    """An uploaded file, or an artifact of the job `source`, as `job` first saw it.

    Every rank and attempt then reads the same bytes, even if the original is replaced or deleted.
    """
    owner = source or UPLOADS
    if pinned := store.blobs.get(job, "input", f"{owner}/{name}"):
        return pinned
    if source is None:
        place = "no file has been uploaded as"
    elif (other := store.jobs.get(source)) is None:
        raise InputError(f"there is no job {source!r} to read {name!r} from")
    elif other.state.state != "succeeded":
        raise InputError(f"job {source} has not succeeded: its state is {other.state.state}")
    else:
        place = f"job {source} has no artifact"
    kind: Kind = "artifact" if source else "file"
    if (blob := store.blobs.get(owner, kind, name)) is None:
        raise InputError(f"{place} {name!r}; {suggest(name, store.blobs.named(owner, kind))}")
    store.blobs.put(job, "input", f"{owner}/{name}", blob)
    return blob


def check_named(spec: JobSpec, name: str, source: str | None) -> None:
    """Refuse a task an input that its job does not name, which would open every other job to it."""
    if not any((source or name) in level for level in json_levels(spec.params)):
        what = f"job {source!r}" if source else f"the file {name!r}"
        raise InputError(f"a task reads only what its job's params name, and not {what}")
