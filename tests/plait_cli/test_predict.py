import csv
import json

import pytest

from plait.algorithms.linear import linear
from plait.testing import run
from tests.support.cluster import Cluster
from tests.support.fitted import patients


def test_a_saved_folder_predicts_without_a_cluster(plait, tmp_path):
    params = {"loss": "softmax", "label": "grade", "features": ["a", "ward"], "missing": "drop"}
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.json").write_bytes(
        run(linear, params, [patients()]).artifacts["model.json"]
    )
    (tmp_path / "new.csv").write_text("ward,a\neast,9\nwest,-1\nsouth,-9\n")
    arguments = "predict", "out", "new.csv", "--read", "{missing: [-1]}"

    refused = plait(*arguments)
    assert (refused.status, refused.out) == (1, "")
    assert "'ward' has a level" in refused.err
    done = plait(*arguments, "--unknown", "ignore")
    heading, *rows = csv.reader(done.out.splitlines())
    assert heading == ["prediction", "probability_high", "probability_low", "probability_mid"]
    assert [row[0] for row in rows] == ["mid", "", "high"]
    assert "1 row(s) lack a value" in done.err
    assert plait("predict", "out", "new.csv", "--read", "{mising: x}").status == 2
    assert "model.json" in plait("predict", ".", "new.csv").err


def test_a_class_named_like_a_formula_is_printed_as_text(plait, tmp_path):
    table = {"x": [-3.0, -2.0, 1.0, -1.0, 2.0, 3.0], "y": ["=1+1"] * 3 + ["b"] * 3}
    fit = run(linear, {"loss": "softmax", "label": "y"}, [table])
    (tmp_path / "model.json").write_bytes(fit.artifacts["model.json"])
    (tmp_path / "new.csv").write_text("x\n-9\n9\n")
    rows = csv.reader(plait("predict", ".", "new.csv").out.splitlines())
    assert [row[0] for row in rows] == ["prediction", "'=1+1", "b"]


def test_a_job_predicts_files_with_its_names_and_missing_markers(plait, tmp_path, redis_url):
    (tmp_path / "old.data").write_text("1,3\n2,5\n6,13\n")
    (tmp_path / "bare.data").write_text("4,0\n999,0\n")
    (tmp_path / "named.csv").write_text("dose\n4\n999\n")
    read = {"header": False, "names": ["dose", "y"], "missing": {"dose": [999], "y": [-1]}}
    dataset = {"read": read, "parts": [{"site": "a", "path": "old.data"}]}
    params = {"loss": "squared", "label": "y"}
    with Cluster(tmp_path, redis_url, lease=20) as cluster:
        cluster.add_worker("a")
        job = cluster.client.submit({"algorithm": "linear", "dataset": dataset, "params": params})
        job.result()
        for file in ("bare.data", "named.csv"):
            done = plait(
                "predict", job.id, file, "--json", PLAIT_URL=cluster.url, PLAIT_TOKEN=cluster.token
            )
            assert json.loads(done.out or done.err) == {"predictions": pytest.approx([9, 7])}
