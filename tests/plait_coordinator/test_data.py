import hashlib

import psutil
import pytest

from plait.api.errors import ApiError, JobError
from tests.support.gates import Gate


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def peak_megabytes(pid):
    with open(f"/proc/{pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def test_a_registered_dataset_shows_its_schema_and_map_and_serves_jobs(cluster, study):
    client = cluster.client
    assert client.put_dataset("study", study["dataset"]).state == "inspecting"
    dataset = client.dataset("study", wait=60)
    assert [column["name"] for column in dataset.schema_] == ["x", "y"]
    assert [piece["rows"] for piece in dataset.map["pieces"]] == [[0, 150], [150, 240]]
    assert cluster.http.get("/v1/datasets/study").json()["schema"] == dataset.schema_
    assert cluster.http.get("/v1/datasets/study/alignment/study").json()["ROW"] is True

    client.job(dataset.job).delete()
    assert dataset in client.datasets()
    by_name = client.submit(study | {"dataset": "study"})
    client.delete_dataset("study")
    assert by_name.result_bytes() == client.submit(study).result_bytes()
    with pytest.raises(ApiError, match="there is no dataset 'study'"):
        client.dataset("study")


def test_an_edge_list_is_registered_and_serves_an_embedding(cluster):
    client, folder = cluster.client, cluster.folder / "north"
    (folder / "plain.edges").write_text("# a triangle\na b\nb c\nc a\n")
    (folder / "heavy.edges").write_text("c d 2.5\n")
    parts = [{"site": "north", "path": f"{name}.edges"} for name in ("plain", "heavy")]
    client.put_dataset("graph", {"read": {"format": "edges"}, "parts": parts})
    dataset = client.dataset("graph", wait=60)
    assert (dataset.state, dataset.error) == ("ready", None)
    assert [column["name"] for column in dataset.schema_] == ["source", "target", "weight"]
    assert [piece["rows"] for piece in dataset.map["pieces"]] == [[0, 3], [3, 4]]
    assert [part["nodes"] for part in dataset.parts] == [3, 2]

    job = {"algorithm": "graph_embedding", "dataset": "graph", "params": {"dim": 2, "samples": 100}}
    result = client.submit(job).result(100)
    assert (result["nodes"], result["edges"]) == (4, 4)
    client.delete_dataset("graph")


def test_a_dataset_that_cannot_be_read_says_why_and_can_be_put_right(cluster, study):
    cluster.client.put_dataset("typo", {"parts": [{"site": "south", "path": "stduy.csv"}]})
    failed = cluster.client.dataset("typo", wait=60)
    assert (failed.state, failed.error.site) == ("failed", "south")
    assert cluster.http.get("/v1/datasets/typo/alignment/typo").status_code == 409
    cluster.client.put_dataset("typo", study["dataset"])
    assert cluster.client.dataset("typo", wait=60).state == "ready"


def test_a_job_reads_an_upload_as_it_was_when_the_job_was_accepted(cluster, tmp_path):
    path, gate = tmp_path / "operand", Gate(tmp_path, rank=0, moment="setup")
    path.write_bytes(b"first")
    assert cluster.client.put_file("v.npy", path).sha256 == sha256(b"first")
    params = {"operand": {"file": "v.npy"}, "gates": [gate.spec]}
    job = cluster.client.submit({"algorithm": "files", "tasks": 1, "params": params})
    path.write_bytes(b"second")
    cluster.client.put_file("v.npy", path)
    cluster.client.delete_file("v.npy")
    gate.open()
    assert job.result() == {"digest": sha256(b"first")}


def test_artifacts_are_whole_or_absent_and_other_jobs_can_read_them(cluster, tmp_path):
    job = cluster.client.submit({"algorithm": "files", "tasks": 2})
    job.result()
    assert [artifact.name for artifact in job.artifacts()] == ["big.bin", "note.txt"]
    assert job.download("note.txt", tmp_path).read_text() == "a note"
    with pytest.raises(ApiError, match=r"did you mean 'note\.txt'"):
        job.download("notes.txt", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["note.txt"]

    reader = {"algorithm": "files", "tasks": 1, "params": {"job": job.id, "artifact": "note.txt"}}
    assert cluster.client.submit(reader).result() == {"digest": sha256(b"a note")}
    job.delete()
    with pytest.raises(JobError, match=f"there is no job '{job.id}'"):
        cluster.client.submit(reader).result()


def test_a_matrix_is_served_with_the_site_of_each_partition(cluster, study):
    job = cluster.client.submit(study | {"algorithm": "files", "params": {}})
    job.result()
    (matrix,) = job.matrices()
    assert [partition["site"] for partition in matrix["partitions"]] == ["north", "south"]
    assert cluster.http.get(f"/v1/jobs/{job.id}/matrices/weights").json() == matrix


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="reads a process's peak memory from /proc")
def test_a_large_artifact_is_never_whole_in_any_process(cluster, tmp_path):
    gate = Gate(tmp_path, rank=0, moment="result")
    before = peak_megabytes(cluster.coordinator.pid)
    params = {"megabytes": 400, "gates": [gate.spec]}
    job = cluster.client.submit({"algorithm": "files", "tasks": 1, "params": params})
    assert peak_megabytes(gate.reached().pid) < 250
    gate.open()
    job.result()
    assert job.download("big.bin", tmp_path).stat().st_size == 400 << 20
    assert peak_megabytes(cluster.coordinator.pid) - before < 50
    (tmp_path / "big.bin").unlink()
    job.delete()


@pytest.mark.parametrize(
    "again", ["twice/a.csv", "./twice/../twice/a.csv", "twice", "tw*/a.*", "link"]
)
def test_a_part_that_is_listed_twice_is_warned_of_in_any_spelling(cluster, study, again):
    folder = cluster.folder / "north"
    if not (folder / "twice").exists():
        (folder / "twice").mkdir()
        (folder / "twice/a.csv").write_bytes((folder / "study.csv").read_bytes())
        (folder / "link").symlink_to("twice/a.csv")
    parts = [{"site": "north", "path": path} for path in ("twice/a.csv", again)]
    job = cluster.client.submit({"algorithm": "inspect", "dataset": {"parts": parts}}).wait()
    [warning] = job.warnings
    assert job.state == "succeeded"
    assert "listed twice at site 'north'" in warning
    assert repr(again) in warning


def test_a_registered_dataset_whose_rows_have_changed_is_warned_of(cluster, study, tables):
    def warnings():
        return cluster.client.submit(study | {"dataset": "growing"}).wait().warnings

    parts = [{"site": site, "path": "growing.csv", "shares": 2} for site in tables]
    for site, table in tables.items():
        table.to_csv(cluster.folder / site / "growing.csv", index=False)
    cluster.client.put_dataset("growing", {"parts": parts})
    assert cluster.client.dataset("growing", wait=60).state == "ready"
    assert warnings() == []
    tables["south"][:-7].to_csv(cluster.folder / "south/growing.csv", index=False)
    [warning] = warnings()
    assert "'growing.csv' at site 'south' has 83 rows, and had 90 when the dataset" in warning
    cluster.client.delete_dataset("growing")
