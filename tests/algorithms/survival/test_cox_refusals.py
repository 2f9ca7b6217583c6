"""What `cox` refuses, and what it warns of."""

import numpy as np
import pytest

from plait.errors import DataError, InputError, PolicyError
from plait.policy import OPEN, Policy
from tests.support.patients import ALGORITHMS, cut, dealt
from tests.support.survival import PATIENTS, SITES, by_centre, column

MODEL = {"formula": "Surv(months, died) ~ age + strata(site)"}


def with_events(events):
    """The centres, each with just so many events."""
    return [
        part.assign(died=np.arange(len(part)) < n)
        for part, n in zip(by_centre(), events, strict=True)
    ]


@pytest.mark.parametrize(
    ("formula", "problem"),
    [
        ("died ~ age", "must start with Surv"),
        ("Surv(months) ~ age", "takes a time and an event"),
        ("Surv(time=months, event=died) ~ age", "without names"),
        ("Surv(months, died) ~ age * strata(site)", "term by itself"),
        ("Surv(months, died) ~ strata(site):age", "term by itself"),
        ("Surv(months, died) ~ age + cluster(id)", "parameter `cluster`"),
        ("Surv(months, died) ~ strata(site) + open(age)", "character 37: the function 'open'"),
    ],
)
def test_a_bad_formula_is_refused_before_any_data_is_read(formula, problem):
    with pytest.raises(InputError, match=problem):
        ALGORITHMS["cox"].parse({"formula": formula})


@pytest.mark.parametrize(
    ("params", "error", "problem"),
    [
        ({"formula": "Surv(months - 2, died) ~ age"}, DataError, "row .* is negative; correct it"),
        ({"formula": "Surv(months, entry, died) ~ age"}, DataError, "not after the start"),
        ({"formula": "Surv(months, months, died) ~ age"}, DataError, "not after the start"),
        ({"formula": "Surv(months, copies) ~ age"}, DataError, "such as copies == 2"),
        ({"formula": "Surv(months, sex) ~ age"}, InputError, "a number or a condition"),
        ({"formula": "Surv(months, died) ~ strata(sex)"}, InputError, "no term to estimate"),
        ({"formula": "Surv(months, died) ~ I(age * 1e200)"}, DataError, "too large"),
        (MODEL | {"where": "died == 0"}, DataError, "no events; check that 'died'"),
        (MODEL | {"cluster": "sex", "where": "sex == 'f'"}, DataError, "single cluster"),
    ],
)
def test_bad_data_gets_an_error_that_says_what_to_do(run, params, error, problem):
    with pytest.raises(error, match=problem):
        run("cox", params, [PATIENTS], OPEN)


@pytest.mark.parametrize("strata", ["", "+ strata(sex)"])
def test_a_shared_baseline_needs_row_level_and_the_refusal_offers_strata(run, strata):
    with pytest.raises(PolicyError, match=r"`row_level`.*add strata\(site\)"):
        run("cox", {"formula": f"Surv(months, died) ~ age {strata}"}, by_centre())


def test_one_guarded_site_is_enough_to_refuse_a_shared_baseline(run):
    with pytest.raises(PolicyError, match=r"site 'site1'.*`row_level`"):
        run("cox", {"formula": "Surv(months, died) ~ age"}, dealt(PATIENTS, 2), [OPEN, Policy()])


def test_a_site_in_two_parts_is_told_to_join_them(run):
    with pytest.raises(PolicyError, match="files one part"):
        run("cox", MODEL, cut(PATIENTS, 100, 200, 300), sites=["a", "a", "b", "c"])


def test_the_rules_count_events_as_well_as_rows(run):
    with pytest.raises(PolicyError, match=r"`min_rows`: all parts together.*end in an event"):
        run("cox", MODEL, with_events([3, 3, 3, 0]))
    parts = with_events([3, 3, 3, 3])
    assert run("cox", MODEL, parts)["events"] == 12
    with pytest.raises(PolicyError, match=r"`min_rows`: a part.*end in an event"):
        run("cox", MODEL, parts, Policy())
    with pytest.raises(PolicyError, match=r"`max_parameters_per_row`.*end in an event"):
        run("cox", {"formula": MODEL["formula"] + " + arm + sex + copies"}, parts)


