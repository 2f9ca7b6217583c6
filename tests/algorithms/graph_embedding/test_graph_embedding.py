import io

import numpy as np
import pytest

from plait import testing
from plait.algorithms.graph_embedding import graph_embedding
from plait.errors import DataError, InputError, PolicyError
from plait.policy import GUARDED
from tests.support.graphs import communities, vectors_of

SMALL = {"dim": 8, "samples": 2000}


@pytest.fixture
def embed(redis_url, tmp_path):
    def run(params, *texts, **options):
        paths = [tmp_path / f"part{rank}.txt" for rank in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return testing.run(graph_embedding, params, paths, redis_url=redis_url, **options)

    return run


@pytest.mark.parametrize(("order", "tasks"), [(1, 4), (2, 4), ("both", 1)])
def test_communities_come_apart_though_hubs_join_them(embed, order, tasks):
    lines = communities(nodes=200, groups=4, edges=4000)
    parts = ["".join(lines[rank * 4000 // tasks :][: 4000 // tasks]) for rank in range(tasks)]
    result = embed({"order": order, "dim": 16, "samples": 600_000}, *parts)
    ids, vectors = vectors_of(result.artifacts)
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest = (units @ units.T - 2 * np.eye(len(ids))).argmax(axis=1)
    groups = np.array(ids, int) % 4
    assert (groups[nearest] == groups).mean() > 0.9
    assert (result["nodes"], result["edges"], vectors.shape) == (200, 4000, (200, 16))
    assert result["loss"] < result["loss_history"][0] < 6 * np.log(2) + 0.01
    assert result.metrics["samples_per_second"] > 0
    assert result.metrics["loss"] == pytest.approx(result["loss"], rel=0.05)


def test_every_node_gets_one_finite_vector_that_gensim_loads(embed, tmp_path):
    from gensim.models import KeyedVectors

    first = "007\t7\n7\t7\n7\t007\n7\t007\n東京\tonly target\nonly_target\t7\nidle\t7\t0\n"
    result = embed(SMALL | {"directed": True}, first, "", 'nan "q" 2.5\n')
    ids, vectors = vectors_of(result.artifacts)
    assert ids == ['"q"', "007", "7", "idle", "nan", "only target", "only_target", "東京"]
    assert np.isfinite(vectors).all()
    assert vectors.any(axis=1).all()
    (tmp_path / "out.txt").write_bytes(result.artifacts["embeddings.txt"])
    loaded = KeyedVectors.load_word2vec_format(tmp_path / "out.txt")
    assert loaded.index_to_key == [*ids[:5], "only_target_", *ids[6:]]
    np.testing.assert_array_equal(loaded.vectors, vectors)


def test_inputs_start_alike_however_the_edges_are_spread(embed):
    params, lines = (
        {"order": 1, "dim": 8, "samples": 1, "learning_rate": 1e-30},
        communities(30, 3, 90),
    )
    whole = embed(params, "".join(lines)).artifacts
    assert embed(params, *("".join(lines[n::3]) for n in range(3))).artifacts == whole
    assert embed(params, "".join(lines), seed=1).artifacts != whole
    start = np.load(io.BytesIO(whole["embeddings.npy"]))
    assert -0.5 / 8 <= start.min() < -0.4 / 8 < 0.4 / 8 < start.max() < 0.5 / 8


def test_a_run_gives_the_same_bytes_from_a_checkpoint(embed):
    params, lines = SMALL | {"order": "both", "dim": 5}, communities(30, 3, 90)
    parts = "".join(lines[:20]), "".join(lines[20:])
    calm, broken = embed(params, *parts), embed(params, *parts, fail_at=9)
    assert (broken.document, broken.artifacts) == (calm.document, calm.artifacts)
    _, vectors = vectors_of(calm.artifacts)
    np.testing.assert_allclose(np.linalg.norm(vectors[:, :2], axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(vectors[:, 2:], axis=1), 1, rtol=1e-5)
    assert calm.records["matrix", "order2"]["shape"] == [60, 3]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("# none\n", "part0.txt; site 'site1', part1.txt: the graph is empty"),
        ("a b 0\nb c 0\n", "part1.txt: the graph has only edges of weight 0"),
        ("a b\nb b\n", "part1.txt: the graph is too small to sample"),
        ("a b\nb c -1\n", "site 'site1', part1.txt, line 2: the weight is negative"),
    ],
)
def test_a_graph_that_cannot_be_used_is_refused_with_its_place(embed, second, message):
    with pytest.raises(DataError, match=message):
        embed(SMALL, "", second)


def test_divergence_is_an_error_and_a_guarded_site_keeps_its_ids(embed):
    text = "".join(communities(30, 3, 90))
    with pytest.raises(InputError, match="diverged; use a `learning_rate` below 1000"):
        embed(SMALL | {"learning_rate": 1000}, text, text)
    with pytest.raises(PolicyError, match="`row_level`: node ids"):
        embed(SMALL, text, policy=GUARDED)
