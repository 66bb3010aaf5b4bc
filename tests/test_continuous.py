"""`procest` and `tfest`, and models that are typed in."""

import control
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.signal import lfilter, lsim

import sysid_nn as sn

T = np.arange(481.0)
RNG = np.random.default_rng(0)
BINARY = np.repeat(RNG.choice([-1.0, 1.0], 60), 5)


def step_test(at, delay=15.0, noise=0.0, lag=150):
    y = 23 + 49 * (1 - np.exp(-np.maximum(T - at - delay, 0) / lag))
    return sn.Data(u=70.0 * (at <= T), y=y + noise * np.random.default_rng(0).normal(size=len(T)))


def response(top, bottom, tenths, u):
    """Return SciPy's response at dt = 0.5 to held inputs, delayed by tenths of a sample."""
    fine = np.append(np.zeros(tenths), np.repeat(u, 10))[: 10 * len(u)]
    return lsim((top, bottom), fine, 0.05 * np.arange(len(fine)), interp=False)[1][::10]


def test_a_step_test_with_offsets():
    model = sn.procest(step_test(30), "P1D")
    assert_allclose([model.Kp, model.Tp1, model.Td, *model.y0], [0.7, 150, 15, 23], rtol=1e-6)
    assert_allclose(model.simulate(step_test(30).replace(y=None))[-1], 69.30, atol=0.005)
    assert_allclose(sn.oe(step_test(30), 1, 1, 16).to_control().dcgain(), 0.7, rtol=1e-6)


@pytest.mark.parametrize("at", [0, 1, 2, 30])
def test_the_step_may_come_at_once(at):
    data = step_test(at, 15.4, noise=0.2)
    model, general = sn.procest(data), sn.tfest(data, 1, delay=None)
    assert np.all(np.abs(model.parameters - [0.7, 150, 15.4]) < 3 * model.standard_errors)
    assert np.all(model.standard_errors < [0.005, 2, 0.7])
    assert_allclose([general.numerator[0], general.delay], [model.Kp / model.Tp1, model.Td], 1e-3)
    assert sn.compare(data, model).fit.iloc[0, 0] > 98
    assert ("step from 0" in str(model)) == (at == 0)


def test_the_level_before_the_record_can_be_given():
    assert_allclose(sn.procest(step_test(0), before=35).Kp, 1.4, rtol=1e-5)


@pytest.mark.parametrize(
    ("structure", "top", "bottom", "truth"),
    [
        ("P2DZ", [-6, 2], [16, 10, 1], [2, 8, 2, -3, 1.15]),
        ("P2DU", [2], [4, 0.8, 1], [2, 2, 0.2, 1.15]),
        ("P1DI", [0.1], [3, 1, 0], [0.1, 3, 1.15]),
        ("P3D", [2], [48, 44, 12, 1], [2, 6, 4, 2, 1.15]),
    ],
)
@pytest.mark.parametrize("first", [0, 40])
def test_process_models_are_recovered_at_rest_or_in_motion(structure, top, bottom, truth, first):
    u = np.append(np.zeros(5), BINARY)
    data = sn.Data(u=u + 5, y=response(top, bottom, 23, u) + 9, dt=0.5)[first:]
    model = sn.procest(data, structure)
    assert_allclose(model.parameters, truth, rtol=1e-3)
    assert_allclose(model.u0 if "I" in structure else 5, 5, rtol=1e-6)
    assert_allclose(model.simulate(data), data.y, atol=1e-3)


@settings(max_examples=2, phases=["explicit", "generate"])
@example(1.5, 0.0625, 15)
@given(st.floats(0.3, 2), st.floats(0.05, 0.9), st.integers(0, 90))
def test_tfest_finds_a_resonance_and_its_delay(frequency, damping, tenths):
    top, bottom = [0.5, 2], [1, 2 * damping * frequency, frequency**2]
    data = sn.Data(u=BINARY, y=response(top, bottom, tenths, BINARY), dt=0.5)
    model = sn.tfest(data, 2, delay=None)
    assert_allclose(model.parameters, [*top, *bottom[1:], tenths / 20], atol=2e-3)


def test_each_input_has_its_own_dead_time():
    u = np.column_stack([BINARY, BINARY[::-1]])
    y = response([2], [4, 1], 35, u[:, 0]) + response([-1], [1, 1], 112, u[:, 1])
    model = sn.procest(sn.Data(u=u, y=y, dt=0.5))
    assert_allclose([model.Kp, model.Td], [[[2, -1]], [[1.75, 5.6]]], rtol=1e-4)


def test_a_sine_that_starts_with_a_step_gives_the_short_dead_time():
    u = 50 + 30 * np.sin(np.arange(400) / 12)
    y = response([0.7], [40, 12, 1], 20, u) + 0.1 * np.random.default_rng(0).normal(size=400)
    model = sn.procest(sn.Data(u=u, y=y, dt=0.5), "P2DU")
    assert_allclose([model.Kp, model.Td], [0.7, 1], rtol=0.2)


def test_bounds_hold_and_fix():
    model = sn.procest(step_test(30), bounds={"Td": (None, 10), "Kp": (0.72, 0.72)})
    assert_allclose([model.Td, model.Kp], [10, 0.72])
    assert len(model.parameters) == 2


