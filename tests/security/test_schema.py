"""Schemathesis sends valid and invalid requests to every route, on things that exist and not."""

import re

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode, checks

from tests.support.cluster import Cluster
from tests.support.held import held_job

pytestmark = pytest.mark.slow

CHECKS = [
    checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
REGISTRATION = {"protocol": 2, "site": "far", "host": "h", "slots": 1, "version": "1"}
REGISTRATION |= {"policy": "open", "algorithms": []}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, redis_url):
    folder = tmp_path_factory.mktemp("schema")
    (folder / "x.csv").write_text("x,y\n1,2\n2,5\n3,5\n4,9\n")
    with Cluster(folder, redis_url, lease=600) as cluster:
        cluster.add_worker("north", slots=4)
        dataset = {"parts": [{"site": "north", "path": "x.csv"}]}
        cluster.client.put_dataset("real", dataset)
        job = {"algorithm": "glm", "dataset": dataset, "params": {"formula": "y ~ x"}}
        cluster.fitted = cluster.client.submit(job).wait(60).id
        yield cluster


@pytest.mark.timeout(400)
def test_no_request_gets_a_500_or_an_answer_outside_the_schema(cluster, tmp_path):
    schema = schemathesis.openapi.from_url(f"{cluster.url}/openapi.json")
    operations = [found.ok() for found in schema.get_all_operations()]
    # Deleting comes last, and before it the start, whose odd fingerprint ends the live job.
    operations.sort(key=lambda each: (each.method == "delete", each.path.endswith("/start")))
    answered = set()
    with held_job(cluster, tmp_path, ["north"]) as (job, _):
        for operation in operations:
            is_worker = "/workers/" in operation.path
            if is_worker:
                cluster.http.put("/v1/workers/real", json=REGISTRATION).raise_for_status()
            real = {"id": "real" if is_worker else cluster.fitted, "name": "real", "other": "real"}
            real |= {"job": job.id, "attempt": 1, "rank": 0}
            answered |= try_out(cluster, operation, real)
    assert len(operations) > 40
    assert {200, 201, 204, 404, 409, 422} <= answered


def try_out(cluster, operation, real):
    answered = set()
    cases = st.one_of(operation.as_strategy(generation_mode=mode) for mode in GenerationMode)

    @settings(max_examples=25, phases=[Phase.generate])
    @given(cases, st.booleans())
    def send(case, is_real):
        for name in case.path_parameters if is_real and case.path_parameters else ():
            case.path_parameters[name] = real.get(name, case.path_parameters[name])
        if re.search(r"\d", str((case.query or {}).get("wait"))):
            case.query["wait"] = 0
        answer = case.call(headers={"Authorization": f"Bearer {cluster.token}"})
        answered.add(answer.status_code)
        case.validate_response(answer, checks=CHECKS)

    send()
    return answered
