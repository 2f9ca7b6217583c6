import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from plait.errors import InputError, TransportError
from plait.tail import ThresholdEncoder, Update
from plait.transport import values


@pytest.mark.parametrize("sign", [1, -1])
def test_an_element_over_the_threshold_moves_by_exactly_one_threshold(sign):
    encoder = ThresholdEncoder(6, 0.001, codec="threshold")
    message = encoder.encode(sign * np.array([1, 2, 0, 0, -1, -1]))
    assert message.data.view("<i4").tolist() == [sign * word for word in (1, 2, -5, -6)]
    assert_allclose(encoder.residual, sign * np.array([0.999, 1.999, 0, 0, -0.999, -0.999]))
    target = message.decode()
    assert_array_equal(target, sign * np.array([0.001, 0.001, 0, 0, -0.001, -0.001]))
    message.add_into(target)
    assert_array_equal(target, sign * np.array([0.002, 0.002, 0, 0, -0.002, -0.002]))


def test_nothing_is_sent_below_the_threshold():
    update = [0.0001, -0.0001, 0, 0, 0.0001, -0.0001]
    encoder = ThresholdEncoder(6, 0.001)
    assert not encoder.encode(update)
    assert encoder.residual.tolist() == update


@pytest.mark.parametrize(
    ("second", "count", "sent", "left"), [(0, 2, 0, 0), (-0.0006, 3, -0.0005, -0.0001)]
)
def test_a_bitmap_has_whole_steps_and_a_negative_half_step(second, count, sent, left):
    encoder = ThresholdEncoder(6, 0.001, codec="bitmap")
    message = encoder.encode(np.array([0, second, 0.001, -0.001, 0, 0], np.float32))
    assert (message.nbytes, message.count) == (4, count)
    assert_allclose(message.decode(), [0, sent, 0.001, -0.001, 0, 0], rtol=0, atol=1e-8)
    assert_allclose(encoder.residual, [0, left, 0, 0, 0, 0], rtol=0, atol=1e-8)


@pytest.mark.parametrize(("low", "high", "t"), [(0, 1, 0.1), (-1, -0.5, 0.1), (-1, 1, 0.001)])
def test_a_bitmap_is_what_the_rule_says_and_loses_nothing(low, high, t):
    update = np.random.default_rng(0).uniform(low, high, 10_000)
    encoder = ThresholdEncoder(10_000, t)
    message = encoder.encode(update)
    assert (message.kind, message.nbytes) == ("bitmap", 2500)
    rule = np.select([update >= t, update <= -t, update <= -t / 2], [t, -t, -t / 2])
    assert_array_equal(message.decode(), rule)
    assert_array_equal(encoder.residual, update - rule)


@pytest.mark.parametrize(("over", "kind"), [(10, "threshold"), (11, "bitmap"), (160, "bitmap")])
def test_the_smaller_form_is_chosen_and_the_switch_loses_nothing(over, kind):
    update = (np.arange(160) < over).astype(float)
    encoder = ThresholdEncoder(160, 1)
    message = encoder.encode(update)
    assert message.kind == kind
    assert_array_equal(message.decode(), update)
    assert not encoder.residual.any()


def test_clipping_comes_every_fifth_step_and_reports_what_it_drops():
    encoder = ThresholdEncoder(3, 0.1, clip=5, codec="threshold")
    update = np.array([1.1, -1.1, 0.3])
    for _ in range(4):
        encoder.encode(update)
        assert_allclose(encoder.residual, [1, -1, 0.2], atol=1e-12)
        update = np.array([0.1, -0.1, 0.1])
    encoder.encode(update)
    assert_allclose(encoder.residual, [0.5, -0.5, 0.2], atol=1e-12)
    assert_allclose(encoder.dropped, [0.5, -0.5, 0], atol=1e-12)


