"""Jobs in rounds on a real cluster: the model so far, more rounds, and sites that come and go."""

import hashlib
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from plait.api.errors import ApiError
from plait.errors import InputError
from plait.secure.site_keys import load_or_create_key
from tests.support.cluster import Cluster, eventually
from tests.support.command import environment
from tests.support.in_rounds import MARKER

pytestmark = [pytest.mark.slow, pytest.mark.smoke]

MEANS = {"a": 1, "b": 10, "c": 100, "d": 1000}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, redis_url):
    """Site b has a key, and the others have none."""
    folder = tmp_path_factory.mktemp("rounds")
    load_or_create_key(folder / "b.pem")
    (folder / "policy.yaml").write_text("algorithms: [rounds]")
    with Cluster(folder, redis_url, lease=20) as cluster:
        for site, mean in MEANS.items():
            (folder / f"{site}.csv").write_text("x\n" + f"{mean - 1}\n{mean + 1}\n" * 6)
            own = {"state": folder / site, "key": folder / "b.pem" if site == "b" else None}
            cluster.add_worker(site, wait=False, policy=folder / "policy.yaml", **own)
        cluster.wait_for_workers()
        yield cluster


def part(site):
    return {"site": site, "path": f"{site}.csv"}


def submit(cluster, **params):
    job = {"algorithm": "rounds", "dataset": {"parts": list(map(part, "abc"))}, "params": params}
    return cluster.client.submit(job | {"checkpoint_seconds": 0 if "pause" in params else 30})


def finished(cluster):
    job = submit(cluster)
    assert job.result(60)["model"] == 111 * (1 + 2 + 3)
    return job


def stored(cluster, job):
    """The paths of a job's checkpoint files, by rank or kind."""
    query = "SELECT name, file FROM blobs WHERE owner = ? AND kind = 'checkpoint'"
    with closing(sqlite3.connect(cluster.state / "plait.db")) as db:
        rows = db.execute(query, (job.id,)).fetchall()
    return {name.split("/")[2]: cluster.state / "artifacts" / file for name, file in rows}


def command(cluster, *arguments):
    variables = environment(PLAIT_URL=cluster.url, PLAIT_TOKEN=cluster.token)
    words = [sys.executable, "-m", "plait_cli", *map(str, arguments)]
    return subprocess.run(words, env=variables, capture_output=True, text=True)


def test_more_rounds_give_the_bytes_of_a_longer_job(cluster):
    job = finished(cluster)
    longer, at_once = job.resume({"rounds": 5}), submit(cluster, rounds=5)

    assert longer.result_bytes(60) == at_once.result_bytes(60)
    assert longer.artifacts() == at_once.artifacts()
    manifest = longer.manifest()
    assert (manifest["attempts"][0]["from_step"], manifest["sums"]) == (3, "secure")
    change = {"job": longer.id, "step": 3, "params": {"rounds": 5}, "added": [], "dropped": []}
    assert manifest["changes"] == [change]


def test_a_site_leaves_and_another_joins_and_the_rest_keep_their_state(cluster):
    done = command(
        cluster,
        *("resume", finished(cluster).id, "--detach", "--set", "rounds=4"),
        *("--drop-site", "a", "--add-site", "d=d.csv"),
    )
    changed = cluster.client.job(done.stdout.strip())
    assert changed.result(60) == {"model": 666 + 110 * 4 + 1000, "lost": []}

    back = changed.resume({"rounds": 5}, add=[part("a")])
    assert back.result(60)["model"] == 2106 + 110 * 5 + 2000 + 1
    manifest = back.manifest()
    assert [task["site"] for task in manifest["tasks"]] == list("bcda")
    steps = [(each["step"], each["added"], each["dropped"]) for each in manifest["changes"]]
    assert steps == [(3, ["d"], ["a"]), (4, ["a"], [])]


