"""The rules `approval` and `analysts`, which the site `dale` has."""

import json
import signal

import pytest
from typer.testing import CliRunner

from plait.api.client import Client
from plait.api.work import JobTerms, Review
from plait.errors import InputError
from plait_cli.app import app
from plait_worker.approvals import Approvals
from plait_worker.site_database import SiteDatabase
from tests.strict.conftest import SITES
from tests.support.cluster import eventually

pytestmark = pytest.mark.slow

WITH_DALE = ("ash", "birch", "dale")


def plait(state, *arguments):
    return (
        CliRunner().invoke(app, [*arguments, "--state", str(state)], catch_exceptions=False).stdout
    )


def waiting(study, site="dale"):
    return [job["id"] for job in json.loads(plait(study.state(site), "approvals", "--json"))]


def asked(study, job):
    eventually(lambda: job.id in waiting(study), "the site to be asked")
    return job


def test_a_job_waits_without_a_slot_and_runs_after_the_yes(study):
    name, _ = study.new_files(WITH_DALE)
    job = asked(study, study.client.submit(study.spec(name, WITH_DALE) | {"stall_seconds": 30}))
    status = job.status()
    assert (status.state, job.manifest()["attempts"]) == ("queued", [])
    assert [each.reason for each in status.waiting_for] == [
        "site 'dale' has yet to give its approval"
    ]
    assert study.run(study.new_files()[0], ash=[{"shares": 4}]).state == "succeeded"

    plait(study.state("dale"), "approve", job.id)

    assert (job.wait().state, len(job.manifest()["attempts"])) == ("succeeded", 1)
    assert "site 'dale' approved the job" in [event.message for event in job.events()]
    assert waiting(study) == []


def test_a_yes_covers_a_resumed_job_but_no_changed_one(study):
    name, _ = study.new_files((*SITES, "dale"))
    spec = study.spec(name, WITH_DALE)
    job = asked(study, study.client.submit(spec))
    job.cancel()
    eventually(lambda: not waiting(study), "the request to be withdrawn")
    plait(study.state("dale"), "approve", job.id)
    assert job.resume().wait().state == "succeeded"

    other_part = study.spec(name, WITH_DALE)
    other_part["dataset"]["parts"][2]["read"] = {"skip_footer": 20}
    changed = [spec | {"seed": 1}, study.spec(name, WITH_DALE, formula="y ~ z"), other_part]
    for each in [*changed, study.spec(name, (*SITES, "dale"))]:
        assert asked(study, study.client.submit(each)).status().state == "queued"


def test_a_rejection_fails_the_job_with_the_sites_name(study):
    job = asked(study, study.client.submit(study.spec(study.new_files(WITH_DALE)[0], WITH_DALE)))
    plait(study.state("dale"), "reject", job.id)
    error = job.wait().error
    assert (error.site, error.kind, job.manifest()["attempts"]) == ("dale", "PolicyError", [])
    assert "site 'dale' refuses under its policy rule `approval`" in error.message


def test_a_hub_that_claims_a_yes_gets_nowhere(study):
    job = asked(study, study.client.submit(study.spec(study.new_files(WITH_DALE)[0], WITH_DALE)))
    route = f"/v1/workers/{study.workers['dale'].id}/heartbeat"
    study.cluster.http.post(route, json={"verdicts": [{"job": job.id}]}).raise_for_status()
    assert "the site has not approved this job" in job.wait().error.message
    assert job.manifest()["tasks"][2]["fingerprint"] is None


def test_an_analyst_who_is_not_listed_is_refused_without_asking_the_site(study):
    with Client(study.cluster.url, study.client.add_token("eve", "analyst").token) as eve:
        job = eve.submit(study.spec(study.new_files(WITH_DALE)[0], WITH_DALE)).wait()
    assert "`analysts`: 'eve' is not among" in job.error.message
    assert job.id not in plait(study.state("dale"), "approvals", "--all")


def test_a_changed_set_of_sites_needs_a_yes_even_without_the_rule(study):
    name, _ = study.new_files(everyone := (*SITES, "dale"))
    first = asked(study, study.client.submit(study.spec(name, everyone)))
    plait(study.state("dale"), "approve", first.id)
    first.result()

    job = study.client.submit(study.spec(name))
    advice = f"run `plait approve {job.id}` at 'ash', 'birch', 'cedar'"
    assert advice in job.wait().error.message
    for site in SITES:
        assert waiting(study, site) == [job.id]
        assert f"job {first.id} used the same rows" in plait(study.state(site), "approve", job.id)
    assert job.resume().wait().state == "succeeded"
    assert study.run(name, formula="y ~ z").state == "succeeded"


