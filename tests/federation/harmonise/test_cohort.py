from itertools import product

import numpy as np
import pandas as pd
import pytest

from plait.algorithms.describe import describe
from plait.algorithms.glm import glm
from plait.algorithms.inspect import inspect
from plait.algorithms.kmeans import kmeans
from plait.errors import InputError
from plait.federation.harmonise.cohort import withhold
from plait.policy import GUARDED, Policy
from plait.testing import run
from tests.support.admissions import DERIVE, patients, with_derived

TABLES = [patients(100, seed).assign(id=lambda t, s=seed: t.id + 100 * s) for seed in range(3)]
for table in TABLES:
    table.loc[table.id % 10 == 0, "born"] = pd.NaT
    table.loc[table.id % 7 == 0, "smoker"] = None
COHORT = [{"name": "adults", "where": "age >= 25"}, {"name": "smokers", "where": "smoker == 'yes'"}]
FIT = {"formula": "weight ~ height"}


def counts(result):
    return [[step[count] for count in ("kept", "excluded", "unknown")] for step in result["flow"]]


def flow(*conditions, params=FIT, policy=GUARDED):
    cohort = [{"name": where, "where": where} for where in conditions]
    return counts(run(glm, params, TABLES, cohort=cohort, policy=policy))


@pytest.mark.parametrize(
    ("job", "params"),
    [(glm, FIT), (describe, {}), (inspect, {}), (kmeans, {"columns": ["weight"], "k": 2})],
)
def test_a_result_tells_the_excluded_from_the_unknown(job, params):
    result = run(job, params, TABLES, derive=DERIVE, cohort=COHORT, policy=GUARDED)
    pooled = with_derived(pd.concat(TABLES))
    adults = pooled[pooled.age >= 25]
    assert [step["name"] for step in result["flow"]] == ["adults", "smokers"]
    assert counts(result) == [
        [len(adults), sum(pooled.age < 25), 30],
        [sum(adults.smoker == "yes"), sum(adults.smoker == "no"), sum(adults.smoker.isna())],
    ]


def test_the_cohort_comes_before_where_and_no_cohort_gives_no_flow():
    result = run(
        glm, FIT | {"where": "id < 150"}, TABLES, cohort=[{"name": "a", "where": "id >= 50"}]
    )
    assert (result["n"], counts(result)) == (100, [[250, 50, 0]])
    assert "flow" not in run(glm, FIT, TABLES)


def test_a_small_count_is_withheld_with_those_that_would_give_it_back():
    assert flow("id >= 20", "id != 50", "id < 280", "id < 260") == [
        [280, 20, 0],
        [None, None, None],
        [259, None, None],
        [239, 20, 0],
    ]
    assert flow("id != 50") == [[None, None, None]]


def test_the_flow_does_not_tell_how_few_rows_the_job_itself_leaves_out():
    assert flow("id >= 20", "id < 280", params=FIT | {"where": "id != 50"}) == [
        [280, 20, 0],
        [None, None, None],
    ]


def test_a_count_is_judged_at_each_site_unless_counts_are_pooled():
    assert flow("id % 100 != 0") == [[297, 3, 0]]
    assert flow("id % 100 != 0", policy=Policy()) == [[None, None, None]]


def test_a_sites_withheld_count_does_not_follow_from_the_flow_and_the_other_sites():
    cohort = [{"name": "a", "where": "id > 20 and id != 150"}]
    result = run(glm, FIT, TABLES, cohort=cohort, policy=GUARDED)
    assert counts(result) == [[278, 22, 0]]
    assert set(result["filtered_by_site"].values()) == {None}


def test_no_small_count_follows_from_the_published_ones():
    """Anyone may know the first and the last number of rows, unless little else is removed."""
    for removed in product([0, 1, 3, 8], repeat=4):
        cells = np.reshape(removed, (2, 2))
        kept = 50 - cells.sum(axis=1).cumsum()
        table = np.column_stack([kept, cells])
        is_withheld = withhold(np.vstack([table, [kept[-1], 0, 0]]), GUARDED)
        assert is_withheld.any() == (1 in removed)
        if 1 not in removed:
            continue
        assert is_withheld[table == 1].all()
        steps = [[0], [1]] if not is_withheld[0, 0] else [[0, 1]]
        for run_of_steps in steps:  # Subtraction gives the sum of a run's withheld counts.
            total = cells[run_of_steps][is_withheld[run_of_steps, 1:]].sum()
            assert total == 0 or total >= 6 or is_withheld.all()


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (
            "wieght > 1",
            "cohort step 'a': the dataset has no column 'wieght'; did you mean 'weight'",
        ),
        ("weight", "cohort step 'a' needs a condition"),
        ("weight >", "bad cohort step 'a' at character 9"),
        ("smoker > 1", "cohort step 'a': `>` cannot mix"),
    ],
)
def test_a_bad_step_is_refused_by_name(where, message):
    with pytest.raises(InputError, match=message):
        run(glm, FIT, TABLES[:1], cohort=[{"name": "a", "where": where}])