SETTINGS = st.fixed_dictionaries(
    {"codec": st.sampled_from(["auto", "threshold", "bitmap"]), "clip": st.sampled_from([None, 5])}
)
CONTROLS = st.sampled_from([{}, {"threshold": 0.25}, {"mode": "adaptive"}, {"fraction": 0.3}])
UPDATES = arrays(
    st.sampled_from([np.float32, np.float64]),
    st.tuples(st.integers(1, 12), st.integers(0, 70)),
    elements=st.floats(-64, 64, width=32),
)


@settings(max_examples=150)
@given(UPDATES, SETTINGS, CONTROLS)
def test_sent_plus_residual_is_the_input(updates, options, control):
    encoder = ThresholdEncoder(updates.shape[1], **options, **control)
    sent = np.zeros(updates.shape[1])
    for update in updates:
        Update.from_bytes(encoder.encode(update).to_bytes()).add_into(sent)
    dropped = 0 if encoder.dropped is None else encoder.dropped
    rounding = (
        4 * updates.shape[0] * np.finfo(updates.dtype).eps * np.abs(updates).sum(0).max(initial=0)
    )
    total = updates.sum(0, dtype=np.float64)
    assert_allclose(sent + encoder.residual + dropped, total, rtol=0, atol=rounding)


def fractions_sent(encoder, scales):
    rng = np.random.default_rng(0)
    draws = (rng.standard_normal(encoder.size, np.float32) * scale for scale in scales)
    return np.array([encoder.encode(draw).count / encoder.size for draw in draws])


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e12])
def test_the_default_needs_no_tuning_for_the_scale(scale):
    sent = fractions_sent(ThresholdEncoder(20_000), [scale] * 200)
    assert sent[0] == 3e-3
    assert (sent[100:] > 3e-3).mean() == pytest.approx(0.5, abs=0.1)
    assert 2e-3 < sent[100:].mean() < 5e-3


def test_a_target_fraction_is_met_and_the_adaptive_mode_keeps_to_its_band():
    sent = fractions_sent(ThresholdEncoder(20_000, fraction=0.02), [1] * 200)
    assert sent[100:].mean() == pytest.approx(0.02, rel=0.15)
    sent = fractions_sent(ThresholdEncoder(20_000, 0.5, mode="adaptive"), [1] * 300)
    assert sent[0] > 0.5
    assert 1e-4 <= sent[200:].mean() <= 1e-2


def test_the_threshold_halves_in_twenty_steps():
    encoder = ThresholdEncoder(1000, 8.0, mode="adaptive")
    fractions_sent(encoder, [0] * 20)
    assert encoder.threshold == pytest.approx(4, rel=1e-5)


def test_the_threshold_waits_for_a_first_update_and_follows_a_leap_in_scale():
    encoder = ThresholdEncoder(20_000)
    assert not fractions_sent(encoder, [0] * 3).any()
    assert encoder.threshold is None
    assert fractions_sent(encoder, [1e-9] * 30 + [1])[-1] == 3e-3


def test_updates_to_fewer_elements_than_the_target_still_arrive():
    update = np.zeros(20_000, np.float32)
    update[:5] = [1, -2, 3, -4, 5]
    encoder = ThresholdEncoder(20_000)
    encoder.encode(np.random.default_rng(0).standard_normal(20_000, np.float32) / 100)
    for _ in range(500):
        encoder.encode(update)
    assert np.abs(encoder.residual[:5]).sum() < 0.3 * 500 * 15


def test_a_few_large_elements_are_not_held_to_the_pace_of_the_many():
    update = np.random.default_rng(0).standard_normal(20_000, np.float32)
    update[:2] = [10_000, -5000]
    encoder, sent = ThresholdEncoder(20_000), np.zeros(20_000)
    for _ in range(200):
        encoder.encode(update).add_into(sent)
    assert_allclose(sent[:2], 200 * update[:2], rtol=0.1)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
