import json

import pytest

from plait.algorithms.inspect import inspect
from plait.policy import GUARDED, OPEN, Policy
from plait.testing import run
from tests.support.admissions import patients

SITES = ["bern", "leeds", "graz"]
BERN, LEEDS, GRAZ = (patients(60, seed) for seed in range(3))
AS_KEPT = [
    BERN.rename(columns={"height": "Groesse", "event": "events"}).replace({"yes": "J", "no": "N"}),
    LEEDS.assign(weight=LEEDS.weight * 2.2046),
    GRAZ.drop(columns="born"),
]


def compare(parts, policy=GUARDED, **options):
    return run(inspect, parts=parts, sites=SITES, policy=policy, **options)["comparison"]


def profiles(comparison, name):
    return next(column["sites"] for column in comparison["columns"] if column["name"] == name)


def test_lacking_columns_other_levels_and_other_units_are_found():
    found = compare(AS_KEPT)["mismatches"]
    assert sorted((m["kind"], m["column"], m["sites"], m.get("match")) for m in found) == [
        ("lacking", "born", ["graz"], None),
        ("lacking", "event", ["bern"], "events"),
        ("lacking", "height", ["bern"], "Groesse"),
        ("levels", "smoker", ["bern"], None),
        ("unit", "weight", ["leeds"], None),
    ]
    assert "J, N at bern; no, yes at leeds, graz" in json.dumps(found)


def test_sites_that_are_alike_or_have_been_harmonised_show_no_mismatch():
    assert compare([BERN, LEEDS, GRAZ])["mismatches"] == []
    steps = [
        {
            "rename": {"Groesse": "height", "events": "event"},
            "recode": {"smoker": {"J": "yes", "N": "no"}},
        },
        {"derive": {"weight": "weight / 2.2046"}},
        {},
    ]
    assert compare([*AS_KEPT[:2], GRAZ], harmonise=steps)["mismatches"] == []


def test_a_lacking_column_is_not_taken_for_one_that_stands_beside_it_elsewhere():
    schema = run(inspect, parts=[BERN.rename(columns={"weight": "Gewicht"}), LEEDS])["schema"]
    assert "no column 'weight', which other parts have; known: Gewicht, " in schema[-1]["problem"]


def test_codes_that_are_numbers_at_one_site_are_shown_beside_the_words():
    coded = BERN.assign(smoker=(BERN.smoker == "yes") + 1)
    found = profiles(compare([coded, LEEDS, GRAZ]), "smoker")
    assert [each["levels"] for each in found] == [["1", "2"], ["no", "yes"], ["no", "yes"]]


def test_a_level_that_is_rare_at_a_site_is_not_shown_for_it_though_others_have_it():
    parts = [
        t.assign(ward=["icu"] * n + ["day"] * (60 - n))
        for t, n in [(BERN, 2), (LEEDS, 9), (GRAZ, 9)]
    ]
    found = compare(parts)
    assert profiles(found, "ward")[0] == {
        "type": "text",
        "levels": ["day"],
        "withheld": "min_level_count",
    }
    assert found["mismatches"] == []


def test_a_typical_value_is_not_moved_by_one_row_and_needs_enough_rows():
    changed = BERN.assign(weight=BERN.weight.where(BERN.weight < BERN.weight.max(), 1e9))
    sparse = LEEDS.assign(weight=LEEDS.weight.where(LEEDS.id < 9))
    found = profiles(compare([changed, sparse, BERN]), "weight")
    assert found[0] == found[2]
    assert found[0]["typical"] == pytest.approx(BERN.weight.mean(), abs=1.5)
    assert found[1] == {"type": "number", "withheld": "min_rows"}


@pytest.mark.parametrize(
    "rule",
    [{"algorithms": ("inspect", "glm")}, {"require_secure": True}, {"min_difference": 5}],
    ids=str,
)
def test_a_site_that_would_not_describe_itself_shows_only_types(rule):
    found = compare(AS_KEPT, [Policy(**rule), GUARDED, OPEN])
    for column in found["columns"]:
        assert column["sites"][0] is None or column["sites"][0].keys() == {"type", "withheld"}
    assert profiles(found, "smoker")[1]["levels"] == ["no", "yes"]


def test_a_hidden_column_is_neither_shown_nor_offered_as_a_match():
    found = compare(AS_KEPT, [Policy(identifiers=("Groesse", "smoker")), OPEN, OPEN])
    assert "Groesse" not in json.dumps(found)
    assert "smoker" not in json.dumps(found)


def test_a_bad_date_and_a_cohort_that_lacks_a_column_are_shown_and_do_not_fail():
    bad = BERN.assign(admitted=BERN.admitted.astype(str).where(BERN.id != 4, "2023-02-30"))
    options = {
        "read": {"types": {"admitted": "date"}},
        "cohort": [{"name": "a", "where": "year(born) > 1950"}],
    }
    result = run(inspect, parts=[bad, LEEDS, AS_KEPT[2]], sites=SITES, **options)
    assert "row 5, column 'admitted': not a date" in json.dumps(result["comparison"]["mismatches"])
    assert "02-30" not in json.dumps(result)
    assert result["flow"] == [{"name": "a", "kept": None, "excluded": None, "unknown": None}]
