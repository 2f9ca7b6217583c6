import re

import httpx
import pytest

from plait.api.errors import JobError
from plait.api.work import DIGEST_HEADER


def problem(response, status):
    assert response.headers["Content-Type"] == "application/problem+json"
    assert response.status_code == response.json()["status"] == status
    return response.json()["detail"]


def with_part(**changes):
    return {"dataset": {"parts": [{"site": "north", "path": "study.csv"} | changes]}}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"algorithm": "gml"}, "unknown algorithm 'gml'; did you mean 'glm'?"),
        ({"sed": 1}, "unknown field 'sed'; did you mean 'seed'?"),
        ({"params": {"formula": "y ~ x", "famly": 1}}, "'famly'; did you mean 'family'?"),
        ({"params": {"formula": "y ~ x", "family": "normal"}}, "params.family: 'normal' is not"),
        ({"params": {"formula": "y ~ x", "where": 3}}, "params.where: 3 is not of type 'string'"),
        ({"params": {}}, "'formula' is a required property"),
        ({"dataset": "nothing"}, "unknown dataset 'nothing'"),
        ({"tasks": 2}, "give either 'dataset', or 'tasks'"),
        ({"dataset": {"parts": []}}, "dataset.parts: List should have at least 1 item"),
        ({"algorithm": "files", "params": {"operand": {"file": "no"}}}, "uploaded as 'no'"),
        (with_part(site="nort"), "unknown site 'nort'; did you mean 'north'?"),
        (with_part(site="no/rth"), "dataset.parts.0.site: a name has up to 128 letters"),
        (with_part(path="../south/study.csv"), "is outside the data folder"),
        (with_part(path="/study.csv"), "is outside the data folder"),
        (with_part(shares=0), "dataset.parts.0.shares: give a whole number"),
        (with_part(read={"seperator": ";"}), "did you mean 'separator'?"),
    ],
)
def test_a_job_that_could_never_run_is_refused_by_name(cluster, study, change, cause):
    before = len(list(cluster.client.jobs()))
    assert cause in problem(cluster.http.post("/v1/jobs", json=study | change), 422)
    assert len(list(cluster.client.jobs())) == before


@pytest.mark.parametrize(
    ("body", "media_type", "cause"),
    [
        (b"{", "application/json", "the body is not JSON"),
        (b"[]", "application/json", "body: Input should be"),
        (b"", "application/json", "body: Field required"),
        (b"{}", "application/x-www-form-urlencoded", "'Content-Type: application/json'"),
        (b'{"algorithm": "glm", "tasks": 1, "params": {"a": NaN}}', "application/json", "finite"),
        (b'{"algorithm": "glm", "tasks": 1, "\\ud800": 1}', "application/json", "unknown field"),
    ],
)
def test_a_body_that_is_no_job_is_refused(cluster, body, media_type, cause):
    response = cluster.http.post("/v1/jobs", content=body, headers={"Content-Type": media_type})
    assert cause in problem(response, 422)


def test_what_only_a_site_can_tell_fails_the_job_at_once_and_the_cluster_carries_on(
    cluster, study, tmp_path
):
    missing, link = (
        {"parts": [*study["dataset"]["parts"], {"site": "south", "path": path}]}
        for path in ("gone.csv", "link.csv")
    )
    code = f"y ~ I(__import__('os').mkdir('{tmp_path}/ran'))"
    for change, cause in [
        ({"dataset": missing}, r"site 'south'.*gone\.csv"),
        ({"dataset": link}, r"link\.csv.*outside"),
        ({"params": {"formula": "y ~ xx"}}, "'xx'.*did you mean 'x'"),
        ({"params": {"formula": "y ~ x +"}}, "formula"),
        ({"params": {"formula": code}}, "formula"),
        ({"algorithm": "descent", "params": {}}, "site 'south' refuses.*`algorithms`"),
    ]:
        with pytest.raises(JobError, match=cause) as failure:
            cluster.client.submit(study | change).result(30)
        assert failure.value.job.attempt == 1
    assert not (tmp_path / "ran").exists()
    assert cluster.client.submit(study).result()["converged"]


