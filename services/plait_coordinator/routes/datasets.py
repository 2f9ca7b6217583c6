"""Named datasets. Registering one runs the ordinary job `inspect` on it."""

from fastapi import APIRouter, HTTPException

from plait.api.schemas import Dataset, Page
from plait.spec.job import DatasetSpec, Name, parse_job
from plait.spec.maps import FederationMap
from plait.spec.strict import suggest
from plait_coordinator import admission
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.lifecycle.events import Cancelled
from plait_coordinator.routes.callers import READS, WRITES, Analyst
from plait_coordinator.routes.context import Hub, Limit, Wait, cut

router = APIRouter(prefix="/datasets", tags=["datasets"])


@router.put("/{name}")
async def put_dataset(hub: Hub, caller: Analyst, name: Name, spec: DatasetSpec) -> Dataset:
    """Register or replace a dataset. This answers at once, while the sites inspect it."""
    document = spec.model_dump(mode="json", exclude_none=True)
    old = hub.store.datasets.get(name)
    if old is not None and old.state == "inspecting" and old.spec == document:
        return old
    inspection = parse_job({"algorithm": "inspect", "dataset": spec, "name": f"inspect {name}"})
    with hub.store.transaction():
        job = admission.submit(hub, inspection, caller.name, None)
        dataset = Dataset(name=name, state="inspecting", spec=document, job=job)
        hub.store.datasets.put(dataset)
        if old is not None:
            hub.dispatcher.tell(old.job, Cancelled())
    hub.dispatcher.schedule()
    return dataset


@router.get("", dependencies=[READS])
async def list_datasets(hub: Hub, limit: Limit = 100, cursor: Name | None = None) -> Page[Dataset]:
    """Datasets, by name."""
    items, after = cut(hub.store.datasets.page(limit + 1, cursor), limit, lambda item: item.name)
    return Page(items=items, next=after)


@router.get("/{name}", dependencies=[READS])
async def get_dataset(hub: Hub, name: Name, wait: Wait = 0) -> Dataset:
    """The dataset after `wait` seconds, or as soon as its inspection has ended."""
    job = _find(hub, name).job
    await hub.changes.wait(job, lambda: job not in hub.dispatcher.live, wait)
    return _find(hub, name)


@router.delete("/{name}", status_code=204, dependencies=[WRITES])
async def delete_dataset(hub: Hub, name: Name) -> None:
    """Forget the name. Jobs that used it, and the files at the sites, stay as they are."""
    job = _find(hub, name).job
    with hub.store.transaction():
        hub.store.datasets.delete(name)
        hub.dispatcher.tell(job, Cancelled())


@router.get("/{name}/alignment/{other}", dependencies=[READS])
async def get_alignment(hub: Hub, name: Name, other: Name) -> dict[str, bool]:
    """For each kind of alignment, whether the two datasets' federation maps have it."""
    return {str(kind): holds for kind, holds in _map(hub, name).alignment(_map(hub, other)).items()}


def _map(hub: Coordinator, name: str) -> FederationMap:
    dataset = _find(hub, name)
    if dataset.state != "ready":
        raise HTTPException(409, f"dataset {name!r} has no map, as its state is {dataset.state}")
    return FederationMap.model_validate(dataset.map)


def _find(hub: Coordinator, name: str) -> Dataset:
    if (dataset := hub.store.datasets.get(name)) is None:
        known = hub.store.datasets.names()
        raise HTTPException(404, f"there is no dataset {name!r}; {suggest(name, known)}")
    return dataset
