"""A job's result as a data frame, in a notebook and in R."""

import io
import os
import subprocess
from base64 import b64encode

import pandas as pd
import pytest

from tests.docs.pages import blocks_of


def test_a_job_gives_its_tables_and_draws_itself(cluster, study, tmp_path):
    dataset = study["dataset"] | {"cohort": [{"name": "most", "where": "x > -1"}]}
    job = cluster.client.submit(study | {"dataset": dataset, "name": "<b>mine</b>"})
    assert job.table().to_dicts() == job.result()["terms"]
    assert job.table("flow").to_dicts() == job.result()["flow"]

    figure, page = job.download("flow.svg", tmp_path).read_bytes(), job._repr_html_()
    assert job._repr_svg_() == figure.decode()
    assert f'src="data:image/svg+xml;base64,{b64encode(figure).decode()}"' in page
    assert "&lt;b&gt;mine" in page
    assert f"<td>x</td><td>{job.result()['terms'][1]['estimate']:.6g}</td>" in page


def test_a_job_without_a_result_shows_why(cluster, study):
    job = cluster.client.submit(study | {"params": {"formula": "y ~ absent"}})
    job.wait()
    assert "absent" in job._repr_html_()
    assert job._repr_svg_() is None


@pytest.mark.slow
def test_the_manuals_r_function_returns_a_data_frame(cluster, study, tables):
    [example] = [b.text for b in blocks_of("docs/results.md") if b.text.startswith("plait <- ")]
    cluster.client.put_dataset("for-r", study["dataset"])
    script = example.replace("penguins", "for-r").replace("body_mass_g ~ sex", "y ~ x")
    script = script.replace("\nfit$terms", "\nwrite.csv(fit$terms)")
    failing = 'plait(list(algorithm = "glm", dataset = "for-r", params = list(formula = "y ~ z")))'
    ended = subprocess.run(
        ["Rscript", "-"],
        input=f"{script}\nstopifnot(is.data.frame(fit$terms))\n{failing}\n",
        env=os.environ | {"PLAIT_URL": cluster.url, "PLAIT_TOKEN": cluster.token},
        capture_output=True,
        text=True,
    )
    cluster.client.delete_dataset("for-r")

    assert "column 'z'" in ended.stderr
    terms, pooled = pd.read_csv(io.StringIO(ended.stdout)), pd.concat(tables.values())
    assert list(terms.term) == ["intercept", "x"]
    assert terms.estimate[1] == pytest.approx(pooled.x.cov(pooled.y) / pooled.x.var())
