"""The queue, driven without HTTP: what is planned again, and when."""

import time
from contextlib import closing

import pytest

from plait.api.work import Outcome, Registration
from plait.spec.job import parse_job
from plait.spec.read import ReadOptions
from plait_coordinator import admission
from plait_coordinator.coordinator import Coordinator
from plait_coordinator.documents import assignment
from plait_coordinator.lifecycle.events import Cancelled, Ended
from plait_coordinator.placement import Planner
from plait_coordinator.settings import Settings
from plait_coordinator.store.jobs import Submission
from tests.support.bodies import registration


@pytest.fixture
def coordinator(tmp_path):
    made = Coordinator(Settings(tmp_path, "redis://127.0.0.1:1", lease=600))
    made.redis.problem = None
    with closing(made.store):
        yield made


def join(coordinator, site, slots=1):
    coordinator.workers.register(site, Registration(**registration(site, slots)))
    coordinator.workers_changed()


def submit(coordinator, id, *sites, shares=1):
    parts = [{"site": site, "path": f"{n}.csv", "shares": shares} for n, site in enumerate(sites)]
    spec = parse_job({"algorithm": "fit", "dataset": {"parts": parts}})
    admission.submit(coordinator, Submission(id, spec, spec.dataset, "me", time.time()), None)
    coordinator.dispatcher.schedule()


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(1) or real(*given))
    return calls


def test_a_waiting_job_is_placed_once_until_something_changes(coordinator, monkeypatch):
    placed = count_calls(monkeypatch, Planner, "place")
    join(coordinator, "a")
    for number in range(20):
        submit(coordinator, f"j{number}", "a", "offline")
        coordinator.dispatcher.schedule()
    submit(coordinator, "runs", "a")
    coordinator.dispatcher.schedule()
    assert (len(placed), list(coordinator.dispatcher.running)) == (21, ["runs"])

    join(coordinator, "offline")
    assert "site 'a' is busy" in coordinator.dispatcher.waiting["j0"][0].reason
    coordinator.dispatcher.apply("runs", Ended(1, 0, Outcome(ending="succeeded")))
    coordinator.dispatcher.schedule()
    assert list(coordinator.dispatcher.running) == ["j0"]


def test_a_new_job_cannot_take_held_slots_until_their_holder_is_cancelled(coordinator):
    join(coordinator, "a", slots=2)
    submit(coordinator, "first", "a")
    submit(coordinator, "large", "a", "a")
    submit(coordinator, "small", "a")
    assert list(coordinator.dispatcher.running) == ["first"]
    coordinator.dispatcher.apply("large", Cancelled())
    coordinator.dispatcher.schedule()
    assert list(coordinator.dispatcher.running) == ["first", "small"]


def test_each_assignment_builds_only_its_own_part(coordinator, monkeypatch):
    join(coordinator, "a", slots=64)
    submit(coordinator, "j", "a", "a", shares=32)
    merged = count_calls(monkeypatch, ReadOptions, "over")
    job, tasks = coordinator.dispatcher.running["j"], coordinator.dispatcher.tasks_of("a")
    parts = [assignment(coordinator, job, task).part for task in tasks]
    assert [(p.path, p.share) for p in parts] == [(f"{n // 32}.csv", n % 32) for n in range(64)]
    assert len(merged) == 64
