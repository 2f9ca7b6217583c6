"""`folds` and `search`, beside scikit-learn and statsmodels on the same folds."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import SVC

import plait
from plait.algorithms.common.sampling import RowSampler
from plait.api.tables import result_table
from plait.errors import InputError, PolicyError
from plait.policy import GUARDED, OPEN, Policy
from plait.readers.contents import Contents
from plait_cli.results import render
from tests.support.boosting import fit_xgboost, matrix, simulated
from tests.support.patients import cut, runner

TABLE = simulated(600).assign(
    id=lambda table: table.index % 100, event=lambda t: t.logistic == "yes"
)
PARTS, XS = cut(TABLE, 97, 330), ["a", "b", "spiky"]
SITES = np.repeat([0, 1, 2], list(map(len, PARTS)))
TREES = {"label": "logistic", "features": [*XS, "ward"], "rounds": 3, "depth": 2}
JOBS = {
    "glm": {"formula": "logistic ~ a", "family": "binomial", "tests": "lr"},
    "linear": {"label": "logistic", "features": XS, "learning_rate": 2, "tol": 1e-3},
    "trees": TREES | {"subsample": 0.9},
}
SEARCHES = {
    "glm": {"formula": ["logistic ~ a", "logistic ~ a * b + arm"]},
    "linear": {
        "solver": ["sgd", "lbfgs"],
        "batch_size": [100],
        "max_iter": [4],
        "fit_intercept": [True],
    },
    "trees": {"min_leaf": [120, 12], "bins": [16]},
}


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def run(redis_url):
    return lambda name, params, parts=PARTS, policy=OPEN, **options: runner(redis_url)(
        name, params, parts, policy, **options
    )


@plait.algorithm("folds")
def show_folds(task, params):
    design = task.data.matrix(["a"], cluster="arm" if task.seed == 7 else None)
    return {"folds": np.concatenate(task.group.all_gather(RowSampler(task, design).folds(3)))}


@pytest.fixture(scope="module")
def folds(run):
    return np.array(run(show_folds, {})["folds"])


def scores_of(candidate, name):
    return [fold[name] for fold in candidate["folds"]]


def splits(numbers):
    return [(TABLE[numbers != fold], TABLE[numbers == fold]) for fold in range(3)]


def test_folds_are_even_and_follow_from_the_seed_and_the_position(run, folds):
    assert list(np.bincount(folds)) == [200] * 3
    assert run(show_folds, {}, cut(TABLE, 1, 1, 2, 302))["folds"] == list(folds)
    assert 0.25 < np.mean(run(show_folds, {}, seed=1)["folds"] == folds) < 0.42


def test_a_persons_or_a_clusters_rows_stay_together(run):
    policy = OPEN.model_copy(update={"unit": "id"})
    by_person = run(show_folds, {}, PARTS, policy)["folds"]
    assert set(TABLE.assign(fold=by_person).groupby("id").fold.nunique()) == {1}
    assert min(np.bincount(by_person)) > 120
    by_cluster = run(show_folds, {}, seed=7)["folds"]
    assert set(TABLE.assign(fold=by_cluster).groupby("arm").fold.nunique()) == {1}
    both = run(show_folds, {}, [TABLE], policy, seed=7)["folds"]
    assert set(TABLE.assign(fold=both).groupby("id").fold.nunique()) == {1}


def test_a_logistic_search_scores_as_scikit_learn_does(run, folds):
    params = {"label": "logistic", "features": XS, "weights": "w"}
    result = run("linear", params | {"folds": 3, "search": {"penalty": [3, 0.01]}})
    for candidate in result["cross_validation"]:
        for fold, (old, new) in zip(candidate["folds"], splits(folds), strict=True):
            model = LogisticRegression(
                C=1 / candidate["params"]["penalty"] / old.w.sum(), tol=1e-10
            )
            shares = model.fit(old[XS], old.event, old.w).predict_proba(new[XS])[:, 1]
            expected = {
                "log_loss": metrics.log_loss(new.event, shares, sample_weight=new.w),
                "accuracy": metrics.accuracy_score(new.event, shares > 0.5, sample_weight=new.w),
                "auc": metrics.roc_auc_score(new.event, shares, sample_weight=new.w),
            }
            assert fold == pytest.approx({"fold": fold["fold"], "n": 200, **expected}, abs=1e-6)
        losses = scores_of(candidate, "log_loss")
        assert candidate["mean"]["log_loss"] == pytest.approx(np.mean(losses))
        assert candidate["std"]["log_loss"] == pytest.approx(np.std(losses, ddof=1))
    means = [candidate["mean"]["log_loss"] for candidate in result["cross_validation"]]
    assert result["best"] == {"penalty": [3, 0.01][np.argmin(means)]}


@pytest.mark.parametrize("loss", ["squared", "softmax", slow("hinge")])
def test_the_other_linear_losses_score_as_scikit_learn_does(run, loss):
    label = "logistic" if loss == "hinge" else loss
    params = {"loss": loss, "label": label, "features": XS, "penalty": 0.1, "folds": "site"}
    [found] = run("linear", params | {"tol": 1e-5}, cut(TABLE, 97))["cross_validation"]
    old, new = TABLE[:97], TABLE[97:]
    if loss == "squared":
        predicted = Ridge(0.1 * len(old)).fit(old[XS], old[label]).predict(new[XS])
        expected = {"rmse": metrics.root_mean_squared_error(new[label], predicted)}
        expected["mae"] = metrics.mean_absolute_error(new[label], predicted)
    elif loss == "softmax":
        model = LogisticRegression(C=10 / len(old), tol=1e-9).fit(old[XS], old[label])
        expected = {"log_loss": metrics.log_loss(new[label], model.predict_proba(new[XS]))}
        expected["accuracy"] = model.score(new[XS], new[label])
    else:
        model = SVC(C=10 / len(old), kernel="linear", tol=1e-8).fit(old[XS], old.event)
        expected = {"hinge_loss": metrics.hinge_loss(new.event, model.decision_function(new[XS]))}
    assert list(found["mean"])[: len(expected)] == list(expected)
    assert {name: found["folds"][1][name] for name in expected} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", ["binomial", slow("poisson"), slow("gaussian")])
def test_a_glm_scores_each_site_as_statsmodels_does(run, family):
    label = {"binomial": "I(1 * event)", "poisson": "poisson", "gaussian": "squared"}[family]
    formula = f"{label} ~ a * b + arm"
    params = {"formula": formula.replace("I(1 * event)", "event"), "family": family}
    result = run("glm", params | {"offset": "w / 9", "folds": "site"}, PARTS, GUARDED)
    [found], expected = result["cross_validation"], []
    for old, new in splits(SITES):
        model = smf.glm(
            formula, old, family=getattr(sm.families, family.title())(), offset=old.w / 9
        )
        means = model.fit().predict(new, offset=new.w / 9)
        score, truth = {
            "binomial": (metrics.log_loss, new.event),
            "poisson": (metrics.mean_poisson_deviance, new.poisson),
            "gaussian": (metrics.root_mean_squared_error, new.squared),
        }[family]
        expected.append(score(truth, means))
    assert scores_of(found, next(iter(found["mean"]))) == pytest.approx(expected)
    assert scores_of(found, "fold") == ["site0", "site1", "site2"]
    assert (scores_of(found, "n"), result["best"]) == ([97, 233, 270], {})


@pytest.mark.slow
def test_trees_score_as_xgboost_does(run, folds):
    table = TABLE.round(0)
    params = {"loss": "poisson", "label": "poisson", "features": XS, "rounds": 4, "depth": 2}
    [found] = run("trees", params | {"folds": 3}, cut(table, 97))["cross_validation"]
    for fold in range(3):
        old, new = table[folds != fold], table[folds == fold]
        model = fit_xgboost(matrix(old[XS], old.poisson), params, min_child_weight=0)
        expected = metrics.mean_poisson_deviance(new.poisson, model.predict(matrix(new[XS])))
        assert found["folds"][fold]["deviance"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", [slow("glm"), slow("linear"), "trees"])
def test_the_best_is_refitted_and_a_failure_changes_no_byte(run, name, monkeypatch):
    reads, frame = [], Contents.frame
    monkeypatch.setattr(Contents, "frame", lambda *args: reads.append(1) or frame(*args))
    params = JOBS[name] | {"folds": 2, "search": SEARCHES[name]}
    result = run(name, params, PARTS, GUARDED)
    searching = len(reads)
    assert result["best"] == result["cross_validation"][1]["params"]
    alone = run(name, JOBS[name] | result["best"], PARTS, GUARDED)
    assert [field for field in alone if result[field] != alone[field]] in ([], ["warnings"])
    assert searching == (len(reads) - searching) * (2 if name == "glm" else 1)
    assert name != "trees" or result.artifacts == alone.artifacts

    # One failure comes in a fold's fit, and the other in the last fit.
    for step in {"glm": (7, 26), "linear": (10, 23), "trees": (6, 18)}[name]:
        recovered = run(name, params, PARTS, GUARDED, fail_at=step)
        assert (recovered.document, recovered.artifacts) == (result.document, result.artifacts)

    frame = result_table(name, result, "cross_validation")
    assert frame.columns[: len(SEARCHES[name]) + 2] == [*sorted(SEARCHES[name]), "fold", "n"]
    assert frame["auc"].to_list()[2:] == scores_of(result["cross_validation"][1], "auc")
    lines = render(name, result).partition("Mean scores of the candidates\n")[2].splitlines()
    assert [line.endswith("best") for line in lines[:3]] == [False, False, True]


@pytest.mark.slow
def test_a_fold_without_a_class_or_a_level_is_warned_of(run):
    parts = [PARTS[0].assign(event=False, arm="w"), *PARTS[1:]]
    result = run(
        "glm", {"formula": "event ~ a + arm", "family": "binomial", "folds": "site"}, parts
    )
    [found] = result["cross_validation"]
    assert [auc is None for auc in scores_of(found, "auc")] == [True, False, False]
    assert found["mean"]["auc"] is None
    prefix = "in 1 of the 3 fits of cross-validation, "
    assert f"{prefix}there is no `auc`, as a class has too few rows" in result["warnings"]
    assert any(text.startswith(f"{prefix}these terms were aliased") for text in result["warnings"])


def rare_at_first_site():
    table = TABLE.copy()
    table.loc[[0, *range(100, 140)], "arm"] = "w"
    return cut(table, 97, 330)


@pytest.mark.parametrize(
    ("name", "params", "parts", "policy", "message"),
    [
        ("linear", {"folds": 100}, PARTS, GUARDED, "with fold 1 held out.*min_rows"),
        ("linear", {"folds": 10}, PARTS, Policy(), "site0.*min_rows|min_level_count"),
        ("glm", {"folds": "site"}, cut(TABLE, 5, 200, 400), GUARDED, "site0.*min_rows"),
        ("trees", {"folds": "site"}, cut(TABLE, 5, 100, 200, 400), GUARDED, "site0.*min_rows"),
        ("trees", {"folds": "site"}, PARTS, GUARDED, "fewer than 3 sites"),
        (
            "trees",
            {"folds": "site"},
            cut(TABLE, 100, 200, 400),
            Policy(counts="pooled", require_secure=True),
            "require_secure",
        ),
        (
            "glm",
            {"formula": "event ~ arm", "folds": "site"},
            rare_at_first_site(),
            GUARDED,
            "'arm'",
        ),
    ],
)
def test_a_policy_refuses(run, name, params, parts, policy, message):
    with pytest.raises(PolicyError, match=message):
        run(name, JOBS[name] | params, parts, policy)


@pytest.mark.parametrize("feature", ["arm", "flag"])
@pytest.mark.slow
def test_a_level_that_is_rare_on_one_side_of_a_fold_is_refused(run, folds, feature):
    def attempt(in_first_fold, elsewhere, policy):
        rows = [
            *np.flatnonzero(folds == 0)[:in_first_fold],
            *np.flatnonzero(folds == 1)[:elsewhere],
        ]
        rows += list(np.flatnonzero(folds == 2)[:elsewhere])
        table = TABLE.assign(flag=0.0)
        table.loc[rows, ["arm", "flag"]] = "a", 1.0
        return run(
            "glm", {"formula": f"squared ~ {feature}", "folds": 3}, cut(table, 97, 330), policy
        )

    assert attempt(1, 9, GUARDED)["n"] == 600
    with pytest.raises(PolicyError, match=f"with fold 1 held out.*'{feature}'"):
        attempt(1, 9, Policy(counts="pooled", min_difference=1))
    with pytest.raises(PolicyError, match=f"with fold 1 held out.*'{feature}'"):
        attempt(9, 1, GUARDED)


@pytest.mark.slow
def test_trees_hold_out_each_of_four_guarded_sites(run):
    result = run("trees", TREES | {"folds": "site"}, cut(TABLE, 100, 200, 400), GUARDED)
    assert scores_of(result["cross_validation"][0], "n") == [100, 100, 200, 200]


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("trees", {"search": {"label": ["a"]}}, "cannot vary 'label', only rounds"),
        ("trees", {"search": {"depth": [2, 0]}}, "a value in `search` is not valid: depth"),
        ("trees", {"search": {"depth": []}}, "search"),
        ("trees", {"search": {"depth": [1] * 20, "rounds": [1] * 20}}, "more than 256"),
        ("trees", {"folds": 1}, "folds"),
        ("trees", {"folds": "site"}, "two sites or more"),
        ("linear", {"folds": 100, "where": "id < 5"}, "one of the 100 folds has no rows"),
        ("glm", {"search": {"link": ["logit", "sqrt"]}}, "takes the links"),
        ("glm", {"search": {"formula": ["event ~ a", "event ~ gappy"]}}, "drop different rows"),
        ("glm", {"search": {"formula": ["event ~ a", "I(b > 0) ~ a"]}}, "the same response"),
    ],
)
def test_bad_params_are_refused(run, name, params, message):
    with pytest.raises(InputError, match=message):
        run(name, JOBS[name] | params, [TABLE])
