"""`impulseest` against the textbook's formulas and known plants."""

import numpy as np
import plants
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, toeplitz
from scipy.signal import lfilter
from scipy.stats import multivariate_normal

import sysid_nn as sn
from sysid_nn.data.experiments import Segment
from sysid_nn.linear.fir_fit import OutputRecord
from sysid_nn.linear.fir_priors import Evidence, Products

B, A = [0, 1, 0.5], [1, -1.5, 0.7]
KERNELS = {
    "tc": lambda i, j, m, lam, rho: lam**m,
    "dc": lambda i, j, m, lam, rho: lam ** ((i + j) / 2) * rho ** abs(i - j),
    "ss": lambda i, j, m, lam, rho: lam ** (i + j + m) / 2 - lam ** (3 * m) / 6,
    "di": lambda i, j, m, lam, rho: lam**i * (i == j),
    "hf": lambda i, j, m, lam, rho: (-1.0) ** (i - j) * lam**m,
}


def prior(kernel, lags, c, lam, rho):
    i, j = np.meshgrid(lags, lags)
    return c * KERNELS[kernel](i, j, np.maximum(i, j), lam, rho)


def pulse_response(b, a, length):
    return lfilter(b, a, np.eye(1, length)[0])


def fit_to(model, b=B, a=A):
    return sn.fit_percent(pulse_response(b, a, len(model.lags)), model.impulse[:, 0, 0])[0]


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_likelihood_its_gradient_and_the_posterior(kernel):
    rng = np.random.default_rng(0)
    phi, y = rng.normal(size=(40, 13)), rng.normal(size=40)
    table = np.column_stack([phi, y])
    evidence = Evidence(kernel, Products(table.T @ table, 40), 2, 6, np.array([3.0]))
    point = np.array([[0.5, -1.0, 0.4], [-1.0, -2.0, -0.7]])[:, : 2 + (kernel == "dc")]
    estimate = evidence.estimate(point)
    blocks = [
        prior(kernel, np.arange(6), np.exp(p[0]), np.exp(-np.exp(p[1])), np.tanh(p[-1]))
        for p in point
    ]
    k = estimate.noise * block_diag(3.0, *blocks)
    s = phi @ k @ phi.T + estimate.noise * np.eye(40)
    assert estimate.log_likelihood == pytest.approx(multivariate_normal(cov=s).logpdf(y))
    assert_allclose(estimate.mean, k @ phi.T @ np.linalg.solve(s, y), atol=1e-10)
    assert_allclose(estimate.covariance, k - k @ phi.T @ np.linalg.solve(s, phi @ k), atol=1e-10)
    slopes = plants.central_differences(lambda x: np.array([evidence(x)[0]]), point.ravel())
    assert_allclose(evidence(point.ravel())[1], slopes[0], atol=1e-6)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_shown_hyperparameters_give_the_estimate(kernel):
    data = plants.linear([3, 1], [1, -0.3], 1000, 2.0)
    model = sn.impulseest(data, 12, kernel, offset=False)
    phi, y = toeplitz(data.u[11:, 0], data.u[11::-1, 0]), data.y[11:, 0]
    k = prior(kernel, np.arange(1, 13), *model.hyperparameters[0, 0])
    expected = np.linalg.solve(k @ phi.T @ phi + model.noise_std**2 * np.eye(12), k @ phi.T @ y)
    assert_allclose(model.impulse.ravel(), expected, atol=1e-8)


@given(st.integers(0, 1000), st.integers(1, 9), st.integers(-3, 3))
def test_the_products_are_those_of_the_regressors(seed, length, nk):
    rng, rows = np.random.default_rng(seed), [np.zeros(2 * length + 2)]
    segments = [
        Segment(
            rng.normal(size=(n, 2)),
            np.where(rng.random((n, 1)) < 0.2, np.nan, rng.normal(size=(n, 1))),
        )
        for n in (20, *rng.integers(1, 15, 2))
    ]
    for u, y in segments:
        for t in range(max(nk + length - 1, 0), len(y) + min(nk, 0)):
            if not np.isnan(y[t, 0]):
                rows.append([1, *u[t - nk - np.arange(length)].T.ravel(), y[t, 0]])
    assert_allclose(
        OutputRecord(segments, 0, nk).products(length), np.transpose(rows) @ rows, atol=1e-10
    )


