"""Test signals, estimates without a model, order choice and residual tests, on known plants."""

import numpy as np
import plants
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.signal import freqz, lfilter

import sysid_nn as sn
from sysid_nn.metrics import correlation_time
from sysid_nn.select.survey import survey

B, A = [0, 1, 0.5], [1, -1.5, 0.7]


def closed_loop(seed=0):
    y, (u, e) = np.zeros(1001), np.random.default_rng(seed).normal(size=(2, 1000))
    for t in range(1000):
        u[t] -= 0.6 * y[t]
        y[t + 1] = 1.1 * y[t] + u[t] + e[t]
    return sn.Data(u=u, y=y[:-1])


def two_by_two(seed, missing=0.03):
    rng = np.random.default_rng(seed)
    u = rng.normal(size=(3000, 2)) @ [[1, 0.5], [0, 1]]
    y = np.column_stack([np.roll(u[:, 0], 2) + 2 * np.roll(u[:, 1], 5), -np.roll(u[:, 1], 3)])
    y += 0.3 * rng.normal(size=y.shape)
    y[rng.random(y.shape) < missing] = u[1500] = np.nan
    return sn.Data(u=1e4 + u, y=1e-6 * y, dt=0.5)


@given(st.sampled_from([sn.prbs, sn.rbs, sn.multisine, sn.chirp, sn.steps]), st.integers(200, 300))
def test_signals_keep_their_levels_and_differ_by_channel(signal, length):
    u = signal(length, levels=(2, 5), channels=3)
    assert u.shape == (length, 3) and u.min() >= 2 and u.max() <= 5
    assert np.linalg.matrix_rank(u - u.mean(axis=0)) == 3


def test_spectra_of_the_signals():
    assert_allclose(np.abs(np.fft.rfft(sn.prbs(127)))[1:], np.sqrt(128))
    lines = np.abs(np.fft.rfft(sn.multisine(200, band=(0.1, 0.2))))
    assert_allclose(lines / lines.max(), np.isin(np.arange(101), range(10, 21)), atol=1e-9)
    for signal in (sn.rbs, sn.chirp):
        power = np.abs(np.fft.rfft(signal(2000, band=(0.2, 0.3)))) ** 2
        assert power[195:305].sum() > 0.6 * power.sum()


def test_order_of_excitation():
    t = np.arange(600)
    u = np.column_stack(
        [0 * t + 3, np.sin(t) + np.sin(0.3 * t), sn.prbs(600, order=4), sn.rbs(600)]
    )
    assert sn.pexcit(sn.Data(u=u)).tolist() == [0, 4, 14, 50]


def test_feedback_is_found_and_not_held_against_the_model():
    data = closed_loop()
    assert sn.feedback_test(data) and not sn.feedback_test(plants.linear(B, A, noise=1))
    assert sn.delayest(data) == 1
    tests = sn.resid(closed_loop(1), sn.arx(data, 1, 1))
    assert tests.passed and "feedback" in tests.verdict


@pytest.mark.parametrize("seed", range(3))
def test_a_controller_that_acts_within_the_sample_is_no_direct_term(seed):
    data = plants.controlled(seed)
    assert sn.feedback_test(data).at_once == ["u1"] and sn.delayest(data) == 1
    assert not sn.n4sid(data).D.any() and not sn.ssest(data, 2).D.any()
    assert "same sample" in repr(sn.feedback_test(data.replace(y=-data.y)))


