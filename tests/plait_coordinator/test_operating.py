"""Metrics, curves and retention."""

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from plait.api.work import Progress
from plait_coordinator import curves
from tests.support.cluster import Cluster, eventually
from tests.support.gates import Gate

pytestmark = pytest.mark.slow


def scrape(cluster):
    reply = httpx.get(f"{cluster.url}/metrics", trust_env=False)
    assert "north" not in reply.text
    families = text_string_to_metric_families(reply.text)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def test_metrics_count_jobs_recoveries_bytes_and_time(cluster, study):
    before = scrape(cluster)
    crash = {"algorithm": "misbehave", "tasks": 2, "params": {"how": "crash"}, "max_failures": 1}
    jobs = [cluster.client.submit(spec).wait() for spec in (study, crash)]
    after = scrape(cluster)
    added = {name: value - before[name] for name, value in after.items()}
    assert added["plait_jobs_ended_total", "succeeded"] == 1
    assert added["plait_jobs_ended_total", "failed"] == 1
    assert added[("plait_recoveries_total",)] == jobs[1].attempt - 1 > 0
    assert added[("plait_sent_bytes_total",)] == sum(job.metrics["bytes_sent"] for job in jobs)
    assert added[("plait_collective_seconds_total",)] > 0
    assert (after["plait_workers", "online"], after["plait_jobs", "running"]) == (2, 0)


def test_the_tail_lag_counts_the_undrained_puts_of_a_running_job(cluster, tmp_path):
    gate = Gate(tmp_path, rank=0, moment="step")
    params = {"puts": 3, "gates": [gate.spec]}
    job = cluster.client.submit({"algorithm": "laggard", "tasks": 2, "params": params})
    gate.reached()
    eventually(lambda: scrape(cluster)[("plait_tail_lag",)] == 3, "the lag to show")
    gate.open()
    assert job.result(60) == {"total": [3] * 4}
    assert scrape(cluster)[("plait_tail_lag",)] == 0


def test_a_curve_ends_at_the_last_report(cluster):
    job = cluster.client.submit({"algorithm": "descent", "tasks": 2}).wait()
    [curve] = cluster.http.get(f"/v1/jobs/{job.id}/curves").json()["items"]
    assert (curve["name"], curve["steps"][-1]) == ("norm", 12)
    assert curve["values"][-1] == job.metrics["norm"]


class Records(dict):
    def records(self, job, kind):
        return self

    def put_record(self, job, kind, name, document):
        self[name] = document


def test_a_curve_stays_short_and_forgets_the_steps_that_were_rolled_back():
    journal = Records()
    for step in [*range(1, 100_000, 7), 500]:
        curves.sample(journal, "job", latest := Progress(step=step, metrics={"loss": 1 / step}))
        assert len(journal["rank-0"]["samples"]) < 400
    [curve] = curves.curves(journal, "job", latest)
    assert (curve.steps[:2], curve.steps[-1]) == ([1, 8], 500)
    assert curve.steps == sorted(set(curve.steps))
    assert curve.values == [1 / step for step in curve.steps]


def test_an_ended_job_goes_with_its_files_and_a_live_one_stays(tmp_path, redis_url):
    def files():
        return {path for path in (cluster.state / "artifacts").rglob("*") if path.is_file()}

    with Cluster(tmp_path, redis_url, lease=20, keep_days=1 / 86400) as cluster:
        cluster.add_worker("north")
        at_first = files()
        endless = {"algorithm": "misbehave", "params": {"how": "sleep", "rank": 0, "seconds": 600}}
        live = cluster.client.submit(endless | {"tasks": 1})
        assert cluster.client.submit({"algorithm": "files", "tasks": 1}).wait().state == "succeeded"
        eventually(lambda: [job.id for job in cluster.client.jobs()] == [live.id], "the job to go")
        eventually(lambda: files() == at_first, "its files to go")
        live.cancel()
