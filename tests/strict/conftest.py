"""One cluster of strict sites. Each test writes rows of its own, so the ledgers keep them apart."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest

from plait.secure import format_public_key, load_or_create_key
from plait.transport.server import LocalRedis
from tests.support.cluster import Cluster

SITES = ("ash", "birch", "cedar")
# The fourth site also approves each job, names its analysts and counts people.
_RULES = {"dale": {"approval": True, "analysts": ["admin"], "unit": "person"}}


class Study:
    def __init__(self, cluster):
        self.cluster, self.client, self.folder = cluster, cluster.client, cluster.folder
        self._numbers = itertools.count()
        self.partners = {
            site: format_public_key(load_or_create_key(self.folder / f"{site}.key"))
            for site in (*SITES, "dale", "elm")
        }
        self.workers = {site: self.add_worker(site, wait=False) for site in (*SITES, "dale")}
        cluster.wait_for_workers()

    def add_worker(self, site, key=None, more_rules=None, **settings):
        rules = {"base": "strict", "partners": self.partners, "algorithms": "all"}
        policy = self.folder / f"{site}.yaml"
        policy.write_text(json.dumps(rules | (more_rules or _RULES.get(site, {}))))
        (self.folder / site).mkdir(exist_ok=True)
        own = {"policy": str(policy), "key": key or self.folder / f"{site}.key", "slots": 4}
        own |= {"state": self.state(site)}
        return self.cluster.add_worker(site, self.folder / site, **own | settings)

    def state(self, site):
        return self.folder / f"{site}-state"

    def new_files(self, sites=SITES):
        """Simulated rows at each site. Gives the file's name, and each site's table."""
        number = next(self._numbers)
        name, rng, tables = f"set{number}/rows.csv", np.random.default_rng(number), {}
        for site in sites:
            table = tables[site] = pd.DataFrame({"row": range(60), "x": rng.normal(size=60)})
            table["y"] = table.x + rng.normal(size=60)
            table["z"] = rng.normal(size=60)
            table["person"] = table.row // 4
            table["weight"] = 1.0 * (table.row > 1)
            table["ward"] = rng.choice(["Süd", "Nord"], 60)
            table["gappy"] = table.z.where(table.row >= 3)
            table["sparse"] = table.z.where(table.row >= 19)
            self.write(site, name, table)
        return name, tables

    def write(self, site, name, table):
        (path := self.folder / site / name).parent.mkdir(exist_ok=True)
        table.to_csv(path, index=False)

    def spec(self, name, sites=SITES, ash=({},), algorithm="glm", **params):
        """`ash` lists how that site's parts depart from the file `name`."""
        parts = [
            {"site": site, "path": name} | changes
            for site in sites
            for changes in (ash if site == "ash" else [{}])
        ]
        params = ({"formula": "y ~ x"} if algorithm == "glm" else {}) | params
        return {"algorithm": algorithm, "dataset": {"parts": parts}, "params": params}

    def run(self, *arguments, **options):
        return self.client.submit(self.spec(*arguments, **options)).wait()


@pytest.fixture(scope="session")
def strict_study(tmp_path_factory):
    folder, more = (
        tmp_path_factory.mktemp("strict"),
        {"counting": "tests.support.counting:counting"},
    )
    with LocalRedis() as redis, Cluster(folder, redis.url, 20, more) as cluster:
        yield Study(cluster)


@pytest.fixture
def study(strict_study):
    yield strict_study
    for job in strict_study.client.jobs():
        if not job.ended:
            strict_study.client.job(job.id).cancel()
