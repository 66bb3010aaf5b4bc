"""Responses and their regions, against python-control, closed forms and repeated experiments."""

from dataclasses import replace

import control
import numpy as np
import plants
import pytest
from families import FAMILIES, fitted
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import sysid_nn as sn

B, A = [0, 1, 0.5], [1, -1.5, 0.7]


@pytest.mark.parametrize("family", FAMILIES)
def test_responses_and_residual_tests_of_every_family(family):
    model = fitted(family)
    assert sn.resid(plants.saturating(seed=1), model).cross_correlation.shape == (51, 2, 2)
    steps = sn.step(model)
    assert_allclose(steps.response[-1], sn.bode(model, frequency=0).response[0].real, 0.05, 0.5)
    if model.dt:
        plant = model.linearize().to_control()
        expected = control.step_response(plant, steps.time).outputs
        assert_allclose(steps.response, np.moveaxis(expected, 2, 0), atol=1e-7)
        assert_allclose(sn.bode(model, frequency=1.0).response[0], plant(np.exp(0.5j)), atol=1e-7)


def test_continuous_response_with_dead_time():
    u = sn.steps(600)
    data = sn.Data(u=u, y=np.convolve(u, np.r_[0, 0, 0, 0.2 * 0.9 ** np.arange(300)])[:600])
    model, lag = sn.procest(data, "P1D"), -1 / np.log(0.9)
    steps, w = sn.step(model), np.array([0.1, 20.0])
    fading = np.exp(-np.maximum(steps.time - 2, 0) / lag)
    assert_allclose(steps.response.ravel(), 2 * (1 - fading), atol=1e-3)
    assert_allclose(sn.impulse(model).response[100:, 0, 0], 2 / lag * fading[100:], atol=1e-3)
    phase = -np.degrees(np.arctan(w * lag) + 2 * w)
    assert_allclose(sn.bode(model, frequency=w).phase.ravel(), phase, rtol=1e-3)
    assert_allclose(sn.pzmap(model).poles[0, 0], [-1 / lag], rtol=1e-3)


@given(st.integers(0, 30), st.integers(-7, 7), st.integers(0, 99))
def test_zeros_and_phase_at_any_delay_and_unit(nk, power, seed):
    b = np.random.default_rng(seed).uniform(0.2, 1, 4) * 10.0**power
    model = sn.arx(plants.linear([0] * nk + [*b], A), 2, 4, nk, offset=False)
    zeros = sn.pzmap(model).zeros[0, 0]
    assert_allclose(np.poly(zeros), b / b[0], atol=1e-5)
    delayed = sn.bode(sn.arx(plants.linear([0] * nk + [1], [1]), 0, 1, nk), frequency=3.0)
    assert_allclose(delayed.phase.item(), -np.degrees(3.0 * nk), atol=1e-6)


def test_deviations_match_the_scatter_of_repeated_fits():
    values, stated = [], []
    for seed in range(60):
        model = sn.oe(plants.linear(B, A, noise=1, seed=seed), 2, 2)
        s, f, p = sn.step(model, duration=8), sn.bode(model, frequency=0.4), sn.pzmap(model)
        values.append([s.response[-1].item(), f.magnitude.item(), f.phase.item()])
        values[-1] += [p.poles[0, 0][0].real, p.zeros[0, 0][0].real]
        stated.append([s.std[-1].item(), f.magnitude_std.item(), f.phase_std.item()])
        stated[-1] += [np.sqrt(c[0, 0][0, 0, 0]) for c in (p.pole_covariance, p.zero_covariance)]
    assert_allclose(np.mean(stated, axis=0), np.std(values, axis=0), rtol=0.25)


@pytest.mark.parametrize("size", [0.0, 1e-8, 1e20])
def test_singular_and_huge_covariance(size):
    model = replace(plants.m1(), covariance=size * np.ones((2, 2)))
    assert_allclose(sn.impulse(model).std[:3].ravel(), np.sqrt(size) * np.array([0, 1, 0.5]), 1e-2)
    assert sn.step(replace(model, covariance=None)).std is None


@pytest.mark.parametrize("call", [sn.step, sn.bode, sn.pzmap])
def test_overlays_keep_names_as_text(call):
    result = call({"<b>$a": plants.m1(), "_b": plants.m1()})
    assert "<b>" not in result._repr_html_()
    assert len(result.plot().axes[0].get_legend().get_texts()) == 2
    with pytest.raises(sn.SettingError):
        call([])


@pytest.mark.parametrize(
    ("model", "point", "message"),
    [
        (sn.idpoly(B=[0, 1], F=[1, -1]), {"u": 1.0}, "integrates"),
        (sn.idpoly(B=[0, 1, -1]), {"y": 1.0}, "No constant input"),
        (sn.idpoly(B=[0, 1]), {"u": 1.0, "y": 1.0}, "none is left"),
        (sn.idpoly(B=[0, 1]), {"u": [1, 2]}, "1 number"),
        (sn.idpoly(B=[0, 1]), {"u": {"pump": 1}}, "'pump'"),
        (sn.idpoly(B=[0, 1]), {"u": "much"}, "number"),
    ],
)
def test_an_impossible_operating_point_is_refused(model, point, message):
    with pytest.raises(sn.SysidError, match=message):
        model.linearize(**point)


def test_axes_carry_the_unit_of_time():
    data = plants.linear([0, 1], [1, -0.5], noise=0.1, time_unit="s")
    model = sn.arx(data, 1, 1)
    assert sn.step(model).plot().axes[-1].get_xlabel() == "time [s]"
    assert sn.bode([model, sn.spa(data)]).plot().axes[-1].get_xlabel() == "frequency [rad/s]"
    with pytest.raises(sn.SettingError, match="Plot them apart"):
        sn.step([model, sn.arx(data.replace(time_unit="h"), 1, 1)]).plot()


@pytest.mark.filterwarnings("error")
def test_only_a_nonlinear_model_warns_of_a_point_beyond_its_data():
    data = plants.saturating(200)
    net = sn.nlarx(data, 1, 1, penalty=0.1, max_iterations=10)
    net.linearize({"valve": 12.0})
    sn.arx(data, 1, 1).linearize({"valve": 25.0})
    for call in (net.linearize, lambda u: sn.ensemble([net, net]).to_control(at=u)):
        with pytest.warns(sn.ExtrapolationWarning, match="'valve' = 25 is outside"):
            call({"valve": 25.0})
