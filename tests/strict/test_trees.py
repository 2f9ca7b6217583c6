"""`trees` and folds at strict sites, on real processes."""

import pytest

from tests.strict.test_differences import assert_refused

pytestmark = pytest.mark.slow

PARAMS = {"algorithm": "trees", "loss": "squared", "label": "y", "rounds": 3}


def test_the_ledger_judges_the_rows_of_each_feature_and_those_held_out(study):
    name, tables = study.new_files()
    params = PARAMS | {"features": ["x", "ward"]}
    job = study.run(name, **params)
    assert (job.state, job.sums) == ("succeeded", "secure")
    row = {"x": float(tables["ash"].x[5]), "ward": None}
    assert len(study.client.job(job.id).predict([row])["predictions"]) == 1

    assert study.run(name, **params, validation=0.4).state == "succeeded"
    assert_refused(study.run(name, **params, validation=0.1))
    assert_refused(study.run(name, **params, where="row != 7"))
    hiding = [{"read": {"missing": {"x": [repr(row["x"])]}}}]
    assert_refused(study.run(name, ash=hiding, **params), "the rows with a value of 'x' differ")


def test_the_ledger_judges_each_folds_training_rows(study):
    name, _ = study.new_files()
    assert study.run(name, folds=3).state == "succeeded"
    assert study.run(name, folds="site").state == "succeeded"
    assert_refused(study.run(name, folds=10), "with fold 1 held out")
