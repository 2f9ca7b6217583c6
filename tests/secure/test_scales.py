"""The search for the largest scale, with the other ranks played by one array."""

import numpy as np
import pytest

from plait.secure.scales import NOT_FINITE, ScaleSearch, exponents_of, scales_of


def test_a_scale_is_the_exponent_rounded_up_to_a_multiple_of_4():
    x = np.ldexp(np.array([[1.0], [-1.999]]), np.arange(-1073, 1023)).ravel()
    exponents = exponents_of(scales_of(x))
    assert not (exponents % 4).any()
    fractions = np.abs(np.ldexp(x, -exponents))
    assert ((fractions >= 1 / 16) & (fractions < 1)).all()
    ends = np.array([0, 5e-324, np.finfo(float).max, -np.inf, np.nan])
    assert scales_of(ends).tolist() == [0, 1, NOT_FINITE - 1, NOT_FINITE, NOT_FINITE]


@pytest.mark.parametrize("length", [0, 1, 3, 40, NOT_FINITE + 1, 6000, 50_000])
def test_the_search_finds_every_scale_whatever_it_found_before(length):
    rng, search, rounds = np.random.default_rng(length), ScaleSearch(), []
    for _ in range(4):
        anywhere = rng.permutation(max(length, NOT_FINITE + 1))[:length] % (NOT_FINITE + 1)
        for scales in (anywhere, np.clip(anywhere + rng.integers(-2, 3, length), 0, NOT_FINITE)):
            rounds.clear()
            found = search.largest(scales.astype(np.int16), lambda words: rounds.append(1) or words)
            np.testing.assert_array_equal(found, scales)
            assert len(rounds) <= (1 if length <= 3 else 12)