@given(st.integers(0, 999), st.sampled_from([-1, -0.2, 0.2, 1]), st.sampled_from([1, 10]))
def test_a_direct_term_is_no_controller(seed, direct, hold):
    u, e = np.random.default_rng(seed).normal(size=(2, 500))
    u = u[np.arange(500) // hold]
    data = sn.Data(u=u, y=lfilter([0, 1], [1, -0.8], u + 0.05 * e) + direct * u)
    assert not sn.feedback_test(data).at_once


@pytest.mark.parametrize("every", [2, 5])
def test_an_output_at_a_slower_rate_is_no_sign_of_feedback(every):
    data = plants.linear([1, 0.5], [1, -0.5], n=1000, noise=0.05)
    data = data.replace(y=np.where(np.arange(1000)[:, None] % every, np.nan, data.y))
    assert not survey([data], None, None).in_closed_loop


def test_several_channels_experiments_and_gaps():
    data = [two_by_two(0), two_by_two(1)[:2000]]
    assert sn.delayest(data).tolist() == [2, 3]
    assert sn.delayest(data, per_output=True).tolist() == [[2, 5], [1, 3]]
    g = np.zeros((21, 2, 2))
    g[2, 0, 0], g[5, 0, 1], g[3, 1, 1] = 1e-6, 2e-6, -1e-6
    assert 0.6 < np.std(((found := sn.cra(data)).response - g) / found.std) < 1.4
    for estimate in (sn.spa(data), sn.etfe(data, smoothing=8)):
        truth = np.tensordot(np.exp(-0.5j * np.outer(estimate.frequency, range(21))), g, 1)
        errors = np.abs(estimate.response - truth) / estimate.magnitude_std / np.sqrt(2)
        assert 0.6 < np.sqrt(np.mean(errors**2)) < 1.4
    assert not sn.feedback_test(data)
    assert sn.order_search(data, range(3), range(1, 5)).best == {"na": 0, "nb": 3, "nk": [2, 3]}
    assert sn.resid(data, sn.arx(data, 0, 3, [2, 3])).passed


def test_noise_spectrum_and_coherence():
    data = plants.linear([2], [1], n=20000, noise=1, dt=0.1)
    for estimate in (sn.spa(data), sn.etfe(data)):
        assert_allclose([estimate.noise.mean(), estimate.coherence.mean()], [0.1, 0.8], rtol=0.05)
    series = sn.spa(sn.Data(y=data.y))
    assert_allclose(series.noise.mean(), 5, rtol=0.05)
    assert series.plot().axes and "peak" in repr(series)


def test_etfe_is_exact_on_the_lines_of_a_periodic_input():
    u = sn.multisine(650, band=(0, 0.5), period=100)
    estimate = sn.etfe(sn.Data(u=u, y=lfilter(B, A, u))[200:], period=100)
    assert_allclose(estimate.response[:25, 0, 0], freqz(B, A, estimate.frequency[:25])[1], 1e-8)
    assert np.isnan(estimate.response[25:]).all()


@given(st.integers(0, 60), st.sampled_from([0.0, 0.05]))
def test_delay(nk, noise):
    assert sn.delayest(plants.linear([0] * nk + [1, 0.5], A, noise=noise)) == nk


def test_delay_of_a_step_test():
    t = np.arange(481)
    y = 23 + 49 * (1 - np.exp(-np.maximum(t - 45, 0) / 150))
    assert sn.delayest(sn.Data(u=70.0 * (t >= 30), y=y)) == 16


def test_order_search_and_criteria_agree_with_a_direct_fit():
    u, e = np.random.default_rng(0).normal(size=(2, 1000))
    data = sn.Data(u=u, y=lfilter(B, A, u) + lfilter([1], A, e))
    search = sn.order_search(data, nk=range(3))
    assert search.best == {"na": 2, "nb": 2, "nk": 1}
    assert_allclose(search.table["loss"][0], sn.arx(data[9:], 2, 2).training.rmse ** 2, rtol=1e-8)
    row = sn.criteria(data, search.model).iloc[0]
    assert_allclose(row["FPE"], np.mean((data.y - search.model.predict(data)) ** 2) * 1007 / 993)


def test_resid_keeps_right_models_and_rejects_wrong_ones():
    right = wrong = 0
    for seed in range(40):
        w, e = np.random.default_rng(seed).normal(size=(2, 1000))
        u = lfilter([1], [1, -0.8], w)
        est, val = sn.Data(u=u, y=lfilter(B, A, u) + lfilter([1], [1, -0.9], e)).split(500)
        right += sn.resid(val, sn.oe(est, 2, 2)).passed
        wrong += sn.resid(val, sn.oe(est, 1, 1)).passed
    assert right >= 39 and wrong <= 2


def test_resid_of_exact_data_gaps_and_a_missing_direct_term():
    assert sn.resid(plants.linear([0, 1], [1, -0.5], seed=3), plants.m1()).passed
    rng = np.random.default_rng(0)
    u, e = rng.normal(size=(2, 8000))
    y = lfilter(B, A, u) + lfilter([1], A, e)
    model = sn.arx(sn.Data(u=u, y=y), 2, 2)
    assert sn.resid(sn.Data(u=u, y=np.where(rng.random(8000) < 0.1, np.nan, y)), model).passed
    data = plants.linear([1, 1], [1], noise=0.1)
    assert "most at lag 0" in sn.resid(data, sn.oe(data, 1, 0, 1)).verdict


@pytest.mark.parametrize(
    "call",
    [
        lambda d: sn.prbs(10, levels=(1, 1)),
        lambda d: sn.multisine(10, band=(0, 0.01)),
        lambda d: sn.spa(d, window=1000),
        lambda d: sn.etfe(d, period=1000),
        lambda d: sn.cra(d, lags=1000),
        lambda d: sn.delayest(sn.Data(y=d.y)),
        lambda d: sn.feedback_test(d[:8]),
        lambda d: sn.order_search(d[:12]),
        lambda d: sn.resid(d, plants.m1(), confidence=99),
        lambda d: sn.resid(d[:5], plants.m1()),
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises(sn.SysidError):
        call(plants.linear(B, A, noise=1))


def test_smooth_input_with_noise_on_the_output():
    u = sn.multisine(1000, band=(0, 0.1), period=250)
    y = lfilter([0] * 12 + [1, 0.5], np.poly([0.9, 0.7]), u)
    data = sn.Data(u=u, y=y + 0.05 * y.std() * np.random.default_rng(0).normal(size=1000))
    assert abs(sn.delayest(data)[0] - 12) <= 1
    assert sn.order_search(data).model.training.fit[0] > 90


@pytest.mark.parametrize("nk", [104, 130])
def test_a_long_delay_is_found_unasked(nk):
    u, e = sn.prbs(1000, hold=3), np.random.default_rng(0).normal(size=1000)
    assert sn.delayest(sn.Data(u=u, y=lfilter([0] * nk + [0.5], [1, -0.8], u) + 0.05 * e)) == nk


def test_a_delay_needs_an_input_that_acts():
    u, idle, e = np.random.default_rng(0).normal(size=(3, 300))
    for most, reach in [(None, 150), (20, 20)]:
        with pytest.raises(sn.DataError, match=f"No input shows any effect .* {reach} samples"):
            sn.delayest(sn.Data(u=u, y=e), max_delay=most)
    data = sn.Data(u=np.column_stack([u, idle]), y=np.roll(u, 4) + 0.1 * e)
    assert sn.delayest(data).tolist() == [4, 1]


@pytest.mark.parametrize(
    "call", [sn.delayest, sn.order_search, lambda d: sn.order_search(d, nk=1), sn.feedback_test]
)
def test_a_log_with_two_rates_is_not_called_short(call):
    data = plants.linear(B, A, noise=0.1)
    with pytest.raises(sn.DataError, match="missing so often"):
        call(data.replace(y=np.where(np.arange(len(data)) % 2, data.y.ravel(), np.nan)))


def test_a_short_record_is_answered_with_the_methods_own_settings():
    data = plants.linear(B, A, noise=0.1)[:12]
    with pytest.raises(sn.DataError, match="Lower lags,"):
        sn.cra(data)
    with pytest.raises(sn.DataError, match="Lower length or nk,"):
        sn.impulseest(data, 20, None)


def test_printed_tables_show_thresholds_and_all_columns():
    data = plants.linear(B, A, noise=0.1)
    model = sn.arx(data, 2, 2)
    tests = sn.resid(data, model)
    assert_allclose(tests.tests["fails below"], [0.002] * 5)
    assert "fails below" in str(tests)
    table = sn.criteria(data, model).sort_values("BIC")
    assert str(table).splitlines()[0].split() == list(table.columns)


@pytest.mark.parametrize("kind", ["periodic", "white", "fixed window", "etfe"])
def test_the_band_of_a_spectral_estimate_holds_a_resonance(kind):
    b, a = plants.zero_order_hold([-1, 1.5], [1, 0.85, 3], 0.1)
    inside, sizes = [], []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        u = 0.9 * sn.prbs(2040, order=8) if kind == "periodic" else rng.normal(size=2040)
        data = sn.Data(u=u, y=lfilter(b, a, u) + 0.12 * rng.normal(size=2040), dt=0.1)
        window = 30 if kind == "fixed window" else None
        found = sn.etfe(data, smoothing=32) if kind == "etfe" else sn.spa(data, window=window)
        truth = np.abs(freqz(b, a, 0.1 * found.frequency)[1])
        peak = np.argmax(truth)
        sizes.append(found.magnitude_std[peak].item())
        inside.append(abs(found.magnitude[peak].item() - truth[peak]) < 1.96 * sizes[-1])
    assert np.mean(inside) >= 0.85
    assert kind in ("fixed window", "etfe") or np.mean(sizes) < 0.15


@pytest.mark.parametrize(("delay", "gain"), [(105, 0.15), (150, 1), (1200, 0.15)])
def test_a_second_inputs_long_delay(delay, gain):
    rng = np.random.default_rng(delay)
    a, b = plants.held(rng, 3000, 10), plants.held(rng, 3000, 10)
    y = plants.lag(a) + gain * plants.lag(np.r_[np.zeros(delay), b[:-delay]])
    data = sn.Data(u=np.c_[a, b], y=y + 0.05 * rng.normal(size=3000))
    assert sn.delayest(data).tolist() == [1, delay + 1]


def band_limited(seed, delay=2, n=2000):
    """Return a pendulum's response to an input without high frequencies, under coloured noise."""
    rng = np.random.default_rng(seed)
    u = np.fft.irfft(np.fft.rfft(rng.normal(size=n))[: n // 14], n)
    y = lfilter([0] * delay + [1, 0.98], [1, -1.86, 0.95], u / u.std())
    noise = lfilter([0.01], [1, -0.95], e := rng.normal(size=n)) + 0.005 * e
    return sn.Data(u=u, y=y / y.std() + noise)


@pytest.mark.parametrize(("seed", "delay"), [(0, 2), (1, 2), (2, 9)])
def test_the_delay_behind_a_smooth_input(seed, delay):
    assert sn.delayest(band_limited(seed, delay)) == delay


def test_a_smooth_input_is_not_called_poor():
    data = band_limited(0)
    assert sn.pexcit(data) > 40 and not sn.inspect(data).findings
    assert sn.arx(data, 10, 10).training.fit > 98


@pytest.mark.parametrize("frequencies", [[0.3], [0.01, 0.013, 0.02]])
def test_pexcit_inspect_and_the_refusal_give_one_rank(frequencies):
    u, rank = np.sin(np.outer(np.arange(2000), frequencies)).sum(axis=1), 2 * len(frequencies)
    data = sn.Data(u=u, y=np.roll(u, 1) + 0.01 * np.random.default_rng(0).normal(size=2000))[1:]
    assert sn.pexcit(data) == rank
    assert f"only {rank} coefficient" in sn.inspect(data).findings[-1]
    with pytest.raises(sn.DataError, match=f"rank {rank} of 16"):
        sn.arx(data, 1, 15)


def failed(tests):
    return set(tests.tests["test"][tests.tests["result"] == "fails"])


@pytest.mark.parametrize("curve", [np.tanh, np.abs])
def test_resid_finds_a_nonlinearity_on_either_side_of_the_plant(curve):
    rng = np.random.default_rng(0)
    u, noise = 2 * plants.held(rng, 1000, 3), 0.02 * rng.normal(size=1000)
    for y in (plants.lag(u + curve(u)), plants.lag(u) + curve(2 * plants.lag(u))):
        data = sn.Data(u=u, y=y + noise)
        assert "no nonlinear dependence" in failed(sn.resid(data, sn.oe(data, 2, 2)))


def test_resid_finds_an_offset_and_errors_beyond_the_outputs_own():
    est, val = plants.second_order(0, n=1000).split(500)
    model, ramp = sn.oe(est, 2, 2), np.linspace(0, 3, 500)[:, None]
    assert failed(sn.resid(val.replace(y=val.y + 0.03), model)) == {"zero mean"}
    assert "smaller than the output" in failed(sn.resid(val.replace(y=val.y + 2 + ramp), model))


def test_resid_says_when_a_record_is_too_short_to_show_anything():
    est, val = plants.second_order(0, n=1000).split(500)
    model = sn.oe(est, 2, 2)
    assert sn.resid(val, model).conclusive
    short = sn.resid(val[:30], model)
    assert not short.conclusive and "too short" in short.verdict and "passes" not in short.verdict


def test_resid_keeps_a_right_model_when_noise_grows_with_the_input():
    passed = 0
    for seed in range(40):
        data = plants.second_order(seed, n=1000, hold=5, noise=0)
        noise = 0.1 * data.u**2 * np.random.default_rng([seed, 1]).normal(size=(1000, 1))
        est, val = data.replace(y=data.y + noise).split(500)
        passed += sn.resid(val, sn.oe(est, 2, 2)).passed
    assert passed >= 39


@pytest.mark.parametrize("every", [1, 2, 5])
def test_correlation_time_counts_the_measured_errors(every):
    errors = lfilter([1], [1, -0.95], np.random.default_rng(0).normal(size=100_000))
    errors[np.arange(len(errors)) % every > 0] = np.nan
    expected = (1 + 0.95**every) / (1 - 0.95**every)
    assert_allclose(correlation_time(errors[:, None]), expected, rtol=0.15)


def test_resid_finds_a_product_of_inputs():
    rng = np.random.default_rng(0)
    u, noise = rng.normal(size=(1000, 2)), 0.02 * rng.normal(size=1000)
    for product, named in ((u.prod(axis=1), "'u2'"), (u[:, 0] * np.roll(u[:, 0], 1), "'u1':")):
        est, val = sn.Data(u=u, y=plants.lag(u.sum(axis=1) + product, 0.5) + noise).split(500)
        assert named in sn.resid(val, sn.oe(est, 1, 1)).findings[0]


@pytest.mark.parametrize("seed", range(8))
def test_spa_finds_no_false_peak_where_a_held_input_has_no_power(seed):
    rng = np.random.default_rng(seed)
    u = plants.held(rng, 1000, 10)
    found = sn.spa(sn.Data(u=u, y=plants.lag(u, 0.8) + 0.05 * rng.normal(size=1000)))
    assert found.frequency[np.nanargmax(found.magnitude)] < 0.2


@pytest.mark.parametrize("seed", range(3))
def test_a_phase_follows_a_dead_time_but_does_not_wind_in_noise(seed):
    u, noise = np.random.default_rng(seed).normal(size=(2, 4000))
    late = sn.spa(sn.Data(u=u, y=np.roll(u, 40) + 0.5 * noise))
    assert_allclose(late.phase.ravel(), -np.degrees(40 * late.frequency), atol=180)
    assert np.quantile(late.magnitude, 0.01) > 0.5
    faded = sn.spa(sn.Data(u=u, y=lfilter([0, 0.05], [1, -1.85, 0.97], u) + 0.3 * noise))
    assert np.ptp(faded.phase[faded.frequency > 1.5]) <= 360
