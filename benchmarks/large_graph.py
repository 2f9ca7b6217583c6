"""The memory of `graph_embedding` on a million nodes and ten million edges, with four tasks.

It writes about 6 GB to the temporary folder.
"""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

from benchmarks.figures import Figure
from benchmarks.graph_embedding import DIM, NEGATIVES, SAMPLES, write_power_law
from benchmarks.jobs import task_memory
from benchmarks.processes import peak_memory
from plait.algorithms.graph_embedding.kernel import descend, workspace
from plait.transport.server import LocalRedis
from tests.support.cluster import Cluster

NODES, EDGES, TASKS, MIB = 1_000_000, 10_000_000, 4, 1 << 20
_STRETCHES = 20


def _peak(task: Any) -> int:
    try:
        return peak_memory(task.pid)
    except (OSError, IndexError):  # it has just ended
        return 0


def _job(path: str, samples: int) -> dict[str, Any]:
    dataset = {"parts": [{"site": "lab", "path": path, "shares": TASKS}]}
    params = {"order": 2, "dim": DIM, "samples": samples}
    return {"algorithm": "graph_embedding", "dataset": dataset, "params": params}


def _fall_in_one_process(path: Path) -> float:
    """LINE with both matrices in memory: the loss of its first twentieth less that of its last."""
    rng, count = np.random.default_rng(0), SAMPLES // _STRETCHES
    ends = pl.read_csv(path, separator=" ", has_header=False).to_numpy().astype(np.uint32)
    noise = np.bincount(ends.ravel()) ** 0.75
    vectors, losses = workspace(2 * NODES, DIM), []
    vectors[:NODES] = (rng.random((NODES, DIM), np.float32) - 0.5) / DIM
    for rates in pairwise(np.linspace(0.025, 0, _STRETCHES + 1)):
        edges, side = rng.integers(EDGES, size=count), rng.integers(2, size=count)
        pool = rng.choice(NODES, count, p=noise / noise.sum()).astype(np.uint32) + NODES
        samples = ends[edges, side], ends[edges, 1 - side] + NODES
        losses.append(descend(vectors, *samples, pool, NEGATIVES, *rates) / count)
    return losses[0] - losses[-1]


def figures() -> Iterator[Figure]:
    with (
        TemporaryDirectory() as folder,
        LocalRedis() as redis,
        Cluster(Path(folder), redis.url, lease=60) as cluster,
    ):
        write_power_law(cluster.folder / "large.txt", NODES, EDGES)
        write_power_law(cluster.folder / "idle.txt", 10, 100)
        worker = cluster.add_worker("lab", slots=TASKS)
        cluster.client.submit(_job("idle.txt", 100)).result()  # so that none compiles below
        idle = task_memory(cluster, _job("idle.txt", 100))
        job, peak = cluster.client.submit(_job("large.txt", SAMPLES)), 0
        while not job.status(wait=0.1).ended:
            peak = max(peak, *map(_peak, worker.tasks()), 0)
        result, in_redis = job.result(), peak_memory(redis.pid)
        alone = _fall_in_one_process(cluster.folder / "large.txt")
    assert (result["nodes"], result["edges"]) == (NODES, EDGES)
    name, matrices = f"graph_embedding, {NODES:,} nodes, {TASKS} tasks", 2 * NODES * DIM * 4 / MIB
    above = (peak - idle) / MIB
    title = f"{name}: a task's peak above an idle one"
    yield Figure(title, above, "MiB", "both matrices", matrices, at_most=0.6)
    yield Figure(f"{name}: Redis's peak", in_redis / MIB, "MiB", at_most=256)
    # With 20 samples a node the loss has only begun to fall, so it is held against plain SGD's.
    fall = result["loss_history"][0] - result["loss"]
    yield Figure(f"{name}: fall of the loss", fall, "", "one process", alone, at_least=0.5)
