import json
import re
from functools import cache

import joblib
import numpy as np
import plants
import pytest
from dask.distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import sysid_nn as sn
from sysid_nn.cli.main import main
from sysid_nn.report.figures import dated, logged_steps
from sysid_nn.select import candidates, choice, trial
from sysid_nn.select.loss import Loss, Outcome
from sysid_nn.select.splits import Fold
from sysid_nn.select.trial import Trial

EST, VAL = sn.datasets.mr_damper()[:1100].split(700)
FEW = {"effort": "quick", "families": ["nlarx"]}
QUICK = FEW | {"workers": 1}


@cache
def damper_study():
    return sn.identify(EST, VAL, **QUICK)


def same_winner(study):
    assert study.code == damper_study().code
    assert_array_equal(study.best.simulate(VAL), damper_study().best.simulate(VAL))


def test_a_nonlinear_plant_gets_a_nonlinear_model_and_keeps_a_linear_one():
    study = damper_study()
    fits = study.comparison.fit["force"]
    assert fits[study.best.name] > 90 > fits[study.linear.name]
    assert study.linear.to_control().nstates > 0
    assert study.single is study.best
    assert study.table["outcome"].eq("best").sum() == 1


def test_the_default_search_beats_the_linear_models_and_no_candidate_fails():
    study = sn.identify(EST, VAL, workers=1)
    fits = study.comparison.fit["force"]
    assert fits[study.best.name] > max(90, fits[study.linear.name])
    for table in (study.table, damper_study().table):
        assert not [outcome for outcome in table["outcome"] if outcome.startswith("failed")]
    assert {"nlarx", "nlhw", "nlss"} <= {name.split("(")[0] for name in study.table.index}


def test_the_code_rebuilds_the_winner():
    namespace = {"data": EST}
    exec(damper_study().code, namespace)
    assert_array_equal(namespace["model"].simulate(VAL), damper_study().best.simulate(VAL))


def test_validation_outputs_choose_nothing():
    same_winner(sn.identify(EST, VAL.replace(y=VAL.y[::-1]), **QUICK))


def test_the_same_winner_on_two_threads_and_two_processes():
    same_winner(sn.identify(EST, VAL, **FEW, workers=2))
    with joblib.parallel_config(backend="loky"):
        same_winner(sn.identify(EST, VAL, **FEW, workers=2))


def test_the_same_winner_on_a_dask_cluster():
    cluster = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with Client(**cluster) as client, joblib.parallel_config(backend="dask"):
        same_winner(sn.identify(EST, VAL, **FEW))
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 10


def test_without_validation_the_fit_is_from_the_last_fifth_and_the_winner_from_all():
    study = sn.identify(EST, **QUICK | {"families": ["nlhw"]})
    scored = next(iter(study.scored.values()))
    assert scored.training.samples <= 560 < 690 < study.best.training.samples
    again = sn.compare(EST[560 - study.warmup :], scored, warmup=study.warmup)
    assert_allclose(study.comparison.fit.iloc[0], again.fit.iloc[0])
    assert not study.table.index.str.startswith(("nlarx", "nlss")).any()


def test_a_record_that_leaves_much_undecided_gets_an_ensemble_which_its_code_rebuilds():
    data = EST[:200]
    study = sn.identify(data, VAL, effort="quick", workers=1)
    assert isinstance(study.best, sn.Ensemble) and study.single in study.best.members
    namespace = {"data": data}
    exec(study.code, namespace)
    assert_array_equal(namespace["model"].simulate(VAL), study.best.simulate(VAL))


def trial_with(misfit, response):
    outcome = Outcome(Fold.whole([EST[:5]], 0), [np.full((5, 1), misfit)])
    return Trial(sn.idpoly(B=[0, 1]), outcome, np.full((5, 1), response))


def test_the_committee_drops_nets_that_stuck_near_the_linear_model_or_stray_on_new_input():
    good, stuck = [trial_with(0.1, r) for r in (1.0, 1.02, 9.0, 0.98, -4.0)], trial_with(0.3, 1.0)
    committee = choice.Committee(Loss.PLAIN, linear=0.4)
    assert committee.members([stuck, *good]) == [1, 2, 4]
    assert committee.agree([good[k] for k in (0, 1, 3)])
    assert not committee.agree(good[:3])


