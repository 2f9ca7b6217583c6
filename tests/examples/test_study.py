"""The study on simulated patients, run with its one command."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree.ElementTree import parse

import pandas as pd
import pytest

from tests.support.command import ROOT, environment
from tests.support.survival import STUDY, assert_is_the_studys_fit, pooled_study

pytestmark = pytest.mark.slow


def labels(figure):
    return list(parse(figure).getroot().itertext())


def test_one_command_gives_the_flow_the_table_the_curves_and_the_model(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # The pipes close only once the script's cluster has gone too.
    done = subprocess.run(
        [STUDY / "run.sh", tmp_path], env=environment(PATH=path), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("sums: secure") == 3

    cohort = pooled_study()
    assert str(len(cohort)) in " ".join(labels(tmp_path / "table1/flow.svg"))
    assert f"{cohort.age.mean():.1f}" in (tmp_path / "table1/table1.html").read_text()
    curves = pd.read_csv(tmp_path / "curves/curves.csv").query("time == 5")
    followed = cohort[cohort.years >= 5].treatment.value_counts().to_dict()
    assert dict(zip(curves.group, curves.at_risk, strict=True)) == followed
    assert labels(tmp_path / "curves/curves.svg") == labels(ROOT / "docs/curves.svg")
    assert_is_the_studys_fit(json.loads((tmp_path / "cox/model.json").read_text())["result"])
