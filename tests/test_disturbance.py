"""A plant plus a disturbance: its model, and training that allows for it."""

import numpy as np
import plants
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import cholesky, solve_triangular, toeplitz
from scipy.signal import lfilter
from statsmodels.tsa.arima_process import arma_acf

import sysid_nn as sn
from sysid_nn.core.disturbance import Disturbance
from sysid_nn.fit.disturbed import whitened
from sysid_nn.fit.score import Score

PLANT = [0, 0.1, 0.05], [1, -1.5, 0.7]
SIZES, PARTIAL = st.floats(0, 2), st.floats(-0.95, 0.95)


def drifting(seed, n=1500, shape=lambda u: u):
    rng = np.random.default_rng(seed)
    u = plants.held(rng, n, 10)
    v = 0.02 * (rng.normal(size=n).cumsum() + rng.normal(size=n))
    return sn.Data(u=u, y=lfilter(*PLANT, shape(u)) + v)


def with_zeros(seed):
    runs = [plants.second_order(10 * seed + k, 200, 10) for k in range(3)]
    zeros = 2 * np.random.default_rng(seed).normal(size=3)
    return [run.replace(y=run.y + zero) for run, zero in zip(runs, zeros, strict=True)]


def recovered(model, plant=PLANT, shape=lambda u: u, size=0.8):
    u = size * plants.held(np.random.default_rng(99), 1000, 12)
    true, run = lfilter(*plant, shape(u))[100:], model.respond(sn.Data(u=u), None, 0).outputs[100:]
    return sn.fit_percent(true, run - run.mean() + true.mean())[0]


@given(st.floats(0.1, 2), SIZES, SIZES, SIZES, PARTIAL, PARTIAL, st.integers(0, 99))
def test_whitening_is_the_inverse_cholesky_factor(white, wander, zero, colour, first, second, seed):
    rng, t = np.random.default_rng(seed), np.arange(30)
    correlation = toeplitz(arma_acf([1, -first * (1 - second), -second], [1], 30))
    covariance = white**2 * np.eye(30) + zero**2 + wander**2 * np.minimum.outer(t, t)
    covariance += colour**2 * correlation
    errors, seen = rng.normal(size=30), rng.random(30) < 0.8
    law = np.array([[white, wander, zero, colour, first, second]])
    factor = cholesky(covariance[np.ix_(seen, seen)], lower=True)
    found = whitened(np.where(seen, errors, np.nan)[:, None], law)[seen, 0]
    assert_allclose(found, solve_triangular(factor, errors[seen], lower=True), atol=1e-8)


def test_each_part_is_found_and_no_other():
    noise = np.random.default_rng(0).normal(size=(4, 4000))
    colour = lfilter([2 * np.sqrt(1 - 0.8**2)], [1, -0.8], noise[1])
    errors = np.column_stack([noise[0], noise[0] + colour, noise[2] + 0.3 * noise[3].cumsum()])
    found = Disturbance.fitted_to([errors])
    assert_allclose(found.white, 1, rtol=0.1)
    assert_allclose(found.colour, [0, 2, 0], rtol=0.1)
    assert_allclose(found.wander, [0, 0, 0.3], rtol=0.1)
    assert_allclose(found.correlations[1], [0.8, 0], atol=0.03)


LINEAR = {
    "ssest": lambda data: sn.ssest(data, 2),
    "tfest": lambda data: sn.tfest(data, 2),
    "procest": lambda data: sn.procest(data, "P2UZ"),
    "impulseest": sn.impulseest,
}


@pytest.mark.parametrize(
    ("name", "log"),
    [
        *((name, drifting) for name in LINEAR),
        *((name, with_zeros) for name in ("ssest", "impulseest")),
    ],
)
def test_the_gain_survives(name, log):
    model = LINEAR[name](log(1))
    assert model.to_control().dcgain() == pytest.approx(0.75, abs=0.04)
    assert "with a disturbance" in model.training.method
    assert ("wanders" if log is drifting else "zeros") in str(model)


@pytest.mark.parametrize("estimate", [sn.nlarx, sn.nlhw])
def test_a_net_learns_the_plant_and_not_the_drift(estimate):
    model = estimate(drifting(2, 1000, np.tanh), 2, 2)
    assert recovered(model, shape=np.tanh) > 90


def test_a_net_is_unbiased_in_a_closed_loop():
    model = sn.nlarx(plants.controlled(0, size=0.3), 2, 2)
    assert recovered(model, plants.CONTROLLED) > 90


def test_white_noise_misfit_and_a_step_test_get_the_plain_fit():
    u = 1.0 * (np.arange(300) >= 30)
    step = sn.Data(u=u, y=plants.lag(plants.lag(u, 0.95), 0.9))
    for data in (plants.second_order(0), sn.datasets.mr_damper()[:1000], step):
        assert_array_equal(*(sn.tfest(data, 1, disturbance=d).parameters for d in ("auto", False)))


def test_a_disturbance_that_is_not_understood_is_refused():
    with pytest.raises(sn.SettingError, match="disturbance"):
        sn.ssest(drifting(0), 2, disturbance="yes")


def test_standard_errors_hold_under_drift():
    steps = [sn.step(sn.ssest(drifting(seed, 600), 2), duration=60) for seed in range(12)]
    errors = [(step.response[-1] - 0.75) / step.std[-1] for step in steps]
    assert 0.4 < np.sqrt(np.mean(np.square(errors))) < 1.7


def test_the_states_of_many_runs_buy_no_fit():
    rng = np.random.default_rng(0)
    walk = sn.Data(u=plants.held(rng, 1000, 5), y=rng.normal(size=1000).cumsum())
    runs = [walk[at : at + 50] for at in range(0, 1000, 50)]
    result = sn.compare(runs, sn.oe(runs, 2, 2))
    assert result.fit.iloc[0, 0] < 10
    assert "started at rest" in " ".join(result.cautions)


def test_a_right_model_keeps_its_states_on_short_runs():
    data = plants.second_order(0, 1000, noise=0.01)
    runs = [data[at : at + 10] for at in range(0, 1000, 10)]
    assert sn.compare(runs, sn.oe(data, 2, 2)).fit.iloc[0, 0] > 97


@pytest.mark.parametrize(("length", "is_bridged"), [(3, True), (4, False)])
def test_only_a_short_gap_in_an_input_is_bridged(length, is_bridged):
    u = np.linspace(0, 1, 200)
    gappy = np.where((np.arange(200) - 50) // length == 0, np.nan, u)
    run = sn.idpoly(B=PLANT[0], F=PLANT[1]).simulate(sn.Data(u=gappy))[:, 0]
    assert np.allclose(run, lfilter(*PLANT, u), atol=1e-4) == is_bridged


def test_scores_are_level_within_one_standard_error():
    def share(size):
        draws = np.random.default_rng(0).normal(size=(200, 2, 400, 1))
        return np.mean(
            [Score(best + size * more).is_level_with(Score(best)) for best, more in draws]
        )

    assert share(0.001) == pytest.approx(0.84, abs=0.07)
    assert share(0.5) < 0.01
