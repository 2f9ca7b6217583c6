"""When a job's sums are secure, and what the policies then judge."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.metrics import roc_auc_score

import plait
from plait.errors import InputError, PolicyError, UsageError
from plait.policy import GUARDED, OPEN, Policy, load_policy
from plait.predict import Model
from tests.support.patients import cut, dealt, runner, trial

TABLE = trial()
LOGISTIC = {"formula": "died ~ age + arm + stage", "family": "binomial"}
SIMPLE = {"formula": "died ~ age", "family": "binomial"}


def pooled(**rules):
    return Policy(counts="pooled", **rules)


@pytest.fixture
def run(redis_url):
    return runner(redis_url)


def assert_fits(result, formula, table, family=sm.families.Binomial):
    """Terms are matched by their estimates, since the two programs name and order them unlike."""
    expected = smf.glm(formula, table, family=family()).fit(tol=1e-14)
    found = sorted((term["estimate"], term["std_error"]) for term in result["terms"])
    np.testing.assert_allclose(
        found, sorted(zip(expected.params, expected.bse, strict=True)), rtol=1e-7
    )


@pytest.mark.parametrize(
    ("sites", "policy", "asked", "used"),
    [
        ("abc", GUARDED, "auto", "secure"),
        ("abc", Policy(), "auto", "secure"),
        ("abc", [OPEN, OPEN, GUARDED], "auto", "secure"),
        ("abc", OPEN, "auto", "plain"),
        ("abc", OPEN, "secure", "secure"),
        ("abc", GUARDED, "plain", "plain"),
        ("ab", GUARDED, "auto", "plain"),
        ("abba", GUARDED, "auto", "plain"),
        ("abc", [pooled(min_sites=4), GUARDED, GUARDED], "auto", "plain"),
    ],
)
def test_sums_are_secure_where_they_can_be(run, sites, policy, asked, used):
    result = run("glm", SIMPLE, dealt(TABLE, len(sites)), policy, sites=list(sites), sums=asked)
    assert result.sums == used
    assert_fits(result, "died ~ age", TABLE)


@pytest.mark.parametrize(
    ("algorithm", "params", "parts", "options", "cause"),
    [
        ("glm", SIMPLE, dealt(TABLE, 2), {}, "fewer than 3 sites"),
        ("glm", SIMPLE | {"where": "site != 'site0'"}, dealt(TABLE, 3), {}, "rows in use"),
        ("glm", SIMPLE, cut(TABLE, 100, 200), {}, "rows in use"),
        (
            "linalg",
            {"op": "sum"},
            [TABLE[[c]] for c in ("age", "dose", "died")],
            {"axis": "columns"},
            "by columns",
        ),
        ("graph_embedding", {}, dealt(TABLE, 3), {}, "more than sums"),
    ],
)
def test_a_job_that_cannot_be_secure_fails_if_that_is_asked_or_required(
    run, algorithm, params, parts, options, cause
):
    with pytest.raises(InputError, match=f"`sums` is `secure`, but .*{cause}"):
        run(algorithm, params, parts, pooled(row_level=True), sums="secure", **options)
    with pytest.raises(PolicyError, match=f"`require_secure`.*{cause}"):
        run(algorithm, params, parts, pooled(row_level=True, require_secure=True), **options)


def test_a_site_can_refuse_a_job_that_asks_for_plain_sums(run):
    policies = [GUARDED, pooled(require_secure=True), GUARDED]
    with pytest.raises(PolicyError, match=r"site 'site1'.*`sums: plain`"):
        run("glm", SIMPLE, dealt(TABLE, 3), policies, sums="plain")


@settings(max_examples=4)
@given(st.integers(4, 8), st.integers(0, 99))
def test_a_level_that_is_rare_at_every_site_gives_the_pooled_fit(run, sites, seed):
    result = run("glm", LOGISTIC, dealt(TABLE.sample(frac=1, random_state=seed), sites))
    assert_fits(result, LOGISTIC["formula"], TABLE)


@pytest.mark.parametrize(
    ("params", "policy", "options"),
    [
        (LOGISTIC, [GUARDED, GUARDED, GUARDED, Policy()], {}),
        (LOGISTIC, GUARDED, {"sums": "plain"}),
        (LOGISTIC | {"formula": "died ~ stage + site"}, GUARDED, {}),
        (LOGISTIC | {"where": "site != 'site0'"}, GUARDED, {}),
    ],
    ids=["a site disagrees", "plain sums", "site in a term", "site in a condition"],
)
def test_counts_are_judged_per_site_otherwise(run, params, policy, options):
    with pytest.raises(PolicyError, match="'stage' has fewer than 3 rows in a part"):
        run("glm", params, dealt(TABLE, 4), policy, **options)


def test_only_the_named_policy_agrees_to_pooled_counts_unasked(tmp_path):
    (file := tmp_path / "policy.yaml").write_text("base: guarded\nmin_rows: 20")
    assert (load_policy("guarded").counts, load_policy(file).counts) == ("pooled", "per_site")


def test_a_small_site_takes_part_and_its_count_is_withheld(run):
    result = run("glm", SIMPLE, cut(TABLE, 4, 60, 120))
    assert result["rows_by_site"] == {"site0": None, "site1": 56, "site2": 60, "site3": 80}
    assert_fits(result, "died ~ age", TABLE)


def test_a_small_site_does_not_count_as_one_of_the_three(run):
    with pytest.raises(PolicyError, match=r"site 'site0'.*min_rows"):
        run("glm", SIMPLE, cut(TABLE, 4, 100))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("died ~ ward", r"'ward' has fewer than 3 rows in all parts together; lump\(ward"),
        ("died ~ I(ward == 'annex')", "singles out fewer than 3 rows in all parts"),
        ("died ~ I(age * (ward == 'annex'))", "singles out"),
        ("died ~ age + I(age + (ward == 'annex'))", "what the job computes"),
        ("died ~ stage:I(dose > 9)", "leave the interaction out"),
    ],
)
def test_what_is_rare_in_all_parts_together_is_refused_with_a_way_out(run, formula, message):
    table = TABLE.assign(dose=np.where(TABLE.index.isin([3, 20, 21, 22, 23]), 10, 1))
    with pytest.raises(PolicyError, match=message) as refusal:
        run("glm", {"formula": formula}, dealt(table, 4))
    assert formula.count("annex") >= str(refusal.value).count("annex")


def test_a_file_that_is_listed_again_does_not_make_its_rare_level_common(run, tmp_path):
    for name, part in zip("abc", dealt(TABLE, 3), strict=True):
        part.to_csv(tmp_path / f"{name}.csv", index=False)
    parts = [tmp_path / f"{name}.csv" for name in "aaabc"]
    with pytest.raises(PolicyError, match="'ward' has fewer than 3 rows in a part"):
        run("glm", {"formula": "died ~ ward"}, parts, sites=list("aaabc"))


@pytest.mark.parametrize("policy", [GUARDED, OPEN], ids=["guarded", "open"])
@pytest.mark.parametrize("term", ["lump(kind)", "lump(code, min=10)", "C(lump(kind), ref='other')"])
def test_lump_merges_the_levels_that_have_too_few_pooled_rows(run, policy, term):
    table = TABLE.assign(code=[7, 8, 8, *[9] * 9, *[1] * 10, *[2, 3] * 89])
    table["kind"] = "k" + table.code.astype(str)
    result = run("glm", {"formula": f"age ~ {term}"}, dealt(table, 4), policy)
    merged = table.assign(kind=table.kind.where(table.code < 7, "other"))
    reference = "other" if "ref" in term else "k1"
    assert_fits(result, f"age ~ C(kind, Treatment('{reference}'))", merged, sm.families.Gaussian)
    assert "ref" in term or result["terms"][-1]["term"].endswith("=other")
    unseen = Model(result.artifacts.__getitem__).encoding.apply(
        {"code": [5, 8], "kind": ["new", "k8"]}
    )
    np.testing.assert_array_equal(unseen[0], unseen[1])


def test_lump_works_in_a_list_of_features_and_where_sites_are_judged_alone(run):
    table = TABLE.assign(kind=["p", "q", "r", "s", "t", "u", *["x", "x", "y", "y"] * 48, "x", "x"])
    params = {"label": "died", "features": ["age", "lump(kind, min=5)"], "penalty": 0.1}
    result = run("linear", params, dealt(table, 2))
    assert result["features"] == ["age", "kind=other", "kind=x", "kind=y"]
    assert "could not count" in result["warnings"][0]


@pytest.mark.parametrize("scale", [1e-150, 1, 1e150])
def test_nearly_collinear_columns_keep_the_digits_of_plain_sums(run, scale):
    x = np.linspace(1, 2, 60)
    table = pd.DataFrame({f"p{n}": x**n * scale for n in range(1, 7)})
    table["y"], table["twice"] = sum(x**n for n in range(7)), 2 * table.p1
    params, policy = {"formula": "y ~ ."}, pooled(max_parameters_per_row=None)
    errors = {}
    for sums in ("plain", "secure"):
        result = run("glm", params, dealt(table, 3), policy, sums=sums)
        assert result["aliased"] == ["twice"]
        errors[sums] = max(abs(term["estimate"] * scale - 1) for term in result["terms"][1:-1])
    assert errors["secure"] < max(10 * errors["plain"], 1e-9)
    assert "a factor of the sums of products" not in result.revealed


def test_a_cluster_that_is_small_at_one_site_is_not_withheld(run):
    rng = np.random.default_rng(0)
    x = np.vstack([rng.normal(20, 1, (8, 2)), rng.normal(0, 1, (120, 2))])
    start = [[0.0, 0.0], [20.0, 20.0]]
    result = run("kmeans", {"k": 2, "init": start}, dealt(x, 4))
    assert (result["counts"], result["withheld"]) == ([120, 8], 0)
    expected = KMeans(2, init=np.array(start), n_init=1).fit(x).cluster_centers_
    np.testing.assert_allclose(result["centers"], expected, atol=1e-12)


def test_a_cluster_that_is_small_in_all_is_withheld_with_more_rows(run):
    x = np.vstack([[20.0, 21.0], np.random.default_rng(0).normal(0, 1, (120, 2))])
    result = run("kmeans", {"k": 2, "init": [[0, 0], [20, 20]]}, dealt(x, 4))
    assert (result["counts"][1], result["centers"][1]) == (0, [20, 20])
    assert 3 <= result["withheld"] <= 10


@settings(max_examples=6)
@given(st.integers(3, 8), st.integers(0, 999), st.booleans(), st.sampled_from([9, 0]))
def test_the_area_of_500_rows_is_within_a_two_hundredth(run, sites, seed, weighted, decimals):
    model = run("glm", SIMPLE, [TABLE], OPEN)
    table = trial(500, seed).round({"age": decimals})
    table["died"] *= np.random.default_rng(seed).random(500) < 0.25
    table["w"] = 1 + (table.arm == "drug") * weighted
    inputs = {f"j1/{name}": content for name, content in model.artifacts.items()}
    result = run("evaluate", {"model": "j1", "weights": "w"}, dealt(table, sites), inputs=inputs)
    exact = roc_auc_score(table.died, table.age, sample_weight=table.w)
    assert abs(result["auc"] - exact) < 0.005
    assert result["auc_bounds"][0] - 1e-12 <= exact <= result["auc_bounds"][1] + 1e-12


@pytest.mark.parametrize(
    ("algorithm", "params"),
    [
        ("glm", LOGISTIC),
        ("kmeans", {"k": 3, "columns": ["age", "dose"]}),
        ("linear", {"label": "died", "features": ["age", "stage"], "penalty": 0.1}),
        ("mlp", {"label": "died", "features": ["age", "stage"], "hidden": 3, "epochs": 3}),
    ],
)
def test_a_failure_changes_no_byte_of_a_secure_result(run, algorithm, params):
    policy = pooled(row_level=algorithm == "mlp")
    first, second = (run(algorithm, params, dealt(TABLE, 4), policy, fail_at=n) for n in (None, 2))
    assert (first.sums, first.document, first.artifacts) == (
        "secure",
        second.document,
        second.artifacts,
    )


def mean_age(task, params):
    ages = task.data.matrix(["age"]).local
    total, count = task.data.sum([ages.sum(), len(ages)])
    return {"mean": total / count}


def gathered_age(task, params):
    return mean_age(task, params) | {"ranks": task.group.all_gather(task.rank)}


@pytest.mark.parametrize(("function", "used"), [(mean_age, "secure"), (gathered_age, "plain")])
def test_a_users_algorithm_has_secure_sums_unless_it_goes_round_them(run, function, used):
    result = run(plait.algorithm("own")(function), {}, dealt(TABLE, 3))
    assert (result.sums, result["mean"]) == (used, pytest.approx(TABLE.age.mean(), rel=1e-14))


@pytest.mark.parametrize(("declared", "asked"), [(True, "auto"), (None, "secure")])
def test_in_secure_mode_a_send_that_is_no_sum_or_reveal_raises(run, declared, asked):
    with pytest.raises(UsageError, match="secure mode"):
        run(plait.algorithm("own", secure=declared)(gathered_age), {}, dealt(TABLE, 3), sums=asked)
