"""The rule `min_difference`, on real processes. Only the rows at the site `ash` differ."""

import pandas as pd
import pytest

from tests.strict.conftest import SITES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def used(strict_study):
    """A file of which an earlier job used every row."""
    name, tables = strict_study.new_files()
    assert strict_study.run(name).state == "succeeded"
    return name, tables["ash"]


def assert_refused(job, why="differ from those of job"):
    assert job.state == "failed"
    assert "rule `min_difference`" in job.error.message
    assert why in job.error.message


@pytest.mark.parametrize(
    "params",
    [{"where": "row != 7"}, {"where": "row >= 9"}, {"formula": "y ~ gappy"}, {"weights": "weight"}],
    ids=str,
)
def test_params_that_leave_out_a_few_rows_are_refused(study, used, params):
    assert_refused(study.run(used[0], **params))


@pytest.mark.parametrize(
    "part",
    [
        {},
        {"shares": 3},
        {"path": "FOLDER"},
        {"path": "./FOLDER/../FOLDER/rows.csv"},
        {"path": "FOLDER/r*.csv"},
        {"read": {"encoding": "latin-1", "quote": "none", "types": {"row": "text"}}},
    ],
    ids=str,
)
def test_rows_are_recognised_however_they_are_read(study, used, part):
    name, _ = used
    part = part | {"path": part.get("path", name).replace("FOLDER", name.partition("/")[0])}
    assert study.run(name, ash=[part]).state == "succeeded"
    fewer = part | {"read": part.get("read", {}) | {"skip_footer": 1}}
    assert_refused(study.run(name, ash=[fewer]))


def test_skipping_rows_and_calling_a_value_missing_are_refused(study, used):
    name, table = used
    skipping = {"skip_rows": 2, "header": False, "names": list(table)}
    assert_refused(study.run(name, ash=[{"read": skipping}]))
    hiding = [{"read": {"missing": {"x": [repr(float(table.x[5]))]}}}]
    assert_refused(study.run(name, ash=hiding))
    why = "the rows with a value of 'x' differ"
    assert_refused(study.run(name, ash=hiding, algorithm="describe", columns=["x"]), why)
    assert_refused(
        study.run(name, ash=hiding, algorithm="pca", columns=["x", "y"], missing="impute"), why
    )


@pytest.mark.parametrize(
    ("part", "dataset"),
    [
        ({}, {"cohort": [{"name": "most", "where": "row != 7"}]}),
        ({"derive": {"x": "x + 0 * gappy"}}, {}),
        ({}, {"derive": {"x": "x + 0 * gappy"}}),
    ],
    ids=str,
)
@pytest.mark.parametrize("algorithm", ["glm", "describe"])
def test_harmonising_that_leaves_out_a_few_rows_is_refused(study, used, part, dataset, algorithm):
    params = {"columns": ["x"]} if algorithm == "describe" else {}
    spec = study.spec(used[0], ash=[part], algorithm=algorithm, **params)
    spec["dataset"] |= dataset
    assert_refused(study.client.submit(spec).wait())


def test_a_cohorts_step_is_not_counted_if_its_rows_are_close_to_recorded_ones(study):
    name, _ = study.new_files()

    def kept(first, algorithm="glm"):
        spec = study.spec(name, algorithm=algorithm)
        steps = [{"name": "a", "where": first}, {"name": "b", "where": "row >= 30"}]
        spec["dataset"]["cohort"] = steps
        return [step["kept"] for step in study.client.submit(spec).result()["flow"]]

    assert kept("row >= 15", "inspect") == [None, None]
    assert kept("row >= 15") == [135, 90]
    assert kept("row >= 16") == [None, 90]


def test_rows_that_differ_enough_pass_and_are_then_protected_too(study):
    name, _ = study.new_files()
    assert study.run(name).state == study.run(name, where="row >= 10").state == "succeeded"
    assert_refused(study.run(name, where="row >= 15"))


