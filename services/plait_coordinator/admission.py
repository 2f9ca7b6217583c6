"""Checks a job against what the cluster has, and makes it ready to run."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import ValidationError, best_match
from referencing import Registry

from plait.errors import InputError
from plait.spec.job import MAX_TASKS, DatasetSpec, JobSpec
from plait.spec.strict import suggest
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.lifecycle.state import Checkpoint, JobState, TaskState
from plait_coordinator.roster import Roster
from plait_coordinator.store import Store
from plait_coordinator.store.blobs import UPLOADS, checkpoint_name
from plait_coordinator.store.folder import Blob
from plait_coordinator.store.jobs import StoredJob, Submission


def known_sites(coordinator: Coordinator) -> list[str]:
    """The sites that have had a worker or have a token."""
    return sorted({*coordinator.roster.sites, *coordinator.store.tokens.sites()})


def submit(coordinator: Coordinator, spec: JobSpec, caller: str, key: str | None) -> str:
    """Queue a job and give its id, or raise an `InputError` that says why it could never run."""
    store, roster = coordinator.store, coordinator.roster
    dataset = _look_up(store, spec.dataset) if isinstance(spec.dataset, str) else spec.dataset
    if dataset is not None:
        dataset = _fix_shares(dataset, roster, known_sites(coordinator))
    _check_algorithm(spec, dataset.sites if dataset else [], roster)
    submission = Submission(_new_id(), spec, dataset, caller, time.time())
    with store.transaction():
        coordinator.dispatcher.add(submission, _first_state(submission), key)
        for name in _files_named(spec.params):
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


def pin_input(store: Store, job: str, name: str, source: str | None) -> Blob:
    """An uploaded file, or an artifact of the job `source`, as `job` first saw it.

    Every rank and attempt then reads the same bytes, even if the original is replaced or deleted.
    """
    owner = source or UPLOADS
    if pinned := store.blobs.get(job, "input", f"{owner}/{name}"):
        return pinned
    if source is None:
        found, place = store.blobs.named(UPLOADS, "file"), "no file has been uploaded as"
    elif (other := store.jobs.get(source)) is None:
        raise InputError(f"there is no job {source!r} to read {name!r} from")
    elif other.state.state != "succeeded":
        raise InputError(f"job {source} has not succeeded: its state is {other.state.state}")
    else:
        found, place = store.blobs.named(source, "artifact"), f"job {source} has no artifact"
    if name not in found:
        raise InputError(f"{place} {name!r}; {suggest(name, found)}")
    store.blobs.put(job, "input", f"{owner}/{name}", found[name])
    return found[name]


def check_named(spec: JobSpec, name: str, source: str | None) -> None:
    """Refuse a task an input that its job does not name, which would open every other job to it."""
    if (source or name) not in _texts(spec.params):
        what = f"job {source!r}" if source else f"the file {name!r}"
        raise InputError(f"a task reads only what its job's params name, and not {what}")


def _new_id() -> str:
    # The letter keeps YAML from reading an id as a number.
    return f"j{secrets.token_hex(6)}"


def _first_state(submission: Submission) -> JobState:
    spec = submission.spec
    tasks = [TaskState(part.site, part.path) for part in submission.parts()]
    tasks += [TaskState()] * (spec.tasks or 0)
    return JobState(tuple(tasks), spec.max_failures, spec.stall_seconds)


def _look_up(store: Store, name: str) -> DatasetSpec:
    if name not in (known := store.datasets.names()) or not (found := store.datasets.get(name)):
        raise InputError(f"unknown dataset {name!r}; {suggest(name, known)}")
    return DatasetSpec.model_validate(found.spec)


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


def _check_algorithm(spec: JobSpec, sites: list[str], roster: Roster) -> None:
    name, installed = spec.algorithm, roster.algorithms()
    sites = [site for site in sites if site in roster.sites]  # The others have yet to say.
    if not roster.sites:
        raise InputError(f"no worker has registered yet, so the algorithm {name!r} is unknown")
    if not (versions := [info for info in installed if info.name == name]):
        known = {info.name for info in installed}
        raise InputError(f"unknown algorithm {name!r}; {suggest(name, known)}")
    for site in sites:
        if not any(site in info.sites for info in versions):
            raise InputError(f"the algorithm {name!r} is not installed at site {site!r}")
    faults = [
        _try_schema(name, info.params, spec.params)
        for info in versions
        if not sites or set(sites) & set(info.sites)
    ]
    if all(faults):
        raise InputError("; ".join(faults[-1]))


def _try_schema(algorithm: str, schema: dict[str, Any], params: dict[str, Any]) -> list[str]:
    try:
        return _faults(algorithm, schema, params)
    except Exception:
        # A site wrote the schema, which may be anything. Each task checks its params too.
        return []


def _faults(algorithm: str, schema: dict[str, Any], params: dict[str, Any]) -> list[str]:
    # A model that says nothing of other fields would ignore them, and so hide a misspelling.
    if not schema.get("additionalProperties") and "$ref" not in schema:
        known = schema.get("properties", {})
        if unknown := [name for name in params if name not in known]:
            return [
                f"params: {algorithm} has no parameter {name!r}; {suggest(name, known)}"
                for name in unknown
            ]
    # With a registry of its own, the validator never fetches a `$ref` from the network.
    errors = Draft202012Validator(schema, registry=Registry()).iter_errors(params)
    return [_explain(error) for error, _ in zip(errors, range(10), strict=False)]


def _explain(error: ValidationError) -> str:
    # Of the ways that an optional parameter can be wrong, not being null is the least helpful.
    choices = [cause for cause in error.context or () if cause.validator_value != "null"]
    error = best_match(choices) or error
    place = ".".join(["params", *map(str, error.absolute_path)])
    message = error.message if len(error.message) <= 300 else f"...{error.message[-200:]}"
    return f"{place}: {message}"


def _files_named(value: Any) -> Iterator[str]:
    """The NAME of each `{file: NAME}` in the value of some parameter."""
    children = value.values() if isinstance(value, Mapping) else value
    for child in children:
        if isinstance(child, Mapping) and set(child) == {"file"} and isinstance(child["file"], str):
            yield child["file"]
        elif isinstance(child, Mapping | list):
            yield from _files_named(child)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(child)
