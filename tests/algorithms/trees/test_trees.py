"""The same model for any split, what the params do, and what is refused."""

from functools import partial
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import log_loss, roc_auc_score

from plait.algorithms.trees import cuts, forest, kernels, splits
from plait.algorithms.trees.warm_up import warm_up
from plait.api.tables import result_table
from plait.collective import join
from plait.collective.communicator import Communicator
from plait.errors import DataError, InputError, PolicyError
from plait.policy import GUARDED, OPEN, Policy
from plait.predict import load_model, predict
from tests.support.boosting import (
    FEATURES,
    exported,
    margins,
    matrix,
    saved,
    simulated,
    with_categories,
)
from tests.support.patients import cut, dealt

TABLE = simulated(900)
SKEWED = cut(TABLE, 1, 1, 40, 700)
SMALL = {"label": "logistic", "features": FEATURES, "rounds": 4, "depth": 3, "min_leaf": 10}


def leaf_sizes(result, table, count=len):
    leaves = exported(result).predict(matrix(with_categories(result, table)), pred_leaf=True)
    return [count(rows) for tree in leaves.T for _, rows in table.groupby(tree)]


@pytest.mark.parametrize(
    "loss",
    [
        "squared",
        *(
            pytest.param(loss, marks=pytest.mark.slow)
            for loss in ("logistic", "softmax", "poisson")
        ),
    ],
)
def test_the_bytes_are_the_same_for_any_split_any_sums_and_after_a_failure(fit, loss):
    params = SMALL | {"loss": loss, "label": loss, "weights": "w", "bins": 32, "rounds": 3}
    params |= {"subsample": 0.7, "column_sample": 0.7, "validation": 0.2, "where": "a > -2"}
    pooled = fit(params, [TABLE], seed=3)
    plain = fit(params, SKEWED, seed=3, fail_at=2)
    secure = fit(params, SKEWED, GUARDED, seed=3)
    assert (plain.sums, secure.sums) == ("plain", "secure")
    assert pooled.artifacts == plain.artifacts == secure.artifacts
    assert pooled["history"] == plain["history"] == secure["history"]
    assert fit(params, [TABLE], seed=4).artifacts["model.json"] != pooled.artifacts["model.json"]


def test_without_sampling_the_order_of_the_rows_does_not_matter(fit):
    by_label = cut(TABLE.sort_values(["logistic", "ward"]), 100, 500)
    assert fit(SMALL, by_label).artifacts == fit(SMALL, [TABLE]).artifacts


def test_features_that_are_read_in_batches_give_the_same_model(fit, monkeypatch):
    whole = fit(SMALL, [TABLE])
    monkeypatch.setattr("plait.federation.design.features._BATCH_CELLS", 1)
    assert fit(SMALL, cut(TABLE, 300)).artifacts == whole.artifacts


@pytest.mark.parametrize(("loss", "extra"), [("logistic", 0), ("squared", 1)])
@pytest.mark.slow
def test_a_tree_takes_a_round_for_each_level_and_at_most_one_more(fit, monkeypatch, loss, extra):
    calls, handshake = [], Communicator.handshake

    def record(self, what, *args):
        calls.extend([what] * (self.rank == 0 and what != "the next of task.steps()"))
        return handshake(self, what, *args)

    monkeypatch.setattr(Communicator, "handshake", record)
    params = SMALL | {"loss": loss, "label": loss, "validation": 0.1}
    fit(params | {"rounds": 1}, dealt(TABLE, 3), GUARDED)
    one = len(calls)
    fit(params | {"rounds": 4}, dealt(TABLE, 3), GUARDED)
    assert len(calls) - 2 * one == 3 * (params["depth"] + extra)


