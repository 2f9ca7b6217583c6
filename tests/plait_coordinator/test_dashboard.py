"""The dashboard in headless Chromium. With PLAIT_SCREENSHOTS=DIR its pages are saved there."""

import os
import shutil
import signal
from base64 import b64decode
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.admissions import DERIVE, patients
from tests.support.bodies import registration
from tests.support.boosting import simulated
from tests.support.cluster import eventually

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)

MARKUP = '<img src=x onerror="alert(1)"><b>bold</b>'


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium) as browser,
    ):
        yield browser


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


@pytest.fixture
def page(browser, cluster):
    """Signed in. It must raise no error and ask nothing of any other server."""
    faults, requests = [], []
    with browser.new_page(viewport={"width": 1140, "height": 760}) as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(cluster.url)
        sign_in(page, cluster.token)
        expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
        yield page
    assert faults == []
    assert all(url.removeprefix("blob:").startswith(cluster.url) for url in requests)


def keep(page, name):
    if folder := os.environ.get("PLAIT_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def test_a_regression_shows_its_forest_plot_and_gives_its_files(page, cluster, study):
    job = cluster.client.submit(study | {"name": "two sites"})
    slope = job.result()["terms"][1]
    page.get_by_role("link", name="two sites").click()
    row = page.get_by_role("row").filter(has=page.get_by_role("img", name="x", exact=True))
    expect(row).to_contain_text(f"{slope['ratio']:.4g}")
    expect(row.locator("rect.point")).to_have_count(1)
    expect(page.get_by_text("y = 1", exact=True)).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("button", name="result.json").click()
    assert download.value.path().read_bytes() == job.result_bytes()
    expect(page.get_by_text("plain", exact=True)).to_be_visible()
    keep(page, "regression")


def test_survival_shows_its_hazard_ratios_medians_and_curves(page, cluster, study):
    model = {"algorithm": "cox", "params": {"formula": "Surv(exp(x), y) ~ sin(x) + strata(site)"}}
    job = cluster.client.submit(study | model)
    test = job.result()["proportional_hazards"][-1]
    page.goto(f"{cluster.url}/#/jobs/{job.id}")
    expect(page.get_by_role("columnheader", name="Hazard ratio")).to_be_visible()
    expect(page.locator("h3:has-text('Proportional') + table")).to_contain_text(
        f"{test['statistic']:.4g}"
    )
    keep(page, "cox")

    params = {"time": "exp(x)", "event": "y", "by": "x > 0", "where": "site == 'north'"}
    job = cluster.client.submit(study | {"algorithm": "kaplan_meier", "params": params})
    median = job.result()["medians"]["true"]
    page.goto(f"{cluster.url}/#/jobs/{job.id}")
    expect(page.get_by_role("row").filter(has_text="true").first).to_contain_text(f"{median:.4g}")
    expect(page.get_by_role("heading", name="Log-rank test")).to_be_visible()
    expect(page.get_by_role("img", name="curves.svg")).to_be_visible()
    keep(page, "curves")


def test_a_regression_by_site_shows_its_tests_and_its_figure(page, cluster, study):
    params = study["params"] | {"by": "site", "tests": "lr", "se": "HC1"}
    job = cluster.client.submit(study | {"params": params})
    result = job.result()
    page.goto(f"{cluster.url}/#/jobs/{job.id}")
    for title, field in [("Likelihood-ratio", "term_tests"), ("Heterogeneity", "heterogeneity")]:
        table = page.locator(f"h3:has-text('{title}') + table")
        expect(table).to_contain_text(f"{result[field][-1]['statistic']:.4g}")
    expect(page.get_by_text("HC1", exact=True)).to_be_visible()
    expect(page.locator("main img")).to_have_count(1)
    keep(page, "subgroups")


def test_a_job_that_waits_for_approval_says_so(page, cluster, study, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("approval: true")
    worker = cluster.add_worker("wary", policy=policy, state=tmp_path)
    dataset = {"parts": [{"site": "wary", "path": "study.csv"}]}
    job = cluster.client.submit(study | {"name": "unapproved", "dataset": dataset})
    try:
        expect(page.get_by_role("row").filter(has_text="unapproved")).to_contain_text(
            "for approval"
        )
        page.get_by_role("link", name="unapproved").click()
        expect(page.get_by_text("site 'wary' has yet to give its approval")).to_be_visible()
    finally:
        job.cancel()
        worker.process.terminate()
        worker.process.wait()
        cluster.workers.remove(worker)
        cluster.client.remove_site("wary")


def test_a_running_job_shows_who_is_awaited_its_failure_and_its_curve(page, cluster, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    gates = [{"file": str(gate), "rank": 1, "moment": "step", "step": 40}]
    params = {"steps": 10**6, "pause": 0.03, "gates": gates}
    spec = {"algorithm": "descent", "tasks": 2, "params": params, "checkpoint_seconds": 0.2}
    job = cluster.client.submit(spec)
    page.goto(f"{cluster.url}/#/jobs/{job.id}")
    expect(page.get_by_text("Waiting:")).to_contain_text("rank 1")
    eventually(gate.with_suffix(".pid").exists)
    os.kill(int(gate.with_suffix(".pid").read_text()), signal.SIGKILL)

    timeline = page.get_by_role("img", name="Attempts by rank")
    expect(timeline.locator(".bar")).to_have_count(4)
    expect(timeline.locator(".fault")).to_contain_text("rank 1")
    eventually(lambda: job.status().step > 100)
    points = page.get_by_role("img", name="norm by step").locator("polyline")
    eventually(lambda: len(points.get_attribute("points").split()) >= 3)
    keep(page, "running")

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("h1 .badge")).to_have_text("cancelled")
    assert job.status().state == "cancelled"


def test_names_and_logs_stay_text(page, cluster):
    params = {"how": "raise", "rank": 0, "text": MARKUP}
    dataset = {"parts": [{"site": "north", "path": "study.csv"}]}
    spec = {"algorithm": "misbehave", "name": MARKUP, "dataset": dataset, "params": params}
    cluster.client.submit(spec).wait()
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("h1")).to_contain_text(MARKUP)
    expect(page.locator("section", has_text="INFO").locator("pre")).to_contain_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(0)


def test_workers_maps_and_partitions_are_drawn(page, cluster, study):
    page.get_by_role("link", name="Workers").click()
    expect(page.get_by_role("heading", level=2)).to_have_text(["north", "south"])
    keep(page, "workers")

    cluster.client.put_dataset("drawn", study["dataset"])
    page.get_by_role("link", name="Datasets").click()
    page.get_by_role("link", name="drawn").click()
    pieces = page.locator("rect.piece")
    expect(pieces).to_have_count(2)
    north, south = (float(piece.get_attribute("height")) for piece in pieces.all())
    assert north / south == pytest.approx(150 / 90)
    keep(page, "dataset")
    cluster.client.delete_dataset("drawn")

    job = cluster.client.submit({"algorithm": "files", "tasks": 3})
    job.result()
    page.goto(f"{cluster.url}/#/jobs/{job.id}")
    expect(page.locator("section", has_text="Matrix weights").locator(".piece")).to_have_count(3)


def test_a_wrong_token_is_turned_away(page):
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, "plait_guess")
    expect(page.get_by_role("alert")).to_contain_text("token")
    expect(page.get_by_label("Token")).to_be_visible()


