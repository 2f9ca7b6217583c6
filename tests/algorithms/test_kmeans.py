import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs

from plait.algorithms.kmeans import kmeans
from plait.algorithms.kmeans.clusters import withheld_rows
from plait.algorithms.kmeans.geometry import assign
from plait.collective import Group
from plait.errors import InputError, PolicyError
from plait.federation import People
from plait.policy import GUARDED
from plait.predict import load_model, predict
from plait.testing import run
from tests.support.splits import cuts, split

SIX = np.array([[0, 0], [0, 0.3], [0.3, 0], [9, 0], [9, 0.6], [9.6, 0]])


def noise(seed=0, rows=80):
    return np.random.default_rng(seed).normal(size=(rows, 3)) * [1, 2, 3] + [0, 10, -5]


def lloyd(x, init, max_iter=300, tol=0):
    return KMeans(len(init), init=init, n_init=1, max_iter=max_iter, tol=tol).fit(x)


@settings(max_examples=20)
@given(
    st.integers(0, 99),
    cuts(80),
    st.sampled_from([1, 3, 5, 12]),
    st.sampled_from([1, 3, 300]),
    st.booleans(),
    st.booleans(),
)
def test_any_split_follows_lloyd_on_the_pooled_rows(seed, bounds, k, max_iter, scale, thin):
    x = noise(seed)
    x[::3, 0] = 0
    params = {"k": k, "init": x[:k].tolist(), "max_iter": max_iter, "scale": scale}
    result = run(kmeans, params, split(sparse.csr_array(x) if thin else x, bounds))
    unit = x.std(axis=0) if scale else 1
    pooled = lloyd(x / unit, x[:k] / unit, max_iter)
    np.testing.assert_allclose(result["centers"], pooled.cluster_centers_ * unit, atol=1e-10)
    assert result["counts"] == np.bincount(pooled.labels_).tolist()
    assert result["inertia"] == pytest.approx(pooled.inertia_, rel=1e-10)


@settings(max_examples=10)
@given(st.integers(0, 99), cuts(80), st.sampled_from(["k-means++", "split"]), st.booleans())
def test_a_start_depends_on_neither_the_split_nor_the_format(seed, bounds, init, thin):
    x, params = noise(seed), {"k": 5, "init": init, "max_iter": 1}
    parts = split(sparse.csr_array(x) if thin else x, bounds)
    whole, cut = (run(kmeans, params, given, seed=seed) for given in ([x], parts))
    np.testing.assert_allclose(cut["centers"], whole["centers"], atol=1e-10)


@pytest.mark.parametrize("init", ["k-means++", "split"])
def test_a_start_finds_clusters_that_lie_at_different_sites(init):
    x, truth = make_blobs([200, 30, 90, 40, 120, 60], n_features=5, shuffle=False, random_state=1)
    result = run(kmeans, {"k": 6, "init": init}, [x[:250], x[:0], x[250:]])
    assert sorted(result["counts"]) == sorted(np.bincount(truth))


@pytest.mark.parametrize("init", ["auto", "split"])
def test_six_points_make_two_clusters_in_two_iterations(init):
    result = run(kmeans, {"k": 2, "max_iter": 2, "init": init}, split(SIX, [0, 1, 1, 4, 6]))
    np.testing.assert_allclose(sorted(result["centers"]), [[0.1, 0.1], [9.2, 0.2]], atol=1e-12)
    assert result["counts"] == [3, 3]


@pytest.mark.parametrize("init", ["auto", "split"])
def test_identical_points_leave_a_cluster_empty(init):
    x = np.array([[0, 0.1]] * 3)
    result = run(kmeans, {"k": 2, "init": init}, [x[:1], x[1:]])
    assert (result["counts"], result["inertia"]) == ([3, 0], pytest.approx(0))
    np.testing.assert_allclose(result["centers"], x[:2])
    assert "1 cluster(s) have no rows" in result["warnings"][0]


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_an_offset_of_a_billion_costs_no_digits(form):
    x = noise() + 1e9
    result = run(kmeans, {"k": 3, "init": x[:3].tolist()}, [form(x[:1]), form(x[1:])])
    pooled = lloyd(x - 1e9, x[:3] - 1e9)
    assert result["inertia"] == pytest.approx(pooled.inertia_, rel=1e-10)
    assert predict(load_model(result.artifacts), form(x))["predictions"] == pooled.labels_.tolist()


