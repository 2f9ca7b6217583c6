"""The rules `unit` and `identifiers`, on simulated visits."""

import json

import numpy as np
import pandas as pd
import pytest

from plait.errors import PolicyError
from plait.policy import GUARDED, Policy
from tests.support.patients import cut, runner

rng = np.random.default_rng(0)
PEOPLE = np.repeat(np.arange(45), 6)
VISITS = pd.DataFrame(
    {
        "record": [f"R{person:03}" for person in PEOPLE],
        "born": [f"19{30 + person}-01-02" for person in PEOPLE],
        "day": np.tile(np.arange(6), 45),
        "level": rng.normal(size=len(PEOPLE)),
        "illness": np.where(PEOPLE == 7, "rare", np.where(PEOPLE % 2, "flu", "cold")),
        "first": PEOPLE % 15 < 2,
    }
)


@pytest.fixture(params=["pooled", "per_site"])
def run(request, redis_url):
    def run(algorithm, params, parts=None, **options):
        rules = {"unit": "Record", "identifiers": ["born"], **options.pop("rules", {})}
        policy = options.pop("policy", Policy(counts=request.param, **rules))
        return runner(redis_url)(
            algorithm, params, parts or cut(VISITS, 90, 180), policy, **options
        )

    return run


@pytest.mark.parametrize(
    ("params", "rule"),
    [
        ({"formula": "level ~ illness"}, "min_level_count"),
        ({"formula": "day ~ I(level * (illness == 'rare'))"}, "min_level_count"),
        ({"formula": "level ~ day", "where": "first"}, "min_rows"),
        (
            {"formula": "level ~ C(day) * I(illness == 'flu') * I(day + 1)"},
            "max_parameters_per_row",
        ),
    ],
)
def test_many_rows_of_a_few_people_are_few(run, params, rule):
    if rule != "max_parameters_per_row":
        run("glm", params, policy=GUARDED)
    with pytest.raises(PolicyError, match=f"`{rule}`.*(people|person)"):
        run("glm", params)


def test_a_model_of_enough_people_uses_all_their_rows(run):
    result = run("glm", {"formula": "level ~ day"})
    assert result["n"] == len(VISITS)
    assert result["terms"][1]["estimate"] == pytest.approx(
        np.polyfit(VISITS.day, VISITS.level, 1)[0]
    )


def test_describe_counts_rows_and_withholds_by_people(run):
    result = run("describe", {"by": "first"}, rules={"max_levels": None})
    assert list(result["columns"]) == ["day", "level", "illness"]
    assert result["columns"]["level"]["count"] == len(VISITS)
    assert not any(secret in json.dumps(result) for secret in ("rare", "R0", "1937"))
    assert result["groups"].get("true", {}).get("level", {}).get("mean") is None


@pytest.mark.parametrize(
    ("algorithm", "params"),
    [
        ("describe", {"columns": ["born"]}),
        ("describe", {"by": "record"}),
        ("glm", {"formula": "level ~ RECORD"}),
        ("glm", {"formula": "level ~ day", "where": "born < '1970-01-01'"}),
    ],
)
def test_an_identifier_never_shows(run, algorithm, params):
    with pytest.raises(PolicyError, match="`identifiers`"):
        run(algorithm, params)


def test_an_identifier_can_match_rows(run):
    table = VISITS[VISITS.day == 0]
    parts = [table[["record", "level"]], table[["record", "first"]]]
    options = {"axis": "columns", "rules": {"row_level": True}}
    result = run("linalg", {"op": "sum", "key": "record"}, parts, **options)
    assert result["value"] == pytest.approx([table.level.sum(), table["first"].sum()])


def test_a_job_cannot_rename_the_unit_away(run, tmp_path):
    VISITS.to_csv(tmp_path / "visits.csv", index=False)
    read = {"header": True, "names": ["a", "b", "day", "record", "illness", "first"]}
    with pytest.raises(PolicyError, match="cannot set `names`"):
        run("describe", {}, [tmp_path / "visits.csv"], read=read)


def test_a_part_without_the_unit_is_refused(run):
    with pytest.raises(PolicyError, match=r"`unit`.*no column 'Record'"):
        run("describe", {}, [VISITS[["day", "level"]]])


def test_one_person_in_several_parts_of_a_site_is_still_one(run):
    parts = [*(VISITS[:90][VISITS.day[:90] % 3 == n] for n in range(3)), *cut(VISITS[90:], 90)]
    with pytest.raises(PolicyError, match="'illness' has fewer than 3 people"):
        run("glm", {"formula": "level ~ illness"}, parts, sites=list("aaabc"))
