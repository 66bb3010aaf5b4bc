"""A net that gives only its formula: the tape against NumPy, and against central differences."""

import pickle

import numpy as np
import plants
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import sysid_nn as sn
from sysid_nn.core.graph import Graph, Stage

POWER = 2


class Given(sn.Net):
    function: object

    def formula(self, x, weights, fixed):
        return self.function(x, weights)


class Power(sn.Net):
    def formula(self, x, weights, fixed):
        return weights.reshape(-1, len(x)) @ x**POWER

    def start(self, x, y, rng):
        return sn.Start(np.zeros(x.shape[1] * y.shape[1]), np.ones(x.shape[1] * y.shape[1], bool))


def check(net, weights, rows, fixed=(), n_outputs=1):
    n = rows.shape[1]
    taps = n_outputs + np.arange(n), np.ones(n), np.zeros((n_outputs, 0)), []
    graph = Graph((Stage(*taps, net, np.arange(n), weights, fixed),), n, n_outputs)

    def by_numpy(z):
        past = [z[len(weights) :], *rows[:-1]]
        return np.ravel([net.formula(row, z[: len(weights)], np.array(fixed)) for row in past])

    trace, z = graph.trace(weights, rows[-1], rows), np.append(weights, rows[-1])
    assert_allclose(trace.outputs.ravel(), by_numpy(z), rtol=1e-11, atol=1e-13)
    slopes = np.concatenate(list(trace.jacobian(n, True)))
    assert_allclose(slopes, plants.central_differences(by_numpy, z), rtol=1e-5, atol=1e-6)


UNARY = "exp log sqrt sin cos tan arcsin arccos arctan sinh cosh tanh log1p expm1 abs sign square"
FORMULAS = [
    *(lambda x, w, name=name: getattr(np, name)(x * w).sum() for name in UNARY.split()),
    lambda x, w: np.where((x > w) & ~(x >= 0.6) | (x == 2), x * w, -x).sum(),
    lambda x, w: np.clip(x, w[0], 0.6) @ w + x.clip(0.3, 0.5).mean(),
    lambda x, w: np.maximum(x[0], w[1]) - np.minimum(0.5, x).prod() + x.max() * w.min(),
    lambda x, w: [np.hypot(x[0], w[0]) / np.arctan2(x[1], w[1]) + 1 / w[2] + np.floor(3 * x[0])],
    lambda x, w: np.dot(x**w, x**1.5) + 2 ** x[0] * (x[1] != w[1]),
    lambda x, w: np.sort(np.concatenate([x, w, [0.5]]))[3],
    lambda x, w: sum(np.tanh(a * b) for a, b in zip(x, w, strict=True)),
    lambda x, w: np.array([x[0] * w[1], np.sin(x[2])]) @ w[:2],
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_tape_gives_what_numpy_does(formula):
    weights, *rows = np.random.default_rng(0).uniform(0.1, 0.9, (8, 3))
    check(Given(formula), weights, np.array(rows))


NETS = [sn.SigmoidNet(3), sn.MLP([3, 2], "logistic"), sn.MLP([4], "relu"), sn.RBF(3), sn.NRBF(3)]
NETS += [sn.Polynomial(3), sn.PiecewiseLinear(2), sn.Saturation(), sn.DeadZone()]


@pytest.mark.parametrize("net", NETS, ids=str)
@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.integers(1, 3), st.integers(1, 2), st.integers(0, 99))
def test_each_net_runs_as_its_formula_says(net, n_inputs, n_outputs, seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(12, n_inputs))
    start = net.start(rows, rng.normal(size=(12, n_outputs)), rng)
    weights = start.weights + 0.2 * rng.normal(size=len(start.weights))
    check(net, weights, rows, start.fixed, n_outputs)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x, w: x[0] if x[0] > 0 else 0, "np.where"),
        (lambda x, w: max(x[0], w[0]), "np.maximum"),
        (lambda x, w: x, "gives 3 value.*but 1"),
        (lambda x, w: np.nextafter(x[0], 1), "np.nextafter"),
    ],
)
def test_what_cannot_be_traced_is_named(formula, message):
    with pytest.raises(sn.SettingError, match=message):
        check(Given(formula), np.ones(3), np.ones((2, 3)))


def test_a_model_keeps_the_globals_that_it_was_fitted_with(monkeypatch):
    x = np.linspace(-2, 2, 30)
    square = sn.regress(x, x**2, Power())
    assert_array_equal(pickle.loads(pickle.dumps(square)).predict(x), square.predict(x))
    monkeypatch.setitem(globals(), "POWER", 3)
    assert_allclose(sn.regress(x, x**3, Power()).predict([1.5]), 1.5**3, rtol=1e-6)
    assert_allclose(square.predict([1.5]), 1.5**2, rtol=1e-6)
