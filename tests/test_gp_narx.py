"""GP-NARX: its equation, any kernel, tuning on free runs, and the band."""

import numpy as np
import plants
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sysid_nn as sn
from sysid_nn import kernels as k


def plant(n, seed, process=0.0, sensor=0.0):
    rng = np.random.default_rng(seed)
    u, y = rng.uniform(-2, 2, n), np.zeros(n)
    for t in range(1, n):
        y[t] = 0.8 * y[t - 1] + np.tanh(2 * u[t - 1]) + process * rng.normal()
    return sn.Data(u=3 * u + 1, y=10 * (y + sensor * rng.normal(size=n)) + 50)


EST, VAL = plant(120, 0, process=0.05), plant(60, 1, process=0.05)


def by_prediction(kernel=None, **options):
    return sn.nlarx(EST, 1, 1, net=sn.GP(kernel), focus="prediction", **options)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (None, {}),
        (k.Matern([30, 2]), {}),
        (k.Matern(nu=1.5), {"nonlinear": ["u1(t-1)"]}),
        (k.Exponential([30, 2]), {}),
        (k.RationalQuadratic([30, 2]), {}),
        (k.Warped(k.SquaredExponential(), lambda x: x[:, 1]), {}),
    ],
)
def test_any_kernel_runs_as_its_gp_predicts(kernel, options):
    model, rows = by_prediction(kernel, **options), sn.Regressors(1, 1).matrix(VAL)
    expected, weights = model.function.predict(rows), model.weights
    assert_allclose(model.predict(VAL)[1:], expected, rtol=1e-7)
    written_out = model.function.kernel(rows, weights["centres"][0]) @ weights["heights"][0]
    written_out += weights["offset"] + rows.to_numpy() @ weights["linear"][0]
    assert_allclose(written_out, expected[:, 0], rtol=1e-7)
    assert sn.compare(VAL, model, warmup=5).fit.iloc[0, 0] > 85
    local = model.linearize([1.5])
    slopes = plants.central_differences(
        lambda x: model.function.predict([x])[0], np.array([local.y0[0], 1.5]), 1e-4
    )[0]
    assert_allclose([local.A[0, 0], (local.C @ local.B)[0, 0]], slopes, rtol=1e-3)


def test_a_kernel_that_is_not_compiled_is_saved(tmp_path):
    model = by_prediction(k.RationalQuadratic())
    sn.save(model, tmp_path / "model.json")
    assert_array_equal(sn.load(tmp_path / "model.json").band(VAL, 5).std, model.band(VAL, 5).std)


def test_the_band_is_that_of_sampled_runs():
    model, rng = by_prediction(nonlinear=["u1(t-1)"]), np.random.default_rng(0)
    band = model.band(VAL, warmup=1)
    along = sn.Regressors(1, 1).matrix(VAL, outputs=band.mean)
    errors = model.function.sample(along, 4000, noise=True)[..., 0] - band.mean[1:]
    run = band.std[0] * rng.normal(size=4000)
    for t, error in enumerate(errors, start=1):
        run = model.weights["linear"][0, 0] * run + error
        assert run.std() == pytest.approx(band.std[t, 0], rel=0.06)
    assert 0.9 < model.band(plant(2000, 2, process=0.05), 5).coverage[0] < 0.99


def test_free_run_tuning_lessens_the_bias_of_sensor_noise():
    est, val = plant(400, 0, sensor=0.6), plant(1000, 1, sensor=0.6)
    tuned, plain = (
        sn.nlarx(est, 1, 1, net=sn.GP(inducing=30), focus=focus)
        for focus in ("simulation", "prediction")
    )
    fits = sn.compare(plant(1000, 1), [tuned, plain], warmup=10).fit.iloc[:, 0]
    assert fits.iloc[0] > fits.iloc[1] + 10
    assert 0.9 < tuned.band(val, 10).coverage[0] < 0.99
    assert "sparse GP on" in str(tuned)


def test_a_linear_plant_loses_nothing():
    est, val = (plants.linear([0, 1], [1, -1.5, 0.7], 300, 1.0, seed) for seed in (0, 1))
    models = [sn.nlarx(est, 2, 1, net=sn.GP(inducing=20)), sn.oe(est, 1, 2)]
    gp, linear = sn.compare(val, models, warmup=10).fit.iloc[:, 0]
    assert gp > linear - 1


def test_free_run_tuning_with_several_outputs_experiments_and_gaps():
    data, val = plants.saturating(240), plants.saturating(100, seed=1)
    u, y = data.u.copy(), data.y.copy()
    u[50:54], y[[30, 31, 200], 0] = np.nan, np.nan
    data = data.replace(u=u, y=y)
    model = sn.nlarx([data[120:], data[:120]], 1, 1, net=sn.GP(inducing=25))
    assert sn.compare(val, model, warmup=5).fit.min(axis=None) > 90
    band = model.band(data, 5)
    assert_array_equal(np.isnan(band.std), np.isnan(u[:, [0, 0]]))
    assert len(band.plot().axes) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"net": sn.GP(mean=0)}, "linear term"),
        ({"net": sn.GP(inducing=None)}, "needs a sparse GP"),
        ({"net": sn.GP(), "early_stopping": True, "method": "gd"}, "early_stopping, method"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(sn.SettingError, match=message):
        sn.nlarx(EST, 1, 1, **options)