@pytest.mark.parametrize(("size", "shown"), [(1 << 20, "in full"), (20 << 20, "too large to show")])
def test_a_finished_jobs_page_rests_even_with_a_large_result(page, cluster, size, shown):
    cluster.http.put("/v1/workers/made-up", json=registration("made-up", name="large"))
    job = cluster.client.submit({"algorithm": "large", "tasks": 1})
    cluster.http.put(f"/v1/tasks/{job.id}/1/0/result", json={"text": "x" * size})
    report = {"task": [job.id, 1, 0], "outcome": {"ending": "succeeded"}}
    cluster.http.post("/v1/workers/made-up/heartbeat", json={"tasks": [report]})
    cluster.client.remove_site("made-up")

    page.goto(f"{cluster.url}/#/jobs/{job.id}")
    expect(page.locator("main")).to_contain_text(shown)
    assert len(page.content()) < 200_000
    page.evaluate("window.made = 0; document.createElement = () => window.made++; null")
    page.wait_for_timeout(1500)  # Longer than a live page waits before it draws again.
    assert page.evaluate("window.made") == 0


def test_a_datasets_page_sets_the_sites_side_by_side_and_shows_its_cohort(page, cluster):
    north, south = patients(120, 0), patients(90, 1).rename(columns={"height": "Height_cm"})
    south = south.assign(weight=south.weight * 2.2).replace({"yes": MARKUP})
    for site, table in (("north", north), ("south", south)):
        table.to_csv(cluster.folder / site / "unlike.csv", index=False)
    parts = [{"site": "north", "path": "unlike.csv"}]
    # South's policy would show no levels, so north holds both files.
    south.to_csv(cluster.folder / "north" / "other.csv", index=False)
    parts += [{"site": "north", "path": "other.csv"}, {"site": "south", "path": "unlike.csv"}]
    steps = {"derive": {"age": DERIVE["age"]}, "cohort": [{"name": "adults", "where": "age >= 18"}]}
    cluster.client.put_dataset("unlike", {"parts": parts, **steps})
    [flow] = cluster.client.dataset("unlike", wait=60).flow
    page.goto(f"{cluster.url}/#/datasets/unlike")
    expect(page.get_by_text("unlike.csv lacks 'Height_cm', but has 'height'")).to_be_visible()
    expect(page.get_by_text("'weight' may have another unit")).to_be_visible()
    smoker = page.get_by_role("row").filter(has_text="no, yes")
    expect(smoker).to_contain_text(MARKUP)
    expect(smoker).to_contain_text("text, withheld")
    expect(page.get_by_role("row").filter(has_text="adults")).to_contain_text(str(flow["kept"]))
    keep(page, "side-by-side")
    cluster.client.delete_dataset("unlike")


