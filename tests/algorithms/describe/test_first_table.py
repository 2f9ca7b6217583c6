"""The first table, against SciPy on the pooled rows of a simulated trial."""

import csv
import io
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.oneway import anova_oneway

from plait.errors import InputError
from plait.policy import GUARDED, OPEN, Policy
from tests.support.patients import dealt, runner, trial

TABLE = trial(240).assign(score=lambda t: (t.dose * 2).round())
TABLE.loc[20:29, "age"] = np.nan


@pytest.fixture(scope="module")
def describe(redis_url):
    def describe(table=TABLE, policy=GUARDED, **params):
        return runner(redis_url)("describe", {"compare": True} | params, dealt(table, 3), policy)

    return describe


def rows_of(result):
    return list(csv.reader(io.StringIO(result.artifacts["table1.csv"].decode())))


def values_by(column, by, table=TABLE):
    return [group[column].dropna() for _, group in table.groupby(by)]


def test_two_groups_are_compared_as_the_pooled_rows_are(describe):
    result = describe(by="arm", columns=["age", "died"], categorical=["died"])
    a, b = values_by("age", "arm")
    age, died = result["comparisons"].values()
    assert result.sums == "secure"
    assert age["p_value"] == pytest.approx(stats.ttest_ind(a, b, equal_var=False).pvalue)
    assert age["smd"] == pytest.approx(abs(a.mean() - b.mean()) / ((a.var() + b.var()) / 2) ** 0.5)
    counts = pd.crosstab(TABLE.arm, TABLE.died)
    p, q = counts[1] / counts.sum(axis=1)
    assert died["p_value"] == pytest.approx(stats.chi2_contingency(counts).pvalue)
    assert died["smd"] == pytest.approx(abs(p - q) / ((p * (1 - p) + q * (1 - q)) / 2) ** 0.5)

    header, sizes, means, missing, _, deaths = rows_of(result)
    assert header[2:] == ["All", "arm = control", "arm = drug", "SMD", "p"]
    assert sizes[2:5] == ["240", *map(str, counts.sum(axis=1))]
    assert means[3::3] == [f"{a.mean():.1f} ({a.std():.1f})", f"{age['p_value']:.3f}"]
    assert missing[1:3] == ["(missing)", "10"]
    assert deaths[1::3][:2] == ["1", f"{counts[1]['drug']} ({100 * q:.1f})"]


def test_more_groups_and_levels_are_compared_too(describe):
    table = TABLE[8:].assign(size=lambda t: np.digitize(t.dose, [0.5, 2]).astype(str))
    found = describe(table, by="stage", columns=["age", "size"], categorical=["size"])
    age, size = found["comparisons"].values()
    assert age["p_value"] == pytest.approx(anova_oneway(values_by("age", "stage", table)).pvalue)
    counts = pd.crosstab(table.stage, table["size"])
    assert size["p_value"] == pytest.approx(stats.chi2_contingency(counts).pvalue)
    distances = []
    for one, other in combinations(values_by("size", "stage", table), 2):
        one, other = (pd.get_dummies(each, dtype=float) for each in (one, other))
        gap, spread = one.mean() - other.mean(), (one.cov(ddof=0) + other.cov(ddof=0)) / 2
        distances.append((gap @ np.linalg.pinv(spread, 1e-10) @ gap) ** 0.5)
    assert size["smd"] == pytest.approx(np.mean(distances))


@pytest.mark.parametrize(("policy", "error"), [(OPEN, 1e-9), (GUARDED, 0.01), (Policy(), 0.05)])
def test_medians_are_compared_by_ranks(describe, policy, error):
    columns = ["dose", "score", "age"]
    result = describe(policy=policy, by="arm", columns=columns, medians=columns, quantiles=[])
    for name in columns:
        expected = stats.kruskal(*values_by(name, "arm")).pvalue
        assert result["comparisons"][name]["p_value"] == pytest.approx(expected, abs=error)
    cell = rows_of(result)[2][2]
    if policy == OPEN:
        assert cell == "{:.1f} [{:.1f}, {:.1f}]".format(*TABLE.dose.quantile([0.5, 0.25, 0.75]))
    else:
        assert cell.endswith("]*" if policy == GUARDED else "withheld")


def test_a_small_table_gets_the_exact_test_and_a_constant_none(describe):
    table = TABLE[:14].assign(one=1.0, same="a")
    result = describe(table, OPEN, by="arm", columns=["died", "one", "same"], categorical=["died"])
    died, one, same = result["comparisons"].values()
    expected = stats.fisher_exact(pd.crosstab(table.arm, table.died)).pvalue
    assert (died["test"], died["p_value"]) == ("fisher", pytest.approx(expected))
    assert (one["p_value"], one["smd"], same["p_value"]) == (None, None, None)
    assert "one: it does not vary within some group." in result["table1"]["notes"]


@pytest.mark.parametrize("policy", [GUARDED, Policy()])
def test_nothing_gives_back_what_is_withheld(describe, policy):
    table = TABLE.assign(rare=np.where(TABLE.index < 2, 5.0, 0.0), flag="no")
    table.loc[table.index[table.arm == "drug"][:2], "flag"] = "yes"
    table.loc[table.index[table.arm == "control"][:30], "flag"] = "yes"
    result = describe(table, policy, by="arm", columns=["flag", "rare", "ward"], medians=["rare"])
    for found in result["comparisons"].values():
        assert (found["smd"], found["p_value"]) == (None, None)
    rows = rows_of(result)
    assert next(row[4] for row in rows if row[1] == "yes") == "withheld"
    assert not any(cell.startswith(("0 (", "1 (", "2 (")) for row in rows for cell in row)
    assert b"annex" not in result.artifacts["table1.html"]


def test_levels_stay_text_and_groups_are_optional(describe):
    table = TABLE.replace({"control": "=1+1", "drug": "<b>é</b>"})
    result = describe(table, columns=["arm"], compare=False, table1=True)
    assert [row[1] for row in rows_of(result)] == ["Level", "", "<b>é</b>", "'=1+1"]
    assert b">&lt;b&gt;&#233;&lt;/b&gt;</td>" in result.artifacts["table1.html"]


@pytest.mark.parametrize(
    ("params", "cause"),
    [({}, "set `by`"), ({"by": "arm", "medians": ["stage"]}, "'stage' is not among the numeric")],
)
def test_params_that_make_no_table_are_refused(describe, params, cause):
    with pytest.raises(InputError, match=cause):
        describe(**params)


def test_repeated_rows_of_a_person_get_a_warning(describe):
    policy, params = Policy(counts="pooled", unit="id"), {"by": "arm", "columns": ["age"]}
    assert describe(TABLE.assign(id=TABLE.index), policy, **params)["warnings"] == []
    [warning] = describe(TABLE.assign(id=TABLE.index % 90), policy, **params)["warnings"]
    assert "several rows" in warning
