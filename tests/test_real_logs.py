"""`identify` on known plants that are logged as plants really are."""

import numpy as np
import plants
import pytest
from scipy.signal import lfilter

import sysid_nn as sn

PLANT = [0, 0.1, 0.05], [1, -1.5, 0.7]


def search(data, validation=None, **options):
    return sn.identify(data, validation, "quick", **{"families": [], "workers": 1} | options)


def gain(study):
    return study.linear.to_control().dcgain()


def quoted(study):
    return study.comparison.fit.loc[study.best.name].mean()


def logged(u, seed=0, noise=0.03):
    return sn.Data(
        u=u, y=lfilter(*PLANT, u) + noise * np.random.default_rng(seed).normal(size=len(u))
    )


def in_a_loop(set_point):
    (b, a), law, e = (
        plants.CONTROLLED,
        [2.2, -2],
        np.random.default_rng(1).normal(size=len(set_point)),
    )
    noise, loop = lfilter([0.04], [1, -0.9], e), np.convolve(a, [1, -1]) + np.convolve(b, law)
    u = lfilter(np.convolve(law, a), loop, set_point - noise)
    return sn.Data(u=u.round(3), y=(lfilter(b, a, u) + noise).round(3))


def test_a_smooth_set_point_gives_the_plant_and_not_the_controllers_inverse():
    t = np.arange(1500)
    study = search(in_a_loop(np.sin(t / 15) + np.cos(t / 53)))
    assert gain(study) == pytest.approx(1, abs=0.1)
    assert "quick inputs" in study.doubts[0]
    assert study.horizon is None and not study.linear.to_control().D.any()


def test_a_constant_set_point_is_never_called_good():
    data = in_a_loop(np.zeros(1000))
    assert "controller's inverse" in search(data).doubts[0]
    assert quoted(search(data, closed_loop=False)) > 90


def test_a_direct_term_is_kept_in_open_loop_unless_a_loop_is_declared():
    u = lfilter([1], [1, -0.8], np.random.default_rng(7).normal(size=600))
    data = logged(u).replace(y=logged(u).y + 0.4 * u[:, None])
    study = search(data)
    assert study.status == "good" and pytest.approx(0.4, abs=0.01) == study.linear.to_control().D
    assert not search(data, closed_loop=True).linear.to_control().D.any()


def test_a_zero_for_each_run_leaves_the_gain(seed=4):
    zeros = np.random.default_rng(seed).normal(size=4)
    runs = [plants.second_order(10 * seed + k, 250, 8) for k in range(4)]
    study = search([run.replace(y=run.y + zero) for run, zero in zip(runs, zeros, strict=True)])
    assert gain(study) == pytest.approx(0.75, abs=0.03)


def test_held_out_stretches_keep_the_inputs_before_them():
    rng = np.random.default_rng(0)
    u = plants.held(rng, 2000, 20)
    study = search(logged(np.append(np.zeros(250), u[:-250])).replace(u=u))
    assert study.status == "good" and quoted(study) > 93


@pytest.mark.parametrize("moving", [slice(0, 500), slice(850, 1000)])
def test_the_quoted_fit_is_from_where_the_input_moves(moving):
    u = np.zeros(1000)
    u[moving] = plants.held(np.random.default_rng(2), 1000, 6)[moving]
    study = search(logged(u))
    assert quoted(study) > 88 and gain(study) == pytest.approx(0.75, abs=0.03)


def test_error_codes_are_set_aside_and_the_fit_on_all_samples_is_quoted_too():
    data, new = plants.second_order(0, 800, 15), plants.second_order(1, 300, 15)
    codes = [
        r.replace(y=np.where(np.arange(len(r))[:, None] // 15 == 9, 999, r.y)) for r in (data, new)
    ]
    study = search(*codes)
    assert gain(study) == pytest.approx(0.75, abs=0.02) and quoted(study) > 90
    on_all = sn.compare(codes[1], study.best, warmup=study.warmup).fit.iloc[0, 0]
    assert f"on all samples it fits {on_all:.1f}%" in str(study)
    assert sn.oe(codes[0], 2, 2, loss="robust").training.outliers == 15


def test_pulses_that_the_input_causes_are_scored():
    def relieved(seed):
        u = np.random.default_rng(10 + seed).normal(size=1000)
        return sn.Data(u=u, y=logged(u).y[:, 0] + 15 * np.maximum(np.roll(u, 1) - 1.9, 0))

    study = search(relieved(0), relieved(1))
    assert quoted(study) == sn.compare(relieved(1), study.best, warmup=20).fit.iloc[0, 0]
    assert study.status == "doubtful"


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        (lambda new: new, "good", ""),
        (lambda new: new.replace(y=-new.y), "failed", "worse than a constant"),
        (lambda new: new.replace(y=1.5 * new.y), "doubtful", "times that on held-out"),
        (lambda new: new.replace(y=new.y + 2), "doubtful", "level is off"),
        (lambda new: logged(3 * new.u[:, 0]), "doubtful", "beyond the range"),
    ],
)
def test_the_status_names_what_validation_shows(change, status, cause):
    study = search(plants.second_order(0), change(plants.second_order(1)))
    assert study.status == status and cause in " ".join(study.doubts)
    assert str(study).startswith(f"Status: {status}.")


def test_a_horizon_asks_for_a_forecaster():
    data = plants.second_order(0, 1000)
    data = data.replace(y=data.y + 0.1 * np.random.default_rng(5).normal(size=(1000, 1)).cumsum(0))
    study = search(data, horizon=3)
    assert study.horizon == 3 and "3-step prediction" in study.comparison.method
    assert study.comparison.rmse.iloc[0, 0] < 1.2 * np.sqrt(3 * 0.1**2 + 2 * 0.05**2)


@pytest.mark.parametrize("options", [{"horizon": 0}, {"horizon": 500}, {"closed_loop": "yes"}])
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(sn.SettingError, match=next(iter(options))):
        search(plants.second_order(0), **options)


@pytest.mark.parametrize("is_relay", [False, True])
def test_a_thermostat_is_told_from_a_square_wave(is_relay):
    noise, u, y = 0.02 * np.random.default_rng(0).normal(size=600), np.ones(600), np.zeros(600)
    for t in range(1, 600):
        y[t] = 0.9 * y[t - 1] + 0.1 * u[t - 1]
        u[t] = y[t] + noise[t] < 0.3 + 0.4 * u[t - 1] if is_relay else t // 15 % 2
    study = search(sn.Data(u=u, y=y + noise))
    assert ["relay" in doubt for doubt in study.doubts] == [True] * is_relay


def test_a_double_integrator_is_found_by_its_predictions():
    rng = np.random.default_rng(0)
    y = lfilter([0, 0.01], [1, -2, 1], (u := plants.held(rng, 400, 3)) + 0.3 * rng.normal(size=400))
    study = search(sn.Data(u=u, y=y), horizon=10)
    assert study.status != "failed" and quoted(study) > 95
