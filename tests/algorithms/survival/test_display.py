"""Survival results as text, as a figure and as a data frame."""

import re
from xml.etree.ElementTree import fromstring

import numpy as np

from plait.api.tables import result_table
from plait_cli.results import render
from tests.support.survival import R, by_centre


def test_a_cox_model_prints_its_ratios_tests_and_subgroups(run):
    params = {"formula": "Surv(months, died) ~ arm + age + strata(site)", "by": "sex"}
    fit = run("cox", params, by_centre())
    text, women = render("cox", fit), R["in each sex"]["f"]
    assert f"{np.exp(women['estimate'][0]):.4f}" in text.partition("sex = f")[2]
    assert re.search(r"Hazard ratio.*Events: \d+.*\nGLOBAL .*Heterogeneity by sex", text, re.DOTALL)
    assert b"Hazard ratio" in fit.artifacts["forest.svg"]


def test_curves_are_printed_drawn_and_tabled_with_the_same_numbers(run):
    params = {"time": "months", "event": "died", "by": "arm", "times": [0, 12, 24, 36]}
    result, expected = run("kaplan_meier", params, by_centre()), R["curves by arm"]
    text = render("kaplan_meier", result)
    for time, at_risk, share in zip(
        *map(expected.get, ("time", "at_risk", "survival")), strict=True
    ):
        assert re.search(rf"\b{time} +{at_risk} +{share:.4f}", text)
    assert f"chi-square {expected['logrank']:.4g} on 2 df" in text
    drawn = list(fromstring(result.artifacts["curves.svg"]).itertext())
    counts = [label for label in drawn[drawn.index("At risk") :] if label.isdigit()]
    assert counts == list(map(str, expected["at_risk"]))
    assert result_table("kaplan_meier", result)["at_risk"].to_list() == expected["at_risk"]
    assert result.artifacts["curves.csv"].count(b"\n") == 1 + len(expected["time"])
