import numpy as np
import pandas as pd
import plants
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.preprocessing import PolynomialFeatures

import sysid_nn as sn
from sysid_nn.nets.radial import ratsch_cost

NETS = [
    sn.SigmoidNet(8),
    sn.MLP([6, 4]),
    sn.MLP([8], "logistic"),
    sn.MLP([12, 6], "relu"),
    sn.RBF(12),
    sn.RBF(12, "ratsch"),
    sn.RBF(40, "none"),
    sn.NRBF(10),
    sn.Polynomial(5),
    sn.Polynomial(5, "auto"),
    sn.PiecewiseLinear(6),
]
each_net = pytest.mark.parametrize("net", NETS, ids=str)


def sample(n, seed, noise=0.0):
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(-2, 2, (2, n))
    y = np.column_stack([np.sin(1.5 * a) + 0.3 * b**2, 100 * np.tanh(b) + 40 * a + 1000])
    return np.column_stack([10 * a + 50, 0.01 * b]), y + noise * y.std(axis=0) * rng.normal(
        size=y.shape
    )


X, Y = sample(250, 0, noise=0.03)
NEW_X, NEW_Y = sample(300, 1)


def by_formula(net, w, x):
    """Return a net's value by the formula in its docstring."""
    if isinstance(net, sn.SigmoidNet):
        return np.tanh(x @ w["hidden"].T + w["bias"]) @ w["output"].T
    if isinstance(net, sn.MLP):
        units = {
            "tanh": np.tanh,
            "logistic": lambda s: 1 / (1 + np.exp(-s)),
            "relu": lambda s: s.clip(0),
        }
        for hidden, bias in zip(w["hidden"], w["bias"], strict=True):
            x = units[net.activation](x @ hidden.T + bias)
        return x @ w["output"].T
    if isinstance(net, sn.Polynomial):
        return np.prod(x[:, None] ** w["powers"], axis=2) @ w["output"].T
    if isinstance(net, sn.PiecewiseLinear):
        return np.einsum("ijk,njk->ni", w["output"], (x[..., None] - w["knots"]).clip(0))
    g = np.exp(-0.5 * np.sum(((x[:, None] - w["centres"]) / w["widths"]) ** 2, axis=2))
    return (g / g.sum(axis=1)[:, None] if isinstance(net, sn.NRBF) else g) @ w["output"].T


@each_net
def test_learns_two_outputs_and_shows_weights_that_rebuild_it(net, tmp_path):
    f = sn.regress(X, Y, net, max_iterations=60)
    assert sn.fit_percent(NEW_Y, f.predict(NEW_X)).min() > (70 if net.finished_by_start else 90)
    w = f.weights
    assert_allclose(
        w["offset"] + NEW_X @ w["linear"].T + by_formula(net, w, NEW_X), f.predict(NEW_X), atol=1e-7
    )
    sn.save(f, tmp_path / "f.json")
    assert_array_equal(sn.load(tmp_path / "f.json").predict(NEW_X), f.predict(NEW_X))
    assert str(net) in str(f)