@pytest.mark.parametrize("tenths", [0, 23, 40, 2503])
def test_dead_time_is_simulated_and_exported_exactly(tenths):
    model = sn.idproc("P1DZ", Kp=2, Tp1=3, Tz=1, Td=tenths / 20)
    expected = response([2, 2], [3, 1], tenths, BINARY)
    assert_allclose(model.simulate(sn.Data(u=BINARY, dt=0.5)).ravel(), expected, atol=1e-9)
    exported = control.forced_response(model.to_control(dt=0.5), U=BINARY)
    assert_allclose(exported.outputs, expected, atol=1e-9)


def test_the_continuous_export_approximates_the_dead_time():
    model, s = sn.idproc("P1D", Kp=2, Tp1=3, Td=4), 0.8j
    assert_allclose(model.to_control()(s), 2 * np.exp(-4 * s) / (1 + 3 * s), rtol=1e-5)
    assert_allclose(model.to_control(pade=0)(s), 2 / (1 + 3 * s))


def test_a_typed_model_gives_noise_of_its_own_colour():
    model = sn.idpoly(B=[0, 1], F=[1, -0.5], C=[1, 0.3], D=[1, -0.9], y0=4, outputs="flow")
    data = model.simulate_noisy(sn.Data(u=BINARY), 0.2, seed=3)
    e = 0.2 * np.random.default_rng(3).normal(size=len(BINARY))
    expected = 4 + lfilter([0, 1], [1, -0.5], BINARY) + lfilter([1, 0.3], [1, -0.9], e)
    assert data.outputs == ("flow",)
    assert_allclose(data.y.ravel(), expected)


@pytest.mark.parametrize("dt", [0, 0.1])
def test_systems_come_from_python_control(dt):
    top, bottom = [[[1], [2, 1]], [[3], [0]]], [[[1, 0.5], [2, 1, 0.3]], [[1], [1]]]
    system = control.tf(top, bottom, dt, inputs=["a", "b"])
    model = sn.from_control(system)
    assert (model.dt, model.inputs, model.outputs) == (dt, ("a", "b"), ("y1", "y2"))
    assert_allclose(sn.from_control(model.to_control()).to_control()(0.3j), system(0.3j))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sn.procest(step_test(30), "P4"), "no process model"),
        (lambda: sn.procest(step_test(30), "P1U"), "too few poles"),
        (lambda: sn.procest(step_test(30), bounds={"K": (0, 1)}), "names 'K'"),
        (lambda: sn.procest(step_test(30), bounds={"Td": (5, 1)}), "rising order"),
        (lambda: sn.procest(step_test(1, noise=1)[:3]), "too few"),
        (lambda: sn.procest(sn.Data(u=np.ones(300), y=RNG.normal(size=300))), "is constant"),
        (lambda: sn.tfest(step_test(30), 1, 2), "no more zeros"),
        (lambda: sn.idproc("P1D", Kp=1, Tp1=2), "takes 'Kp', 'Tp1', 'Td'"),
        (lambda: sn.idpoly([2, 1], [1]), "must start with 1"),
        (lambda: sn.idss(np.eye(2), [1, 2, 3], [1, 0]), "B has shape"),
        (lambda: sn.idss("x", 1, 1), "real numbers"),
        (lambda: sn.from_control(control.tf([1, 0], [1])), "more zeros"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(sn.SysidError, match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: sn.tfest(step_test(30), 1, delay=600),
        lambda: sn.procest(step_test(30), bounds={"Td": (500, 600)}),
        lambda: sn.procest(step_test(400), bounds={"Td": (100, None)}),
    ],
)
def test_a_dead_time_that_outlasts_the_record_is_refused(call):
    with pytest.raises(sn.DataError, match=r"dead time of \d+ leaves 0 sample"):
        call()


@pytest.mark.parametrize("length", [3, 10])
def test_short_experiments_start_in_motion(length):
    u = np.random.default_rng(0).normal(size=60)
    data = sn.Data(u=u, y=lfilter([0, 0.5], [1, -0.8], u), dt=0.1)
    pieces, lag = [data[k : k + length] for k in range(0, 6 * length, length)], -0.1 / np.log(0.8)
    assert_allclose(sn.procest(pieces, "P1").parameters, [2.5, lag], rtol=1e-4)
    assert_allclose(sn.tfest(pieces, 1).parameters, [2.5 / lag, 1 / lag], rtol=1e-4)


@pytest.mark.parametrize(
    ("hold", "lag", "dead"),
    [(3, 8, 2.5), (2000, 5000, 300), (1, 4, 3500), (None, 9000, 40)],
    ids=["fast", "slow", "dead time beyond the first excerpt", "step at the second sample"],
)
def test_a_long_record_gives_the_true_values_on_any_time_scale(hold, lag, dead):
    rng, n = np.random.default_rng(0), 40_000
    u = np.repeat(rng.normal(size=n), hold)[:n] if hold else 1.0 * (np.arange(n) > 0)
    clean = sn.idproc("P1D", Kp=2, Tp1=lag, Td=dead).simulate(sn.Data(u=u - u[0]))
    model = sn.procest(sn.Data(u=u, y=clean + 0.02 * clean.std() * rng.normal(size=clean.shape)))
    assert np.all(np.abs(model.parameters - [2, lag, dead]) < 4 * model.standard_errors)
    assert_allclose([model.Kp, model.Tp1], [2, lag], rtol=0.01)
