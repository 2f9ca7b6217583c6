"""Stores what later versions are held to. Run `python -m tests.promises.store` for a release.

It rewrites openapi.json and names.json. With a name, it also adds a state folder; one that is there
never changes.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from plait.transport.server import LocalRedis
from plait_coordinator.app import create_app
from tests.promises.names import names
from tests.support.cluster import Cluster, eventually
from tests.support.command import ROOT

HERE = Path(__file__).parent
PENGUINS = {"parts": [{"site": "north", "path": f"{name}.csv"} for name in ("biscoe", "dream")]}
REGRESSION = {
    "name": "regression",
    "algorithm": "glm",
    "dataset": "penguins",
    "params": {"formula": "body_mass_g ~ flipper_length_mm + sex"},
}
DESCENT = {
    "name": "descent",
    "algorithm": "descent",
    "tasks": 2,
    "params": {"steps": 40, "pause": 0.03},
    "checkpoint_seconds": 0,
}


def _fill(cluster):
    client = cluster.client
    cluster.add_worker("north", ROOT / "examples/penguins")
    client.put_dataset("penguins", PENGUINS)
    assert client.dataset("penguins", wait=60).state == "ready"
    client.submit(REGRESSION).result()
    job = client.submit(DESCENT)
    eventually(lambda: job.status().checkpoint_step)
    assert job.cancel().state == "cancelled"


def store_state(target):
    target.mkdir()
    with tempfile.TemporaryDirectory() as folder, LocalRedis() as redis:
        with Cluster(folder, redis.url, lease=30) as cluster:
            _fill(cluster)
        with closing(sqlite3.connect(cluster.state / "plait.db")) as database:
            (target / "plait.sql").write_text("\n".join(database.iterdump()) + "\n")
        hidden = shutil.ignore_patterns(".*", "reserve*")
        shutil.copytree(cluster.state / "artifacts", target / "artifacts", ignore=hidden)


if __name__ == "__main__":
    (HERE / "openapi.json").write_text(json.dumps(create_app(None).openapi(), indent=1) + "\n")
    lines = [f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in names().items()]
    (HERE / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name in sys.argv[1:]:
        store_state(HERE / f"state-{name}")
