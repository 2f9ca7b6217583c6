"""Named datasets. Registering one runs the ordinary job `inspect` on it."""

import json
from typing import Any

from fastapi import APIRouter, HTTPException

from plait.api.schemas import Dataset, Page
from plait.spec.job import DatasetSpec, Name, parse_job
from plait.spec.maps import FederationMap
from plait.spec.strict import suggest
from plait_coordinator import admission
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.lifecycle.events import Cancelled
from plait_coordinator.routes.dependencies import (
    CAN_READ,
    CAN_WRITE,
    Analyst,
    CoordinatorDep,
    Limit,
    Wait,
    check_queue,
    paginate,
)

router = APIRouter(prefix="/datasets", tags=["datasets"])


@router.put("/{name}")
async def put_dataset(
    coordinator: CoordinatorDep, caller: Analyst, name: Name, spec: DatasetSpec
) -> Dataset:
    """Register or replace a dataset. This answers at once, while the sites inspect it."""
    document = spec.model_dump(mode="json", exclude_none=True)
    inspection = parse_job({"algorithm": "inspect", "dataset": spec, "name": f"inspect {name}"})
    submission = await admission.prepare(coordinator, inspection, caller.name)
    old = coordinator.store.datasets.get(name)
    if old is not None and old.state == "inspecting" and _is_same(old.spec, document):
        return old
    check_queue(coordinator, caller)
    with coordinator.store.transaction():
        job = admission.submit(coordinator, submission, None)
        dataset = Dataset(name=name, state="inspecting", spec=document, job=job)
        coordinator.store.datasets.put(dataset)
        if old is not None:
            coordinator.dispatcher.apply(old.job, Cancelled())
    coordinator.dispatcher.schedule()
    return dataset


@router.get("", dependencies=[CAN_READ])
async def list_datasets(
    coordinator: CoordinatorDep, limit: Limit = 100, cursor: Name | None = None
) -> Page[Dataset]:
    """Datasets, by name."""
    return paginate(coordinator.store.datasets.page(limit + 1, cursor), limit, "name")


@router.get("/{name}", dependencies=[CAN_READ])
async def get_dataset(coordinator: CoordinatorDep, name: Name, wait: Wait = 0) -> Dataset:
    """The dataset after `wait` seconds, or as soon as its inspection has ended."""
    job = _find(coordinator, name).job
    await coordinator.notifier.wait(job, lambda: job not in coordinator.dispatcher.live, wait)
    return _find(coordinator, name)


@router.delete("/{name}", status_code=204, dependencies=[CAN_WRITE])
async def delete_dataset(coordinator: CoordinatorDep, name: Name) -> None:
    """Forget the name. Jobs that used it, and the files at the sites, stay as they are."""
    job = _find(coordinator, name).job
    with coordinator.store.transaction():
        coordinator.store.datasets.delete(name)
        coordinator.dispatcher.apply(job, Cancelled())


@router.get("/{name}/alignment/{other}", dependencies=[CAN_READ])
async def get_alignment(coordinator: CoordinatorDep, name: Name, other: Name) -> dict[str, bool]:
    """For each kind of alignment, whether the two datasets' federation maps have it."""
    alignment = _map(coordinator, name).alignment(_map(coordinator, other))
    return {str(kind): holds for kind, holds in alignment.items()}


def _is_same(spec: dict[str, Any], other: dict[str, Any]) -> bool:
    """Compared as text, since the order of `derive` matters."""
    return json.dumps(spec) == json.dumps(other)


def _map(coordinator: Coordinator, name: str) -> FederationMap:
    dataset = _find(coordinator, name)
    if dataset.state != "ready":
        raise HTTPException(409, f"dataset {name!r} has no map, as its state is {dataset.state}")
    return FederationMap.model_validate(dataset.map)


def _find(coordinator: Coordinator, name: str) -> Dataset:
    if (dataset := coordinator.store.datasets.get(name)) is None:
        known = coordinator.store.datasets.names()
        raise HTTPException(404, f"there is no dataset {name!r}; {suggest(name, known)}")
    return dataset
