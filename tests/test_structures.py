"""Block models, neural state space, integrating plants, shooting and ensembles."""

import control
import numpy as np
import plants
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from scipy.stats import trim_mean

import sysid_nn as sn
from sysid_nn.fit.race import shoot
from sysid_nn.fit.task import Trainee, prior_of
from sysid_nn.nonlinear.model import scaled_segments
from sysid_nn.optimize.minimize import minimize

B, F = [0, 0.3, 0.2], [1, -1.3, 0.6]


def records(plant, n=1500, noise=0.005, seed=0):
    rng = np.random.default_rng(seed)
    y = plant(u := rng.normal(size=n))
    return sn.Data(u=u, y=y + noise * y.std() * rng.normal(size=n)).split(0.6)


def fit(model, data):
    return sn.compare(data, model, warmup=20).fit.values.mean()


@pytest.mark.parametrize(
    ("net", "curve"),
    [
        (sn.Saturation(), lambda u: u.clip(-0.5, 0.8)),
        (sn.DeadZone(), lambda u: u - u.clip(-0.5, 0.8)),
    ],
    ids=["saturation", "dead zone"],
)
def test_the_limits_of_a_hammerstein_plant_are_found(net, curve):
    est, val = records(lambda u: lfilter(B, F, curve(u)))
    model = sn.nlhw(est, 2, 2, input_net=net, output_net=None)
    limits, w = model.blocks["input"], model.blocks["input"].weights
    assert_allclose([*w["lower"], *w["upper"]], [-0.5, 0.8], atol=0.01)
    assert_allclose(model.blocks["filter"].F, F, atol=0.005)
    assert fit(model, val) > 99
    inside = val.u.clip(w["lower"], w["upper"])
    by_hand = (
        w["offset"] + (inside if isinstance(net, sn.Saturation) else val.u - inside) @ w["output"]
    )
    assert_allclose(limits.predict(val.u), by_hand.ravel())


@pytest.mark.parametrize(
    "net",
    [sn.SigmoidNet(4), sn.RBF(5), sn.NRBF(4), sn.Polynomial(7), sn.PiecewiseLinear(8)],
    ids=str,
)
def test_any_net_serves_as_a_wiener_curve(net):
    est, val = records(lambda u: np.tanh(lfilter(B, F, u) + 0.3))
    assert fit(sn.nlhw(est, 2, 2, input_net=None, output_net=net, max_iterations=100), val) > 96


def test_poles_go_to_the_right_filter_and_the_blocks_rebuild_the_model():
    est, val = records(
        lambda u: lfilter([0.5, 0.1], [1, -0.7], np.tanh(lfilter([0.4, 0.3, 0.1], F, u)))
    )
    model = sn.nlwh(est, 2, 1, net=sn.SigmoidNet(4))
    assert_allclose(model.blocks["front filter"].F, F, atol=0.01)
    assert_allclose(model.blocks["back filter"].F, [1, -0.7], atol=0.01)
    signal = val.u.ravel()
    for block in model.blocks.values():
        u0, y0 = (block.u0, block.y0) if isinstance(block, sn.Model) else (0, 0)
        response = control.input_output_response(block.to_control(), np.arange(600), signal - u0)
        signal = response.outputs.ravel() + y0
    assert_allclose(signal[100:], model.simulate(val)[100:, 0], atol=1e-6)
    assert len(model.plot_blocks().axes) == 3
    assert "F(q) = 1 - 1." in str(model)


def hidden_spring(u):
    x, y = np.zeros(2), []
    for force in u:
        y.append(x[0] + 0.2 * x[1])
        x = np.array([0.9 * x[0] + 0.3 * x[1], 0.7 * x[1] - 0.5 * np.tanh(2 * x[0]) + 0.4 * force])
    return np.array(y)


@pytest.mark.parametrize(
    ("net", "least"), [(sn.SigmoidNet(6), 96), (sn.Polynomial(3), 78)], ids=str
)
def test_a_neural_state_space_model_learns_a_hidden_nonlinearity(net, least):
    est, val = records(hidden_spring)
    assert fit(sn.nlss(est, 2, net=net), val) > least > fit(sn.oe(est, 2, 2), val)


def test_the_state_space_formula_on_the_shown_weights_is_the_model():
    data = plants.saturating(200)
    model = sn.nlss(data, 2, nk=0, nonlinear=["x1", "valve"], penalty=0.1, max_iterations=10)
    w, x, outputs = model.weights, model.rest, []
    for u in data.u:
        z = np.append(x, u)
        x, y = np.split(
            w["offset"]
            + w["linear"] @ z
            + w["output"] @ np.tanh(w["hidden"] @ z[[0, 2]] + w["bias"]),
            2,
        )
        outputs.append(y)
    assert_allclose(outputs, model.simulate(data, warmup=0))