def test_a_site_that_a_condition_empties_changes_the_set_of_sites(study):
    name, tables = study.new_files(everyone := (*SITES, "dale"))
    study.write("dale", name, tables["dale"].assign(row=-1))
    for where, ending in [("row >= -1", "succeeded"), ("row >= 0", "failed")]:
        job = asked(study, study.client.submit(study.spec(name, everyone, where=where)))
        plait(study.state("dale"), "approve", job.id)
        assert job.wait().state == ending
    assert "another set of sites" in job.status().error.message


def test_people_are_counted_where_the_policy_has_a_unit(study):
    name, _ = study.new_files(WITH_DALE)
    # Each person has four rows.
    for where, ending in [("row >= 0", "succeeded"), ("row >= 12", "failed")]:
        job = asked(study, study.client.submit(study.spec(name, WITH_DALE, where=where)))
        plait(study.state("dale"), "approve", job.id)
        assert job.wait().state == ending
    assert "site 'dale'" in job.status().error.message
    assert "fewer than 10 people" in job.status().error.message


def test_a_job_without_a_dataset_runs_at_the_sites_that_do_not_ask(study):
    job = study.client.submit({"algorithm": "descent", "tasks": 3}).wait()
    assert job.attempt == 1
    assert "dale" not in {task.site for task in job.tasks}


def test_a_decision_needs_no_worker_and_the_next_one_sees_it(study):
    job = asked(study, study.client.submit(study.spec(study.new_files(WITH_DALE)[0], WITH_DALE)))
    study.workers["dale"].signal(signal.SIGTERM)
    study.workers["dale"].process.wait()
    plait(study.state("dale"), "approve", job.id)
    study.workers["dale"] = study.add_worker("dale")
    assert (job.wait().state, job.status().attempt) == ("succeeded", 1)


def ask(folder, site, job="j1", **changes):
    (database := SiteDatabase(folder, site)).create()
    terms = {"algorithm": "glm", "params": {}, "seed": 0, "sums": "auto", "axis": "rows"}
    terms = JobTerms(**terms | {"sites": [site], "parts": [], "files": {}} | changes)
    Approvals(database).ask(Review(job=job, submitted_by="ada\nstate  approved", terms=terms))
    return terms.digest()


def test_a_jobs_text_stays_text_on_the_approvers_terminal(tmp_path):
    ask(tmp_path, "dale", "j\x1b[2J", params={"where\n": "\x1b[1A\r\u202e\x9b"}, algorithm="a\nb")
    lines = plait(tmp_path, "approvals").splitlines()
    assert all(line.isprintable() for line in lines)
    assert len(lines) == 11


def test_a_site_sees_and_approves_the_harmonising_with_its_order(tmp_path):
    steps = [("w", "w / 2"), ("x", "w")]
    for job, order in (("j1", steps), ("j2", steps[::-1])):
        part = {"site": "ash", "path": "a.csv", "harmonising": {"derive": order}}
        ask(tmp_path, "ash", job, parts=[part])
    first, second = Approvals(SiteDatabase(tmp_path, "ash")).requests()
    assert first.digest != second.digest
    assert 'derive [["w", "w / 2"], ["x", "w"]]' in plait(tmp_path, "approvals")


def test_two_jobs_under_one_id_must_be_told_apart_by_digest(tmp_path):
    first, _ = ask(tmp_path, "dale"), ask(tmp_path, "dale", seed=1)
    with pytest.raises(InputError, match="different jobs under the id"):
        plait(tmp_path, "approve", "j1")
    plait(tmp_path, "approve", first[:16])
    listed = json.loads(plait(tmp_path, "approvals", "--all", "--json"))
    assert [job["state"] for job in listed] == ["approved", "waiting"]


def test_sites_that_share_a_folder_decide_apart(tmp_path):
    ask(tmp_path, "dale"), ask(tmp_path, "elm")
    with pytest.raises(InputError, match="name one with --site"):
        plait(tmp_path, "approve", "j1")
    plait(tmp_path, "reject", "j1", "--site", "elm")
    assert [job["site"] for job in json.loads(plait(tmp_path, "approvals", "--json"))] == ["dale"]


def test_a_job_on_a_database_source_can_be_read_and_approved(tmp_path):
    ask(tmp_path, "dale", parts=[{"site": "dale", "source": "visits"}])
    assert 'source "visits"' in plait(tmp_path, "approvals")
    assert "approved at dale" in plait(tmp_path, "approve", "j1")