def test_a_running_jobs_model_is_that_of_a_whole_round(cluster, tmp_path):
    job = submit(cluster, rounds=10_000, pause=0.05)
    eventually(lambda: (job.status().checkpoint_step or 0) >= 2, "a checkpoint")

    assert command(cluster, "checkpoint", job.id, "--out", tmp_path / "new").returncode == 0
    [model] = np.fromfile(tmp_path / "new/model.bin")
    assert model / 111 in np.cumsum(range(job.status().checkpoint_step + 1))[2:]
    with pytest.raises(ApiError, match="cancel it first"):
        job.resume(drop=["c"])
    step = job.cancel().checkpoint_step
    rest = job.resume({"rounds": step + 1}, drop=["c"])
    assert rest.result(60)["model"] == 111 * sum(range(step + 1)) + 11 * (step + 1)


def test_the_hub_cannot_read_a_sites_own_state_even_if_the_site_has_no_key(cluster):
    files = stored(cluster, finished(cluster))
    assert sorted(files) == ["0", "1", "2", "model", "shared"]
    assert [name for name, path in files.items() if MARKER.encode() in path.read_bytes()] == []
    assert all(files[rank].read_bytes().startswith(b"plait sealed") for rank in "012")


def test_a_site_that_has_lost_its_state_folder_goes_on_and_is_named(cluster):
    job = finished(cluster)
    (cluster.folder / "c/c.checkpoints.key").unlink()
    result = job.resume({"rounds": 4}).result(60)
    assert result == {"model": 666 + 11 * 4 + 100, "lost": ["site 'c'"]}


@pytest.mark.parametrize(
    ("forged", "message"),
    [("model", "not the one that site"), ("1", "altered or cut short"), ("", "may be forged")],
)
def test_a_checkpoint_that_the_hub_has_changed_is_refused(cluster, forged, message):
    job = finished(cluster)
    files = stored(cluster, job)
    with closing(sqlite3.connect(cluster.state / "plait.db")) as db, db:
        if forged:
            content = files[forged].read_bytes()[:-1] + b"?"
            content = content if content != files[forged].read_bytes() else content[:-1] + b"!"
            files[forged].write_bytes(content)
            digest = hashlib.sha256(content).hexdigest()
            db.execute("UPDATE blobs SET sha256 = ? WHERE file = ?", (digest, files[forged].name))
        else:
            db.executemany("DELETE FROM blobs WHERE file = ?", [(files[r].name,) for r in "012"])
    error = job.resume({"rounds": 4}).wait(60).error
    assert (error.kind, message in error.message) == ("SecurityError", True), error


def test_changes_that_cannot_work_are_refused(cluster, tmp_path):
    job = finished(cluster)
    for changes, message in [
        ({}, "set a larger `rounds`"),
        ({"params": {"round": 5}}, "did you mean 'rounds'"),
        ({"params": {"rounds": "many"}}, "params.rounds"),
        ({"drop": ["d"]}, "the job has no site 'd'"),
        ({"drop": list("abc")}, "must stay"),
        ({"add": [part("a")]}, "is in the job"),
        ({"add": [part("e")]}, "unknown site 'e'"),
    ]:
        with pytest.raises(ApiError, match=message):
            job.resume(**changes)
    assert "has done 3 already" in job.resume({"rounds": 2}).wait(60).error.message
    assert "needs a name, = and a value" in command(cluster, "resume", job.id, "--set", "x").stderr

    (failed := submit(cluster, column="absent")).wait(60)
    with pytest.raises(InputError, match="no checkpoint of a model"):
        failed.checkpoint(tmp_path)
    assert cluster.http.get(f"/v1/jobs/{failed.id}/checkpoint").status_code == 404


def test_a_repeated_request_makes_one_job_and_another_with_its_key_is_refused(cluster):
    route, key = f"/v1/jobs/{finished(cluster).id}/resume", {"Idempotency-Key": "once"}
    first, again, other = (
        cluster.http.post(route, json={"params": {"rounds": n}}, headers=key) for n in (4, 4, 5)
    )
    assert (first.json()["id"], other.status_code) == (again.json()["id"], 422)
