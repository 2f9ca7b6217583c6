"""Models in rounds on real workers, which are killed."""

import json
import shutil

import pytest
import safetensors.torch
import transformers
import yaml

from tests.docs.elsewhere import to_follow
from tests.docs.reader import Reader
from tests.support import tiny_models
from tests.support.cluster import Cluster, eventually
from tests.support.command import ROOT

pytestmark = [pytest.mark.torch, pytest.mark.timeout(600)]

EXAMPLE = ROOT / "examples/federated_classifier"


def kill_a_worker(cluster, job, step):
    """The worker that takes its place has the same settings."""
    eventually(lambda: (job.status().checkpoint_step or 0) >= step, "a checkpoint", timeout=180)
    (worker := cluster.worker_of(job, 1)).kill()
    cluster.add_worker(**worker.settings)


def test_the_example_is_short_and_saves_the_same_bytes_after_a_kill(redis_url, tmp_path):
    source = EXAMPLE / "plait_federated_classifier.py"
    assert len(source.read_text().splitlines()) < 25
    spec = yaml.safe_load((EXAMPLE / "job.yaml").read_text()) | {"checkpoint_seconds": 0}
    point = {"federated_classifier": "plait_federated_classifier:federated_classifier"}
    with Cluster(tmp_path, redis_url, lease=8, more_algorithms=point) as cluster:
        shutil.copy(source, tmp_path / "packages")
        for site in {part["site"] for part in spec["dataset"]["parts"]}:
            cluster.add_worker(site, EXAMPLE.parent / "penguins", state=tmp_path, wait=False)
        eventually(lambda: all(worker.id for worker in cluster.workers), "the workers", timeout=180)
        calm = cluster.client.submit(spec)
        history = calm.result()["history"]

        kill_a_worker(cluster, job := cluster.client.submit(spec), 2)

        assert (job.result_bytes(), job.artifacts()) == (calm.result_bytes(), calm.artifacts())
        assert (calm.status().attempt, job.status().attempt) == (1, 2)
        assert history[-1]["loss"] < history[0]["loss"] / 2
        hub = b"".join(path.read_bytes() for path in (cluster.state / "artifacts").glob("*.blob"))
        assert b"0.weight" in hub
        assert b"exp_avg" not in hub


def test_finetune_is_fetched_killed_and_given_more_rounds_at_guarded_sites(redis_url, tmp_path):
    (data := tmp_path / "data").mkdir()
    tiny_models.save_models(data)
    tiny_models.save_data(data)
    (policy := tmp_path / "policy.yaml").write_text("algorithms: [finetune]\nmin_difference: 10")
    parts = [{"site": f"s{site}", "path": f"images{site}"} for site in range(3)]
    params = {"model": "vit", "task": "image_classification", "lora": True, "strategy": "diloco"}
    spec = {"algorithm": "finetune", "dataset": {"parts": parts, "read": {"format": "files"}}}
    spec["checkpoint_seconds"] = 0
    with Cluster(tmp_path, redis_url, lease=8) as cluster:
        for part in parts:
            own = {"state": tmp_path / part["site"], "audit_log": tmp_path / f"{part['site']}.log"}
            cluster.add_worker(part["site"], data, policy=policy, wait=False, **own)
        cluster.wait_for_workers()

        def submit(rounds):
            given = params | {"rounds": rounds, "local_steps": 2}
            return cluster.client.submit(spec | {"params": given})

        kill_a_worker(cluster, job := submit(15), 2)
        job.checkpoint(tmp_path / "so-far")
        assert job.wait().attempt == 2
        (longer := job.resume({"rounds": 17})).wait()
        calm = submit(17)

        assert (longer.result_bytes(), longer.artifacts()) == (
            calm.result_bytes(),
            calm.artifacts(),
        )
        assert longer.status().sums == "secure"
        assert "cannot change `lora`" in job.resume({"lora": 4}).wait().error.message

    model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "so-far")
    adapter = safetensors.torch.load_file(tmp_path / "so-far/adapter_model.safetensors")
    head = adapter["base_model.model.classifier.weight"]
    assert model.classifier.modules_to_save["default"].weight.equal(head)
    entries = map(json.loads, (tmp_path / "s0.log").read_text().splitlines())
    ended = next(entry for entry in entries if entry.get("ending") == "succeeded")
    assert {"images0/blue/0.JPG", "vit/model.safetensors"} <= set(ended["files"])


def test_the_page_about_fine_tuning_works_with_a_tiny_model(tmp_path, redis_url):
    with Reader(tmp_path, redis_url) as reader:
        tiny_models.save_models(reader.clone / "examples/notes")
        reader.stand_ins["sentence-transformers/all-MiniLM-L6-v2"] = "bert"
        reader.follow(to_follow("docs/finetune.md"))


def test_the_page_about_federate_quotes_the_example():
    source = (EXAMPLE / "plait_federated_classifier.py").read_text()
    assert source in (ROOT / "docs/federate.md").read_text()