@pytest.mark.parametrize("kernel", [*KERNELS, None])
def test_noise_free_data_is_recovered(kernel):
    model = sn.impulseest(plants.linear([0, 1], [1, -0.5], dt=0.1), kernel=kernel)
    assert fit_to(model, [0, 1], [1, -0.5]) > 99.999
    assert model.impulse.sum() == pytest.approx(2, abs=1e-4)
    assert model.delay == 1


def test_without_a_kernel_it_is_least_squares():
    data = plants.linear(B, A, 2000, 1.0)
    model = sn.impulseest(data, 40, None)
    phi = np.column_stack([toeplitz(data.u[39:, 0], data.u[39::-1, 0]), np.ones(1961)])
    solution, misfit, *_ = np.linalg.lstsq(phi, data.y[39:, 0])
    assert_allclose(model.parameters, solution[:40], atol=1e-9)
    assert_allclose(
        model.covariance, misfit / 1920 * np.linalg.inv(phi.T @ phi)[:40, :40], atol=1e-9
    )


def test_the_prior_beats_least_squares_and_auto_takes_the_best_evidence():
    data = plants.linear(B, A, 300, 4.0)
    assert fit_to(sn.impulseest(data, 80)) > fit_to(sn.impulseest(data, 80, None)) + 20
    ringing = plants.linear([1], [1, 0.9], 300, 1.0)
    assert sn.impulseest(ringing, 50, "auto").kernels[0] in ("hf", "dc")


def test_the_bands_cover_random_low_order_plants():
    rng, shares = np.random.default_rng(0), []
    for seed in range(30):
        pair = rng.uniform(0.3, 0.93) * np.exp(1j * rng.uniform(0, 2))
        b, a = [0, *rng.normal(size=3)], np.poly([pair, pair.conj(), rng.uniform(0, 0.9)]).real
        truth = pulse_response(b, a, 70)
        model = sn.impulseest(plants.linear(b, a, 400, 0.5 * np.linalg.norm(truth), seed), 70)
        alive = np.flatnonzero(np.abs(truth) > 0.01 * np.abs(truth).max())[-1] + 1
        shares.append(
            np.mean((abs(model.parameters - truth) < 1.96 * model.impulse_std.ravel())[:alive])
        )
    assert 0.9 < np.mean(shares) < 0.995


def test_the_length_follows_a_slow_plant_and_a_long_delay():
    slow = sn.impulseest(plants.linear([0, 1], [1, -0.98], 5000, 0.5))
    assert len(slow.lags) > 200
    assert slow.impulse.sum() == pytest.approx(50, rel=0.03)
    late = sn.impulseest(plants.linear([0] * 150 + [1], [1, -0.8], 2000, 0.3))
    assert late.delay == 150
    assert late.impulse.sum() == pytest.approx(5, rel=0.05)


def test_a_step_test():
    u, pole = 70.0 * (np.arange(481) >= 30), np.exp(-1 / 60)
    y = 23 + lfilter([0] * 16 + [0.7 * (1 - pole)], [1, -pole], u)
    model = sn.impulseest(sn.Data(u=u, y=y + np.random.default_rng(0).normal(0, 0.05, 481)))
    assert model.impulse.sum() == pytest.approx(0.7, rel=0.02)
    assert model.delay == 16


def test_a_plant_that_was_already_running_does_not_bias_the_fit():
    assert fit_to(sn.impulseest(plants.linear(B, A, 400, 0.01)[250:], 60)) > 99.7


def test_slow_disturbances_are_not_taken_for_a_long_response():
    rng = np.random.default_rng(0)
    u = lfilter([1], [1, -0.9], rng.normal(size=1000))
    y = lfilter([0, 1], [1, -0.5], u) + lfilter([0.5], [1, -0.97], rng.normal(size=1000))
    model = sn.impulseest(sn.Data(u=u, y=y))
    assert len(model.lags) < 150
    assert abs(model.impulse.sum() - 2) < min(0.5, 3 * np.sqrt(model.covariance.sum()))


