"""Forecasts and trackers, against Gaussian conditioning and known plants."""

import numpy as np
import plants
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from statsmodels.tsa.statespace.structural import UnobservedComponents

import sysid_nn as sn

PLANT = [0, 0.1, 0.05], [1, -1.5, 0.7]
NOISES = {
    "white": lambda e: 0.1 * e,
    "coloured": lambda e: lfilter([0.05], [1, -0.9], e),
    "drift": lambda e: 0.01 * e.cumsum() + 0.03 * e[::-1],
}


def log(seed, noise, n=520):
    rng = np.random.default_rng(seed)
    u = plants.held(rng, n, 5)
    return sn.Data(u=u, y=lfilter(*PLANT, u) + NOISES[noise](rng.normal(size=n)))


def test_a_tracker_is_the_kalman_filter_of_a_local_level():
    data = log(0, "drift", 1000)
    model, y = sn.ssest(data, 2), data.y[:, 0].copy()
    (white, wander, _, colour, *_), y[900:920] = model.disturbance.laws[0], np.nan
    assert not colour
    plant, tracker = model.simulate(data, warmup=0)[:, 0], model.tracker()
    found = [tracker.step(*sample)[0] for sample in zip(data.u, y, strict=True)]
    level = UnobservedComponents(y - plant, "local level").filter([white**2, wander**2])
    assert_allclose(found[200:], (plant + level.forecasts[0])[200:], atol=1e-6)


def test_a_time_series_forecast_is_the_textbook_one():
    series = sn.Data(y=lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=20_000)))
    model = sn.arx(series, 1, offset=False)
    powers = (-model.parameters[0]) ** np.arange(11)
    forecast = model.forecast(series, 10)
    assert_allclose(forecast.mean[:, 0], series.y[-1] * powers[1:], atol=1e-6)
    spread = model.training.rmse * np.sqrt(np.cumsum(powers[:-1] ** 2))
    assert_allclose(forecast.std[:, 0], spread, rtol=5e-3)
    assert_allclose(forecast.high - forecast.mean, 1.959964 * forecast.std, rtol=1e-6)


@pytest.mark.parametrize("noise", NOISES)
def test_the_band_covers_what_it_says(noise):
    halves = (log(seed, noise).split(500) for seed in range(25))
    covered = [sn.ssest(past, 2).forecast(past, later, 0.8).coverage for past, later in halves]
    assert np.mean(covered) == pytest.approx(0.8, abs=0.09)


def test_the_band_counts_the_doubt_about_the_parameters():
    data = log(0, "white", 60)
    model, far = sn.oe(data, 2, 2), sn.Data(u=np.full(40, 100.0))
    step = sn.step(model, duration=39)
    assert model.forecast(data, far).std[-1, 0] == pytest.approx(100 * step.std[-1, 0, 0], rel=0.1)


def test_the_outputs_of_the_future_are_not_read():
    past, later = log(0, "drift").split(500)
    model = sn.ssest(past, 2)
    seen, blind = (model.forecast(past, own) for own in (later, sn.Data(u=later.u)))
    assert_array_equal([seen.mean, seen.std], [blind.mean, blind.std])
    assert len(seen.plot().axes) == 1


def test_a_long_history_starts_a_run_at_its_last_level():
    data = log(0, "drift", 20_020)
    past, later = data.split(20_000)
    run = sn.ssest(data[:1000], 2).simulate(later, initial=past)
    assert abs(past.y[-500:].mean() - past.y[:1000].mean()) > 0.3
    assert np.abs(run - later.y).mean() < 0.06


def test_a_block_model_predicts_from_measurements():
    data = log(0, "drift", 1000)
    model = sn.nlhw(data, 2, 2, output_net=None, penalty="evidence")
    one, five, free = (sn.compare(data, model, k).rmse.iloc[0, 0] for k in (1, 5, None))
    assert 0.03 < one < five < 0.6 * free


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, data: model.forecast(data, 5), "has inputs"),
        (lambda model, data: model.forecast([data], data), "one Data"),
        (lambda model, data: model.forecast(data, data, 95), "confidence"),
        (lambda model, data: model.forecast(data, sn.Data(u=[1] + [np.nan] * 9)), "lacks inputs"),
        (lambda model, data: model.tracker().step([1, 2]), "u"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(sn.SysidError, match=message):
        call(plants.m1(), log(0, "white"))
