"""Tokens that expire, and their limits on requests and queued jobs."""

import json
import subprocess
import time

import pytest
from fastapi import HTTPException

from plait.api.client import Client
from plait.api.errors import ApiError
from plait_coordinator.limits import RequestLimiter
from tests.support.cluster import Cluster, eventually
from tests.support.command import PLAIT, environment
from tests.support.gates import Gate


def test_a_burst_of_ten_seconds_passes_and_then_the_rate_holds():
    limiter, passed = RequestLimiter(), []
    for tick in range(3000):  # 100 a second for 30 s
        try:
            limiter.count("ada", 5, now=tick / 100)
            passed.append(tick)
        except HTTPException as error:
            refusal = error
    assert passed[:50] == list(range(50))
    assert len(passed) == 50 + 149
    assert (refusal.status_code, refusal.headers) == (429, {"Retry-After": "1"})
    limiter.count("bob", 5, now=30)


def test_a_token_over_its_request_limit_gets_429_and_the_client_waits(cluster):
    token = cluster.client.add_token("hasty", "reader", max_requests=1).token
    with cluster.http_as(token) as http, Client(cluster.url, token, patience=0) as client:
        answers = [http.get("/v1/status") for _ in range(30)]
        assert {answer.status_code for answer in answers[:10]} == {200}
        refused = next(answer for answer in answers if answer.status_code == 429)
        assert (refused.headers["Retry-After"], "--max-requests" in refused.text) == ("1", True)
        assert cluster.http.get("/v1/status").is_success
        assert client.status().name == "hasty"


def test_a_token_with_a_full_queue_gets_429_until_a_job_leaves_it(cluster):
    token = cluster.client.add_token("eager", "analyst", max_queued_jobs=2).token
    job = {"algorithm": "descent", "tasks": 500}  # It waits, for lack of slots.
    with cluster.http_as(token) as http:

        def submit(key):
            return http.post("/v1/jobs", json=job, headers={"Idempotency-Key": key})

        others = cluster.client.submit(job)
        first, second, refused = map(submit, "abc")
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "5")
        assert submit("a").json()["id"] == first.json()["id"]
        others.cancel()
        assert http.post(f"/v1/jobs/{others.id}/resume").status_code == 429
        dataset = {"parts": [{"site": "north", "path": "study.csv"}]}
        assert http.put("/v1/datasets/eager", json=dataset).status_code == 429
        cluster.client.job(first.json()["id"]).cancel()
        for accepted in (second, submit("c")):
            cluster.client.job(accepted.json()["id"]).cancel()


def test_an_expired_token_is_refused_with_the_date_and_its_name_can_be_used_again(cluster):
    made = cluster.client.add_token("brief", "reader", expires_in_days=1e-9)
    with Client(cluster.url, made.token) as client, pytest.raises(ApiError) as refusal:
        client.status()
    assert refusal.value.status == 401
    assert f"'brief' expired on {made.expires_at:%Y-%m-%d}" in str(refusal.value)
    renewed = cluster.client.add_token("brief", "reader", expires_in_days=30)
    assert (renewed.expires_at - renewed.created_at).total_seconds() == pytest.approx(30 * 86_400)
    with Client(cluster.url, renewed.token) as client:
        assert client.status().expires_at == renewed.expires_at


@pytest.mark.parametrize(
    "bad", [{"expires_in_days": 0}, {"expires_in_days": 1e300}, {"max_requests": 0}]
)
def test_a_senseless_expiry_or_limit_is_refused(cluster, bad):
    answer = cluster.http.post("/v1/tokens", json={"name": "odd", "role": "reader"} | bad)
    assert (answer.status_code, next(iter(bad)) in answer.text) == (422, True)


@pytest.mark.slow
def test_the_doctor_and_the_list_warn_before_a_token_expires(cluster):
    def plait(*words, token=cluster.token):
        variables = environment(PLAIT_URL=cluster.url, PLAIT_TOKEN=token)
        return subprocess.run([*PLAIT, *words], env=variables, capture_output=True, text=True)

    token = plait("tokens", "add", "visitor", "--expires-in", "3").stdout.strip()
    assert "'visitor' expires in 3 days" in plait("tokens").stderr
    findings = json.loads(plait("doctor", "--json", token=token).stdout)
    [warning] = [each for each in findings if each["check"] == "expiry"]
    assert (warning["verdict"], "expires in 3 days" in warning["detail"]) == ("warning", True)


@pytest.mark.slow
def test_a_site_works_within_a_tight_limit_and_stops_when_its_token_expires(tmp_path, redis_url):
    with Cluster(tmp_path, redis_url, lease=10) as cluster:
        client = cluster.client
        made = client.add_token("a", "site", "a", max_requests=2, expires_in_days=30 / 86_400)
        worker = cluster.add_worker("a", token=made.token)
        with cluster.http_as(made.token) as http:
            eventually(lambda: http.get("/v1/status").status_code == 429, "the limit")
        limited = client.submit({"algorithm": "descent", "tasks": 2}).wait(60)
        assert (limited.state, limited.attempt) == ("succeeded", 1)

        gate = Gate(tmp_path, 0, "step", 3)
        held = client.submit({"algorithm": "descent", "tasks": 2, "params": {"gates": [gate.spec]}})
        gate.reached()
        time.sleep(max(made.expires_at.timestamp() - time.time(), 0))
        # Well within the lease, so the expiry itself has ended the attempt.
        eventually(lambda: held.status().state == "recovering", "the attempt's end", timeout=5)
        assert client.workers() == []
        eventually(lambda: not worker.alive, "the worker to stop")
        assert "the token 'a' expired on" in worker.log.read_text()
