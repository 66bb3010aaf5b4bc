"""`regress` with a `GP`, against scikit-learn and the textbook's formulas."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from sklearn.kernel_ridge import KernelRidge
from statsmodels.datasets import co2

import sysid_nn as sn
from sysid_nn import kernels as k
from sysid_nn.gp.posterior import Rows, leave_one_out
from sysid_nn.optimize.likelihood import maximise

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(60, 2)), RNG.normal(size=(7, 2))
Y = np.sin(2 * X[:, 0]) + 0.3 * X[:, 1] ** 2 + 0.1 * RNG.normal(size=60)
SE = k.SquaredExponential([0.8, 2.0], 1.5)


def as_given(mean=0, **options):
    return sn.GP(SE, mean, noise=0.02, tune=None, **options)


def test_the_posterior_is_scikit_learns():
    gp = sn.regress(X, Y, as_given())
    theirs = GaussianProcessRegressor(1.5 * sk.RBF([0.8, 2.0]), alpha=0.02, optimizer=None).fit(
        X, Y
    )
    mean, covariance = theirs.predict(NEW, return_cov=True)
    assert_allclose(gp.predict(NEW), mean, atol=1e-8)
    assert_allclose(gp.covariance(NEW), covariance, atol=1e-8)
    assert_allclose(gp.std(NEW) ** 2, covariance.diagonal(), atol=1e-8)
    assert_allclose(gp.covariance(NEW, noise=True), covariance + 0.02 * np.eye(7), atol=1e-8)
    assert gp.log_marginal_likelihood == pytest.approx(theirs.log_marginal_likelihood_value_)
    draws = gp.sample(NEW, 20_000)
    assert_allclose(draws.mean(axis=1), mean, atol=0.01)
    assert_allclose(np.cov(draws), covariance, atol=0.03 * covariance.max())
    assert_allclose(np.cov(gp.sample(NEW, 20_000, prior=True)), SE(NEW), atol=0.06)


def test_the_default_reaches_scikit_learns_likelihood():
    theirs = GaussianProcessRegressor(1.0 * sk.RBF([1, 1]) + sk.WhiteKernel(0.1)).fit(X, Y)
    ours = sn.regress(X, Y, sn.GP(mean=0)).log_marginal_likelihood
    assert ours == pytest.approx(theirs.log_marginal_likelihood_value_, abs=1e-4)


def test_mauna_loa():
    weekly = co2.load_pandas().data["co2"].dropna()
    ppm = weekly.groupby(weekly.index.year + (weekly.index.month - 1) / 12).mean()
    kernel = 66**2 * k.SquaredExponential(67) + 0.66**2 * k.RationalQuadratic(1.2, alpha=0.78)
    kernel += 2.4**2 * k.SquaredExponential(90) * k.Periodic(1.3, period=k.fixed(1))
    kernel += 0.18**2 * k.SquaredExponential(0.134) + k.White(0.19**2)
    given, tuned = (
        sn.regress(ppm.index, ppm, sn.GP(kernel, ppm.mean(), tune=tune)).log_marginal_likelihood
        for tune in (None, "likelihood")
    )
    assert given == pytest.approx(-117.0226, abs=1e-4)
    assert tuned > -115.06


@pytest.mark.parametrize("inducing", [None, 59])
def test_a_fitted_mean_is_the_limit_of_a_wide_prior(inducing):
    fitted = sn.regress(X, Y, as_given("linear", inducing=inducing))
    wide = sn.regress(X, Y, sn.GP(SE + 1e5 + k.Linear(3e-3), 0, noise=0.02, tune=None))
    assert_allclose(fitted.predict(3 * NEW), wide.predict(3 * NEW), atol=5e-3)
    assert_allclose(fitted.covariance(3 * NEW), wide.covariance(3 * NEW, noise=False), atol=5e-3)


def test_far_from_the_data_a_given_mean_returns():
    gp = sn.regress(X, Y, as_given(lambda x: 2 * x[:, 0]))
    assert_allclose(gp.predict([[50, 0]]), [100])


def test_leave_one_out_is_refitting_without_each_row():
    score = leave_one_out(SE + k.White(0.02), Rows(X[:15], np.ones((15, 1)), Y[:15]))[0]
    for i in range(15):
        gp = sn.regress(np.delete(X[:15], i, 0), np.delete(Y[:15], i), as_given(None))
        std = gp.std(X[[i]], noise=True)[0]
        score += 0.5 * ((gp.predict(X[[i]])[0] - Y[i]) / std) ** 2 + np.log(
            std * np.sqrt(2 * np.pi)
        )
    assert score == pytest.approx(0, abs=1e-6)
    rows = Rows(X, np.ones((60, 1)), Y)
    by_loo, by_likelihood = (
        leave_one_out(sn.regress(X, Y, sn.GP(tune=tune)).kernel, rows)[0]
        for tune in ("loo", "likelihood")
    )
    assert by_loo > by_likelihood


def test_kernel_ridge():
    kernel, theirs = k.SquaredExponential(), KernelRidge(0.3, kernel="rbf", gamma=0.5).fit(X, Y)
    assert_allclose(sn.regress(X, Y, sn.GP.ridge(kernel, 0.3)).predict(NEW), theirs.predict(NEW))
    length, variance, penalty = sn.regress(X, Y, sn.GP.ridge(kernel)).kernel.limits[:, 0]
    assert (length, variance) == (1, 1)
    assert 0.003 < penalty < 0.03


def test_fixed_and_bounded_hyperparameters_hold():
    kernel = k.SquaredExponential(k.bounded([3, 3], 2.5, 4), k.fixed(0.7))
    short, long, variance, _ = sn.regress(X, Y, sn.GP(kernel)).kernel.limits[:, 0]
    assert 2.5 - 1e-12 <= min(short, long) <= max(short, long) <= 4 + 1e-12
    assert variance == 0.7


@pytest.mark.parametrize("kernel", [None, k.Matern()])
def test_the_spread_and_likelihood_follow_the_units(kernel):
    plain, moved = (
        sn.regress(X, Y, sn.GP(kernel)),
        sn.regress(1e-4 * X + 7, 1000 * Y + 5000, sn.GP(kernel)),
    )
    assert_allclose(moved.predict(1e-4 * NEW + 7), 1000 * plain.predict(NEW) + 5000, rtol=1e-4)
    assert_allclose(moved.std(1e-4 * NEW + 7), 1000 * plain.std(NEW), rtol=1e-3)
    assert moved.log_marginal_likelihood == pytest.approx(
        plain.log_marginal_likelihood - 60 * np.log(1000)
    )


@pytest.mark.parametrize(
    "net", [sn.GP(), sn.GP(tune="loo"), sn.GP(noise=0), sn.GP(inducing=2)], ids=str
)
@pytest.mark.parametrize("x", [[0, 1, 2], [1, 1, 1], [0, 0, 2], [3]], ids=str)
def test_degenerate_data(x, net):
    gp = sn.regress(x, [5] * len(x), net)
    assert_allclose(gp.predict([0.5, 9]), 5)
    assert np.isfinite(gp.std([0.5, 9], noise=True)).all()


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.sampled_from([0, 1e-9, 1, 1e9])), min_size=1, max_size=6
    )
)
def test_no_small_table_gives_nan(pairs):
    gp = sn.regress(*zip(*pairs, strict=True), sn.GP(mean="linear"))
    assert np.isfinite([*gp.predict([0.5, 7]), *gp.std([0.5, 7]), gp.log_marginal_likelihood]).all()


def test_a_failed_evaluation_does_not_end_the_search():
    def objective(x):
        if x[0] > 0.6:
            raise np.linalg.LinAlgError
        return -((x[0] - 0.5) ** 2), 1 - 2 * x

    bounds = np.array([[-5.0, 5.0]])
    assert maximise(objective, np.zeros(1), bounds).x == pytest.approx(0.5, abs=1e-3)
    assert maximise(objective, np.ones(1), bounds).score == -np.inf
    overflowing = sn.GP(k.Exp(k.Linear(1e-3)))
    assert sn.regress(X, Y, overflowing).training.fit > 50


def test_a_band_says_whether_it_holds_the_noise():
    gp = sn.regress(
        [0], [1], sn.GP(k.SquaredExponential(1, k.fixed(1)) + k.White(k.fixed(0.25)), 0)
    )
    found = [gp.predict([0]), gp.std([0]) ** 2, gp.std([0], noise=True) ** 2]
    assert_allclose(np.ravel(found), [0.8, 0.2, 0.45])


def test_several_named_outputs_with_gaps(tmp_path):
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "p": Y, "q": 100 * X[:, 1] ** 3})
    table.loc[:4, "q"] = table.loc[59, "a"] = np.nan
    gp, new = sn.regress(table[["a", "b"]], table[["p", "q"]], sn.GP()), table[["b", "a"]]
    assert_allclose(gp.predict(new)[:59, 0], sn.regress(X[:59], Y[:59], sn.GP()).predict(X[:59]))
    assert_allclose(gp.predict(new)[:5, 1], 100 * X[:5, 1] ** 3, atol=0.5)
    assert np.isnan(gp.std(new)[59]).all()
    assert (gp.covariance(NEW).shape, gp.sample(NEW, 3).shape) == ((7, 7, 2), (7, 3, 2))
    sn.save(gp, tmp_path / "gp.json")
    assert_array_equal(sn.load(tmp_path / "gp.json").std(new), gp.std(new))


def test_the_sparse_bound_rises_to_the_likelihood():
    few, many, every = (
        sn.regress(X, Y, as_given(inducing=count)).log_marginal_likelihood
        for count in (10, 55, None)
    )
    assert few < many - 1
    assert every - 0.01 < many <= every


def test_a_large_table_gets_a_sparse_gp_in_little_memory():
    x = RNG.uniform(0, 10, 100_000)
    y = np.sin(3 * x) + RNG.normal(0, 0.2, len(x))
    tracemalloc.start()
    gp = sn.regress(x, y, sn.GP())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    assert gp.sparse
    assert "sparse GP on" in str(gp)
    assert np.mean(np.abs(gp.predict(x[:500]) - np.sin(3 * x[:500])) < 2 * gp.std(x[:500])) > 0.85
    assert_allclose(gp.std([5.0], noise=True), 0.2, rtol=0.02)


@pytest.mark.parametrize("n", [700, 3100])
def test_detail_too_fine_for_a_sample_is_found(n):
    x = np.random.default_rng(1).uniform(size=n)
    y = np.sin(350 * x) + 3 * x
    gp = sn.regress(x, y + np.random.default_rng(2).normal(0, 0.1, n), sn.GP())
    assert sn.fit_percent(y, gp.predict(x)) > 90


def test_code_is_not_saved(tmp_path):
    with pytest.raises(sn.ModelFileError, match="never code"):
        sn.save(sn.regress(X, Y, as_given(lambda x: x[:, 0])), tmp_path / "gp.json")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sn.GP("rbf"), "Expected a kernel"),
        (lambda: sn.GP(mean="cubic"), "mean is 'cubic'"),
        (lambda: sn.GP(inducing=10**6), "Lower it"),
        (lambda: sn.GP(noise=-1), "noise must be"),
        (lambda: sn.regress(X, Y, sn.GP(), penalty=1.0, linear=True), "penalty, linear"),
        (lambda: sn.regress(X, Y, sn.GP(SE + k.White(), noise=1)), "already has a White"),
        (lambda: sn.regress(X, Y, sn.GP(k.Exp(k.Linear(1e-3)), tune=None)), "overflows"),
        (lambda: sn.regress(np.arange(30_000), np.ones(30_000), sn.GP(inducing=None)), "20,000"),
    ],
)
def test_bad_settings(call, message):
    with pytest.raises(sn.SettingError, match=message):
        call()


def test_other_fits_do_not_load_the_machinery():
    script = (
        "import sys, sysid_nn as sn; sn.nlarx, sn.regress, sn.oe\n"
        "print([name for name in ('sysid_nn.gp', 'scipy.optimize') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