def test_a_column_whose_gaps_hide_most_of_the_difference_is_refused(study):
    name, _ = study.new_files()
    assert study.run(name, algorithm="describe").state == "succeeded"
    assert study.run(name, algorithm="describe", columns=["x"], where="row >= 20").error is None
    job = study.run(name, algorithm="describe", columns=["sparse"], where="row >= 20")
    assert_refused(job, "with a value of 'sparse'")


@pytest.mark.parametrize(
    ("algorithm", "params"),
    [
        ("describe", {"by": "ward"}),
        ("glm", {"formula": "y ~ gappy + ward"}),
        (
            "linear",
            {"label": "y", "loss": "squared", "features": ["x", "gappy"], "missing": "drop"},
        ),
        ("kmeans", {"columns": ["x", "gappy"], "k": 2, "missing": "drop"}),
        ("pca", {"columns": ["x", "gappy"], "missing": "impute"}),
    ],
)
def test_a_job_with_a_few_gaps_does_not_stand_in_its_own_way(study, algorithm, params):
    name, _ = study.new_files()
    for _ in range(2):
        assert study.run(name, algorithm=algorithm, **params).error is None


def test_parts_that_overlap_are_refused(study):
    name, tables = study.new_files()
    assert_refused(study.run(name, ash=[{}, {"read": {"skip_footer": 1}}]), "overlap")
    study.write("ash", "near-copy.csv", tables["ash"][:-1])
    assert_refused(study.run(name, ash=[{}, {"path": "near-copy.csv"}]), "overlap")


def test_a_file_that_was_sorted_and_gained_rows_must_have_gained_enough(study):
    (name, tables), (_, more) = study.new_files(), study.new_files()
    assert study.run(name).state == "succeeded"
    study.write("ash", name, pd.concat([tables["ash"], more["ash"][:3]]).sort_values("x"))
    assert_refused(study.run(name))
    study.write("ash", name, pd.concat([tables["ash"], more["ash"][:10]]).sort_values("x"))
    assert study.run(name).state == "succeeded"


def test_two_jobs_at_the_same_time_do_not_both_pass(study):
    name, _ = study.new_files()
    jobs = [study.client.submit(study.spec(name, where=f"row != {row}")) for row in (1, 2)]
    refused = [job.wait() for job in jobs if job.wait().state != "succeeded"]
    assert refused
    for job in refused:
        assert_refused(job)


def test_a_job_that_one_site_refuses_leaves_no_trace_at_the_others(study):
    name, tables = study.new_files()
    for site in SITES:
        study.write(site, name, tables[site].assign(first=2 if site == "ash" else 20))
    assert study.run(name).state == "succeeded"
    assert_refused(study.run(name, where="row >= first"))
    assert study.run(name, where="row >= 21").state == "succeeded"


def test_the_ledger_holds_no_value_and_a_lost_one_stops_every_job(study, used):
    name, table = used
    stored = (ledger := study.state("ash") / "ash.site.db").read_bytes()
    assert not any(
        repr(float(x)).encode() in stored or x.tobytes() in stored for x in table.x.to_numpy()
    )
    assert "Süd".encode() not in stored
    moved = ledger.rename(ledger.with_suffix(".moved"))
    try:
        assert "cannot use the file of its ledger" in study.run(name).error.message
    finally:
        moved.rename(ledger)


@pytest.mark.parametrize(
    ("algorithm", "params"),
    [
        ("mixed", {"formula": "y ~ x + (1 | person)"}),
        ("mixed", {"formula": "I(y > 0) ~ x + (1 | site)", "family": "binomial"}),
        ("describe", {"columns": ["x"], "by": "ward", "compare": True, "medians": ["x"]}),
    ],
)
def test_mixed_models_and_first_tables_go_by_the_ledger(study, used, algorithm, params):
    job = study.run(used[0], algorithm=algorithm, **params)
    assert (job.error, job.sums) == (None, "secure")
    assert_refused(study.run(used[0], algorithm=algorithm, where="row != 7", **params))