def test_a_levels_plain_sum_of_300_kb_is_not_cut_into_chunks(fit, monkeypatch):
    monkeypatch.delattr(Communicator, "handshake_and_reduce")
    monkeypatch.setattr("plait.testing.join", partial(join, shared_memory=False))
    params = {"loss": "squared", "label": "squared", "features": ["a", "b", "w"], "rounds": 1}
    assert len(saved(fit(params, dealt(TABLE, 3)))["trees"][0]["left"]) > 80


@pytest.mark.parametrize("seed", range(4))
def test_bins_have_enough_rows_and_about_equal_counts(fit, seed):
    rng = np.random.default_rng(seed)
    rows, bins, fewest = 2000, int(rng.integers(8, 40)), int(rng.integers(1, 12))
    smooth = {
        "normal": rng.normal(size=rows),
        "far": 1e6 + rng.normal(0, 50, rows),
        "tiny": rng.normal(size=rows) * 1e-30,
        "tailed": rng.standard_cauchy(rows) ** 3,
    }
    table = pd.DataFrame(smooth).assign(few=rng.integers(-3, 4, rows) * 0.1)
    table["spiky"] = np.where(rng.random(rows) < 0.7, 0.0 * rng.normal(size=rows), table.far)
    table["label"] = rng.integers(2, size=rows)
    params = {"rounds": 1, "bins": bins, "min_leaf": fewest}
    counts = {
        name: np.bincount(np.searchsorted(np.float32(own), np.float32(table[name]), side="right"))
        for name, own in saved(fit(params, cut(table, 10)))["cuts"].items()
    }
    assert all(len(each) <= bins and each.min() >= fewest for each in counts.values())
    assert all(counts[name].max() <= 1.5 * rows / bins for name in smooth)
    assert list(counts["few"]) == list(table.few.value_counts().sort_index())
    assert counts["spiky"][0] == (table.spiky == 0).sum()
    assert len(counts["spiky"]) > bins / 2


def test_early_stopping_keeps_the_best_rounds(fit):
    params = SMALL | {"rounds": 200, "depth": 6, "learning_rate": 0.5, "validation": 0.3}
    result = fit(params | {"early_stopping": 3}, cut(TABLE, 300), fail_at=3)
    losses = [entry["validation_loss"] for entry in result["history"]]
    assert result["rounds"] == np.argmin(losses) + 1 == len(losses) - 3
    assert saved(result) == saved(fit(params | {"rounds": result["rounds"]}, [TABLE]))
    # The loss over all rows is a mixture of the two, in the shares that were asked for.
    best = result["history"][result["rounds"] - 1]
    whole = log_loss(TABLE.logistic, 1 / (1 + np.exp(-margins(result, TABLE))))
    share = (whole - best["loss"]) / (best["validation_loss"] - best["loss"])
    assert share * len(TABLE) == pytest.approx(round(share * len(TABLE)), abs=1e-3)
    assert share == pytest.approx(0.3, abs=0.05)


def test_the_figures_and_the_table_name_the_features(fit):
    table = TABLE.rename(columns={"gappy": "<b>gappy"})
    result = fit(SMALL | {"features": ["a", "<b>gappy"], "early_stopping": 9}, [table])
    curve, bars = (
        list(ElementTree.fromstring(result.artifacts[name]).itertext())
        for name in ("learning_curve.svg", "importance.svg")
    )
    assert {"training", "held out", "Log loss"} <= set(curve)
    assert bars[2::2] == list(result["importance"]) == ["<b>gappy", "a"]
    assert list(map(float, bars[3::2])) == pytest.approx([*result["importance"].values()], rel=0.01)
    assert result_table("trees", result).rows() == list(result["importance"].items())


def test_a_tree_sees_its_share_of_the_rows_and_features(fit):
    params = {"loss": "squared", "label": "squared", "subsample": 0.5, "column_sample": 0.34}
    trees = saved(fit(SMALL | params | {"rounds": 8}, [TABLE]))["trees"]
    rows = [tree["hessian"][0] for tree in trees]
    used = [{f for f, at in zip(t["feature"], t["left"], strict=True) if at > 0} for t in trees]
    assert rows == pytest.approx([450] * 8, abs=50)
    assert len(set(rows)) > 4
    assert max(map(len, used)) == 2 < len(set().union(*used))