def test_each_path_has_its_own_delay_and_an_idle_input_has_none():
    rng = np.random.default_rng(0)
    u = rng.normal(size=(600, 3))
    y = np.column_stack([np.roll(u[:, 0], 1) + 2 * np.roll(u[:, 1], 4), 3 * np.roll(u[:, 2], 2)])
    model = sn.impulseest(sn.Data(u=u, y=y + 0.1 * rng.normal(size=y.shape) + 9), 20)
    assert_allclose(model.delay, [[1, 4, np.nan], [np.nan, np.nan, 2]])
    assert_allclose(model.impulse.sum(axis=0), [[1, 2, 0], [0, 0, 3]], atol=0.05)
    assert model.impulse_std[:, 0, 2].max() > 5e-4


def test_negative_lags_reveal_feedback():
    rng = np.random.default_rng(0)
    u, y = rng.normal(size=(2, 2000))
    for t in range(1, 2000):
        y[t] += 0.5 * y[t - 1] + u[t - 1]
        u[t] -= 0.4 * y[t - 1]
    closed = sn.impulseest(sn.Data(u=u, y=y), 30, nk=-5)
    assert closed.lags[0] == -5
    assert closed.feedback
    assert "feedback" in str(closed)
    opened = sn.impulseest(plants.linear(B, A, 2000, 1.0), 50, nk=-5)
    assert not opened.feedback
    assert sn.compare(plants.linear(B, A, seed=1), opened).fit.iloc[0, 0] > 95


def test_reduction_finds_the_order_and_the_poles():
    model = sn.impulseest(plants.linear(B, A, 2000, 0.3))
    reduced = model.reduce()
    assert_allclose(np.poly(reduced.A), A, atol=0.01)
    assert len(model.reduce(5).A) == 5
    assert sn.compare(plants.linear(B, A, seed=1), reduced).fit.iloc[0, 0] > 98


def test_a_long_memory_cannot_buy_fit():
    model = sn.impulseest(plants.linear([0, 0.1], [1, -0.97], 3000, 0.05), 100)
    u, y = np.random.default_rng(1).normal(size=(2, 300))
    assert sn.compare(sn.Data(u=0.1 * u, y=y), model).fit.iloc[0, 0] < 5


def test_the_responses_have_the_posteriors_bands():
    model = sn.impulseest(plants.linear(B, A, noise=1.0), 200)
    assert_allclose(
        sn.step(model, duration=199).std[-1], np.sqrt(model.covariance.sum()), rtol=1e-5
    )
    expected = np.abs(np.exp(-0.3j * model.lags) @ model.parameters)
    assert_allclose(sn.bode(model, frequency=[0.3]).magnitude, expected)


def test_other_parameters_give_another_response():
    model = sn.impulseest(plants.linear(B, A), 3, nk=1, offset=False).with_parameters([4, 5, 6])
    assert_allclose(model.simulate(sn.Data(u=[1, 0, 0, 0, 0])).ravel(), [0, 4, 5, 6, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: sn.impulseest(d, kernel="rbf"), "kernel must be"),
        (lambda d: sn.impulseest(d, 0), "length must be"),
        (lambda d: sn.impulseest(d, 5, nk=-5), "negative"),
        (lambda d: sn.impulseest(d, nk=1.5), "nk must be"),
        (lambda d: sn.impulseest(d, 10**7), "limit"),
        (lambda d: sn.impulseest(d, 500), "too few samples"),
        (lambda d: sn.impulseest(d, nk=-399), "too few samples"),
        (lambda d: sn.impulseest(sn.Data(y=d.y)), "needs an input"),
        (lambda d: sn.impulseest(sn.Data(u=np.sin(d.time), y=np.cos(d.time))), "too poor"),
        (lambda d: sn.impulseest(d, 5).reduce(9), "Lower it"),
        (lambda d: sn.impulseest(d, 5).feedback, "negative lags"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(sn.SysidError, match=message):
        call(plants.linear(B, A))
