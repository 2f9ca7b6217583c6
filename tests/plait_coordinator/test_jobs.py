import hashlib
import json

import pandas as pd
import pytest
import statsmodels.formula.api as smf

from plait.api.errors import ApiError, JobError, WaitTimeoutError
from tests.support.cluster import eventually
from tests.support.gates import Gate

QUICK = {"algorithm": "descent", "tasks": 2}
TOO_BIG = {"algorithm": "descent", "tasks": 50}


@pytest.mark.smoke
def test_a_regression_by_rest_gives_the_pooled_answer(cluster, study, tables):
    created = cluster.http.post("/v1/jobs", json=study)
    assert created.status_code == 201
    job = cluster.http.get(created.headers["Location"], params={"wait": 60}).json()
    assert (job["state"], job["attempt"], job["error"]) == ("succeeded", 1, None)
    assert job["metrics"]["bytes_sent"] == sum(task["bytes_sent"] for task in job["tasks"]) > 0

    terms = cluster.http.get(f"/v1/jobs/{job['id']}/result").json()["terms"]
    pooled = smf.logit("y ~ x", pd.concat(tables.values())).fit(disp=False, tol=1e-12)
    assert [term["estimate"] for term in terms] == pytest.approx(list(pooled.params), rel=1e-8)
    assert [term["std_error"] for term in terms] == pytest.approx(list(pooled.bse), rel=1e-8)
    kinds = [event.kind for event in cluster.client.job(job["id"]).events()]
    assert kinds == ["queued", "running", "succeeded"]


def test_the_manifest_is_enough_to_repeat_a_job(cluster, study):
    study["dataset"]["parts"][0]["shares"] = "auto"
    job = cluster.client.submit(study)
    result, manifest = job.result_bytes(), job.manifest()
    assert manifest["result_sha256"] == hashlib.sha256(result).hexdigest()
    assert [task["site"] for task in manifest["tasks"]] == ["north", "north", "south"]
    assert manifest["spec"]["dataset"]["parts"][0]["shares"] == 2
    assert {"numpy", "blas", "cpu_features"} <= set(manifest["tasks"][0]["environment"])

    again = cluster.client.submit(manifest["spec"])
    assert again.result_bytes() == result
    assert again.manifest()["tasks"] == manifest["tasks"]


@pytest.mark.smoke
def test_an_idempotency_key_makes_one_job_and_fits_no_other(cluster):
    first = cluster.client.submit(QUICK, idempotency_key="once")
    first.wait()
    assert cluster.client.submit(QUICK, idempotency_key="once").id == first.id
    with pytest.raises(ApiError, match=f"made job {first.id} from a different request"):
        cluster.client.submit(QUICK | {"seed": 1}, idempotency_key="once")


def test_a_queued_job_says_why_and_can_be_cancelled_twice_and_deleted_once(cluster):
    job = cluster.client.submit(TOO_BIG)
    with pytest.raises(WaitTimeoutError, match=r"still queued.*has 2 slots and the job needs 50"):
        job.result(timeout=0.05)
    for refused in (job.delete, job.resume):
        with pytest.raises(ApiError) as refusal:
            refused()
        assert refusal.value.status == 409
    assert cluster.http.get(f"/v1/jobs/{job.id}/result").status_code == 409
    assert job.cancel() == job.cancel()
    with pytest.raises(JobError, match="was cancelled"):
        job.result()
    job.delete()
    with pytest.raises(ApiError, match="there is no job"):
        job.delete()


@pytest.mark.smoke
def test_a_cancelled_job_resumes_from_its_checkpoint_to_the_same_bytes(cluster, tmp_path):
    undisturbed = cluster.client.submit(QUICK)
    expected = undisturbed.result_bytes()
    gate = Gate(tmp_path, rank=1, moment="step", step=7)
    job = cluster.client.submit(QUICK | {"checkpoint_seconds": 0, "params": {"gates": [gate.spec]}})
    gate.reached()
    eventually(lambda: job.status().checkpoint_step == 7)
    job.cancel()
    eventually(lambda: not cluster.workers[0].tasks(), "the tasks to be stopped")

    resumed = job.resume()
    job.delete()
    assert resumed.result_bytes() == expected
    assert resumed.artifacts() == undisturbed.artifacts()
    assert resumed.manifest()["attempts"][0]["from_step"] == 7
    assert resumed.status().resumed_from == job.id


@pytest.mark.smoke
def test_an_ended_job_keeps_only_its_result_and_artifacts_until_it_is_deleted(cluster):
    before = set(cluster.state.glob("artifacts/*.blob"))

    def count():
        return len(set(cluster.state.glob("artifacts/*.blob")) - before)

    job = cluster.client.submit(QUICK | {"checkpoint_seconds": 0})
    job.wait()
    eventually(lambda: count() == len(job.artifacts()) + 1, "checkpoints to be removed")
    job.delete()
    eventually(lambda: count() == 0, "the job's files to be removed")


def test_twenty_jobs_at_once_on_too_few_slots_all_finish_in_their_order(cluster):
    jobs = [cluster.client.submit(QUICK | {"tasks": 1 + n % 2}) for n in range(20)]
    ended = [job.wait(90) for job in jobs]
    assert {job.state for job in ended} == {"succeeded"}
    starts = [job.started_at for job in ended]
    assert starts == sorted(starts)


@pytest.mark.smoke
def test_lists_come_in_pages_that_miss_and_repeat_nothing(cluster):
    made = [cluster.client.submit(TOO_BIG) for _ in range(5)]
    seen, query = [], {"state": "queued", "limit": 2}
    for size in (2, 2, 1):
        page = cluster.http.get("/v1/jobs", params=query).json()
        assert len(page["items"]) == size
        seen += [job["id"] for job in page["items"]]
        query["cursor"] = page["next"]
    assert (seen, page["next"]) == ([job.cancel().id for job in reversed(made)], None)


@pytest.mark.smoke
def test_logs_arrive_whole_and_in_order_whatever_they_hold(cluster):
    job = cluster.client.submit(
        {"algorithm": "misbehave", "params": {"how": "talk", "rank": 0}}
        | {"dataset": {"parts": [{"site": "north", "path": "study.csv"}]}}
    )
    lines = [line.message for line in job.logs(follow=True)]
    assert lines == [*(f"line {n}" for n in range(1200)), r"odd \x00 \udc80 text"]
    metrics = json.loads(cluster.http.get(f"/v1/jobs/{job.id}").text)["metrics"]
    assert (metrics["loss"], metrics["rate"]) == (None, 0.5)


def test_following_a_job_shows_its_steps_and_ends_with_it(cluster):
    states = list(cluster.client.submit(QUICK | {"params": {"pause": 0.08}}).follow())
    steps = [state.step for state in states]
    assert steps == sorted(steps)
    assert (states[0].ended, states[-1].state, steps[-1]) == (False, "succeeded", 12)


def test_workers_and_algorithms_are_listed(cluster):
    workers = [(w.site, w.state, w.slots, w.policy) for w in cluster.client.workers()]
    assert workers == [("north", "online", 2, "open"), ("south", "online", 2, "custom")]
    algorithms = {info.name: info for info in cluster.client.algorithms()}
    assert (algorithms["glm"].builtin, algorithms["descent"].builtin) == (True, False)
    assert algorithms["descent"].params["properties"]["steps"]["default"] == 12
    assert algorithms["descent"].sites == ["north", "south"]
    with pytest.raises(WaitTimeoutError, match="no worker of 'west'"):
        cluster.client.wait_for_sites(["north", "west"], timeout=0.05)