@pytest.mark.slow
def test_a_whole_weight_acts_as_that_many_rows(fit):
    table = TABLE.round().assign(w=np.arange(len(TABLE)) % 3)
    params = SMALL | {"min_leaf": 1}
    weighted = fit(params | {"weights": "w"}, [table])
    repeated = fit(params, [table.loc[table.index.repeat(table.w)]])
    np.testing.assert_allclose(margins(weighted, table), margins(repeated, table), atol=1e-6)


@pytest.mark.parametrize(("factor", "shift"), [(1e-9, 0), (1e12, 0), (1, 1e9)])
@pytest.mark.slow
def test_the_labels_unit_does_not_matter(fit, factor, shift):
    params = SMALL | {"loss": "squared", "label": "squared"}
    scaled = fit(params, [TABLE.assign(squared=TABLE.squared * factor + shift)])
    expected = margins(fit(params, [TABLE]), TABLE)
    np.testing.assert_allclose((margins(scaled, TABLE) - shift) / factor, expected, atol=1e-5)


def test_rows_with_missing_values_and_new_levels_are_predicted(fit):
    model = load_model(fit(SMALL, [TABLE]).artifacts)
    row = dict(TABLE[FEATURES].iloc[0])
    rows = [dict.fromkeys(FEATURES), row | {"a": 1e300}, row | {"a": 9}, row | {"ward": None}]
    outputs = predict(model, rows)
    assert outputs["classes"] == ["no", "yes"]
    assert np.isfinite(outputs["scores"]).all()
    assert outputs["scores"][1] == outputs["scores"][2]
    with pytest.raises(DataError, match="'ward' has a level that the model has not seen"):
        predict(model, [row | {"ward": "new"}])
    ignored = predict(model, [row | {"ward": "new"}], unknown="ignore")
    assert ignored["scores"] == outputs["scores"][3:]


@pytest.mark.slow
def test_a_derived_column_is_derived_again_for_new_rows(fit):
    params = SMALL | {"features": ["product", "ward"]}
    derived = fit(params, [TABLE], derive={"product": "a * b"})
    stored = TABLE.assign(product=TABLE.a * TABLE.b)
    assert list(margins(derived, TABLE)) == list(margins(fit(params, [stored]), stored))


def test_guarded_sites_get_coarse_bins_large_leaves_and_no_rare_level(fit):
    table = TABLE.assign(odd=0.0, name=[f"person {row}" for row in TABLE.index])
    table.loc[0, ["ward", "odd"]] = "annex", 1.0
    params = SMALL | {"features": [*FEATURES, "odd", "name"], "bins": 200, "min_leaf": 1}
    result = fit(params | {"depth": 8}, dealt(table, 3), GUARDED)
    assert result["warnings"] == [
        "these features have no split with `min_leaf` rows a side: odd, name",
        "the rarest levels of these features count as missing: ward",
        "`bins` is 32, the limit under the sites' policies",
        "`min_leaf` is 10, the limit under the sites' policies",
    ]
    assert max(map(len, saved(result)["cuts"].values())) < 32
    assert min(leaf_sizes(result, table)) == 10
    for document in (result.document, *result.artifacts.values()):
        assert b"annex" not in document
        assert b"person" not in document

    inputs = {f"j1/{name}": content for name, content in result.artifacts.items()}
    new = table[:200]
    scores = fit({"model": "j1"}, dealt(new, 3), GUARDED, "evaluate", inputs=inputs)
    low, high = scores["auc_bounds"]
    assert low - 1e-12 <= roc_auc_score(new.logistic, margins(result, new)) <= high + 1e-12
    expected = log_loss(new.logistic, 1 / (1 + np.exp(-margins(result, new))))
    assert (scores["n"], scores["log_loss"]) == (200, pytest.approx(expected))