def test_spikes_neither_choose_nor_spoil_the_winner():
    spiky = EST.replace(y=EST.y + 300 * (np.arange(700) % 70 == 35)[:, None])
    study = sn.identify(spiky, VAL, **QUICK)
    assert "loss='robust'" in study.code
    assert study.comparison.fit.iloc[0, 0] > damper_study().comparison.fit.iloc[0, 0] - 2


def test_a_linear_plant_gets_a_linear_model_with_its_delay():
    data = plants.linear([0] * 7 + [1, 0.5], [1, -1.5, 0.7], n=800, noise=0.5)
    study = sn.identify(data, **QUICK)
    assert study.best is study.linear
    assert (
        sn.compare(plants.linear([0] * 7 + [1, 0.5], [1, -1.5, 0.7], seed=1), study.best).fit.iloc[
            0, 0
        ]
        > 96
    )


@pytest.mark.parametrize("seed", [1, 7])
def test_a_drift_does_not_choose_the_winner(seed):
    data, clean = plants.drifting(seed)
    study = sn.identify(data, **QUICK)
    assert study.best is study.linear
    assert np.std(study.best.simulate(data, warmup=0)[50:, 0] - clean[50:]) < 0.06 * clean.std()


def test_an_unstable_linear_model_of_a_stable_plant_is_out(monkeypatch):
    fit, growing = candidates.Recipe.fit, sn.idpoly(B=[0, 1], F=[1, -1.005], dt=EST.dt)
    monkeypatch.setattr(
        candidates.Recipe, "fit", lambda r, data: growing if r.estimator == "oe" else fit(r, data)
    )
    table = sn.identify(EST, VAL, **QUICK | {"families": []}).table
    assert set(table.filter(like="oe(", axis=0)["outcome"]) == {"is unstable"}


@pytest.mark.parametrize("pole", [0, 1])
def test_an_unrelated_output_gets_the_constant_model(pole):
    u, noise = np.random.default_rng(0).normal(size=(2, 500))
    data = sn.Data(u=lfilter([1], [1, -0.8], u), y=lfilter([1], [1, -pole], noise))
    study = sn.identify(data, **QUICK)
    assert study.status == "failed" and "Nothing was found" in study.doubts[0]
    assert_allclose(study.best.simulate(data), data.y.mean())


@pytest.mark.parametrize("seed", [575, 629])
def test_a_random_walk_that_resembles_the_input_by_luck_is_no_finding(seed):
    rng = np.random.default_rng(seed)
    u = lfilter([1], [1, -0.99 * (seed == 629)], rng.normal(size=100))
    data = sn.Data(u=u, y=lfilter([1], [1, -0.99], rng.normal(size=100)))
    assert "Nothing was found" in str(sn.identify(data, **QUICK | {"families": []}))


def test_an_unstable_plant_under_feedback_is_ranked_by_prediction():
    r, e = np.random.default_rng(0).normal(size=(2, 600))
    y = lfilter([0, 1], [1, -0.5], r + 0.02 * e)
    study = sn.identify(sn.Data(u=r - 0.6 * y, y=y), **QUICK)
    assert "10-step prediction" in str(study)
    assert study.horizon == 10
    assert "10-step prediction" in study.comparison.method
    assert_allclose(np.abs(study.linear.to_control().poles()).max(), 1.1, atol=0.01)


@pytest.mark.parametrize("at", [1, 130])
def test_a_step_test_gets_a_process_model(at):
    t, noise = np.arange(400.0), np.random.default_rng(0).normal(size=400)
    y = 5 + 2 * (1 - np.exp(-np.maximum(t - at - 6.5, 0) / 40)) + 0.03 * noise
    study = sn.identify(sn.Data(u=t >= at, y=y), **QUICK)
    assert_allclose([study.best.Kp, study.best.Tp1, study.best.Td], [2, 40, 6.5], rtol=0.15)
    assert "hardly moves" in str(study)
    if at == 1:
        assert "Nothing was found" in str(sn.identify(sn.Data(u=t > 0, y=noise.cumsum()), **QUICK))


