import json

import pytest

from plait.api.client import Client
from plait.errors import InputError
from plait_worker.audit import AuditLog
from tests.support.cluster import eventually
from tests.support.held import held_job


def entries(cluster, site, job):
    lines = (cluster.folder / f"{site}.audit").read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if entry["job"] == job.id]


def test_a_site_records_who_asked_what_was_read_and_how_much_left(enrolled, tmp_path):
    token = enrolled.client.add_token("grace", "analyst").token
    with Client(enrolled.url, token) as grace, held_job(enrolled, tmp_path, client=grace) as held:
        job, gate = held
        [started] = entries(enrolled, "north", job)
        gate.open()
        status, result, artifacts = job.wait(60), job.result_bytes(), job.artifacts()
    assert (started["submitted_by"], started["algorithm"]) == ("grace", "descent")
    assert (started["params"]["column"], started["part"]["path"]) == ("x", "x.csv")
    _, ended = entries(enrolled, "north", job)
    assert (ended["ending"], ended["files"], ended["columns"]) == ("succeeded", ["x.csv"], ["x"])
    assert ended["sums"] == "plain"
    assert "column names and the number of rows" in ended["revealed"]
    assert ended["bytes_to_redis"] == status.tasks[0].bytes_sent > 0
    sent = ended["bytes_to_coordinator"]
    assert sent["result"] == len(result)
    assert sent["artifacts"] == sum(each.size for each in artifacts if each.name != "first-1.txt")
    assert sent["checkpoints"] > 0
    assert (enrolled.folder / "north.audit").stat().st_mode & 0o777 == 0o600


def test_a_task_that_is_killed_is_recorded_with_what_it_had_read(enrolled, tmp_path):
    with held_job(enrolled, tmp_path) as (job, _):
        eventually(lambda: job.status().tasks[0].step == 3, "the task's news")
    [ended] = eventually(lambda: entries(enrolled, "north", job)[1:], "the second entry")
    assert ended["ending"] in ("stopped", "interrupted")
    assert (ended["files"], ended["columns"]) == (["x.csv"], ["x"])
    assert ended["bytes_to_redis"] > 0


def test_a_worker_does_not_start_with_an_audit_log_that_it_cannot_write(tmp_path):
    with pytest.raises(InputError, match="cannot write the audit log"):
        AuditLog("north", tmp_path)
