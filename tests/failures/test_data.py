import signal

import pytest

from plait.api.errors import JobError
from tests.support.cluster import eventually


@pytest.mark.parametrize("shares", [1, 2])
def test_a_file_replaced_after_its_fingerprint_fails_the_job(scene, shares):
    (south,) = scene.workers("south")
    file = scene.cluster.folder / "north.csv"
    parts = [
        {"site": "north", "path": "north.csv", "shares": shares},
        {"site": "south", "path": "south.csv"},
    ]
    scene.freeze(south)
    job = scene.submit(algorithm="describe", params={}, dataset={"parts": parts})
    eventually(lambda: job.manifest()["tasks"][0]["fingerprint"], "the first fingerprint")
    file.write_text("x\n7\n8\n")
    scene.thaw(south)
    with pytest.raises(JobError, match=r"north\.csv.*changed"):
        job.result(60)
    assert job.status().error.kind == "DataChanged"


def test_a_task_that_aborts_as_polars_does_without_memory_names_its_file(scene):
    gate = scene.gate(2, "step", 1)
    job = scene.submit(gate, max_failures=0)
    gate.reached().send_signal(signal.SIGABRT)
    with pytest.raises(JobError, match=r"SIGABRT.*memory for 'south\.csv'.*give the worker more"):
        job.result(60)