def test_feedthrough_can_be_forbidden():
    data = plants.linear([1, 0.5], [1, -0.5], n=200, noise=0.05)
    data = data.replace(y=np.tanh(data.y))
    for feedthrough in (None, False):
        study = sn.identify(data, effort="quick", workers=1, feedthrough=feedthrough)
        direct = [model.linearize().to_control().D.any() for model in study.models.values()]
        assert direct == [feedthrough is None] * len(direct)


@pytest.mark.parametrize(("seed", "colour", "missing"), [(0, 0.0, 0), (0, 0.9, 0.25)])
def test_a_closed_loop_gives_the_plant_and_not_its_controller(seed, colour, missing):
    data = plants.controlled(seed, colour)
    gaps = np.random.default_rng(seed).random(data.y.shape) < missing
    study = sn.identify(data.replace(y=np.where(gaps, np.nan, data.y)), **QUICK)
    open_loop = plants.linear(*plants.CONTROLLED)
    assert study.best is study.linear and not study.best.to_control().D.any()
    assert sn.compare(open_loop, study.best, warmup=20).fit.iloc[0, 0] > 90
    assert "closed loop" in str(study)


def test_a_loop_that_mostly_rejects_disturbances_still_shows_its_plant():
    study = sn.identify(plants.controlled(2, size=0.7), **QUICK)
    assert_allclose(study.linear.to_control().dcgain(), 1.0, rtol=0.35)
    assert study.best is study.linear


def test_a_loop_with_no_test_signal_is_not_passed_off_as_the_plant():
    y = lfilter([1, -0.9], [1, -0.6], np.random.default_rng(0).normal(size=300))
    assert "controller's inverse" in sn.identify(sn.Data(u=-3 * y, y=y), **QUICK).doubts[0]
    assert sn.identify(plants.linear([0, 1], [1, -0.5]), **QUICK).status == "good"


def test_a_time_series_and_idle_or_copied_inputs():
    y = lfilter([1], [1, -1.2, 0.5], np.random.default_rng(0).normal(size=500))
    assert sn.identify(sn.Data(y=y), **QUICK).comparison.fit.iloc[0, 0] > 30
    data = plants.linear([0, 1], [1, -0.5])
    idle = data.replace(
        u=np.column_stack([np.ones(400), data.u, 100 * data.u]), inputs=["idle", "valve", "%"]
    )
    assert sn.identify(idle, **QUICK).best.inputs == ("valve",)


def test_a_failed_candidate_costs_only_itself(monkeypatch):
    fit = candidates.Recipe.fit
    monkeypatch.setattr(
        candidates.Recipe, "fit", lambda r, data: 1 / 0 if r.estimator == "oe" else fit(r, data)
    )
    study = sn.identify(EST, VAL, **QUICK | {"families": []})
    assert study.table.filter(like="oe(", axis=0)["outcome"].eq("failed: division by zero").all()
    assert study.comparison.fit.iloc[0, 0] > 20


@pytest.mark.parametrize(
    ("stage", "least_fit"), [("first net", 20), ("second fold", 85), ("refit", 85)]
)
def test_ctrl_c_keeps_what_was_found(stage, least_fit, monkeypatch):
    run_trial, tried = trial.run_trial, set()

    def interrupted(candidate, fold, *rest):
        is_net, is_refit = candidate.is_nonlinear, not fold.hidden[0].any()
        stops = {
            "first net": is_net,
            "second fold": candidate.name in tried and not is_refit,
            "refit": is_net and is_refit,
        }
        if stops[stage]:
            raise KeyboardInterrupt
        tried.add(candidate.name)
        return run_trial(candidate, fold, *rest)

    monkeypatch.setattr(trial, "run_trial", interrupted)
    study = sn.identify(EST, VAL, **QUICK)
    assert study.status == "doubtful" and "interrupted" in study.doubts[0]
    assert study.comparison.fit.iloc[0, 0] > least_fit