def test_trees_show_their_candidates_learning_curve_and_importances(page, cluster):
    table = simulated(300).rename(columns={"gappy": MARKUP})
    table.to_csv(cluster.folder / "north" / "trees.csv", index=False)
    params = {"label": "logistic", "features": ["a", "b", MARKUP], "rounds": 20, "validation": 0.2}
    dataset = {"parts": [{"site": "north", "path": "trees.csv"}]}
    params |= {"folds": 2, "search": {"depth": [1, 3]}}
    job = cluster.client.submit({"algorithm": "trees", "dataset": dataset, "params": params})
    best = job.result()["best"]
    page.goto(f"{cluster.url}/#/jobs/{job.id}")
    for name in ("learning_curve.svg", "importance.svg"):
        image = page.get_by_role("img", name=name)
        assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") > 300
    row = page.get_by_role("row").filter(has_text="best")
    expect(row.get_by_role("cell").first).to_have_text(str(best["depth"]))
    keep(page, "trees")


def test_a_jobs_figure_is_shown_as_an_image_of_its_artifact(page, cluster, study, tmp_path):
    dataset = study["dataset"] | {"cohort": [{"name": MARKUP, "where": "x > -1"}]}
    job = cluster.client.submit(study | {"dataset": dataset})
    job.result()
    page.goto(f"{cluster.url}/#/jobs/{job.id}")
    image = page.get_by_role("img", name="flow.svg")
    expect(image).to_be_visible()
    assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") > 300
    shown = b64decode(image.get_attribute("src").removeprefix("data:image/svg+xml;base64,"))
    assert shown == job.download("flow.svg", tmp_path).read_bytes()
    expect(page.locator("main img")).to_have_count(1)
    keep(page, "figure")


def test_a_mixed_model_shows_its_variances_and_a_description_its_first_table(page, cluster):
    patients(120, 0).replace({"yes": MARKUP}).to_csv(cluster.folder / "north/all.csv", index=False)
    on = {"dataset": {"parts": [{"site": "north", "path": "all.csv"}]}}
    params = {"formula": "weight ~ height + (1 | smoker)"}
    job = cluster.client.submit(on | {"algorithm": "mixed", "params": params})
    residual = job.result()["variances"]["residual"]
    page.goto(f"{cluster.url}/#/jobs/{job.id}")
    expect(page.locator("dl div", has_text="Variance, residual")).to_contain_text(f"{residual:.4g}")

    params = {"columns": ["weight"], "by": "smoker", "compare": True}
    job = cluster.client.submit(on | {"algorithm": "describe", "params": params})
    cells = job.result()["table1"]["rows"][1]
    page.goto(f"{cluster.url}/#/jobs/{job.id}")
    expect(page.get_by_role("row").filter(has_text=cells[0]).locator("td")).to_have_text(cells)
    expect(page.get_by_text(f"smoker = {MARKUP}", exact=True)).to_be_visible()
    assert job.table("table1").row(1) == tuple(cells)
