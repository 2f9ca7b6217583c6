import re
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from select import select

import pytest
from fastapi.routing import iter_route_contexts

from plait.api.client import Client
from plait.api.errors import ApiError
from plait.api.work import PROTOCOL
from plait_coordinator.app import create_app
from tests.support.cluster import eventually
from tests.support.held import assignments, held_job

ADMIN = {"root", "admin"}
WRITE = ADMIN | {"analyst"}
READ = WRITE | {"reader"}
OWN_SITE = ADMIN | {"north"}
TOKEN = READ | {"north", "south"}
STRANGERS = {"nobody", "guessed", "revoked"}
OPEN = TOKEN | STRANGERS

TASK = "/v1/tasks/{job}/{attempt}/{rank}"
WHO_MAY = {
    **dict.fromkeys(["GET /healthz", "GET /readyz", "GET /openapi.json", "GET /docs"], OPEN),
    **dict.fromkeys(["GET /metrics", "GET /", "GET /dashboard/{name}"], OPEN),
    "GET /v1/status": TOKEN,
    "GET /v1/tunnel": TOKEN,  # It answers 426. tests/tunnel has the rules for the WebSocket.
    "GET /v1/sites": READ,
    "POST /v1/sites": ADMIN,
    "DELETE /v1/sites/{name}": ADMIN,
    "GET /v1/tokens": ADMIN,
    "POST /v1/tokens": ADMIN,
    "DELETE /v1/tokens/{name}": ADMIN,
    "POST /v1/jobs": WRITE,
    "GET /v1/jobs": READ,
    "GET /v1/jobs/{id}": READ,
    "DELETE /v1/jobs/{id}": WRITE,
    "POST /v1/jobs/{id}/cancel": WRITE,
    "POST /v1/jobs/{id}/resume": WRITE,
    "POST /v1/jobs/{id}/predict": READ,
    "GET /v1/jobs/{id}/result": READ,
    "GET /v1/jobs/{id}/manifest": READ,
    "GET /v1/jobs/{id}/events": READ,
    "GET /v1/jobs/{id}/logs": READ,
    "GET /v1/jobs/{id}/curves": READ,
    "GET /v1/jobs/{id}/artifacts": READ,
    "GET /v1/jobs/{id}/artifacts/{name}": READ,
    "GET /v1/jobs/{id}/checkpoint": READ,
    "GET /v1/jobs/{id}/matrices": READ,
    "GET /v1/jobs/{id}/matrices/{name}": READ,
    "GET /v1/jobs/{id}/vector": READ,
    "GET /v1/jobs/{id}/neighbors": READ,
    "GET /v1/datasets": READ,
    "GET /v1/datasets/{name}": READ,
    "PUT /v1/datasets/{name}": WRITE,
    "DELETE /v1/datasets/{name}": WRITE,
    "GET /v1/datasets/{name}/alignment/{other}": READ,
    "GET /v1/files": READ,
    "PUT /v1/files/{name}": WRITE,
    "DELETE /v1/files/{name}": WRITE,
    "GET /v1/workers": READ,
    "GET /v1/algorithms": READ,
    "PUT /v1/workers/{id}": OWN_SITE,
    "DELETE /v1/workers/{id}": OWN_SITE,
    "POST /v1/workers/{id}/heartbeat": OWN_SITE,
    "GET /v1/workers/{id}/assignments": OWN_SITE,
    f"PUT {TASK}/start": OWN_SITE,
    f"PUT {TASK}/checkpoints/{{step}}": OWN_SITE,
    f"PUT {TASK}/checkpoints/{{step}}/{{file}}": OWN_SITE,
    f"GET {TASK}/checkpoint": OWN_SITE,
    f"PUT {TASK}/result": OWN_SITE,
    f"PUT {TASK}/artifacts/{{name}}": OWN_SITE,
    f"PUT {TASK}/records/{{kind}}/{{name}}": OWN_SITE,
    f"GET {TASK}/inputs/{{name}}": OWN_SITE,
}


def registration(site):
    described = {"host": "h", "slots": 1, "version": "1", "policy": "open", "algorithms": []}
    return described | {"protocol": PROTOCOL, "site": site}


def test_every_route_has_a_rule():
    routes = iter_route_contexts(create_app(None).routes)
    found = {f"{method} {route.path}" for route in routes for method in route.methods - {"HEAD"}}
    assert found == set(WHO_MAY)


def test_every_route_admits_exactly_the_tokens_of_its_rule(enrolled, tmp_path):
    client = enrolled.client
    roles = {role: client.add_token(f"walking-{role}", role).token for role in READ - {"root"}}
    tokens = enrolled.tokens | roles | {"root": enrolled.token, "nobody": None}
    tokens |= {"guessed": "plait_guess", "revoked": client.add_token("gone", "admin").token}
    client.revoke_token("gone")
    assert set(tokens) == OPEN

    with held_job(enrolled, tmp_path) as (job, _), ExitStack() as stack:
        callers = {who: stack.enter_context(enrolled.http_as(t)) for who, t in tokens.items()}
        for rule, allowed in WHO_MAY.items():
            method, path = rule.split()
            # The task is live at site north, and the worker is north's. Nothing else exists.
            known = {"job": job.id, "attempt": "1", "rank": "0", "step": "0"}
            path = re.sub(r"\{(\w+)\}", lambda m, known=known: known.get(m[1], "spare"), path)
            body = registration("north") if rule == "PUT /v1/workers/{id}" else {}
            for who, http in callers.items():
                if "/workers/" in path:
                    enrolled.http.put("/v1/workers/spare", json=registration("north"))
                status = http.request(method, path, json=body).status_code
                if who in allowed:
                    is_refused_upgrade = (path, status) == ("/v1/tunnel", 426)
                    assert is_refused_upgrade or status in (200, 204, 404, 422), (rule, who)
                else:
                    assert status == (401 if who in STRANGERS else 403), (rule, who)
        assert job.status().state == "running"
    enrolled.http.delete("/v1/workers/spare")


