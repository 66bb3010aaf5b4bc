"""What every family of models promises."""

import pickle
import subprocess
import sys

import casadi
import control
import numpy as np
import plants
import pytest
from families import FAMILIES, FIXTURES, fitted
from numpy.testing import assert_allclose, assert_array_equal

import sysid_nn as sn
from sysid_nn.core.tape import Symbols

DATA = plants.saturating(200, seed=1)


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def model(family):
    return fitted(family)


def test_fits_new_data_and_describes_itself(model):
    assert model.simulate(DATA).shape == model.predict(DATA, 3).shape == (200, 2)
    assert sn.compare(DATA, model, warmup=10).fit.min(axis=None) > 55
    assert (model.inputs, model.outputs) == (("valve", "fan"), ("level", "heat"))
    assert model.name in str(model)
    assert "level" in str(model)


def test_is_immutable(model):
    with pytest.raises(AttributeError):
        model.signature = None
    with pytest.raises(ValueError, match="read-only"):
        model.u0[0] = 0


def test_simulation_reads_only_the_warmup(model):
    y = DATA.y.copy()
    y[20:] = np.random.default_rng(0).normal(size=y[20:].shape)
    assert_array_equal(
        model.simulate(DATA.replace(y=y), warmup=20), model.simulate(DATA, warmup=20)
    )


@pytest.mark.parametrize("horizon", [1, 4])
def test_prediction_is_causal(model, horizon):
    u, y = DATA.u.copy(), DATA.y.copy()
    y[100:] += 1
    u[100 + horizon :] += 1
    changed = model.predict(DATA.replace(u=u, y=y), horizon, warmup=10)
    assert_allclose(
        changed[: 100 + horizon], model.predict(DATA, horizon, warmup=10)[: 100 + horizon]
    )


def test_a_long_horizon_is_simulation(model):
    assert_array_equal(model.predict(DATA, len(DATA), warmup=10), model.simulate(DATA, warmup=10))
    # This one runs the predictor, which has forgotten its measurements by then.
    assert_allclose(model.predict(DATA, 150, warmup=0), model.simulate(DATA, warmup=0), rtol=1e-6)


def test_without_outputs_it_starts_at_rest(model):
    still = sn.Data(u=np.tile(model.u0, (30, 1)), dt=0.5)
    assert_allclose(model.simulate(still), np.tile(model.y0, (30, 1)), rtol=1e-7)


def test_a_history_ends_where_it_was_measured(model):
    y = DATA.y + np.outer(np.linspace(0, 1, 200) ** 2, 3 * DATA.y.std(axis=0))
    history, future = DATA.replace(y=y)[:190], DATA[190:].replace(y=None)
    continued = model.simulate(future, initial=history)
    assert (abs(continued[0] - y[190]) < DATA.y.std(axis=0)).all()
    assert_allclose(model.forecast(history, future).mean, continued)


def test_a_tracker_steps_as_it_forecasts(model):
    tracker = model.tracker(DATA[:100])
    forecast = tracker.forecast(DATA[100:120])
    assert_allclose([tracker.step(u) for u in DATA.u[100:120]], forecast.mean, rtol=1e-9)
    assert (forecast.low < forecast.mean).all() and (forecast.coverage > 0.7).all()


def test_a_tracker_without_measurements_simulates_from_rest(model):
    tracker = model.tracker()
    assert not tracker.state.any()
    assert_allclose([tracker.step(u) for u in DATA.u], model.simulate(DATA, warmup=0), rtol=1e-8)


def test_its_table_and_its_disturbance(model):
    assert model.table.index.is_unique
    assert_array_equal(model.table["estimate"], model.parameters)
    assert list(model.table) == ["estimate", "standard error"]
    assert (model.disturbance.laws[:, :4].sum(axis=1) < DATA.y.std(axis=0)).all()
    assert "Disturbance: level has" in str(model)


def test_channels_match_by_name(model):
    flipped = DATA.replace(
        u=DATA.u[:, ::-1], y=DATA.y[:, ::-1], inputs=DATA.inputs[::-1], outputs=DATA.outputs[::-1]
    )
    assert_array_equal(model.simulate(flipped), model.simulate(DATA))
    assert_allclose(sn.compare(flipped, model).fit[list(DATA.outputs)], sn.compare(DATA, model).fit)


def test_experiments_and_segments_each_have_their_own_start(model):
    parts = model.simulate([DATA[:80], DATA[81:]], warmup=5)
    assert_array_equal(parts[1], model.simulate(DATA[81:], warmup=5))
    u = DATA.u.copy()
    u[77:81, 0] = np.nan
    broken = model.simulate(DATA.replace(u=u), warmup=5)
    assert_array_equal(broken, np.vstack([parts[0][:77], np.full((4, 2), np.nan), parts[1]]))


def test_runs_through_missing_outputs(model):
    y = DATA.y.copy()
    y[[0, 50, 51, 52], 0] = y[90:95] = np.nan
    gappy = DATA.replace(y=y)
    assert np.isfinite(model.simulate(gappy)).all()
    assert np.isfinite(model.predict(gappy, 2)).all()


