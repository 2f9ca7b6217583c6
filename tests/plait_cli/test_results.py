"""Real result documents, as text."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import plait.testing
from plait.algorithms.describe import describe
from plait.algorithms.glm import glm
from plait.algorithms.linear import linear
from plait.policy import GUARDED
from plait_cli.results import outline, render
from tests.support.command import PENGUINS, pooled_penguins

SITES = ["biscoe", "dream", "torgersen"]
FILES = [PENGUINS / f"{site}.csv" for site in SITES]


@pytest.fixture
def printed(redis_url):
    def run(algorithm, **params):
        result = plait.testing.run(algorithm, params, FILES, sites=SITES, redis_url=redis_url)
        return render(algorithm.name, result)

    return run


def cells(text, label):
    """The rest of the first line that starts with `label`."""
    return re.search(rf"^ *{re.escape(label)}  +(.*)", text, re.MULTILINE)[1].split()


def test_a_linear_model_shows_estimates_tests_intervals_and_rows(printed):
    text = printed(glm, formula="body_mass_g ~ flipper_length_mm + species + sex")
    pooled, name = pooled_penguins(), "species[T.Chinstrap]"
    wanted = [pooled.params, pooled.bse, pooled.tvalues, pooled.pvalues, *pooled.conf_int().T.iloc]
    shown = [float(cell) for cell in cells(text, "species=Chinstrap")]
    assert shown == pytest.approx([column[name] for column in wanted], rel=3e-3)
    assert re.search(r"Estimate +Std. error +t +P>\|t\| +2.5% +97.5%\n", text)
    assert cells(text, "sex=male")[3] == "<1e-16"
    assert "Rows used: 333 (biscoe 163, dream 123, torgersen 47)" in text
    assert "missing values: 11 (biscoe 5, dream 1, torgersen 5)" in text
    assert f"R-squared: {pooled.rsquared:.4g}" in text


def test_a_logistic_model_shows_odds_ratios_with_their_intervals(printed):
    text = printed(glm, formula="sex ~ bill_depth_mm", family="binomial", conf_level=0.9)
    table = pd.concat(map(pd.read_csv, FILES)).dropna().eval("male = (sex == 'male') * 1")
    pooled = smf.logit("male ~ bill_depth_mm", table).fit(disp=False)
    wanted = np.exp([pooled.params.iloc[1], *pooled.conf_int(0.1).iloc[1]])
    assert [float(cell) for cell in cells(text, "bill_depth_mm")[4:]] == pytest.approx(wanted, 1e-3)
    assert re.search(r"P>\|z\| +Odds ratio +5% +95%\n", text)
    assert text.splitlines()[2] == "Event: sex = male"


def test_robust_errors_term_tests_and_sites_are_shown(printed):
    text = printed(glm, formula="body_mass_g ~ sex", se="HC3", tests="wald", by="site")
    table = pd.concat(map(pd.read_csv, FILES))
    pooled = smf.ols("body_mass_g ~ sex", table).fit(cov_type="HC3")
    assert text.splitlines()[2] == "Standard errors: HC3"
    tests = text.split("Wald tests\n")[1]
    assert float(cells(tests, "sex")[0]) == pytest.approx(pooled.tvalues.iloc[1] ** 2, abs=0.01)
    dream = smf.ols("body_mass_g ~ sex", pd.read_csv(FILES[1])).fit().params.iloc[1]
    shown = cells(text.split("site = dream, rows: 123\n")[1], "sex=male")[0]
    assert float(shown) == pytest.approx(dream, abs=0.01)
    assert cells(text.split("Heterogeneity by site\n")[1], "sex=male")[1] == "2"
    assert "Random-effects summary of the sites" in text


def test_a_count_that_a_site_withholds_is_not_shown_as_zero(redis_url):
    result = plait.testing.run(glm, {"formula": "body_mass_g ~ 1"}, FILES, redis_url=redis_url)
    text = render("glm", result | {"filtered_by_site": {"a": None, "b": 4}})
    assert "by a filter: more than 4 (a withheld, b 4)" in text


def test_a_linear_classifier_shows_which_class_is_the_event(printed):
    assert "\nevent: male\n" in printed(linear, label="sex", features=["bill_depth_mm"])


def test_an_aliased_term_is_na_with_a_warning_and_a_tiny_one_keeps_its_digits(printed):
    text = printed(glm, formula="bill_depth_mm ~ I(body_mass_g * 1e9) + body_mass_g")
    assert cells(text, "body_mass_g") == ["NA"] * 6
    assert re.search(r"\) +-\d\.\d{3,4}e-12 ", text)
    assert text.splitlines()[-1].startswith("Warning: aliased")


def test_describe_shows_a_table_for_all_rows_and_for_each_group(printed):
    text = printed(describe, columns=["body_mass_g", "sex"], by="site")
    for section, files in ((text, FILES), (text.split("site = dream")[1], FILES[1:2])):
        mass = pd.concat(map(pd.read_csv, files))["body_mass_g"]
        count, *figures = mass.describe()
        wanted = [count, mass.isna().sum(), *figures]
        assert [float(cell) for cell in cells(section, "body_mass_g")] == pytest.approx(
            wanted, 1e-5
        )
    assert cells(text, "sex") == ["333", "11", "female:", "165,", "male:", "168"]


def test_describe_shows_the_bounds_of_an_approximate_quantile(redis_url):
    params = {"columns": ["bill_length_mm"], "quantiles": [0.5]}
    result = plait.testing.run(describe, params, FILES, policy=GUARDED, redis_url=redis_url)
    text = render("describe", result)
    point, low, high = cells(text.split("approximate")[1], "bill_length_mm")
    assert point == "50%"
    assert float(low) <= pd.concat(map(pd.read_csv, FILES)).bill_length_mm.median() <= float(high)
    assert "Withheld as NA by all sites, under row_level" in text


def test_any_other_result_is_an_outline():
    document = {
        "inertia": 1 / 3,
        "counts": [3, None],
        "centers": [[1.5, -20.0], [300.0, 4.0]],
        "parts": [{"site": "a\n", "rows": [0, 5]}, {"site": "b", "rows": [5, 9]}],
        "nested": {"empty": {}, "ragged": [[1], [2, 3]]},
    }
    assert outline(document).splitlines() == [
        "inertia: 0.333333",
        "counts: 3, NA",
        "centers:",
        "  1.5  -20",
        "  300    4",
        "parts:",
        "  site  rows",
        "  a\\n   0, 5",
        "  b     5, 9",
        "nested:",
        "  empty:",
        "  ragged:",
        "    0: 1",
        "    1: 2, 3",
    ]


def test_an_outline_says_how_much_it_leaves_out():
    lines = outline({"value": np.ones((205, 30)).tolist()}).splitlines()
    assert len(lines) == 202
    assert lines[1].endswith("... 10 more with --json")
    assert lines[-1] == "  ... 5 more with --json"
