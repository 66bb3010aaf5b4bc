"""Unstable, integrating and over-modelled plants, and modes that a prediction hardly needs."""

import numpy as np
import plants
import pytest
from numpy.testing import assert_allclose
from scipy.signal import butter, lfilter

import sysid_nn as sn


def under_control(plant, law, dt, noise, delay=0):
    """Return a plant's record under PD control, with held steps added to the input."""
    rng, (b, a) = np.random.default_rng(0), plants.zero_order_hold(*plant, dt)
    b, a = np.pad(b, (delay, 0)), np.pad(a, (0, delay))
    steps, e = plants.held(rng, 2000, 20), noise * rng.normal(size=2000)
    loop = np.append(a, 0) + np.convolve(b, law)
    drive = steps - lfilter(law, [1], e)
    return sn.Data(u=2 + lfilter(a, loop, drive), y=5 + lfilter(b, loop, drive) + e, dt=dt)


LEVITATION = ([30], np.poly([14, -16])), [225, -200], 0.005


@pytest.mark.parametrize(
    ("plant", "law", "dt", "noise"),
    [
        (*LEVITATION, 1e-5),
        (*LEVITATION, 1e-2),
        (([2], [1, -0.5]), [2, 0], 0.05, 0.1),
        (([4], [1, -0.4, 4]), [12.5, -12], 0.05, 0.1),
    ],
)
def test_tfest_finds_an_unstable_plant_and_predicts_it(plant, law, dt, noise):
    data = under_control(plant, law, dt, noise)
    model = sn.tfest(data, len(plant[1]) - 1, 0)
    assert_allclose(np.sort(np.roots(model.denominator)), np.sort(np.roots(plant[1])), rtol=0.05)
    assert_allclose(model.numerator, plant[0], rtol=0.05)
    result = sn.compare(data, model, horizon=1)
    assert result.rmse.iloc[0, 0] < 1.2 * noise and "is unstable" in str(result)


def test_an_unstable_plants_dead_time_is_found_and_procest_refuses_it():
    data = under_control(LEVITATION[0], [270, -250], 0.005, 1e-3, delay=2)
    assert_allclose(sn.tfest(data, 2, 0, delay=None).delay, 0.01, rtol=0.02)
    with pytest.raises(sn.DataError, match=r"unstable.*tfest"):
        sn.procest(data, "P2D")


@pytest.mark.parametrize("seed", range(3))
def test_drift_does_not_pass_for_instability(seed):
    assert np.roots(sn.tfest(plants.drifting(seed)[0], 2).denominator).real.max() < 0


@pytest.mark.parametrize("structure", ["P0I", "P1I", "P1DI"])
@pytest.mark.parametrize("kind", ["steps", "other steps", "an early step"])
def test_an_integrator_whose_first_input_is_not_its_balance(structure, kind):
    rng = np.random.default_rng(4 if kind == "steps" else 7)
    u = np.repeat(rng.uniform(-1, 1.6, 20).round(1), 15)
    u = np.where(np.arange(300) < 12, 0.4, -0.7) if kind == "an early step" else u
    lags = [1, 0] if structure == "P0I" else [0.15, 1, 0]
    y = lfilter(*plants.zero_order_hold([200], lags, 0.02), u) + 0.2 * rng.normal(size=300)
    model = sn.procest(sn.Data(u=u + 3, y=y, dt=0.02), structure)
    assert abs(model.Kp - 200) < 4 * model.standard_errors[0] < 30
    assert_allclose(model.u0, 3, atol=0.05)


@pytest.mark.parametrize(
    "estimate",
    [
        lambda data: sn.ssest(data, 5, focus="prediction"),
        lambda data: sn.ssest(data, 5),
        lambda data: sn.armax(data, 5, 5, 5),
        lambda data: sn.bj(data, 2, 4, 4, 2),
    ],
)
def test_spare_poles_keep_off_the_unit_circle(estimate):
    for seed in range(6):
        est, val = plants.second_order(seed, n=2000, hold=2, noise=0.1).split(1000)
        model = estimate(est)
        predictor = model._realization(1.0, True)
        assert np.abs(np.linalg.eigvals(predictor.A - predictor.K @ predictor.C)).max() < 0.998
        assert sn.compare(val, model, 1, 20).rmse.iloc[0, 0] < 0.107


def test_ssest_keeps_a_weak_light_mode_that_distortion_hides_from_a_prediction():
    rng = np.random.default_rng(0)
    u = lfilter(*butter(6, 0.4), rng.normal(size=800))
    modes = 0.997 * np.exp(2j * np.pi * np.array([0.058, 0.127]))
    weak, strong = (lfilter([1, -2, 1], np.poly([pole, pole.conj()]), u) for pole in modes)
    y = 0.15 * weak / weak.std() + strong / strong.std()
    y += 0.02 * y**2 + 0.01 * y**3 + 1e-4 * rng.normal(size=800)
    poles = np.linalg.eigvals(sn.ssest(sn.Data(u=u, y=y), 6).A)
    assert np.abs(poles - modes[:, None]).min(axis=1).max() < 0.01


def test_only_one_of_two_paths_is_unstable(seed=0):
    rng, pole = np.random.default_rng(seed), np.exp(0.05)
    steps, load = plants.held(rng, 1000, 10), rng.normal(size=1000)
    b, a = np.array([0, 4 * (pole - 1)]), np.array([1, -pole])
    seen = plants.lag(load, 0.8) + 0.01 * rng.normal(size=1000)
    u = lfilter(a, a + 2 * b, steps - 2 * seen)
    model = sn.tfest(sn.Data(u=np.c_[u, load], y=(steps - u) / 2, dt=0.1), 1)
    assert_allclose(model.parameters, [2, -0.5, 2.231, 2.231], rtol=0.02)
