"""A study as hospitals would run it: enrolled, guarded, and over TLS with a private CA."""

import json
import shlex
import subprocess
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

from tests.support import servers
from tests.support.cluster import Cluster
from tests.support.command import PENGUINS, PLAIT, assert_is_the_pooled_fit, environment

pytestmark = pytest.mark.slow

# The demo's three islands stand in for hospitals.
ROWS = {"biscoe": 200, "dream": 150, "torgersen": 90, "fourth": 60}
NAMES = ["age", "sex", "cp", "chol", "num"]


def made_up(rows):
    rng = np.random.default_rng(rows)
    age, sex, cp = rng.integers(30, 75, rows), rng.integers(0, 2, rows), rng.integers(1, 5, rows)
    num = (rng.logistic(size=rows) < (age - 55) / 20 + sex - (cp == 2)) * rng.integers(1, 4, rows)
    chol = np.where(rng.random(rows) < 0.1, np.nan, rng.normal(240, 40, rows).round())
    return pd.DataFrame(dict(zip(NAMES, (age, sex, cp, chol, num), strict=True)))


class Study:
    def __init__(self, cluster):
        self.cluster, self.tokens = cluster, {}

    def plait(self, *arguments, token=None, ca=True):
        cluster = self.cluster
        variables = {"PLAIT_URL": cluster.url, "PLAIT_TOKEN": token or cluster.token}
        variables |= {"PLAIT_CA": cluster.ca} if ca else {}
        command = [*PLAIT, *map(str, arguments)]
        return subprocess.run(command, env=environment(**variables), capture_output=True, text=True)

    def doctor(self, *arguments, **options):
        done = self.plait("doctor", "--json", *arguments, **options)
        findings = json.loads(done.stdout)
        assert done.returncode == any(each["verdict"] == "failed" for each in findings)
        return {each["check"]: each for each in findings}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    made = servers.Certificates.make(folder)
    tls = {"tls_cert": made.cert, "tls_key": made.key, "ca": made.ca, "task_users": "required"}
    with ExitStack() as stack:
        redis_url = stack.enter_context(servers.tls_redis(made))
        study = Study(stack.enter_context(Cluster(folder, redis_url, lease=30, **tls)))
        for site, rows in ROWS.items():
            (data := folder / site).mkdir()
            made_up(rows).to_csv(data / "heart.data", index=False, header=False, na_rep="?")
            for island in PENGUINS.glob(f"{site}.csv"):
                (data / island.name).write_bytes(island.read_bytes())
            variable, program, *arguments = shlex.split(study.plait("sites", "add", site).stdout)
            name, study.tokens[site] = variable.split("=")
            assert program == "plait"
            variables = environment(**{name: study.tokens[site]}, XDG_STATE_HOME=folder / "home")
            worker = subprocess.Popen([*PLAIT, *arguments], cwd=data, env=variables)
            stack.callback(worker.wait)
            stack.callback(worker.terminate)
        study.analyst = study.plait("tokens", "add", "ada").stdout.strip()
        study.cluster.client.wait_for_sites(ROWS, timeout=100)
        yield study


def run(study, folder, algorithm, **params):
    parts = [{"site": site, "path": "heart.data"} for site in ROWS]
    dataset = {"parts": parts, "read": {"header": False, "names": NAMES, "missing": ["?"]}}
    job = folder / "job.json"
    job.write_text(json.dumps({"algorithm": algorithm, "dataset": dataset, "params": params}))
    done = study.plait("run", job, "--json", token=study.analyst)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_demo_runs_on_the_commands_that_enrolment_printed(study):
    assert {worker.policy for worker in study.cluster.client.workers()} == {"guarded"}
    done = study.plait("run", PENGUINS / "job.yaml", "--json", token=study.analyst)
    assert done.returncode == 0, done.stderr
    assert_is_the_pooled_fit(json.loads(done.stdout))
    audit = (study.cluster.folder / "home/plait/dream.audit.jsonl").read_text()
    assert json.loads(audit.splitlines()[-1])["submitted_by"] == "ada"


def test_four_hospitals_are_described_and_get_the_pooled_fit(study, tmp_path):
    groups = run(study, tmp_path, "describe", by="site", columns=["age", "chol"])["groups"]
    for site, rows in ROWS.items():
        chol = groups[site]["chol"]
        assert (chol["mean"], chol["max"]) == (pytest.approx(made_up(rows).chol.mean()), None)
    fit = run(study, tmp_path, "glm", formula="I(num > 0) ~ C(cp) + age + sex", family="binomial")
    table = pd.concat(map(made_up, ROWS.values())).assign(ill=lambda t: (t.num > 0) * 1)
    pooled = smf.glm("ill ~ C(cp) + age + sex", table, family=sm.families.Binomial()).fit(tol=1e-13)
    assert [term["estimate"] for term in fit["terms"]] == pytest.approx(list(pooled.params))
    assert [term["std_error"] for term in fit["terms"]] == pytest.approx(list(pooled.bse))


def test_the_doctor_passes_a_site_that_is_set_up_well(study):
    flags = ["--site", "dream", "--data", study.cluster.folder / "dream", "--policy", "guarded"]
    findings = study.doctor(*flags, token=study.tokens["dream"])
    checks = ["coordinator", "token", "versions", "task users", "redis", "data", "policy"]
    assert {name: each["verdict"] for name, each in findings.items()} == dict.fromkeys(checks, "ok")


def test_without_the_authority_nothing_is_trusted_and_the_doctor_says_so(study):
    finding = study.doctor(ca=False)["coordinator"]
    assert (finding["verdict"], "is not trusted" in finding["detail"]) == ("failed", True)
