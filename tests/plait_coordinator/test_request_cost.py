"""A request costs no more than its size warrants. The times are in benchmarks/request_cost.py."""

import json

import pytest
from pydantic import ValidationError

from plait.api import schemas, work
from plait.errors import InputError
from plait.spec import job
from plait_coordinator.params import check_params
from tests.support import bodies
from tests.support.cluster import Cluster

MODELS = vars(schemas) | vars(work) | vars(job)


@pytest.fixture(scope="module")
def bare(tmp_path_factory, redis_url):
    """A coordinator with little memory, whose only workers are made up by the tests."""
    with Cluster(tmp_path_factory.mktemp("bare"), redis_url, lease=600) as cluster:
        bodies.cap_memory(cluster, 1024)
        cluster.requests = bodies.good_requests(cluster)
        yield cluster
        for live in cluster.client.jobs("running"):
            cluster.client.job(live.id).cancel()


@pytest.fixture(scope="module")
def templates(bare):
    return list(bodies.templates(bare.http.get("/openapi.json").json(), bare.requests))


@pytest.mark.slow
def test_every_route_gives_an_awkward_value_in_any_place_a_short_answer(bare, templates):
    values = bodies.awkward_values(10_000)
    assert len(templates) > 100
    for method, path, _, template in templates:
        for name, value in values.items():
            body = template.replace('"HOLE"', value)
            answer = bare.http.request(method, path, content=body, headers=bodies.JSON)
            assert answer.status_code < 500, (name, template, answer.text)
            if answer.is_error:
                assert answer.status_code in (404, 409, 422), (name, template, answer.text)
                assert len(answer.content) < 2500, (name, template)
    assert list(bare.client.jobs())  # What was accepted can be returned, too.
    assert bare.client.algorithms()


def test_the_number_of_errors_does_not_grow_with_a_body(templates):
    values = bodies.awkward_values(2000)
    for _, _, schema, template in templates:
        if model := MODELS.get(schema.get("$ref", "").rpartition("/")[2]):
            for name in ("long list", "list of objects", "many keys"):
                try:
                    model.model_validate(json.loads(template.replace('"HOLE"', values[name])))
                except ValidationError as error:
                    count = error.error_count()
                    assert count < 30, (name, template)


def test_ten_thousand_rows_of_bad_cells_and_many_unknown_params_get_a_short_422(bare):
    rows = {"rows": [[[1]] * 40] * 10_000}
    spec = {"algorithm": "fit", "tasks": 1, "params": {f"p{n}": 1 for n in range(100_000)}}
    for path, body in (("/v1/jobs/j0/predict", rows), ("/v1/jobs", spec)):
        answer = bare.http.post(path, json=body)
        assert (answer.status_code, len(answer.content) < 2500) == (422, True)


def test_a_page_of_large_jobs_ends_early_and_the_next_goes_on(bare):
    part = {"site": "here", "path": "a.csv", "read": {"names": ["n" * (3 << 19)]}}
    spec = {"algorithm": "fit", "dataset": {"parts": [part]}}
    ids = [bare.client.submit(spec).id for _ in range(3)][::-1]
    page = bare.http.get("/v1/jobs").json()
    assert [item["id"] for item in page["items"]] == ids[:2]
    assert (
        bare.http.get("/v1/jobs", params={"cursor": page["next"]}).json()["items"][0]["id"]
        == ids[2]
    )


def test_a_pattern_that_backtracks_is_matched_in_linear_time():
    schema = {"properties": {"x": {"type": "string", "pattern": "^(a+)+$"}}}
    check_params("fit", [schema], {"x": "a" * 100})
    with pytest.raises(InputError, match="does not match"):
        check_params("fit", [schema], {"x": "a" * 100 + "!"})


def test_a_check_that_would_not_end_is_left_to_the_tasks(monkeypatch):
    monkeypatch.setattr("plait_coordinator.params._MAX_CPU_SECONDS", 0.05)
    doubling = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    schema = {"$defs": doubling | {"d40": False}, "properties": {"x": {"$ref": "#/$defs/d0"}}}
    check_params("fit", [schema], {"x": 1})
    keys = {"additionalProperties": True, "patternProperties": {"^(a+)+$": False}}
    unique = {"properties": {"x": {"uniqueItems": True}}}
    check_params("fit", [unique], {"x": [{"n": n} for n in range(100_000)]})
    check_params("fit", [keys], {"a" * 100 + "!": 1})
    with pytest.raises(InputError, match=r"params\.x"):
        check_params("fit", [schema | {"properties": {"x": {"$ref": "#/$defs/d38"}}}], {"x": 1})
