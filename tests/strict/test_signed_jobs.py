"""Pinned partners, signed jobs and sealed checkpoints, on real processes."""

import hashlib
import json
import signal
import sqlite3
from contextlib import closing, contextmanager

import httpx
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from plait.secure import SEALED_PREFIX, load_or_create_key
from plait_worker.approvals import Approvals
from plait_worker.site_database import SiteDatabase
from tests.strict.conftest import SITES
from tests.support.cluster import eventually
from tests.support.gates import Gate
from tests.support.relay import relay

pytestmark = pytest.mark.slow


def assert_stopped_at_once(job, cause):
    assert (job.state, job.attempt, job.error.kind) == ("failed", 1, "SecurityError")
    assert cause in job.error.message


@contextmanager
def extra_worker(study, site, **settings):
    worker = study.add_worker(site, **settings)
    try:
        yield worker
    finally:
        worker.signal(signal.SIGTERM)
        worker.process.wait()


def test_a_strict_study_gives_the_pooled_fit_by_secure_sums(study):
    name, tables = study.new_files()
    job = study.client.submit(study.spec(name, formula="y ~ x + ward"))
    pooled = smf.ols("y ~ x + ward", pd.concat(tables.values())).fit()
    terms = job.result()["terms"]
    assert sorted(t["estimate"] for t in terms) == pytest.approx(sorted(pooled.params), rel=1e-9)
    assert sorted(t["std_error"] for t in terms) == pytest.approx(sorted(pooled.bse), rel=1e-9)
    assert job.manifest()["sums"] == job.status().sums == "secure"


def test_plain_sums_are_refused(study):
    job = study.client.submit(study.spec(study.new_files()[0]) | {"sums": "plain"}).wait()
    assert "`require_secure`" in job.error.message


@pytest.mark.parametrize(
    ("site", "cause"),
    [("elm", "is not the one pinned for that site"), ("fir", "not among its partners")],
)
def test_a_wrong_key_or_an_unpinned_site_stops_the_job_before_it_reads(study, site, cause):
    load_or_create_key(key := study.folder / "another.key")
    with extra_worker(study, site, key=key):
        name, _ = study.new_files([*SITES, site])
        job = study.run(name, [*SITES, site])
    assert_stopped_at_once(job, cause)
    assert f"site {site!r}" in job.error.message
    assert job.sums is None


def test_a_hub_that_tells_one_site_another_job_is_found_out(study):
    changes = {}

    def alter(request: httpx.Request, body: bytes):
        if not request.url.path.endswith("/assignments"):
            return body
        answer = json.loads(body)
        for item in answer.get("items", []):
            item.update(changes, site_parts=changes.get("parts", item["site_parts"]))
        for review in answer.get("reviews", []):
            review["terms"].update(changes)
        return json.dumps(answer).encode()

    def run_approved(**told):
        changes.clear()
        changes.update(told)
        job = study.client.submit(study.spec(name, sites))
        approvals = Approvals(SiteDatabase(study.state("elm"), "elm"))
        approvals.decide(eventually(lambda: approvals.find(job.id)).digest, True)
        return job.wait()

    name, _ = study.new_files(sites := [*SITES, "elm"])
    own, other = ({"site": "elm", "path": path} for path in (name, "other.csv"))
    with (
        relay(study.cluster.url, alter) as url,
        extra_worker(study, "elm", url=url, more_rules={"approval": True}),
    ):
        for told, cause in [
            ({"params": {"formula": "y ~ x", "where": "row < 0"}}, "were given different jobs"),
            ({"seed": 1}, "were given different jobs"),
            ({"sums": "secure"}, "were given different jobs"),
            ({"parts": [other]}, "a part that it has not approved"),
            ({"parts": [own, other]}, "other parts than it approved"),
            ({"sites": ["ash", "birch", "elm"]}, "but they are ash, birch, cedar, elm"),
        ]:
            assert_stopped_at_once(run_approved(**told), cause)
        assert run_approved().state == "succeeded"


def test_a_hub_that_tells_one_site_other_derivations_is_found_out(study):
    def alter(request: httpx.Request, body: bytes):
        return body.replace(b"x * 2", b"x * 0")

    name, _ = study.new_files(sites := [*SITES, "elm"])
    spec = study.spec(name, sites)
    spec["dataset"]["derive"] = {"x": "x * 2"}
    with relay(study.cluster.url, alter) as url, extra_worker(study, "elm", url=url):
        assert_stopped_at_once(study.client.submit(spec).wait(), "were given different jobs")


def counting(study, name, *gates):
    spec = study.spec(name, algorithm="counting", column="x", gates=[gate.spec for gate in gates])
    return study.client.submit(spec | {"checkpoint_seconds": 0})


def test_a_killed_task_goes_on_from_its_sealed_checkpoint_to_the_same_bytes(study, tmp_path):
    name, _ = study.new_files()
    job = counting(study, name, gate := Gate(tmp_path, 1, "step", 5))
    task = gate.reached()
    eventually(lambda: job.status().checkpoint_step == 5)
    task.kill()
    assert job.result_bytes() == counting(study, name).result_bytes()
    assert [attempt["from_step"] for attempt in job.manifest()["attempts"]] == [0, 5]


def stopped_at_step_5(study, name, gate):
    """A cancelled job, and the file of each rank's checkpoint."""
    job = counting(study, name, gate)
    gate.reached()
    eventually(lambda: job.status().checkpoint_step == 5)
    job.cancel()
    eventually(lambda: not any(worker.tasks() for worker in study.workers.values()))
    with closing(sqlite3.connect(study.cluster.state / "plait.db")) as database:
        query = "SELECT name, file FROM blobs WHERE owner = ? AND name LIKE '1/5/%' ORDER BY name"
        return job, [
            study.cluster.state / "artifacts" / f for _, f in database.execute(query, [job.id])
        ]


def replace_stored(study, file, content):
    """As a dishonest hub would, with a checksum to match."""
    file.write_bytes(content)
    with closing(sqlite3.connect(study.cluster.state / "plait.db")) as database, database:
        stored = [len(content), hashlib.sha256(content).hexdigest(), file.name]
        database.execute("UPDATE blobs SET size = ?, sha256 = ? WHERE file = ?", stored)


def test_an_altered_swapped_or_unsealed_checkpoint_is_refused(study, tmp_path):
    name, _ = study.new_files()
    _, twins = stopped_at_step_5(study, name, gate := Gate(tmp_path, 0, "step", 5))
    gate.open()
    (tmp_path / "step-0-5.pid").unlink()
    job, files = stopped_at_step_5(study, name, gate := Gate(tmp_path, 0, "step", 5))
    gate.open()
    sealed = files[0].read_bytes()
    assert sealed.startswith(SEALED_PREFIX)
    assert b"own sum" not in sealed

    for content, cause in [
        (sealed[:-1] + bytes([sealed[-1] ^ 1]), "altered"),
        (files[1].read_bytes(), "another key"),
        (twins[0].read_bytes(), "another purpose"),
        (b"PLAIT", "is not sealed"),
    ]:
        replace_stored(study, files[0], content)
        failed = job.resume().wait()
        assert_stopped_at_once(failed, cause)
        assert "rank 0, step 5" in failed.error.message

    replace_stored(study, files[0], sealed)
    resumed_twice = study.client.job(failed.id).resume()
    assert resumed_twice.result() == counting(study, name).result()