def test_with_a_unit_a_leaf_has_enough_people(fit):
    table = TABLE.assign(id=TABLE.index // 3, a=np.repeat(TABLE.a[:300].to_numpy(), 3))
    policy = Policy(unit="id", counts="pooled")
    result = fit(SMALL | {"depth": 8}, cut(table, 300, 600), policy)
    assert min(leaf_sizes(result, table, lambda rows: rows.id.nunique())) >= 10


@pytest.mark.parametrize(
    ("params", "sites", "policy", "options", "rule"),
    [
        ({}, 2, GUARDED, {}, "row_level"),
        ({}, 3, GUARDED, {"sums": "plain"}, "row_level"),
        ({}, 3, [OPEN, GUARDED, Policy()], {}, "counts: pooled"),
        ({"features": ["a", "site"]}, 3, GUARDED, {}, "row_level"),
        ({"validation": 0.004}, 3, GUARDED, {}, "`validation` held out.*min_rows"),
        ({"features": ["one"]}, 3, GUARDED, {"derive": {"one": "a > 3"}}, "min_level_count"),
    ],
)
def test_a_policy_refuses(fit, params, sites, policy, options, rule):
    with pytest.raises(PolicyError, match=rule):
        fit(SMALL | params, dealt(TABLE, sites), policy, **options)


def test_a_site_that_allows_single_rows_needs_no_secure_sums(fit):
    table = TABLE.copy()
    table.loc[0, "ward"] = "annex"
    result = fit(SMALL | {"min_leaf": 1}, cut(table, 300), Policy(row_level=True))
    assert (result["bins"], result["min_leaf"]) == (256, 1)
    assert b"annex" not in result.document


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"label": "same"}, "'same' is constant"),
        ({"label": "same", "loss": "squared"}, "'same' is constant"),
        ({"label": "softmax"}, "has 3 classes, and the logistic loss takes 2"),
        ({"loss": "squared"}, "needs a number"),
        ({"loss": "poisson", "label": "squared"}, r"row \d+: the poisson loss takes no negative"),
        ({"loss": "squared", "label": "huge"}, "too large"),
        ({"features": ["same", "empty"]}, "no usable feature"),
        ({"features": ["huge"]}, "row 1: 'huge' is beyond the range of 32-bit floats"),
        ({"subsample": 0.01}, "too few rows for two leaves"),
        ({"validation": 1e-9}, "holds out no row"),
        ({"features": ["ns(a, df=3)"]}, "takes no spline"),
        ({"bins": 257}, "bins"),
    ],
)
def test_bad_input_is_refused(fit, params, message):
    with pytest.raises((InputError, DataError), match=message):
        fit(SMALL | params, [TABLE.assign(same=0.1, empty=np.nan, huge=TABLE.w * 1e39)])


@pytest.mark.slow
def test_a_job_needs_no_loop_that_the_image_has_not_compiled(fit):
    warm_up()
    for part in (TABLE[["a", "b"]].to_numpy(), sparse.csr_array(TABLE[["a", "b"]])):
        result = fit({"loss": "squared", "label": "x1", "rounds": 2}, [part], fail_at=1)
    margins(result, part)
    members = (vars(module).values() for module in (cuts, forest, kernels, splits))
    loops = [member for each in members for member in each if hasattr(member, "signatures")]
    assert len(loops) > 10
    assert [loop for loop in loops if len(loop.signatures) > 1] == []


@pytest.mark.slow
def test_histograms_that_would_not_fit_in_memory_are_refused(fit):
    x = np.random.default_rng(0).normal(size=(9000, 30))
    with pytest.raises(InputError, match="GiB; lower `depth` or `bins`"):
        fit({"loss": "squared", "label": "x1", "depth": 20, "min_leaf": 1}, [x])
