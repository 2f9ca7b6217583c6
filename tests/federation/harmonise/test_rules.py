"""What a site's policy makes of renamed, recoded and derived columns."""

import pytest

from plait.algorithms.describe import describe
from plait.algorithms.glm import glm
from plait.algorithms.inspect import inspect
from plait.algorithms.pca import pca
from plait.errors import PolicyError
from plait.policy import GUARDED, Policy
from plait.testing import run
from tests.support.admissions import DERIVE, patients, with_derived

TABLES = [patients(40, seed).assign(id=lambda t, s=seed: t.id + 100 * s) for seed in range(3)]
WITH_A_SMALL_SITE = [*TABLES, patients(5, 9)]
FIT = {"formula": "event ~ x"}
WAYS = {
    "rename": {"harmonise": [{"rename": {"id": "x"}}]},
    "recode": {"harmonise": [{"rename": {"id": "x"}, "recode": {"x": {1: 2}}}]},
    "part": {"harmonise": [{"derive": {"x": "id + 0"}}]},
    "dataset": {"derive": {"y": "id", "x": "y + 0"}},
    "both": {"harmonise": [{"rename": {"id": "y"}}], "derive": {"x": "y + 0"}},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("rules", "rule"),
    [({"columns": ("event", "x", "y")}, "columns"), ({"unit": "id"}, "identifiers")],
)
def test_the_rules_on_columns_apply_to_those_that_are_read(way, rules, rule):
    options = {"parts": TABLES[:1], "policy": Policy(**rules), **WAYS[way]}
    with pytest.raises(PolicyError, match=f"`{rule}`: 'id'"):
        run(glm, FIT, **options)
    with pytest.raises(PolicyError, match=f"`{rule}`: 'id'"):
        run(describe, {"columns": ["event"]}, cohort=[{"name": "a", "where": "x > 3"}], **options)
    assert "x" not in [column["name"] for column in run(inspect, **options)["schema"]]


def test_a_new_name_need_not_be_among_the_allowed_columns():
    policy, steps = Policy(columns=("event", "weight")), [{"rename": {"weight": "w"}}]
    assert run(glm, FIT, TABLES[:1], harmonise=steps, derive={"x": "w"}, policy=policy)["n"] == 40


def test_people_are_counted_by_the_files_own_column():
    steps = [{"rename": {"person": "old"}, "derive": {"person": "id", "x": "weight"}}]
    with pytest.raises(PolicyError, match="fewer than 10 people"):
        run(glm, FIT, [TABLES[0].assign(person=1)], harmonise=steps, policy=Policy(unit="person"))


def at(level, derive):
    return {"derive": derive} if level == "dataset" else {"harmonise": [{"derive": derive}] * 3}


SINGLING_OUT = [
    {"x": "weight * (id == 7)"},
    {"x": "height + 1e6 * weight * (id == 7)"},
    {"x": "height + weight * (id == 7)"},
]


@pytest.mark.parametrize("level", ["dataset", "part"])
@pytest.mark.parametrize("derive", SINGLING_OUT, ids=str)
def test_a_derived_column_cannot_single_out_a_row(level, derive):
    options = {"parts": TABLES, "policy": GUARDED, **at(level, derive)}
    with pytest.raises(PolicyError, match="singles out"):
        run(glm, {"formula": "event ~ height + x"}, **options)
    with pytest.raises(PolicyError, match="singles out"):
        run(pca, {"columns": ["height", "x"], "n_components": 1}, **options)
    found = run(describe, {"columns": ["height", "x"], "by": "smoker"}, **options)
    for figures in (found["columns"], *found["groups"].values()):
        assert figures["x"]["mean"] is None
        assert set(figures["x"]["quantiles"].values()) == {None}
        assert figures["height"]["mean"] > 0


def test_a_recode_cannot_make_one_row_huge():
    steps = [{"recode": {"id": {7: 1e9}}}, {}, {}]
    with pytest.raises(PolicyError, match="singles out"):
        run(glm, {"formula": "weight ~ id"}, TABLES, harmonise=steps, policy=GUARDED)


def test_describe_gives_ordinary_derived_columns_and_withholds_many_levels():
    derive = DERIVE | {"day": "lower(born)"}
    found = run(describe, parts=TABLES, derive=derive, policy=GUARDED)["columns"]
    for name in DERIVE:
        mean = sum(with_derived(table)[name].mean() for table in TABLES) / 3
        assert found[name]["mean"] == pytest.approx(mean)
    assert found["day"]["levels"] is None


@pytest.mark.parametrize(
    "options",
    [
        {"harmonise": [{"derive": {"x": 0}}] * 3 + [{"derive": {"x": "weight"}}]},
        {"harmonise": [{"derive": {"x": "weight * (site == 'site3')"}}] * 4},
        {
            "harmonise": [{"rename": {"id": "x"}}] * 3
            + [{"rename": {"id": "x"}, "recode": {"x": {}}}]
        },
        {"derive": {"x": "weight * (site == 'site3')"}},
        {"derive": {"x": "weight"}, "cohort": [{"name": "a", "where": "site != 'none'"}]},
    ],
    ids=["zero elsewhere", "site at the parts", "recode", "site in derive", "site in the cohort"],
)
@pytest.mark.parametrize(("job", "params"), [(glm, FIT), (describe, {"columns": ["x"]})])
def test_what_can_tell_the_sites_apart_is_judged_per_site(options, job, params):
    with pytest.raises(PolicyError, match=r"'site3'.*a part has fewer than 10 rows"):
        run(job, params, WITH_A_SMALL_SITE, policy=GUARDED, **options)


def test_made_up_rows_at_other_sites_do_not_cover_for_one_row():
    steps = [{"derive": {"x": source}} for source in ("id == 7", "true", "false")]
    with pytest.raises(PolicyError, match=r"'site0'.*fewer than 3 rows in a part"):
        run(glm, FIT, TABLES, harmonise=steps, policy=GUARDED)


@pytest.mark.parametrize(
    "options",
    [
        {"derive": {"x": "weight / 2"}},
        {"harmonise": [{"derive": {"x": "weight / 2"}}] * 4},
        {"harmonise": [{"rename": {"weight": "x"}, "derive": {"unused": n}} for n in range(4)]},
    ],
    ids=str,
)
def test_counts_stay_pooled_if_the_columns_in_use_are_made_alike(options):
    result = run(glm, FIT, WITH_A_SMALL_SITE, policy=GUARDED, **options)
    assert (result["n"], result.sums) == (125, "secure")
