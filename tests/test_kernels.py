"""Kernels against scikit-learn and their equations, and every gradient against differences."""

import numpy as np
import plants
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process import kernels as sk

import sysid_nn as sn
from sysid_nn import kernels as k
from sysid_nn.gp.posterior import Inducing, Rows, exact_likelihood, leave_one_out

RNG = np.random.default_rng(0)
X, Z = RNG.normal(size=(25, 2)), RNG.normal(size=(6, 2))
SE, A = k.SquaredExponential([0.7, 2.0], 1.5), np.array([[2.0, 1.0], [1.0, 1.0]])
THEIR_SE = 1.5 * sk.RBF([0.7, 2.0])


def periodic(x, z):
    return np.prod([sk.ExpSineSquared(1.2, 3.0)(x[:, [j]], z[:, [j]]) for j in range(2)], axis=0)


SAVABLE = {
    "se": (SE, THEIR_SE),
    "exponential": (k.Exponential([1.0, 3.0]), sk.Matern([1.0, 3.0], nu=0.5)),
    "matern 1.5": (k.Matern(2.0, nu=1.5), sk.Matern(2.0, nu=1.5)),
    "matern 2.5": (k.Matern([2.0, 0.5]), sk.Matern([2.0, 0.5], nu=2.5)),
    "rq": (k.RationalQuadratic(1.3, alpha=0.6), sk.RationalQuadratic(1.3, 0.6)),
    "periodic": (k.Periodic([1.2, 1.2], period=3.0), periodic),
    "linear": (k.Linear([2.0, 2.0]), 0.25 * sk.DotProduct(0.0)),
    "polynomial": (k.Polynomial(degree=3, offset=4.0), sk.DotProduct(2.0) ** 3),
    "sum": (2 + 3 * SE + k.White(0.1), 2 + 3 * THEIR_SE),
    "product": (SE * (k.Linear() + 1) * np.float64(2), THEIR_SE * sk.DotProduct(1.0) * 2),
    "power": (SE**2, THEIR_SE**2),
    "polynomial of": (k.PolynomialOf(SE, [1, 2, 3]), 1 + 2 * THEIR_SE + 3 * THEIR_SE**2),
    "exp": (k.Exp(SE), lambda x, z: np.exp(THEIR_SE(x, z))),
    "bilinear": (k.Bilinear(A, 2.0), lambda x, z: 2 * x @ A @ z.T),
    "columns": (k.OnColumns(k.Matern(), [1]), lambda x, z: sk.Matern(nu=2.5)(x[:, 1:], z[:, 1:])),
}
KERNELS = SAVABLE | {
    "warped": (k.Warped(SE, np.tanh), lambda x, z: THEIR_SE(np.tanh(x), np.tanh(z))),
    "weighted": (
        k.Weighted(SE, lambda x: x[:, 0]),
        lambda x, z: np.outer(x[:, 0], z[:, 0]) * THEIR_SE(x, z),
    ),
    "custom": (k.Custom(sk.RBF(), 1.5, [0.7, 2.0]), THEIR_SE),
}
SCORES = {
    "likelihood": exact_likelihood,
    "loo": leave_one_out,
    "bound": lambda kernel, rows: Inducing(kernel, Z[:2]).bound(rows),
}


@pytest.mark.parametrize("name", KERNELS)
def test_values(name):
    kernel, truth = KERNELS[name]
    assert_allclose(kernel(X, Z), truth(X, Z), atol=1e-12)
    assert_allclose(kernel(X), truth(X, X) + 0.1 * (name == "sum") * np.eye(25), atol=1e-12)
    assert k.check(kernel, X)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("name", KERNELS)
def test_gradients(name, score, monkeypatch):
    monkeypatch.setattr("sysid_nn.base.arrays._BLOCK_NUMBERS", 1)
    kernel = KERNELS[name][0] + k.White(0.3) * (k.Linear(3.0) + 1)
    rows = Rows(X, np.column_stack([np.ones(25), X[:, 0]]), np.sin(X).sum(axis=1))
    expected = plants.central_differences(
        lambda logs: np.array([SCORES[score](kernel.with_values(np.exp(logs)), rows)[0]]),
        np.log(kernel.limits[:, 0]),
        1e-5,
    )[0]
    assert_allclose(SCORES[score](kernel, rows)[1], expected, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("name", KERNELS)
def test_tuning_raises_the_likelihood(name):
    y, kernel = (
        3 * np.sin(X[:, 1]) + X[:, 0] + 0.1 * Z.ravel()[np.arange(25) % 12],
        KERNELS[name][0],
    )
    tuned, given = (sn.regress(X, y, sn.GP(kernel, tune=tune)) for tune in ("likelihood", None))
    assert tuned.log_marginal_likelihood > given.log_marginal_likelihood + 0.01


@pytest.mark.parametrize("name", SAVABLE)
def test_saving(name, tmp_path):
    kernel = SAVABLE[name][0] + k.Matern(k.bounded([1, 2], 0.5, 3), k.fixed(2))
    sn.save(kernel, tmp_path / "kernel.json")
    again = sn.load(tmp_path / "kernel.json")
    assert_array_equal(again(X), kernel(X))
    assert repr(again) == repr(kernel)


@given(
    st.recursive(
        st.sampled_from([kernel for kernel, _ in KERNELS.values()]),
        lambda inner: st.builds(
            lambda a, b, add: a + b if add else a * b, inner, inner, st.booleans()
        ),
        max_leaves=4,
    )
)
def test_any_composition_is_a_covariance(kernel):
    assert k.check(kernel, X).valid


def test_prior_samples_have_the_kernels_covariance():
    assert_allclose(np.cov(SE.sample(Z, 20_000)), SE(Z), atol=0.06)


def test_a_function_that_is_no_covariance_is_found_and_refused():
    def distance(x, z):
        return np.abs(x - z.T)

    assert k.check(distance, [0, 1]).smallest_eigenvalue == pytest.approx(-1)
    assert not k.check(lambda x, z: np.exp(-np.abs(x - 2 * z.T)), [0, 1, 2])
    with pytest.raises(sn.SettingError, match="no covariance"):
        sn.regress([0, 1, 2], [1, 2, 0], sn.GP(k.Custom(distance)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: k.Matern(-1), "length must be a positive"),
        (lambda: k.Matern(nu=2), "nu must be one of"),
        (lambda: k.White([1, 2]), "one number"),
        (lambda: -2 * SE, "factor must be a positive"),
        (lambda: SE**0.5, "whole number"),
        (lambda: k.bounded(5, 1, 2), "not from 1 to 2"),
        (lambda: k.PolynomialOf(SE, [1, -1]), "coefficient"),
        (lambda: k.Bilinear([[1, 2], [2, 1]]), "semi-definite"),
        (lambda: k.Exp(np.exp), "Expected a kernel"),
        (lambda: SE(np.ones((3, 4))), "2 lengths, but there are 4"),
        (lambda: k.OnColumns(SE, [2])(X), "from 0 to 1"),
        (lambda: k.Weighted(SE, np.abs)(X), "gave shape"),
    ],
)
def test_bad_settings(call, message):
    with pytest.raises(sn.SettingError, match=message):
        call()
