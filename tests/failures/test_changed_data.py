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