@each_net
def test_static_derivatives(net):
    graph = sn.regress(X, Y, net, max_iterations=3).graph
    rows, nothing = np.random.default_rng(0).normal(size=(20, 2)), np.zeros(0)
    expected = plants.central_differences(
        lambda p: graph.trace(p, nothing, rows).outputs.ravel(), graph.parameters
    )
    (jacobian,) = graph.trace(graph.parameters, nothing, rows).jacobian(0, True)
    assert_allclose(jacobian, expected, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("penalty", ["auto", 0])
@pytest.mark.parametrize(
    "net",
    [
        sn.SigmoidNet(20),
        sn.MLP([20, 5]),
        sn.RBF(20),
        sn.RBF(20, "ratsch"),
        sn.NRBF(20),
        sn.Polynomial(4),
        sn.Polynomial(3, 9),
        sn.PiecewiseLinear(20),
    ],
    ids=str,
)
def test_more_units_than_samples_and_idle_columns(net, penalty):
    x = np.arange(10.0)
    table = np.column_stack([x, x, np.ones(10)])
    f = sn.regress(table, 2 * x, net, penalty=penalty)
    assert np.isfinite(f.graph.parameters).all()
    assert_allclose(f.predict(table), 2 * x, atol=0.1)
    assert f.training.stop in str(f)


@each_net
def test_a_constant_target_or_input_is_fitted(net):
    assert_allclose(sn.regress(X[:20], np.full(20, 5.0), net).predict(NEW_X), 5, atol=1e-6)
    assert_allclose(sn.regress(np.ones(4), [1, 2, 3, 4], net).predict([1]), 2.5, atol=0.02)


def test_our_tanh_is_numpys():
    graph = sn.regress(X[:, 0], Y[:, 0], sn.MLP([1]), max_iterations=0).graph
    x = np.concatenate([np.linspace(-30, 30, 20001), 10.0 ** np.arange(-300, 300, 7)])
    unit = graph.trace(np.array([1.0, 0, 1, 0]), np.zeros(0), x[:, None]).outputs
    assert_allclose(unit.ravel(), np.tanh(x), rtol=2e-15)


def test_an_unpenalised_polynomial_is_scikit_learns():
    scaled = (X - X.mean(axis=0)) / X.std(axis=0)
    features = PolynomialFeatures(3).fit_transform(scaled)
    truth = LinearRegression().fit(features, Y).predict(features)
    assert_allclose(sn.regress(X, Y, sn.Polynomial(3), penalty=0).predict(X), truth, atol=1e-4)


def test_the_rbf_start_is_ridge_regression_on_its_units():
    f = sn.regress(X, Y[:, 0], sn.RBF(9, "none", ridge=0.5))
    units = by_formula(f.net, f.weights | {"output": np.eye(9)}, X)
    assert_allclose(f.predict(X), Ridge(0.5).fit(units, Y[:, 0]).predict(units))


def test_ratschs_gradient():
    rng = np.random.default_rng(0)
    shape, x, y = rng.normal(size=12), rng.normal(size=(30, 2)), rng.normal(size=(30, 2))
    expected = plants.central_differences(lambda s: np.array([ratsch_cost(s, x, y, 0.1)[0]]), shape)
    assert_allclose(ratsch_cost(shape, x, y, 0.1)[1], expected[0], atol=1e-7)


def test_term_selection_prints_the_true_equation():
    table = pd.DataFrame(np.random.default_rng(0).uniform(0, 2, (200, 3)), columns=list("abc"))
    f = sn.regress(
        table, (1 + 2 * table.a - 3 * table.b**2 * table.c).rename("z"), sn.Polynomial(3, "auto")
    )
    assert "z = 1 + 2 a - 3 b^2 c\n" in str(f)
    assert_array_equal(f.predict(table[["c", "a", "b"]]), f.predict(table))


def test_an_overflowing_polynomial_is_reported_as_diverged():
    starts = np.linspace(0.5, 1.2, 30)
    model = sn.nlarx([sn.Data(y=[y, y**2, y**4]) for y in starts], 1, net=sn.Polynomial(2))
    assert "y1(t) = 1 y1(t-1)^2\n" in str(model)
    data = sn.Data(y=[2, *np.cos(np.arange(30))])
    with pytest.warns(sn.DivergenceWarning):
        y = model.simulate(data, warmup=1).ravel()
    assert_allclose(y[:3], [2, 4, 16], rtol=1e-5)
    assert np.isnan(y[-1])
    assert sn.compare(data, model, warmup=1).fit.iloc[0, 0] == -np.inf


@pytest.mark.parametrize(
    "options", [{"penalty": "evidence"}, {"early_stopping": True}, {"penalty": 0.1}]
)
def test_each_regulariser_beats_none_on_noisy_data(options):
    x, y = sample(100, 2, noise=0.3)
    free, held = (sn.regress(x, y[:, 0], sn.MLP([25]), **o) for o in ({"penalty": 0}, options))
    assert (
        sn.fit_percent(NEW_Y[:, 0], held.predict(NEW_X))
        > sn.fit_percent(NEW_Y[:, 0], free.predict(NEW_X)) + 10
    )


@pytest.mark.parametrize("net", [sn.MLP([5]), sn.RBF(5)], ids=str)
@pytest.mark.parametrize("method", ["lm", "gn", "gd"])
def test_each_method_lowers_the_error(method, net):
    options = {"method": method, "penalty": 0.1, "max_iterations": 40}
    history = sn.regress(X, Y[:, 0], net, test=(NEW_X, NEW_Y[:, 0]), **options).training.history
    assert (history.iloc[-1] < 0.95 * history.iloc[0]).all()
    history = sn.nlarx(plants.saturating(200), 1, 1, net=net, **options).training.history
    assert history["train"].iloc[-1] < history["train"].iloc[0]


def test_rows_with_missing_values_are_left_out():
    x, y = X.copy(), Y.copy()
    x[0, 0] = y[1] = np.nan
    gappy, cut = sn.regress(x, y, sn.Polynomial(2)), sn.regress(X[2:], Y[2:], sn.Polynomial(2))
    assert_allclose(gappy.predict(X), cut.predict(X))
    assert np.isnan(gappy.predict(x)[0]).all()


@pytest.mark.parametrize("net", [sn.MLP([9000, 9000]), sn.RBF(10**9), sn.Polynomial(500)], ids=str)
def test_a_net_too_large_is_refused_with_one_that_fits(net):
    with pytest.raises(sn.SettingError, match=rf"{type(net).__name__}\(.*\) would fit"):
        sn.regress(X, Y, net)