def test_a_non_finite_update_is_refused_and_changes_nothing(bad):
    encoder = ThresholdEncoder(3)
    encoder.encode(np.array([1, 2, 3], np.float32))
    before = encoder.state_dict()
    with pytest.raises(InputError, match="NaN or an infinity"):
        encoder.encode([1, bad, 1])
    np.testing.assert_equal(encoder.state_dict(), before)


def test_a_restored_encoder_goes_on_with_the_same_bytes():
    updates = np.random.default_rng(0).standard_normal((20, 500))
    first, second = ThresholdEncoder(500, clip=2), ThresholdEncoder(500, clip=2)
    for update in updates[:8]:
        first.encode(update)
    values.dump(first.state_dict(), saved := io.BytesIO())
    second.load_state_dict(values.load(io.BytesIO(saved.getvalue())))
    for update in updates[8:]:
        assert first.encode(update).to_bytes() == second.encode(update).to_bytes()
    np.testing.assert_equal(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": -1}, "size must be"),
        ({"size": 2**31}, "size must be"),
        ({"threshold": 0}, "threshold must be above 0"),
        ({"threshold": float("nan")}, "threshold must be above 0"),
        ({"fraction": 2}, "at most 1"),
        ({"mode": "fixed"}, "needs a threshold"),
        ({"mode": "adaptive", "fraction": 0.1}, "goes with mode 'target'"),
        ({"codec": "zip"}, "auto, threshold, bitmap"),
        ({"dtype": "int8"}, "float32 or float64"),
    ],
)
def test_wrong_settings_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        ThresholdEncoder(**{"size": 4} | options)


def test_an_update_of_another_size_or_type_is_refused():
    with pytest.raises(InputError, match="takes 4 elements, not 5"):
        ThresholdEncoder(4).encode(np.ones(5))
    with pytest.raises(InputError, match="real numbers"):
        ThresholdEncoder(4).encode(np.ones(4, complex))


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("threshold", [0]),
        ("threshold", [21]),
        ("threshold", [-(2**31)]),
        ("threshold", [3, -3]),
        ("bitmap", [1]),
        ("bitmap", [1, 1 << 8]),
        ("dense", [0] * 19),
        ("sparse", [0, 20]),
        ("sparse", [0, -1]),
        ("zip", [1, 1]),
    ],
)
def test_a_decoder_checks_length_and_indices(kind, words):
    with pytest.raises(TransportError, match="damaged"):
        Update.from_form([kind, 20, 1.0, 4], np.array(words, "<i4").view(np.uint8))


@settings(max_examples=200)
@given(st.sampled_from(["threshold", "bitmap"]), st.integers(0, 60), st.binary(max_size=3))
def test_a_damaged_message_gives_a_clean_error_or_stays_within_the_array(codec, at, patch):
    message = ThresholdEncoder(20, 1, codec=codec).encode(np.arange(20) % 3).to_bytes()
    guarded = np.zeros(60)
    try:
        Update.from_bytes(message[:at] + patch + message[at + 1 :]).add_into(guarded[20:40])
    except (TransportError, InputError):
        assert not guarded.any()
    assert not guarded[:20].any()
    assert not guarded[40:].any()


def test_an_update_is_added_into_any_layout_with_a_scale():
    update = np.arange(6.0).reshape(2, 3) % 2
    for message in (Update.dense(update), ThresholdEncoder(6, 1).encode(update)):
        target = np.ones((3, 2), np.float32).T
        message.add_into(target, -0.5)
        assert_array_equal(target, 1 - update / 2)


def test_a_sum_is_sparse_while_that_is_smaller_and_exact_on_whole_numbers():
    one = np.zeros(100, np.float32)
    one[7] = 2**24 - 1
    total = Update.sum([Update.dense(one)] * 3, 100)
    assert (total.kind, total.nbytes, total.decode()[7]) == ("sparse", 12, 3 * (2**24 - 1))
    total = Update.sum([Update.dense(np.ones(100, np.float32))] * 3, 100)
    assert (total.kind, total.nbytes) == ("dense", 400)