def test_a_large_part_takes_the_compiled_loop_to_the_same_answer():
    x = np.hstack([noise(seed, rows=45_000) for seed in range(3)])
    init = [*x[:4].tolist(), x[0].tolist()]  # the last ties with the first, and loses
    result = run(kmeans, {"k": 5, "init": init, "max_iter": 1}, [x[:9], x[9:]])
    np.testing.assert_allclose(result["centers"][:4], lloyd(x, x[:4], 1).cluster_centers_)


@pytest.mark.parametrize("rows", [501, 21_001])
@pytest.mark.parametrize("k", [2, 4, 8, 12])
def test_a_centre_that_repeats_an_earlier_one_gets_no_rows(rows, k):
    x = np.asfortranarray(np.random.default_rng(k).normal(size=(rows, 19)))
    nearest = cdist(x, x[:k]).argmin(axis=1)
    for repeats in range(1, k + 1):
        labels, _ = assign(x, np.vstack([x[:k], x[:repeats]]))
        np.testing.assert_array_equal(labels, nearest)


def test_tol_stops_where_scikit_learn_does():
    x = noise(rows=2000)
    result = run(kmeans, {"k": 5, "init": x[:5].tolist(), "tol": 1e-2}, [x[:9], x[9:]])
    assert result["iterations"] == lloyd(x, x[:5], tol=1e-2).n_iter_ < lloyd(x, x[:5]).n_iter_


@pytest.mark.parametrize("fail_at", [3, 6])
@pytest.mark.parametrize("init", ["k-means++", "split"])
def test_a_resumed_run_gives_the_same_bytes(init, fail_at):
    params, parts = {"k": 5, "init": init}, split(noise(rows=400), [0, 150, 400])
    assert (
        run(kmeans, params, parts, fail_at=fail_at).document == run(kmeans, params, parts).document
    )


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ({"k": 7}, {}, "only 6 rows"),
        ({"k": 2, "init": [[0, 0]]}, {}, "1 centres"),
        ({"k": 1, "init": [[0, 0, 0]]}, {}, "2 numbers, for x1, x2"),
        ({"k": 1}, {"axis": "columns"}, "split by rows"),
    ],
)
def test_what_cannot_be_done_is_refused(params, options, message):
    with pytest.raises(InputError, match=message):
        run(kmeans, params, [SIX], **options)


def test_a_guarded_site_refuses_a_start_from_its_rows():
    with pytest.raises(PolicyError, match=r"row_level.*init: split"):
        run(kmeans, {"k": 2, "init": "k-means++"}, [noise()], policy=GUARDED)


def test_guarded_sites_reach_the_pooled_answer_if_no_share_of_a_cluster_is_tiny():
    x, truth = make_blobs(300, centers=4, n_features=5, random_state=1)
    result = run(kmeans, {"k": 4}, [x[:100], x[100:]], policy=GUARDED)
    means = [x[truth == cluster].mean(axis=0).tolist() for cluster in range(4)]
    np.testing.assert_allclose(sorted(result["centers"]), sorted(means), atol=1e-10)
    assert (result["init"], result["withheld"], result["warnings"]) == ("split", 0, [])


@pytest.mark.parametrize("init", ["auto", [[0, 10, -5], [400, 400, 400]]])
def test_a_guarded_outlier_is_not_sent_nor_left_over_by_subtraction(init, monkeypatch):
    x, sent, all_reduce = noise(), [], Group.all_reduce
    x[0] = 500, 600, 700

    def watched(group, values, *arguments, **options):
        sent.extend(np.ravel(values))
        return all_reduce(group, values, *arguments, **options)

    monkeypatch.setattr(Group, "all_reduce", watched)
    result = run(kmeans, {"k": 2, "init": init}, [x[:40], x[40:]], policy=GUARDED)
    assert (sorted(result["counts"]), result["withheld"]) == ([0, 77], 3)
    assert "min_level_count" in result["warnings"][-1]
    left_over = x.sum(axis=0) - np.array(result["counts"]) @ result["centers"]
    assert not np.isclose(np.vstack([result["centers"], left_over]), x[0]).any()
    assert not np.isclose(np.array(sent)[:, None], x[0] - x.mean(axis=0)).any()


@given(st.lists(st.integers(0, 4), min_size=5, max_size=30), st.integers(2, 5))
def test_no_group_of_rows_shown_or_withheld_is_too_small(labels, fewest):
    labels = np.array(labels)
    hidden = withheld_rows(labels, fewest, People(), np.bincount(labels), 1)
    sizes = [len(set(hidden)), *np.bincount(np.delete(labels, hidden))]
    assert all(size == 0 or size >= fewest for size in sizes)
    assert bool(len(hidden)) == any(0 < size < fewest for size in np.bincount(labels))
