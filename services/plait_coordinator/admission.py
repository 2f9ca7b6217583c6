"""Checks a job against what the cluster has, queues it, and gives it its input files."""

import secrets
import time
from collections import Counter
from typing import Any

from fastapi.concurrency import run_in_threadpool

from plait.api.schemas import Dataset
from plait.errors import InputError
from plait.spec.job import MAX_TASKS, DatasetSpec, JobSpec, files_named
from plait.spec.strict import json_levels, suggest
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.dataset_warnings import registered_rows, repeated_parts
from plait_coordinator.lifecycle.state import JobState, TaskState
from plait_coordinator.params import check_params
from plait_coordinator.store import CoordinatorStore
from plait_coordinator.store.blobs import UPLOADS, Blob, Kind
from plait_coordinator.store.jobs import StoredJob, Submission
from plait_coordinator.worker_registry import WorkerRegistry


def known_sites(coordinator: Coordinator) -> list[str]:
    """The sites that have had a worker or have a token."""
    return sorted({*coordinator.workers.sites, *coordinator.store.tokens.sites()})


async def prepare(coordinator: Coordinator, spec: JobSpec, caller: str) -> Submission:
    """The job, ready to be queued, or an `InputError` that says why it could never run."""
    store, workers = coordinator.store, coordinator.workers
    dataset, rows = spec.dataset, {}
    if isinstance(dataset, str):
        registered = _look_up(store, dataset)
        dataset, rows = DatasetSpec.model_validate(registered.spec), registered_rows(registered)
    if dataset is not None:
        dataset = _resolve_shares(dataset, workers, known_sites(coordinator))
    schemas = _params_schemas(spec.algorithm, dataset.sites if dataset else [], workers)
    await run_in_threadpool(check_params, spec.algorithm, schemas, spec.params)
    return Submission(new_id(), spec, dataset, caller, time.time(), registered_rows=rows)


def submit(coordinator: Coordinator, submission: Submission, key: str | None) -> str:
    """Queue a job and give its id."""
    store = coordinator.store
    with store.transaction():
        coordinator.dispatcher.add(submission, first_state(submission), key)
        for name in dict.fromkeys(files_named(submission.spec.params)):
            attach_input(store, submission.id, name, None)
    return submission.id


def new_id() -> str:
    # The letter keeps YAML from reading an id as a number.
    return f"j{secrets.token_hex(6)}"


def first_state(submission: Submission) -> JobState:
    spec = submission.spec
    tasks = [TaskState(part.site, part.location) for part, _ in submission.shares]
    tasks += [TaskState()] * (spec.tasks or 0)
    warnings = tuple(repeated_parts(submission))
    return JobState(tuple(tasks), spec.max_failures, spec.stall_seconds, warnings=warnings)


def _look_up(store: CoordinatorStore, name: str) -> Dataset:
    if name not in (known := store.datasets.names()) or not (found := store.datasets.get(name)):
        raise InputError(f"unknown dataset {name!r}; {suggest(name, known)}")
    return found


def _resolve_shares(dataset: DatasetSpec, workers: WorkerRegistry, known: list[str]) -> DatasetSpec:
    """Check the sites, and divide a site's remaining slots among its `shares: auto` parts."""
    for site in dataset.sites:
        if site not in known:
            raise InputError(f"unknown site {site!r}; {suggest(site, known)}")
    autos = Counter(part.site for part in dataset.parts if part.shares == "auto")
    if unseen := sorted(autos.keys() - set(workers.sites)):
        raise InputError(f"site {unseen[0]!r} has had no worker yet, so `shares` cannot be auto")
    spare = Counter({site: workers.slots(site) for site in autos})
    for part in dataset.parts:
        spare[part.site] -= 0 if part.shares == "auto" else part.shares
    parts = [
        part.model_copy(update={"shares": max(1, spare[part.site] // autos[part.site])})
        if part.shares == "auto"
        else part
        for part in dataset.parts
    ]
    if (tasks := sum(int(part.shares) for part in parts)) > MAX_TASKS:
        raise InputError(f"the dataset has {tasks} parts, and a job may have {MAX_TASKS} tasks")
    return dataset.model_copy(update={"parts": parts})


def _params_schemas(name: str, sites: list[str], workers: WorkerRegistry) -> list[dict[str, Any]]:
    """Check that the sites have the algorithm, and give the schema of each version they have."""
    installed, registered = workers.algorithms(), set(workers.sites)
    sites = [site for site in sites if site in registered]  # Others have not registered yet.
    if not workers.sites:
        raise InputError("no worker has registered yet; start a site's worker, then try again")
    if not (versions := [info for info in installed if info.name == name]):
        known = {info.name for info in installed}
        raise InputError(f"unknown algorithm {name!r}; {suggest(name, known)}")
    for site in sites:
        if not any(site in info.sites for info in versions):
            raise InputError(f"the algorithm {name!r} is not installed at site {site!r}")
    return [info.params for info in versions if not sites or set(sites) & set(info.sites)]


def attach_input(store: CoordinatorStore, job: str, name: str, source: str | None) -> Blob:
    """An uploaded file, or an artifact of the job `source`, as `job` first saw it.

    Every rank and attempt then reads the same bytes, even if the original is replaced or deleted.
    """
    owner = source or UPLOADS
    if attached := store.blobs.get(job, "input", f"{owner}/{name}"):
        return attached
    if source is None:
        place = "no file has been uploaded as"
    elif (other := store.jobs.get(source)) is None or not _may_read(store, job, other):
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


def _may_read(store: CoordinatorStore, job: str, source: StoredJob) -> bool:
    """A job reads a private one only if its own submitter may see that."""
    if (owner := source.submission.private_to) is None:
        return True
    reader = store.jobs.get(job)
    return reader is not None and (
        (name := reader.submission.submitted_by) == owner or store.tokens.is_admin(name)
    )


def check_input_is_named(spec: JobSpec, name: str, source: str | None) -> None:
    """A task may read only what its params name. Otherwise it could read any job's files."""
    if not any((source or name) in level for level in json_levels(spec.params)):
        what = f"job {source!r}" if source else f"the file {name!r}"
        raise InputError(f"a task reads only what its job's params name, and not {what}")
