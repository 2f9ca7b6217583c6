import shutil

import pytest
import yaml

from tests.docs.pages import blocks_of
from tests.support.command import ROOT
from tests.support.compose import output_of
from tests.support.kubernetes import of_kind, program, workloads


@pytest.mark.smoke
@pytest.mark.slow
def test_the_pages_kustomization_names_the_image_and_sets_the_workers_variables(tmp_path):
    blocks = [block.text for block in blocks_of("docs/kubernetes.md") if block.language == "yaml"]
    (tmp_path / "kustomization.yaml").write_text("".join(blocks))
    shutil.copytree(ROOT / "deploy", tmp_path / "plait/deploy")

    objects = list(yaml.safe_load_all(output_of([program("kubectl"), "kustomize", tmp_path])))

    for name in ("coordinator", "worker"):
        [container] = workloads(objects)[name]["spec"]["template"]["spec"]["containers"]
        assert container["image"] == "registry.example.org/plait:0.1.0"
    maps = {each["metadata"]["name"]: each["data"] for each in of_kind(objects, "ConfigMap")}
    settings = maps[container["envFrom"][0]["configMapRef"]["name"]]
    assert (settings["PLAIT_SITE"], settings["PLAIT_POLICY"]) == ("zurich", "open")