def test_estimates_from_several_experiments_with_gaps(family):
    data = plants.saturating()
    u, y = data.u.copy(), data.y.copy()
    u[100], y[[30, 31, 400], 0] = np.nan, np.nan
    gappy = data.replace(u=u, y=y)
    model = FAMILIES[family]([gappy[250:], gappy[:250]])
    assert (
        sn.compare(DATA, model).fit.values.mean()
        > sn.compare(DATA, fitted(family)).fit.values.mean() - 4
    )


def test_units_and_zeros_change_no_fit_and_are_kept(family):
    def converted(data):
        u, y = data.u * [1e-7, 1e4] + [0, 5], data.y * [1e4, 1e-7] + [-273, 0]
        return data.replace(u=u, y=y, time_unit="min")

    data = converted(plants.saturating())
    model, table = FAMILIES[family](data), data.to_pandas()
    assert_allclose(
        sn.compare(converted(DATA), model).fit, sn.compare(DATA, fitted(family)).fit, atol=0.05
    )
    assert model.fitted_range == {name: (own.min(), own.max()) for name, own in table.items()}
    assert "min" in repr(model.linearize()).splitlines()[0]
    with pytest.raises(sn.DataError, match="time is in s, but min"):
        model.simulate(data.replace(time_unit="s"))


def test_refuses_other_data(model):
    if model.dt:
        with pytest.raises(sn.DataError, match="sample time"):
            model.simulate(DATA.replace(dt=0.25))
    with pytest.raises(sn.DataError, match="no input 'valve'"):
        model.simulate(DATA.replace(inputs=["pump", "fan"]))


def test_python_control_runs_the_export_as_we_do(model):
    system = model.to_control()
    assert (system.input_labels, system.output_labels) == (["valve", "fan"], ["level", "heat"])
    system = system if model.dt else system.sample(DATA.dt)
    assert system.dt == 0.5
    u0, y0 = (model.u0, model.y0) if isinstance(system, control.StateSpace) else (0, 0)
    response = control.input_output_response(system, DATA.time, (DATA.u - u0).T)
    assert_allclose(response.outputs.T + y0, model.simulate(DATA, warmup=0), rtol=1e-8)


def test_the_linearisation_follows_small_signals(model):
    level = model.u0 + np.array([0.5, 0.02])
    u = np.vstack([np.tile(level, (300, 1)), level + 1e-5 * (DATA.u[:40] - model.u0)])
    small = sn.Data(u=u, dt=0.5)
    full, local = (m.simulate(small)[299:] for m in (model, model.linearize(level)))
    assert_allclose(local - local[0], full - full[0], atol=1e-3 * np.ptp(full, axis=0).max())
    assert_allclose(local[0], full[0], rtol=1e-6)


def test_an_operating_point_can_be_given_by_the_wanted_output(model):
    local = model.linearize(level := model.u0 + np.array([0.5, 0.02]))
    assert_allclose(local.u0, level)
    assert_allclose(
        local.y0, model.simulate(sn.Data(u=np.tile(level, (300, 1)), dt=0.5))[-1], rtol=1e-6
    )
    found = model.linearize({"fan": level[1]}, y={"level": local.y0[0]})
    assert_allclose(found.u0, level, rtol=1e-5)
    if not isinstance(model.to_control(), control.StateSpace):
        plant = model.to_control(at=level)
        still = control.input_output_response(plant, DATA.time[:9], np.tile(level, (9, 1)).T)
        assert_allclose(still.outputs.T, np.tile(local.y0, (9, 1)), rtol=1e-6)


def test_survives_saving_and_pickling(model, tmp_path):
    sn.save(model, tmp_path / "model.json")
    for again in (sn.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(again.simulate(DATA), model.simulate(DATA))
        assert_array_equal(again.predict(DATA, 2), model.predict(DATA, 2))
        assert str(again) == str(model)


def test_every_fixture_opens_in_a_new_process():
    script = (
        "import sys, sysid_nn\nfor p in sys.argv[1:]: m = sysid_nn.load(p); print(m.inputs, m.name)"
    )
    paths = sorted(FIXTURES.glob("*.json"))
    done = subprocess.run(
        [sys.executable, "-c", script, *paths], capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines() == [f"('valve', 'fan') {sn.load(p).name}" for p in paths]


def test_casadi_traces_the_step_that_simulate_takes(model):
    if not model.dt:
        pytest.skip("a continuous-time model has no step of its own")
    x, u = Symbols.named("x", model._n_states), Symbols.named("u", 2)
    results = [Symbols.of(part).column() for part in model._step(x, u)]
    step = casadi.Function("step", [x.column(), u.column()], results)
    outputs = step.mapaccum(len(DATA))(np.zeros(len(x)), DATA.u.T)[1].full().T
    assert_allclose(outputs, model.simulate(DATA, warmup=0), rtol=1e-9)
