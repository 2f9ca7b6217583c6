"""A model in each subgroup or at each site, against statsmodels on the same rows."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.stats import chi2
from statsmodels.stats.meta_analysis import combine_effects

from plait.errors import DataError, PolicyError
from plait.policy import GUARDED
from tests.support.patients import cut, dealt, runner, trial

TABLE = trial(600)[8:].reset_index(drop=True).assign(id=np.arange(592) // 4)
TABLE.loc[(TABLE.index < 200) & (TABLE.dose > 1), "died"] = 1
PARTS = cut(TABLE, 200, 360)
FORMULA = "died ~ stage + dose"


@pytest.fixture
def fit(redis_url):
    def run(parts=PARTS, policy=GUARDED, fail_at=None, **params):
        params = {"formula": FORMULA, "family": "binomial"} | params
        return runner(redis_url)("glm", params, parts, policy, fail_at=fail_at)

    return run


def logistic(rows, formula=FORMULA, **options):
    return smf.logit(formula, rows).fit(disp=False, tol=1e-12, **options)


def column(rows, name):
    return np.array([row[name] for row in rows], dtype=float)


def test_heterogeneity_is_walds_test_of_the_interactions(fit):
    result = fit(by="arm", se="HC0")
    for arm, rows in TABLE.groupby("arm"):
        group, expected = result["groups"][arm], logistic(rows, cov_type="HC0")
        np.testing.assert_allclose(column(group["terms"], "estimate"), expected.params, rtol=1e-8)
        np.testing.assert_allclose(column(group["terms"], "std_error"), expected.bse, rtol=1e-8)
        assert group["n"] == len(rows)
    crossed = logistic(TABLE, "died ~ (stage + dose) * arm", cov_type="HC0")
    p_values = crossed.pvalues.filter(like="arm")
    np.testing.assert_allclose(column(result["heterogeneity"], "p_value"), p_values, rtol=1e-7)
    [joint] = result["joint_heterogeneity"]
    expected = crossed.wald_test_terms(scalar=True).table.loc["stage:arm"]
    assert (joint["term"], joint["df"]) == ("stage", 2)
    assert joint["p_value"] == pytest.approx(float(expected["pvalue"]))
    assert result["terms"] == fit(se="HC0")["terms"]
    assert "random_effects" not in result


def test_sites_get_a_random_effects_summary_and_a_forest_plot(fit):
    result, sites = fit(by="site"), [logistic(part) for part in PARTS]
    expected = combine_effects(
        np.array([site.params["dose"] for site in sites]),
        np.array([site.bse["dose"] ** 2 for site in sites]),
        method_re="dl",
    )
    test, summary = result["heterogeneity"][-1], result["random_effects"][-1]
    assert expected.tau2 > 0
    assert [test[name] for name in ("statistic", "p_value", "tau_squared", "i_squared")] == (
        pytest.approx([expected.q, chi2.sf(expected.q, 2), expected.tau2, expected.i2])
    )
    assert summary["estimate"] == pytest.approx(expected.mean_effect_re)
    assert summary["std_error"] == pytest.approx(expected.sd_eff_w_re)
    texts = list(ElementTree.fromstring(result.artifacts["forest.svg"]).itertext())
    assert {"dose", "site1", "Random effects"} <= set(texts)
    assert any(text.startswith(f"{summary['ratio']:.2f} (") for text in texts)
    resumed = fit(by="site", fail_at=15)
    assert (resumed.document, resumed.artifacts) == (result.document, result.artifacts)


def test_each_site_is_judged_by_its_own_counts(fit):
    parts = dealt(trial(400), 4)
    assert fit(parts)["n"] == 400
    with pytest.raises(PolicyError, match="a level of 'stage' has fewer than 3 rows in a part"):
        fit(parts, by="site")


def test_a_subgroup_without_the_reference_level_is_not_compared(fit):
    table = TABLE[(TABLE.index >= 200) | (TABLE.stage != "I")]
    result = fit([table.loc[part.index.intersection(table.index)] for part in PARTS], by="site")
    first = result["groups"]["site0"]
    assert (first["aliased"], first["not_comparable"]) == (["stage=III"], ["intercept", "stage=II"])
    assert [test["df"] for test in result["heterogeneity"]] == [1, 1, 1, 2]
    assert result["warnings"][1].startswith("subgroup site = site0: these stand for the aliased")


@pytest.mark.slow
def test_the_subgroups_own_column_may_be_a_term(fit):
    result = fit(formula="died ~ arm + dose", by="arm")
    assert [test["df"] for test in result["heterogeneity"]] == [0, 0, 1]


@pytest.mark.slow
def test_a_separated_term_is_left_out_of_the_comparison(fit):
    first = PARTS[0].assign(died=PARTS[0].died * (PARTS[0].stage != "III"))
    result = fit([first, *PARTS[1:]], by="site", se="HC1")
    assert [test["df"] for test in result["heterogeneity"]] == [2, 2, 1, 2]
    assert "subgroup site = site0: separation" in result["warnings"][0]


@pytest.mark.slow
def test_clusters_that_span_subgroups_get_no_test(fit):
    result = fit(by="arm", cluster="id")
    assert {test["p_value"] for test in result["heterogeneity"]} == {None}
    assert "test an interaction with 'arm'" in result["warnings"][-1]
    assert fit(by="site", cluster="id")["heterogeneity"][-1]["df"] == 2
    with pytest.raises(DataError, match="a single cluster in the subgroup site = site0"):
        fit(by="site", cluster="site")


@pytest.mark.slow
def test_rows_without_a_subgroup_are_dropped_from_every_fit(fit):
    table = TABLE.assign(arm=pd.Series(TABLE.arm).where(TABLE.index % 9 > 0))
    result = fit(dealt(table, 3), by="arm")
    assert result["n"] == table.arm.count() == sum(g["n"] for g in result["groups"].values())


@pytest.mark.slow
def test_small_subgroups_can_be_merged(fit):
    table = TABLE.assign(clinic=np.where(TABLE.index % 2, "main", TABLE.index.astype(str)))
    result = fit(dealt(table, 3), by="lump(clinic, min=50)")
    assert {name: group["n"] for name, group in result["groups"].items()} == {
        "main": 296,
        "other": 296,
    }