def test_the_report_is_whole_and_offline(tmp_path):
    study = damper_study()
    study.report(tmp_path / "report.html", tolerance=0.5)
    page, error = (tmp_path / "report.html").read_text("utf-8"), study.comparison.rmse.iloc[0, 0]
    assert page.index(f'"verdict {study.status}"') < page.index("The best") < page.index("<table>")
    assert f'class="over">The RMS error of force is {error:.3g}' in page
    assert len(re.findall('src="data:image/png', page)) == page.count("src=") >= 9
    parts = "repeat the last output", "Residual tests", "selection fit", "import sysid_nn"
    for part in (*parts, "The worst stretch", "A forecast", "Steps of the sizes"):
        assert part in page
    assert "http" not in re.sub(r'src="[^"]*"|http-equiv', "", page)
    with pytest.raises(sn.SettingError, match="above zero"):
        study.report(tmp_path / "report.html", tolerance={"force": 0})


def test_a_stamped_logs_plots_show_dates():
    data = EST.replace(dt=60.0, origin=np.datetime64("2026-03-01T22:00"), time_unit="s")
    figure = dated(data.plot, [data])()
    figure.canvas.draw()
    assert "Mar-02" in [tick.get_text() for tick in figure.axes[-1].child_axes[0].get_xticklabels()]


def test_a_nonlinear_models_steps_stay_within_what_the_plant_did():
    lines = logged_steps(damper_study().best, [EST]).axes[0].lines
    peaks = [np.abs(line.get_ydata()).max() for line in lines]
    assert 0.7 < max(peaks) / np.abs(EST.y).max() < 1.3


def test_a_failed_search_exits_with_status_1(tmp_path, capsys):
    u, y = np.random.default_rng(0).normal(size=(2, 300))
    sn.Data(u=u, y=y).to_pandas().to_csv(log := str(tmp_path / "log.csv"))
    quick = ["--effort", "quick", "--families", "linear", "--json"]
    assert main(["identify", log, "-u", "1", "-y", "2", *quick]) == 1
    assert json.loads(capsys.readouterr().out)["status"] == "failed"
    assert main(["identify", log, "-u", "1", "-y", "2", "--tolerance", "1", "2"]) == 2


def test_from_a_log_to_models_scores_and_a_simulation_with_any_name(tmp_path, monkeypatch, capsys):
    name = r"=SUM(A1)<script>$\bad_1$"
    monkeypatch.chdir(tmp_path)
    data = plants.linear([0, 1], [1, -0.5], n=200, noise=0.05, inputs="valve", outputs=name)
    data.to_pandas().to_csv("log.csv")
    saving = [
        "--save",
        "models",
        "--report",
        "report.html",
        "--families",
        "linear",
        "--workers",
        "1",
    ]
    assert (
        main(
            [
                "identify",
                "log.csv",
                "-u",
                "valve",
                "-y",
                "2",
                "--effort",
                "quick",
                "--json",
                *saving,
            ]
        )
        == 0
    )
    found = json.loads(capsys.readouterr().out)
    assert found["fit"][found["best"]][name] > 90
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<script" not in page and "From log.csv." in page
    assert [
        main(["compare", "log.csv", "models/best.json", "--min-fit", bar]) for bar in ("90", "99.9")
    ] == [0, 1]
    for status in (0, 2):
        assert main(["simulate", "models/best.json", "log.csv", "-o", "out.csv"]) == status
    header, *rows = (tmp_path / "out.csv").read_text().splitlines()
    assert header == "time,'" + name
    expected = sn.load("models/best.json").simulate(data, warmup=0)
    assert_allclose(np.loadtxt(rows, delimiter=",")[:, 1:], expected, rtol=1e-10)


def test_a_report_of_the_users_own_models_shows_where_validation_extrapolates(tmp_path):
    est, val = plants.saturating(300), plants.saturating(100, seed=1)
    models = {"<b>": sn.arx(est, 1, 1), "net": sn.nlarx(est, 1, 1, penalty=0.1, max_iterations=10)}
    sn.write_report(tmp_path / "r.html", val.replace(u=val.u + np.array([100, 0])), models)
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "100 of 100 samples, from sample 0" in page
    assert "<b>" not in page