def test_a_subgroup_with_few_events_is_refused(run):
    table = PATIENTS.assign(died=PATIENTS.died * ((PATIENTS.sex == "f") | (PATIENTS.index < 20)))
    with pytest.raises(PolicyError, match=r"subgroup sex = m: .*end in an event"):
        run("cox", MODEL | {"by": "sex"}, by_centre(table))


def test_events_that_are_alone_in_their_strata_do_not_count(run):
    parts = [part.assign(set=np.maximum(np.arange(len(part)), 1)) for part in by_centre()]
    with pytest.raises(PolicyError, match="`min_rows`"):
        run("cox", {"formula": "Surv(months, died) ~ age + strata(site, set)"}, parts)


def test_under_a_unit_the_events_of_one_person_count_once(run):
    parts = [
        p.assign(id=np.maximum(np.arange(len(p)), 11) * (np.arange(len(p)) > 5))
        for p in with_events([12] * 4)
    ]
    with pytest.raises(PolicyError, match=r"fewer than 10 people.*end in an event"):
        run("cox", MODEL, parts, Policy(counts="pooled", unit="id"))


def test_a_level_without_events_is_named_and_leaves_the_other_terms_alone(run):
    table = PATIENTS.assign(spared=(PATIENTS.died == 0) & (PATIENTS.index < 100))
    fit = run("cox", {"formula": MODEL["formula"] + " + spared"}, by_centre(table), sites=SITES)
    without = run("cox", MODEL | {"where": "not spared"}, by_centre(table))
    age, spared = fit["terms"]
    assert age == pytest.approx(without["terms"][0])
    assert (spared["p_value"], fit["converged"], fit["infinite"]) == (None, False, ["spared=true"])
    assert fit["warnings"][0].startswith("monotone likelihood")


@pytest.mark.parametrize("rows", [12, 400])
def test_a_term_that_orders_the_events_perfectly_is_named(run, rows):
    fit = run(
        "cox",
        {"formula": "Surv(order, died) ~ I(-order)"},
        [PATIENTS[:rows].assign(order=range(rows))],
        OPEN,
    )
    assert fit["infinite"] == ["I(-order)"]


def test_terms_that_the_strata_or_other_terms_explain_are_aliased(run):
    formula = MODEL["formula"] + " + I(age / 3) + I(0.1 + (centre == 'b'))"
    fit, plain = (run("cox", p, by_centre()) for p in ({"formula": formula}, MODEL))
    assert fit["terms"][0] == pytest.approx(plain["terms"][0])
    assert column(fit["terms"], "estimate")[1:] == [None, None]
    assert fit["warnings"][0].startswith("aliased")


def test_a_subgroup_without_events_or_without_the_reference_is_not_compared(run):
    table = PATIENTS.assign(died=PATIENTS.died * (PATIENTS.centre != "d"))
    table = table[(table.centre != "c") | (table.arm != "control")]
    params = {"formula": "Surv(months, died) ~ arm + age", "by": "centre", "tests": "lr"}
    fit = run("cox", params, dealt(table, 2), OPEN)
    assert column(fit["heterogeneity"], "df") == [1, 1, 2]
    assert "subgroup centre = d: no event happens" in " ".join(fit["warnings"])


def test_other_doubts_become_warnings(run):
    def warnings(table, **params):
        return " ".join(run("cox", MODEL | params, [table], OPEN)["warnings"])

    assert warnings(PATIENTS) == ""
    assert "see `max_iter`" in warnings(PATIENTS, max_iter=1)
    assert "only 4 clusters" in warnings(PATIENTS, cluster="centre")
    assert "fewer than 5 events" in warnings(PATIENTS.assign(died=PATIENTS.index < 4))
    assert "could not be tested" in warnings(PATIENTS.assign(months=0.1))
    crossing = PATIENTS.assign(age=(PATIENTS.months - 20).abs())
    assert "do not seem proportional" in warnings(crossing)
