"""The pieces of LINE: its step, its sampling, its damping and its messages."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit

from plait.algorithms.graph_embedding.damping import damping_factors, first_order_curvature
from plait.algorithms.graph_embedding.export import balancing_matrix
from plait.algorithms.graph_embedding.graph import agree_on_graph
from plait.algorithms.graph_embedding.kernel import descend, draw, workspace
from plait.algorithms.graph_embedding.plan import make_plan
from plait.federation import FederatedTable
from plait.parameters.partitions import by_range
from plait.policy import OPEN
from plait.readers import MemorySource
from tests.support.ranks import run_ranks


@pytest.mark.parametrize("dim", [3, 20, 128])
def test_the_compiled_loop_takes_the_papers_steps(dim):
    rng = np.random.default_rng(0)
    copy = workspace(12, dim)
    vectors = copy[:, :dim]
    vectors[:] = rng.normal(0, dim**-0.5, (12, dim))
    sources, targets, pool = np.uint32([0, 1, 0, 2]), np.uint32([3, 4, 5, 0]), np.uint32([7, 8, 9])
    expected, loss = vectors.astype(float), 0.0
    for u, v, rate in zip(sources, targets, [0.4, 0.3, 0.2, 0.1], strict=True):
        move = np.zeros(dim)
        for t, label in [(v, 1), *((t, 0) for t in pool)]:
            guess = expit(expected[u] @ expected[t])
            loss -= np.log(guess if label else 1 - guess)
            move += rate * (label - guess) * expected[t]
            expected[t] += rate * (label - guess) * expected[u]
        expected[u] += move
    assert descend(copy, sources, targets, pool, 3, 0.4, 0.0) == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


@pytest.mark.parametrize("count", [1, 7, 5000])
def test_a_draw_is_within_two_of_each_weights_share_and_shuffled(count):
    rng = np.random.default_rng(count)
    weights = rng.pareto(1, 300) * (rng.random(300) < 0.7)
    weights[[0, -1]] = 0
    picks = draw(rng, count, 300, np.cumsum(weights))
    counts = np.bincount(picks, minlength=300)
    assert np.abs(counts - count * weights / weights.sum()).max() < 2
    assert not counts[weights == 0].any()
    assert count < 100 or abs(np.corrcoef(picks, np.arange(count))[0, 1]) < 0.05


@pytest.mark.parametrize("directed", [True, False])
def test_edges_are_drawn_by_pooled_weight_however_they_are_spread(redis_url, directed):
    parts = [[("a", "b", 1), ("b", "c", 0), ("c", "a", 1)], [], [("a", "d", 6), ("d", "c", 2)]]
    expected = np.zeros((4, 4))
    expected[[0, 2, 0, 3], [1, 0, 3, 2]] = [0.1, 0.1, 0.6, 0.2]
    expected = expected if directed else (expected + expected.T) / 2

    def body(group):
        rows = [dict(zip("uvw", edge, strict=True)) for edge in parts[group.rank]]
        data = FederatedTable(group, MemorySource(rows, "s"), OPEN)
        task = SimpleNamespace(data=data, rank=group.rank, size=group.size)
        graph = agree_on_graph(task, weighted=True, directed=directed)
        np.testing.assert_allclose(graph.degrees, [expected.sum(1), expected.sum(0)])
        plan = make_plan(50_000, graph.shares, 4, dim=2, learning_rate=1)
        counts = np.zeros((4, 4))
        if quota := plan.quotas[group.rank]:
            np.add.at(counts, tuple(graph.draw_edges(np.random.default_rng(1), quota)), 1)
        return counts / 50_000

    drawn = sum(run_ranks(redis_url, 3, body))
    np.testing.assert_allclose(drawn, expected, atol=0.006)
    assert (drawn[expected == 0] == 0).all()


@pytest.mark.parametrize("samples", [1, 7, 1000, 20_000_003])
def test_a_plan_draws_every_sample_and_none_of_its_steps_is_empty(samples):
    plan = make_plan(samples, np.array([0.5, 0, 0.499, 0.001]), 5000, dim=128, learning_rate=0.025)
    counts = np.array([plan.samples(step) for step in range(plan.steps)])
    assert counts.sum() == samples
    assert counts.sum(axis=1).min() > 0
    assert not counts[:, 1].any()
    assert (plan.rate(0), plan.rate(plan.steps)) == (0.025, pytest.approx(0.025e-4))


def test_rare_nodes_add_up_hubs_average_by_their_samples_and_one_task_is_undamped():
    own, others = np.array([1e-4, 100, 300, 50]), np.array([1e-4, 300, 100, 0])
    np.testing.assert_allclose(
        damping_factors(own, others, np.ones(1))[:, 0], [1, 0.25, 0.75, 1], 1e-3
    )


def test_order_1_is_damped_more_once_its_vectors_are_long():
    tiny, short, long, longer = (
        first_order_curvature(np.full((9, 4), cell, "f4")) for cell in (0, 0.1, 1, 2)
    )
    assert 0 < tiny == short < long == pytest.approx(longer / 4)


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [([1], [1, 7], {0: ([1], [1]), 1: ([], [7])}), ([1], [], {0: ([1], [])}), ([], [], {})],
)
def test_one_message_a_partition_carries_input_and_output_deltas(inputs, outputs, expected):
    rows = np.array(sorted([2 * n for n in inputs] + [2 * n + 1 for n in outputs]), np.int64)
    sent = {
        key.id: tuple([row // 2 for row in rows[where] if row % 2 == side] for side in (0, 1))
        for key, where in by_range("order2", (2 * 15, 2), 3, (2 * 5, 2)).split(rows)
    }
    assert sent == expected


def test_inputs_that_drifted_against_the_outputs_come_out_with_the_same_geometry():
    rng = np.random.default_rng(0)
    inputs, outputs = rng.normal(size=(2, 500, 4)) + np.array([5, 0, 0, 0])
    drift = np.eye(4) + 0.2 * rng.normal(size=(4, 4))
    calm = inputs @ balancing_matrix(inputs, outputs)
    drifted = inputs @ drift @ balancing_matrix(inputs @ drift, outputs @ np.linalg.inv(drift).T)
    np.testing.assert_allclose(drifted @ drifted.T, calm @ calm.T, atol=0.05)
    widest, second = np.linalg.svd(calm, compute_uv=False)[:2] ** 2
    assert widest / second == pytest.approx(2, rel=0.01)
