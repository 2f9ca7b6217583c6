"""Tasks, workers and the coordinator are killed, frozen and told to stop."""

import signal

import pytest

from plait.api.errors import JobError
from tests.support.cluster import eventually, is_running

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("rank", "moment", "step"),
    [(1, "setup", 0), (2, "reducing", 5), (0, "reduced", 5), (1, "saving", 5), (0, "result", 0)],
)
def test_a_task_is_killed(scene, rank, moment, step):
    gate = scene.gate(rank, moment, step)
    job = scene.submit(gate)
    gate.reached().kill()
    scene.assert_same_bytes(job, after="crashed")


@slow
@pytest.mark.parametrize("share", [0.2, 0.6, 0.95])
@pytest.mark.usefixtures("two_sites")
def test_a_task_is_killed_while_the_chunks_of_a_large_sum_are_under_way(scene, share):
    width, passed = 1_000_000, []
    gate = scene.gate(1, "reducing", 2)
    job = scene.submit(gate, params={"steps": 4, "width": width})
    task = gate.reached()

    def far_enough(request):
        passed.append(len(request))
        return sum(passed) > share * 8 * width  # This rank alone has that much to send.

    fired = scene.wire.strike(far_enough, task.kill)
    gate.open()
    assert fired.wait(60)
    scene.assert_same_bytes(job, after="crashed")


def test_a_task_is_killed_again_while_it_recovers(scene):
    first, second = scene.gate(1, "step", 6), scene.gate(2, "restoring")
    job = scene.submit(first, second)
    first.reached().kill()
    second.reached().kill()
    scene.assert_same_bytes(job, after="crashed")
    starts = [attempt["from_step"] for attempt in job.manifest()["attempts"]]
    assert starts in ([0, 5, 5], [0, 6, 6])


@pytest.mark.parametrize("route", [b"/0/checkpoints/6 ", b"/0/result "])
def test_a_task_is_killed_in_the_middle_of_an_upload(scene, route):
    gate = scene.gate(0, "setup")
    job = scene.submit(gate)
    fired = scene.front.strike(lambda request: route in request, gate.reached().kill)
    gate.open()
    assert fired.wait(60)
    scene.assert_same_bytes(job, after="crashed")


@slow
@pytest.mark.parametrize(
    ("rank", "moment", "step"), [(0, "setup", 0), (1, "saving", 5), (0, "result", 0)]
)
def test_a_worker_is_killed_and_its_tasks_die_with_it(scene, rank, moment, step):
    gate = scene.gate(rank, moment, step)
    job = scene.submit(gate, max_failures=0)
    task = gate.reached()
    scene.cluster.worker_of(job, rank).kill()
    eventually(lambda: not is_running(task), "the task to die")
    scene.assert_same_bytes(job, after="worker_lost")


@pytest.mark.smoke
@slow
@pytest.mark.usefixtures("two_sites")
def test_all_workers_are_killed_and_the_job_waits_visibly_for_new_ones(scene):
    gate = scene.gate(2, "step", 5)
    job = scene.submit(gate, max_failures=0)
    gate.reached()
    for worker in scene.workers():
        worker.kill()
    waiting = eventually(lambda: (now := job.status()).state == "recovering" and now.waiting_for)
    assert [awaited.reason for awaited in waiting] == [
        "site 'north' has no worker online",
        "site 'south' has no worker online",
    ]
    queued = scene.submit()
    assert queued.status().state == "queued"
    scene.add_missing_workers()
    scene.assert_same_bytes(job, after="worker_lost")
    scene.assert_same_bytes(queued)


@slow
def test_a_workers_fork_server_is_killed(scene):
    gate = scene.gate(2, "step", 5)
    job = scene.submit(gate, max_failures=0)
    task = gate.reached()
    task.parent().kill()
    eventually(lambda: not is_running(task), "the task to die")
    scene.assert_same_bytes(job, after="interrupted")


