"""Checks a job against what the cluster has, and makes it ready to run."""

import secrets
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from fastapi.concurrency import run_in_threadpool

from plait.api.operands import files_named
from plait.api.schemas import Dataset
from plait.errors import InputError
from plait.spec.job import MAX_TASKS, DatasetSpec, JobSpec
from plait.spec.strict import suggest
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.dataset_warnings import registered_rows, repeated_parts
from plait_coordinator.inputs import pin_input
from plait_coordinator.lifecycle.state import Checkpoint, JobState, TaskState
from plait_coordinator.params import check_params
from plait_coordinator.roster import Roster
from plait_coordinator.store import Store
from plait_coordinator.store.blobs import checkpoint_name
from plait_coordinator.store.jobs import StoredJob, Submission


def known_sites(coordinator: Coordinator) -> list[str]:
    """The sites that have had a worker or have a token."""
    return sorted({*coordinator.roster.sites, *coordinator.store.tokens.sites()})


async def prepare(coordinator: Coordinator, spec: JobSpec, caller: str) -> Submission:
    """The job, ready to be queued, or an `InputError` that says why it could never run."""
    store, roster = coordinator.store, coordinator.roster
    dataset, rows = spec.dataset, {}
    if isinstance(dataset, str):
        registered = _look_up(store, dataset)
        dataset, rows = DatasetSpec.model_validate(registered.spec), registered_rows(registered)
    if dataset is not None:
        dataset = _fix_shares(dataset, roster, known_sites(coordinator))
    schemas = _params_schemas(spec.algorithm, dataset.sites if dataset else [], roster)
    await run_in_threadpool(check_params, spec.algorithm, schemas, spec.params)
    return Submission(_new_id(), spec, dataset, caller, time.time(), registered_rows=rows)


def submit(coordinator: Coordinator, submission: Submission, key: str | None) -> str:
    """Queue a job and give its id."""
    store = coordinator.store
    with store.transaction():
        coordinator.dispatcher.add(submission, _first_state(submission), key)
        for name in dict.fromkeys(files_named(submission.spec.params)):
            pin_input(store, submission.id, name, None)
    return submission.id


def resume(coordinator: Coordinator, old: StoredJob, caller: str, key: str | None) -> str:
    """Queue a job that goes on from `old`'s checkpoint or, if it has none, from the start."""
    store = coordinator.store
    submission = replace(
        old.submission,
        id=_new_id(),
        submitted_by=caller,
        created_at=time.time(),
        resumed_from=old.id,
    )
    with store.transaction():
        coordinator.dispatcher.add(submission, old.state.resumed(_first_state(submission)), key)
        if (checkpoint := old.state.checkpoint) is not None:
            stored = store.blobs.named(old.id, "checkpoint")
            for rank in range(len(old.state.tasks)):
                name = checkpoint_name(Checkpoint(0, checkpoint.step), rank)
                blob = stored[checkpoint_name(checkpoint, rank)]
                store.blobs.put(submission.id, "checkpoint", name, blob)
            # What the steps before the checkpoint wrote will not be written again.
            for name, blob in store.blobs.named(old.id, "artifact").items():
                store.blobs.put(submission.id, "artifact", name, blob)
            store.journal.copy_records(old.id, submission.id)
        for name, blob in store.blobs.named(old.id, "input").items():
            store.blobs.put(submission.id, "input", name, blob)
    return submission.id


def _new_id() -> str:
    # The letter keeps YAML from reading an id as a number.
    return f"j{secrets.token_hex(6)}"


def _first_state(submission: Submission) -> JobState:
    spec = submission.spec
    tasks = [TaskState(part.site, part.path) for part, _ in submission.shares]
    tasks += [TaskState()] * (spec.tasks or 0)
    warnings = tuple(repeated_parts(submission))
    return JobState(tuple(tasks), spec.max_failures, spec.stall_seconds, warnings=warnings)


def _look_up(store: Store, name: str) -> Dataset:
    if name not in (known := store.datasets.names()) or not (found := store.datasets.get(name)):
        raise InputError(f"unknown dataset {name!r}; {suggest(name, known)}")
    return found


def _fix_shares(dataset: DatasetSpec, roster: Roster, known: list[str]) -> DatasetSpec:
    """Check the sites, and let a site's `auto` parts share the slots that its others leave."""
    for site in dataset.sites:
        if site not in known:
            raise InputError(f"unknown site {site!r}; {suggest(site, known)}")
    autos = Counter(part.site for part in dataset.parts if part.shares == "auto")
    if unseen := sorted(autos.keys() - set(roster.sites)):
        raise InputError(f"site {unseen[0]!r} has had no worker yet, so `shares` cannot be auto")
    spare = Counter({site: roster.slots(site) for site in autos})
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


def _params_schemas(name: str, sites: list[str], roster: Roster) -> list[dict[str, Any]]:
    """Check that the sites have the algorithm, and give the schema of each version they have."""
    installed, registered = roster.algorithms(), set(roster.sites)
    sites = [site for site in sites if site in registered]  # The others have yet to say.
    if not roster.sites:
        raise InputError("no worker has registered yet; start a site's worker, then try again")
    if not (versions := [info for info in installed if info.name == name]):
        known = {info.name for info in installed}
        raise InputError(f"unknown algorithm {name!r}; {suggest(name, known)}")
    for site in sites:
        if not any(site in info.sites for info in versions):
            raise InputError(f"the algorithm {name!r} is not installed at site {site!r}")
    return [info.params for info in versions if not sites or set(sites) & set(info.sites)]