def test_a_state_space_model_takes_delays_and_closes_a_loop():
    est, val = records(lambda u: np.roll(hidden_spring(u), 9))
    assert fit(sn.nlss(est, 2, nk=10, net=sn.SigmoidNet(4), max_iterations=80), val) > 90
    plant = sn.nlss(records(hidden_spring)[0], 2, penalty=0.1, max_iterations=10).to_control()
    loop = control.feedback(plant, 0.2)
    assert np.isfinite(control.input_output_response(loop, np.arange(20), 1.0).outputs).all()


def test_an_integrating_plant_with_friction_keeps_its_pole_at_one():
    def position(u):
        v = np.zeros(len(u))
        for t in range(1, len(u)):
            v[t] = 0.9 * v[t - 1] - 0.2 * np.tanh(3 * v[t - 1]) + 0.3 * u[t - 1]
        return 100 + 0.01 * v.cumsum()

    est, val = records(position, noise=0)
    model = sn.nlarx(est, 1, 1, integrating=True, net=sn.SigmoidNet(4))
    assert fit(model, val) > 99
    lifted = model.predict(val.replace(y=val.y + 50))
    assert_allclose(lifted[5:], model.predict(val)[5:] + 50, atol=1e-8)


def test_shooting_finds_a_frequency_that_a_long_free_run_cannot():
    def ringing(angle):
        return [1, -2 * 0.9995 * np.cos(angle), 0.9995**2]

    data = plants.linear([0, 1], ringing(0.3), n=1600)
    exact = sn.nlarx(data, 2, 1, net=sn.Polynomial(1))
    detuned = exact.graph.parameters.copy()
    detuned[0] = -ringing(0.36)[1]
    graph = exact.graph.with_parameters(detuned)
    start = Trainee.on(graph, scaled_segments(exact.signature, data))
    assert minimize(start.problem, start.x, max_iterations=50).cost > 100
    found = shoot(start, prior_of(graph, [None]), 1e-9, 50).graph
    assert_allclose(found.parameters[:2], np.negative(ringing(0.3)[1:]), atol=1e-6)


def test_a_trimmed_ensemble_is_not_carried_away_by_one_member():
    data = plants.linear([0, 1], [1, -0.5], noise=0.5)
    members = [sn.idpoly(B=[0, gain], F=[1, -0.5]) for gain in (1.2, 50, 0.9, 1.0)]
    model = sn.ensemble(members, trim=1)
    runs = [member.simulate(data, warmup=0) for member in members]
    assert_allclose(model.simulate(data, warmup=0), trim_mean(runs, 0.25))
    assert_allclose(model.linearize(1.0).to_control().dcgain(), 2.2)
    with pytest.raises(sn.SettingError, match="leaves none of 4"):
        sn.ensemble(members, trim=2)


def test_an_ensemble_of_simulators_is_tested_on_its_simulation_errors():
    data = plants.linear([0, 1], [1, -0.5], noise=0.1)
    model = sn.ensemble([sn.nlarx(data, 1, 1, seed=seed, penalty=0.1) for seed in (0, 1)])
    assert_allclose(sn.resid(data, model).residuals, data.y - model.simulate(data), atol=1e-12)


def test_an_ensemble_of_time_series_models_has_their_poles():
    data = sn.Data(y=plants.linear([0, 1], [1, -0.5]).y)
    members = [sn.arx(data, 1), sn.arx(data[:200], 1)]
    assert_allclose(np.diag(sn.ensemble(members).linearize().A), [-m.A[1] for m in members])


def test_an_ensemble_is_the_mean_and_leaves_out_a_member_that_diverges():
    data = plants.linear([0, 1], [1, -0.5], noise=0.5)
    members = [sn.arx(data, 1, 1), sn.oe(data, 1, 1)]
    unstable = sn.arx(plants.linear([0, 1], [1, -1.5], n=20), 1, 1)
    runs = [member.simulate(data, warmup=5) for member in members]
    model = sn.ensemble([*members, unstable])
    assert_array_equal(model.simulate(data, warmup=5), np.mean(runs, axis=0))
    assert_array_equal(model.std(data, warmup=5), np.std(runs, axis=0))
    assert sn.compare(data, sn.ensemble([unstable]), warmup=5).fit.iloc[0, 0] == -np.inf
    with pytest.raises(sn.SettingError, match="same channels"):
        sn.ensemble([members[0], sn.arx(plants.saturating(), 1, 1)])
