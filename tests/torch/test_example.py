"""The example algorithm, on workers that find it as they would once it is installed."""

import json
import shutil
import tomllib

import polars as pl
import pytest
import safetensors.torch
import torch
import yaml

import plait.testing
from examples.torch_classifier import plait_torch_classifier as example
from plait.errors import InputError
from plait.federation.design.encoding import Encoding
from tests.support.cluster import ROOT, Cluster, eventually

pytestmark = pytest.mark.torch

FOLDER = ROOT / "examples/torch_classifier"
JOB = yaml.safe_load((FOLDER / "job.yaml").read_text())
SPIRALS = pl.read_csv(FOLDER / "spirals.csv")


def install(folder):
    points = tomllib.loads((FOLDER / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [f"{name} = {target}" for name, target in points["plait.algorithms"].items()]
    (info := folder / "example-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1\n")
    (info / "entry_points.txt").write_text("\n".join(["[plait.algorithms]", *lines]))
    shutil.copy(example.__file__, folder)


@pytest.mark.timeout(360)
def test_a_job_that_loses_a_worker_saves_the_same_bytes(redis_url, tmp_path):
    spec = JOB | {"checkpoint_seconds": 0.05}
    with Cluster(tmp_path, redis_url) as cluster:
        install(tmp_path / "packages")
        for _ in range(2):
            cluster.add_worker("local", FOLDER, slots=2, wait=False)
        # Each imports torch before it registers, which takes long on a busy machine.
        eventually(lambda: all(worker.id for worker in cluster.workers), "the workers", timeout=180)
        calm = cluster.client.submit(spec)
        result = calm.result()

        job = cluster.client.submit(spec)
        eventually(lambda: (job.status().checkpoint_step or 0) >= 10, "a checkpoint")
        cluster.worker_of(job, 1).kill()

        assert job.result_bytes() == calm.result_bytes()
        assert (calm.status().attempt, job.status().attempt) == (1, 2)
        assert job.artifacts() == calm.artifacts()
        path = job.download("model.safetensors", tmp_path / "model.safetensors")

    # The file alone is enough to apply the model.
    with safetensors.safe_open(path, "pt") as file:
        encoding = Encoding.model_validate(json.loads(file.metadata()["encoding"]))
    network = example.build_network(2, 3, example.ClassifierParams(**JOB["params"])).eval()
    network.load_state_dict(safetensors.torch.load_file(path))
    chosen = network(torch.tensor(encoding.apply(SPIRALS)).float()).argmax(1)
    is_right = pl.Series([result["classes"][index] for index in chosen]) == SPIRALS["arm"]
    assert is_right.mean() == pytest.approx(result["accuracy"])
    assert result["accuracy"] > 0.95


def run(parts, fail_at=None, **params):
    """The ranks are threads that share torch's generator, so only one may draw from it."""
    params = {"label": "arm", "epochs": 3} | params
    return plait.testing.run(example.torch_classifier, params, parts=parts, fail_at=fail_at)


@pytest.mark.smoke
def test_a_run_resumed_in_the_middle_of_an_epoch_saves_the_same_bytes():
    assert run([SPIRALS], fail_at=4).artifacts == run([SPIRALS]).artifacts


@pytest.mark.smoke
def test_parts_of_any_sizes_give_the_pooled_model(monkeypatch):
    def build_network(*arguments):
        network = original(*arguments)
        for seed, weights in enumerate(network.parameters()):
            torch.nn.init.normal_(weights, std=0.3, generator=torch.Generator().manual_seed(seed))
        return network

    original = example.build_network
    monkeypatch.setattr(example, "build_network", build_network)
    exact = {"hidden": [8], "dropout": 0, "batch_size": 300, "compress": False, "epochs": 10}
    pooled, split = (
        safetensors.torch.load(
            run(parts, learning_rate=0.05, **exact).artifacts["model.safetensors"]
        )
        for parts in ([SPIRALS], [SPIRALS[:7], SPIRALS[:0], SPIRALS[7:]])
    )
    torch.testing.assert_close(split, pooled, rtol=0, atol=1e-5)


def test_a_run_that_diverges_fails():
    with pytest.raises(InputError, match="not finite at step 1; lower learning_rate"):
        run([SPIRALS], learning_rate=1e30)


def test_a_list_of_a_models_parameters_in_the_state_resumes_that_model():
    @plait.algorithm("count")
    def count(task, params):
        layer = torch.nn.Linear(1, 1).requires_grad_(False)
        layer.bias.zero_()
        task.state(parameters=list(layer.parameters()))
        for _ in task.steps(6):
            layer.bias += 1
        return {"bias": layer.bias.item()}

    assert plait.testing.run(count, tasks=1, fail_at=4) == {"bias": 6}
