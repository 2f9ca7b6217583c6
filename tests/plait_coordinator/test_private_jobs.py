"""A private job shows only to the token that submitted it, and to admins."""

import re
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from fastapi.routing import iter_route_contexts

from plait.api.client import Client
from plait.api.errors import JobError
from plait_coordinator.app import create_app

DATASET = {"parts": [{"site": "north", "path": "study.csv"}]}
FIT = {"algorithm": "glm", "dataset": DATASET, "params": {"formula": "y ~ x"}}


@pytest.fixture(scope="module")
def people(_shared_cluster):
    cluster = _shared_cluster
    roles = {"owner": "analyst", "rival": "analyst", "guest": "reader", "deputy": "admin"}
    tokens = {name: cluster.client.add_token(name, role).token for name, role in roles.items()}
    with ExitStack() as stack:
        clients = {n: stack.enter_context(Client(cluster.url, t)) for n, t in tokens.items()}
        job = clients["owner"].submit(FIT | {"private": True})
        job.result(60)
        yield SimpleNamespace(tokens=tokens, job=job, **clients)


def test_to_others_every_route_answers_as_for_an_unknown_job(cluster, people):
    routes = [r for r in iter_route_contexts(create_app(None).routes) if "/jobs/{" in r.path]
    assert len(routes) >= 16
    with cluster.http_as(people.tokens["rival"]) as http:

        def ask(method, path, id):
            path = re.sub(r"\{name\}", "terms.csv", path.replace("{id}", id))
            body = {"rows": [{"x": 1}]} if path.endswith("predict") else None
            answer = http.request(method, path, params={"node": "1"}, json=body)
            return answer.status_code, answer.text.replace(id, "ID")

        for route in routes:
            for method in route.methods - {"HEAD"}:
                hidden = ask(method, route.path, people.job.id)
                assert hidden == ask(method, route.path, "j000000000000"), route.path
                assert hidden[0] == 404
    assert people.deputy.job(people.job.id).result() == people.job.result()


def test_lists_and_metrics_leave_it_out_and_other_jobs_stay_visible(cluster, people):
    def counts():
        return re.findall(
            r"^plait_jobs(?:_ended_total)?\{.*", cluster.http.get("/metrics").text, re.M
        )

    waits = {"algorithm": "descent", "tasks": 500}
    public, before = people.owner.submit(waits), counts()
    private = people.owner.submit(waits | {"private": True})
    assert counts() == before
    for name, sees in {"owner": True, "deputy": True, "rival": False, "guest": False}.items():
        with cluster.http_as(people.tokens[name]) as http:
            [newest] = http.get("/v1/jobs?limit=1").json()["items"]
            assert newest["id"] == (private if sees else public).id
            assert http.get(f"/v1/jobs/{private.id}").is_success == sees
    private.cancel()
    assert counts() == before
    resumed = private.resume()
    assert resumed.id not in [job.id for job in people.rival.jobs()]
    for job in (resumed, public):
        job.cancel()
    assert counts() != before


def test_only_those_who_see_it_may_use_its_model(cluster, people):
    evaluation = {"algorithm": "evaluate", "dataset": DATASET, "params": {"model": people.job.id}}
    with pytest.raises(JobError, match="there is no job"):
        people.rival.submit(evaluation).result(60)
    for client in (people.owner, people.deputy):
        assert client.submit(evaluation).result(60)["n"] == 150