@slow
@pytest.mark.parametrize(("moment", "step"), [("saving", 5), ("result", 0)])
def test_nothing_counts_from_a_worker_that_thaws_after_it_was_replaced(scene, moment, step):
    stale, fresh = scene.gate(0, moment, step), scene.gate(1, "restoring")
    job = scene.submit(stale, fresh, max_failures=0)
    task, worker = stale.reached(), scene.cluster.worker_of(job, 0)
    scene.freeze(worker)
    fresh.reached()
    before = job.status()

    # The task thaws first, so that it gets to speak before its worker can stop it.
    spoke = scene.front.strike(lambda request: f"PUT /v1/tasks/{job.id}/1/0/".encode() in request)
    stale.open()
    task.resume()
    if moment == "saving":
        assert spoke.wait(60)
    eventually(lambda: not is_running(task), "the stale task to give up")
    scene.thaw(worker)
    eventually(lambda: (worker.id, "online") in [(w.id, w.state) for w in scene.client.workers()])
    after = job.status()
    assert (after.attempt, after.checkpoint_step) == (2, before.checkpoint_step)
    fresh.open()
    scene.assert_same_bytes(job, after="worker_lost")


@pytest.mark.smoke
@slow
def test_a_worker_that_is_told_to_stop_checkpoints_and_hands_over(scene):
    gate = scene.gate(0, "step", 3)
    job = scene.submit(gate, params={"steps": 40, "pause": 0.05}, checkpoint_seconds=1e6)
    gate.reached()
    eventually(lambda: job.status().tasks[0].step == 3)
    worker = scene.cluster.worker_of(job, 0)
    worker.signal(signal.SIGTERM)
    eventually(lambda: "draining" in [w.state for w in scene.client.workers()])
    gate.open()
    assert worker.process.wait(60) == 0
    assert worker.id not in [known.id for known in scene.client.workers()]
    scene.assert_same_bytes(job, after="handed_over")
    assert job.manifest()["attempts"][1]["from_step"] > 3


@slow
def test_a_worker_that_is_told_to_stop_does_not_wait_for_a_task_in_set_up(scene):
    gate = scene.gate(0, "setup")
    job = scene.submit(gate, max_failures=0)
    gate.reached()
    worker = scene.cluster.worker_of(job, 0)
    worker.signal(signal.SIGTERM)
    assert worker.process.wait(15) == 0
    scene.assert_same_bytes(job, after="handed_over")


@pytest.mark.smoke
@slow
def test_tasks_compute_on_while_the_coordinator_is_dead_and_no_accepted_job_is_lost(scene):
    early, late = scene.gate(1, "step", 3), scene.gate(1, "step", 10)
    running = scene.submit(early, late)
    early.reached()
    accepted = [scene.submit(params={"steps": 5}) for _ in range(3)]
    scene.cluster.coordinator.kill()
    early.open()
    late.reached()
    late.open()
    scene.outlast(scene.lease)
    scene.cluster.start_coordinator()
    for job in (running, *accepted):
        scene.assert_same_bytes(job)


@slow
@pytest.mark.parametrize("route", [b"/checkpoints/6 ", b"/result "])
def test_the_coordinator_is_killed_in_the_middle_of_an_upload(scene, route):
    fired = scene.front.strike(lambda request: route in request, scene.cluster.coordinator.kill)
    job = scene.submit()
    assert fired.wait(60)
    scene.cluster.start_coordinator()
    scene.assert_same_bytes(job)


@slow
def test_a_coordinator_that_was_frozen_blames_no_worker_for_the_silence(scene):
    gate = scene.gate(1, "step", 3)
    job = scene.submit(gate)
    gate.reached()
    scene.freeze(scene.cluster.coordinator)
    scene.outlast(scene.lease)
    scene.thaw(scene.cluster.coordinator)
    gate.open()
    scene.assert_same_bytes(job)


@pytest.mark.usefixtures("two_sites")
def test_data_that_changed_between_attempts_fails_the_job_until_it_is_put_back(scene):
    gate, file = scene.gate(0, "step", 5), scene.cluster.folder / "south.csv"
    job = scene.submit(gate)
    task, original = gate.reached(), file.read_text()
    file.write_text(original.replace("1", "2"))
    task.kill()
    for failing in (lambda: job, job.resume):
        with pytest.raises(JobError, match=r"'south\.csv' at site 'south' has changed"):
            failing().result(60)
    file.write_text(original)
    scene.assert_same_bytes(job.resume())
