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

MODEL_FILE = "model.json"
MODEL_FORMAT = 1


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
    group.channels.record = lambda kind, name, value: host.record(
        kind, name, results.to_plain(value)
    )
    result = algorithm(task, parsed)
    document = results.encode(result) if group.rank == 0 else None
    if document is not None and algorithm.predict is not None:
        with task.artifact(MODEL_FILE) as sink:
            head = {
                "format": MODEL_FORMAT,
                "algorithm": algorithm.name,
                "version": algorithm.version,
            }
            sink.write(results.encode(head | {"result": result}))
    group.meet("the end of the algorithm")
    return document