def test_a_site_cannot_take_or_speak_for_anothers_worker_or_task(enrolled, tmp_path):
    north, south = enrolled.workers
    with (
        held_job(enrolled, tmp_path) as (job, gate),
        enrolled.http_as(south.settings["token"]) as http,
    ):
        assert http.put(f"/v1/workers/{north.id}", json=registration("south")).status_code == 409
        assert [item["task"] for item in assignments(enrolled, south)] == [[job.id, 1, 1]]
        forged = {"task": [job.id, 1, 0], "outcome": {"ending": "failed", "message": "forged"}}
        http.post(f"/v1/workers/{south.id}/heartbeat", json={"tasks": [forged]}).raise_for_status()
        assert http.put(f"/v1/tasks/{job.id}/1/1/result", content=b"{}").status_code == 403
        gate.open()
        assert (job.wait(60).state, job.status().attempt) == ("succeeded", 1)


def test_a_task_gets_no_upload_or_artifact_that_its_job_does_not_name(enrolled, tmp_path):
    enrolled.http.put("/v1/files/private", content=b"for another job").raise_for_status()
    other = enrolled.client.submit({"algorithm": "files", "tasks": 1})
    other.result(60)
    with (
        held_job(enrolled, tmp_path) as (job, _),
        enrolled.http_as(enrolled.tokens["north"]) as http,
    ):
        for wanted in ("private", f"note.txt?source={other.id}"):
            answer = http.get(f"/v1/tasks/{job.id}/1/0/inputs/{wanted}")
            assert answer.status_code == 422
            assert "only what its job's params name" in answer.text


def test_a_long_poll_that_outlasts_its_token_is_refused(enrolled, tmp_path):
    token = enrolled.client.add_token("brief", "reader").token
    with closing(HTTPConnection(enrolled.url.removeprefix("http://"), timeout=60)) as poll:
        with held_job(enrolled, tmp_path) as (job, _):
            headers = {"Authorization": f"Bearer {token}"}
            poll.request("GET", f"/v1/jobs/{job.id}?wait=60", headers=headers)
            job.status()
            enrolled.client.revoke_token("brief")
            assert select([poll.sock], [], [], 0)[0] == []
        assert poll.getresponse().status == 401


def test_revoking_a_sites_token_drops_its_worker(enrolled):
    with enrolled.http_as(enrolled.client.add_site("east").token) as http:
        http.put("/v1/workers/east-1", json=registration("east")).raise_for_status()
        enrolled.client.revoke_token("east")
        assert http.put("/v1/workers/east-1", json=registration("east")).status_code == 401
    assert "east" not in [worker.site for worker in enrolled.client.workers()]
    enrolled.client.remove_site("east")
    assert "east" not in [site.name for site in enrolled.client.sites()]


def test_a_job_waits_for_an_enrolled_site_and_is_refused_once_that_is_removed(enrolled):
    job = {"algorithm": "descent", "dataset": {"parts": [{"site": "west", "path": "x.csv"}]}}
    enrolled.client.add_site("west")
    with pytest.raises(ApiError, match="enrolled already"):
        enrolled.client.add_site("west")
    waiting = enrolled.client.submit(job)
    assert eventually(lambda: waiting.status().waiting_for)[0].site == "west"
    waiting.cancel()
    enrolled.client.remove_site("west")
    with pytest.raises(ApiError, match="unknown site 'west'"):
        enrolled.client.submit(job)


def test_tokens_outlive_a_restart_and_no_secret_is_stored_logged_or_shown_again(enrolled, tmp_path):
    kept, lost = (enrolled.client.add_token(name, "analyst") for name in ("ada", "bob"))
    with pytest.raises(ApiError, match="already"):
        enrolled.client.add_token("ada", "admin")
    enrolled.client.revoke_token("bob")
    enrolled.coordinator.kill()
    enrolled.start_coordinator()
    with Client(enrolled.url, lost.token) as bob, pytest.raises(ApiError, match="revoked"):
        bob.status()
    with (
        Client(enrolled.url, kept.token) as ada,
        held_job(enrolled, tmp_path, client=ada) as (job, _),
    ):
        assert "accepted from ada" in next(job.events()).message
        login = assignments(enrolled, enrolled.workers[0])[0]["redis_url"]
        paths = ["status", "tokens", "sites", "workers", "jobs", f"jobs/{job.id}/manifest"]
        seen = [enrolled.http.get(f"/v1/{path}").raise_for_status().content for path in paths]
    files = [*enrolled.folder.glob("*.log"), *enrolled.folder.glob("*.audit")]
    seen += [path.read_bytes() for path in [*files, *enrolled.state.glob("plait.db*")]]
    secrets = [kept.token, lost.token, enrolled.token, *enrolled.tokens.values()]
    secrets += [enrolled.redis.password, re.search(r":(\w+)@", login)[1]]
    assert [secret for secret in secrets if any(secret.encode() in text for text in seen)] == []
