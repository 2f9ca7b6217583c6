import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

from plait.algorithms.mlp.examples import Batches, shuffle
from plait.algorithms.mlp.network import Network
from tests.support.splits import cuts


def summed_loss(flat, widths, x, targets):
    for depth in range(len(widths) - 1):
        block, flat = np.split(flat, [(widths[depth] + 1) * widths[depth + 1]])
        x = np.c_[np.maximum(x, 0) if depth else x, np.ones(len(x))] @ block.reshape(
            -1, widths[depth + 1]
        )
    if widths[-1] == 1:
        return ((x[:, 0] - targets) ** 2).sum() / 2
    return (special.logsumexp(x, axis=1) - x[np.arange(len(x)), targets]).sum()


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("widths", [[4, 3], [4, 5, 3], [4, 5, 4, 1]])
def test_the_gradient_is_that_of_finite_differences(widths, form):
    rng, network = np.random.default_rng(0), Network(widths)
    network.weights[:] = rng.normal(size=len(network.weights))
    x, targets = rng.standard_normal((7, 4), np.float32), rng.integers(3, size=7)
    gradient, flat = np.empty_like(network.weights), network.weights.astype(float)
    loss = network.gradient(form(x), targets, -2, out=gradient)
    assert loss == pytest.approx(summed_loss(flat, widths, x, targets), rel=1e-5)
    slopes = [
        summed_loss(flat + nudge, widths, x, targets)
        - summed_loss(flat - nudge, widths, x, targets)
        for nudge in 1e-6 * np.eye(len(flat))
    ]
    assert_allclose(gradient, -2 * np.array(slopes) / 2e-6, rtol=1e-4, atol=1e-4)


@given(st.integers(1, 300), st.integers(0, 99))
def test_a_shuffle_is_a_permutation(count, seed):
    moved = shuffle(np.arange(count), count, np.random.SeedSequence(seed))
    assert sorted(moved) == list(range(count))


def test_a_batch_of_a_sorted_table_is_a_fair_sample():
    batches = Batches(range(10_000), 10_000, 0, 100, seed=0)
    means = [batches.at(step)[0].mean() for step in range(400)]
    assert np.std(means) == pytest.approx(10_000 / np.sqrt(12 * 100), rel=0.15)


@given(cuts(23), st.integers(1, 30))
def test_each_epoch_takes_every_training_row_once_however_the_table_is_split(bounds, size):
    whole = Batches(range(23), 23, 0.2, size, seed=3)
    owns = list(map(range, bounds, bounds[1:]))
    parts = [Batches(own, 23, 0.2, size, seed=3) for own in owns]
    assert_array_equal(np.concatenate([part.is_held_out for part in parts]), whole.is_held_out)
    assert whole.is_held_out.sum() == 5
    taken = []
    for step in range(2 * whole.per_epoch):
        rows, count = whole.at(step)
        shares = [part.at(step)[0] + own.start for part, own in zip(parts, owns, strict=True)]
        assert sorted(np.concatenate(shares)) == sorted(rows)
        assert len(rows) == count <= size
        taken += list(rows)
    assert sorted(taken[:18]) == sorted(taken[18:]) == list(np.flatnonzero(~whole.is_held_out))
