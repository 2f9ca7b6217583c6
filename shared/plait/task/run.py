"""Runs one task of a job, the same way under a worker and in a unit test."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from plait.collective import Group
from plait.task import results
from plait.task.host import Host
from plait.task.registry import Algorithm
from plait.task.task import Task

if TYPE_CHECKING:
    from plait.federation import FederatedTable


def run_task(
    algorithm: Algorithm,
    params: Mapping[str, Any],
    *,
    group: Group,
    host: Host,
    data: "FederatedTable | None",
    seed: int,
    checkpoint_seconds: float,
) -> bytes | None:
    """Rank 0 gets the result document, once every rank has finished."""
    parsed = algorithm.parse(params)
    discloses = algorithm.discloses
    disclosed = discloses(parsed) if callable(discloses) else discloses
    if disclosed and data is not None:
        data.disclose(disclosed)
    task = Task(group, host, data, seed, checkpoint_seconds)
    group.channels.record = task.record
    result = algorithm(task, parsed)
    document = results.encode(result) if group.rank == 0 else None
    group.meet("the end of the algorithm")
    return document
