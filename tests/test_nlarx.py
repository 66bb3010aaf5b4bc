import numpy as np
import plants
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sysid_nn as sn

EST, VAL = sn.datasets.mr_damper().split(2000)


def fit(model, data=VAL):
    return sn.compare(data, model, warmup=20).fit.values.mean()


@pytest.mark.parametrize("seed", range(3))
def test_the_net_learns_the_damper_and_a_linear_model_does_not(seed):
    assert fit(sn.oe(EST, 4, 2)) < 65
    assert fit(sn.nlarx(EST, 2, 4, seed=seed)) > 92


def test_only_the_chosen_regressors_enter_the_net():
    chosen = ["force(t-1)", "velocity(t-1)", "velocity(t-2)"]
    model = sn.nlarx(EST, 2, 3, net=sn.SigmoidNet(12), nonlinear=chosen)
    assert model.nonlinear == chosen
    assert (model.weights["hidden"].shape, model.weights["linear"].shape) == ((12, 3), (1, 5))
    assert fit(model) > 90


@pytest.mark.parametrize("seed", range(4))
def test_on_a_resonant_linear_plant_it_is_level_with_oe(seed):
    a = np.poly([0.97 * np.exp(1j * w) for w in (0.1, -0.1, 0.4, -0.4)]).real
    est, val = plants.linear([0, 0.01, 0.01], a, n=2000, noise=0.5, seed=seed).split(0.5)
    assert fit(sn.nlarx(est, 4, 2, seed=seed), val) > fit(sn.oe(est, 2, 4), val) - 1


@pytest.mark.parametrize("activation", ["tanh", "logistic"])
def test_the_documented_formula_on_the_shown_weights_is_the_model(activation):
    u = np.random.default_rng(0).uniform(1000, 2000, 300)
    data = sn.Data(u=u, y=0.001 * u + 5 + np.sin(u / 300))
    model = sn.nlarx(data, 1, 2, 0, net=sn.SigmoidNet(5, activation), focus="prediction")
    x, w = sn.Regressors(1, 2, 0).matrix(data).to_numpy(), model.weights
    total = x @ w["hidden"].T + w["bias"]
    units = np.tanh(total) if activation == "tanh" else 1 / (1 + np.exp(-total))
    by_hand = w["offset"] + x @ w["linear"].T + units @ w["output"].T
    assert_allclose(model.predict(data)[1:], by_hand, rtol=1e-10)


def test_k_step_prediction_is_a_free_run_from_measured_outputs():
    model, data = sn.nlarx(EST[:500], 2, 2, max_iterations=20), VAL[:40]
    w, y, u = model.weights, data.y[:, 0].copy(), data.u[:, 0]
    for t in range(30, 35):
        x = np.array([y[t - 1], y[t - 2], u[t - 1], u[t - 2]])
        y[t] = (w["offset"] + w["linear"] @ x + w["output"] @ np.tanh(w["hidden"] @ x + w["bias"]))[
            0
        ]
    assert_allclose(model.predict(data, 5)[34, 0], y[34])


def test_a_seed_fixes_the_model_and_iterations_can_be_capped():
    first, again, other = (sn.nlarx(EST[:600], 1, 2, max_iterations=15, seed=s) for s in (1, 1, 2))
    assert_array_equal(first.graph.parameters, again.graph.parameters)
    assert not np.array_equal(first.graph.parameters, other.graph.parameters)
    assert 0 < first.training.iterations <= 15
    assert first.training.stop in str(first)


def test_more_starts_end_no_higher():
    one, four = (sn.nlarx(EST[:600], 1, 2, penalty=0, max_iterations=20, starts=n) for n in (1, 4))
    assert four.training.rmse < one.training.rmse


def test_a_long_record_is_fitted_whole_after_a_start_on_part_of_it():
    model = sn.nlarx(plants.saturating(14_000), 1, 1, net=sn.SigmoidNet(4), max_iterations=40)
    assert model.training.samples == 13_999
    assert fit(model, plants.saturating(seed=1)) > 95


def test_test_data_is_recorded_and_decides_nothing():
    plain, watched = (
        sn.nlarx(EST[:600], 1, 2, penalty=1, max_iterations=9, test=t) for t in (None, VAL)
    )
    assert_array_equal(plain.graph.parameters, watched.graph.parameters)
    history = watched.training.history
    assert history["test"].iloc[-1] < history["test"].iloc[0]
    assert len(watched.training.plot().axes[0].lines) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nonlinear": ["force(t-9)"]}, "Choose among 'force"),
        ({"focus": "sim"}, "focus must be one of"),
        ({"net": "sigmoid"}, "cannot serve as the net"),
        ({"penalty": -1}, "penalty"),
        ({"starts": 0}, "starts"),
        ({"net": sn.SigmoidNet(10**7)}, r"SigmoidNet\(\d{3}\) would fit"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(sn.SettingError, match=message):
        sn.nlarx(EST, 2, 4, **options)


def test_a_log_with_many_dropped_rows_still_gets_its_net():
    dropped = np.random.default_rng(0).random((600, 1)) < 0.03
    model = sn.nlarx(
        EST[:600].replace(u=np.where(dropped, np.nan, EST.u[:600])), 2, 3, max_iterations=30
    )
    assert fit(model) > 80


def test_a_low_cap_on_iterations_does_not_raise_the_penalty_untested():
    assert fit(sn.nlarx(EST[:600], 2, 3, max_iterations=30)) > 75


def test_long_training_shows_a_bar_on_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr("sysid_nn.base.process._SECONDS_UNSEEN", 0)
    sn.nlarx(EST[:200], 1, 1, penalty=1, max_iterations=3)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    sn.nlarx(EST[:200], 1, 1, penalty=1, max_iterations=3)
    assert "training" in capsys.readouterr().err
