"""The commands that talk to a coordinator, against one `plait up`."""

import hashlib
import json
import re
import subprocess
from functools import partial

import numpy as np
import pytest

from plait.api.client import Client
from tests.support.command import PENGUINS, PLAIT, RIDGE, environment, install_examples

UNRULY = "[bold]x[/bold] \x1b]0;title\x07"
TAMED = "[bold]x[/bold] \\x1b]0;title\\x07"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The variables that `plait up` says to export."""
    variables = environment(PYTHONPATH=install_examples(tmp_path_factory.mktemp("site")))
    sites = ["--site", f"islands={PENGUINS}", "--site", f"local={RIDGE}"]
    command = [*PLAIT, "up", "--port", "0", "--slots", "2", *sites]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield dict(re.findall(r"(\w+)=(\S+)", process.stdout.readline()))
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.fixture
def client(cluster):
    with Client(cluster["PLAIT_URL"], cluster["PLAIT_TOKEN"]) as client:
        yield client


@pytest.fixture
def ask(plait, cluster):
    return partial(plait, **cluster)


@pytest.fixture
def run(ask, tmp_path):
    def run_job(job, *flags):
        (tmp_path / "job.json").write_text(json.dumps(job))
        return ask("run", "job.json", *flags)

    return run_job


def chatter(**params):
    return {"algorithm": "chatter", "tasks": 2, "params": params}


def on_dream(formula, **params):
    dataset = {"parts": [{"site": "islands", "path": "dream.csv"}]}
    return {"algorithm": "glm", "dataset": dataset, "params": {"formula": formula, **params}}


def job_of(done):
    return re.search(r"^job (\S+)", done.err)[1]


def test_json_is_the_very_bytes_of_the_result(run, ask, client):
    done = run(on_dream("body_mass_g ~ sex"), "--json")
    assert done.status == 0
    manifest = json.dumps(client.job(job_of(done)).manifest())
    assert hashlib.sha256(done.out.encode()).hexdigest() in manifest
    assert ask("result", job_of(done), PLAIT_JSON=1).out == done.out
    assert re.search(r"^sex=male +\d", ask("result", job_of(done)).out, re.MULTILINE)


def test_the_example_algorithm_is_listed_with_its_params_and_runs(ask):
    assert re.search(r"^ridge +1 +islands, local +Least", ask("algorithms").out, re.MULTILINE)
    listed = {each["name"]: each for each in json.loads(ask("algorithms", "--json").out)}
    assert listed["ridge"]["params"]["required"] == ["label", "features"]

    result = json.loads(ask("run", RIDGE / "job.yaml", "--json").out)

    table = np.loadtxt(RIDGE / "points.csv", delimiter=",", skiprows=1)
    x, y = table[:, :2], table[:, 2]
    np.testing.assert_allclose(result["w"], np.linalg.solve(x.T @ x + 5 * np.eye(2), x.T @ y))


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (on_dream("body_mass_g ~ wingspan"), "wingspan"),
        (on_dream("body_mass_g ~ sex", famliy="gamma"), "famliy"),
        ({**on_dream("y ~ x"), "dataset": {"parts": [{"site": "mars", "path": "x"}]}}, "mars"),
    ],
)
def test_a_job_that_is_refused_or_fails_exits_with_1_and_names_the_cause(run, job, cause):
    done = run(job, "--json")
    assert (done.status, done.out) == (1, "")
    assert cause in done.err.splitlines()[-1]
    assert "Traceback" not in done.err


def test_users_text_is_never_markup_or_an_escape(run, ask):
    done = run(chatter(text=UNRULY) | {"name": UNRULY})
    failed = run(chatter(text=UNRULY, fail=True))
    assert (done.status, failed.status) == (0, 1)
    job = job_of(done)
    for text in (done.out, ask("jobs").out, ask("status", job).out, ask("logs", job, "-f").out):
        assert TAMED in text
        assert "\x1b" not in text
    assert "\x1b" not in failed.err + ask("status", job_of(failed)).out


def test_a_cancelled_job_is_resumed_from_its_checkpoint(run, ask, client, tmp_path):
    endless = chatter(until=str(tmp_path / "enough")) | {"checkpoint_seconds": 0}
    job = run(endless, "--detach").out.strip()
    next(seen for seen in client.job(job).follow() if seen.checkpoint_step or seen.ended)
    assert job in ask("jobs", "--only", "running").out
    assert ask("resume", job).status == 1

    assert ask("cancel", job).out == "cancelled\n"
    assert ask("result", job).status == 1
    checkpoint = json.loads(ask("status", job, "--json").out)["checkpoint_step"]
    (tmp_path / "enough").touch()
    resumed = ask("resume", job, "--json")

    assert json.loads(resumed.out)["first"] == checkpoint > 0
    assert re.search(rf"resumed from +{job}", ask("status", job_of(resumed)).out)
    assert [each["id"] for each in json.loads(ask("jobs", "--limit", 1, "--json").out)] == [
        job_of(resumed)
    ]


def test_datasets_are_added_listed_shown_and_removed(ask, plait, cluster, tmp_path):
    added = ask("datasets", "add", "points", RIDGE / "job.yaml")
    assert added.status == 0
    assert re.search(r"^ +0 to \d+ +0 to 3 +local", added.out, re.MULTILINE)
    assert re.search(r"^points +ready +local", ask("datasets").out, re.MULTILINE)
    address = ["--url", cluster["PLAIT_URL"], "--token", cluster["PLAIT_TOKEN"]]
    assert plait("datasets", *address, "show", "points").out == added.out
    assert ask("datasets", "remove", "points").status == 0
    assert ask("datasets", "show", "points").status == 1

    (tmp_path / "lost.yaml").write_text("parts: [{site: local, path: lost.csv}]")
    lost = ask("datasets", "add", "lost", "lost.yaml")
    assert lost.status == 1
    assert "lost.csv" in lost.err.splitlines()[-1]


def test_workers_are_listed_by_site(ask):
    rows = [line.split() for line in ask("workers").out.splitlines()[1:]]
    assert [(row[0], row[2]) for row in rows] == [("islands", "online"), ("local", "online")]


def test_a_wrong_token_or_id_exits_with_1(ask):
    refused = ask("jobs", "--token", "not-the-token")
    assert refused.status == 1
    assert "token" in refused.err
    assert "no-such-job" in ask("status", "no-such-job").err