@pytest.mark.parametrize(("rank", "site", "is_open"), [(0, "north", True), (1, "south", False)])
def test_the_text_of_a_foreign_exception_leaves_only_an_open_site(
    cluster, study, rank, site, is_open
):
    params = {"how": "raise", "rank": rank, "text": "Ada Smith"}
    job = cluster.client.submit(study | {"algorithm": "misbehave", "params": params})
    error = job.wait().error
    assert (error.kind, error.rank, error.site) == ("ValueError", rank, site)
    assert "in misbehave" in error.traceback
    lines = [line.message for line in job.logs()]
    assert lines[0].startswith("a cell would not parse")
    told = [error.message, error.traceback, *lines, *(event.message for event in job.events())]
    assert any("Ada Smith" in text for text in told) == is_open
    assert "Ada Smith" in cluster.workers[rank].log.read_text()


def test_an_algorithm_that_calls_exit_has_failed(cluster, study):
    job = cluster.client.submit(study | {"algorithm": "misbehave", "params": {"how": "exit"}})
    assert job.wait().error.kind == "SystemExit"


def test_a_task_that_always_crashes_uses_up_max_failures(cluster, study):
    crashing = {"algorithm": "misbehave", "params": {"how": "crash"}, "max_failures": 2}
    job = cluster.client.submit(study | crashing).wait()
    assert (job.state, job.attempt, job.error.site) == ("failed", 3, "south")
    assert "killed by SIGKILL" in job.error.message


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
def test_every_route_under_v1_needs_the_token(cluster, headers):
    with httpx.Client(base_url=cluster.url, headers=headers, trust_env=False) as stranger:
        for path, methods in stranger.get("/openapi.json").json()["paths"].items():
            for method in methods:
                response = stranger.request(method, re.sub(r"\{\w+\}", "1", path))
                if path.startswith("/v1"):
                    assert "token" in problem(response, 401)
                else:
                    assert response.status_code == 200


def test_what_is_not_there_is_a_problem_too(cluster):
    for path in ("/v1/jobs/j0", "/v1/jobs/%00/logs", "/v1/datasets/none", "/v1/nothing"):
        problem(cluster.http.get(path), 404)
    problem(cluster.http.post("/v1/jobs/j0/cancel"), 404)
    problem(cluster.http.patch("/v1/jobs"), 405)
    assert "wait" in problem(cluster.http.get("/v1/jobs/j0?wait=nan"), 422)


def test_an_upload_that_does_not_match_its_digest_is_not_kept(cluster):
    response = cluster.http.put("/v1/files/torn", content=b"half", headers={DIGEST_HEADER: "0"})
    assert "does not match" in problem(response, 400)
    assert "torn" not in cluster.http.get("/v1/files").text


def test_a_worker_of_another_protocol_is_told_so(cluster):
    registration = {"protocol": 99, "site": "north", "host": "h", "slots": 1, "version": "9.9"}
    response = cluster.http.put(
        "/v1/workers/w", json=registration | {"policy": "", "algorithms": []}
    )
    assert "(Plait 9.9) speaks protocol 99" in problem(response, 409)


def test_a_resume_with_settings_is_refused_and_one_with_an_empty_body_is_not(cluster, study):
    failed = cluster.client.submit(study | {"params": {"formula": "y ~ absent"}}).wait()
    route = f"/v1/jobs/{failed.id}/resume"
    for body in ({"params": {"formula": "y ~ x"}}, {"drop": ["south"]}):
        assert "send no body" in problem(cluster.http.post(route, json=body), 422)
    for body in ({"json": {"seed": 1}}, {"content": b"seed=1"}):
        assert problem(cluster.http.post(route, **body), 422)
    resumed = cluster.http.post(route, json={}).json()
    assert cluster.client.job(resumed["id"]).wait().resumed_from == failed.id
