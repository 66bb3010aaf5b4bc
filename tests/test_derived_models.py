"""Models that are made from others: converted, given other parameters, averaged or exported."""

import pickle

import control
import numpy as np
import plants
import pytest
from families import fitted
from families.linear import FAMILIES as LINEAR
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import PolynomialFeatures

import sysid_nn as sn

DATA = plants.second_order(0)


def test_an_open_timebase_is_refused_unless_there_are_no_dynamics():
    with pytest.raises(sn.SettingError, match="dt=None"):
        sn.from_control(control.tf([1], [1, -0.5], None))
    assert_allclose(sn.from_control(control.tf(3, 1)).simulate(sn.Data(u=[1, 2])), [[3], [6]])


@given(st.integers(0, 999), st.integers(1, 5), st.sampled_from([0, 0.1]))
def test_a_transfer_matrix_keeps_each_shared_pole_once(seed, order, dt):
    rng = np.random.default_rng(seed)
    a, b, c = (rng.normal(size=shape) for shape in ((order, order), (order, 2), (3, order)))
    system = control.ss(a, b * [1e-3, 1e3], c, 0, dt)
    paths = [[control.tf(system[i, j]) for j in range(2)] for i in range(3)]
    tops = [[path.num[0][0] for path in row] for row in paths]
    bottoms = [[path.den[0][0] for path in row] for row in paths]
    found = sn.from_control(control.tf(tops, bottoms, dt)).to_control()
    assert found.nstates == order
    assert_allclose(found(0.3 + 2j), system(0.3 + 2j), rtol=1e-5)


@pytest.mark.parametrize(
    ("numerators", "denominators", "poles"),
    [
        ([[[1], [2]], [[3], [4]]], [[[1, 1]] * 2] * 2, [-1, -1]),
        ([[[1]], [[1, 0]]], [[[1, 0, 0]]] * 2, [0, 0]),
        ([[[1e-9], [1e9]]], [[[1, 3, 3, 1], [1, 2, 1]]], [-1, -1, -1]),
    ],
)
def test_a_pole_that_a_transfer_matrix_needs_twice_stays(numerators, denominators, poles):
    model = sn.from_control(control.tf(numerators, denominators))
    assert_allclose(np.linalg.eigvals(model.A), poles, atol=1e-4)


@pytest.mark.parametrize("family", [*LINEAR, "fir"])
def test_other_parameters_keep_nothing_of_the_old_fit(family):
    model = fitted(family).with_parameters(0.9 * fitted(family).parameters)
    assert model.training is None and model.covariance is None
    assert "±" not in str(model) and "Fit to" not in str(model)


def test_each_experiment_gets_noise_of_its_own():
    first, second = plants.m1().simulate_noisy([DATA, DATA], 0.1)
    assert_array_equal(first.y, plants.m1().simulate_noisy(DATA, 0.1).y)
    assert_allclose(np.std(first.y - second.y), 0.1 * np.sqrt(2 / 0.75), rtol=0.15)


def test_an_ensemble_rests_at_one_operating_point():
    higher = DATA.replace(u=DATA.u + 1, y=DATA.y + 0.75)
    net = sn.nlarx(higher, 2, 2, penalty=1.0, max_iterations=5)
    model = sn.ensemble([sn.oe(DATA, 2, 2), sn.oe(higher, 2, 2), net])
    assert_allclose(model.y0, 0.75 * model.u0, atol=0.02)
    assert_allclose(model.y0, model.linearize().y0)
    assert_allclose(model.simulate(sn.Data(u=np.tile(model.u0, (30, 1))))[:, 0], model.y0[0])
    assert_allclose(model.to_control().output(0, np.zeros(8), model.u0), model.y0)


@pytest.mark.parametrize("family", ["narx-sigmoid", "ensemble", "hammerstein-wiener"])
def test_a_nonlinear_export_pickles(family):
    system = fitted(family).to_control()
    point = 0, np.full(system.nstates, 0.1), [10, -1]
    assert_array_equal(pickle.loads(pickle.dumps(system)).dynamics(*point), system.dynamics(*point))


def test_nets_are_equal_only_if_their_settings_are():
    def gp(length):
        return sn.GP(sn.kernels.Matern(length))

    assert gp(1.0) == gp(1.0) != gp(1.00001) and hash(gp(1.0)) == hash(gp(1.0))
    assert sn.GP(mean=lambda x: x) != sn.GP(mean=lambda x: -x)


@pytest.mark.parametrize("degree", [2, 4])
def test_a_net_that_is_linear_in_its_weights_is_solved_exactly(degree):
    data = plants.second_order(0, n=600, hold=7, noise=0.001)
    data = data.replace(y=np.tanh(data.y))
    x = sn.Regressors(3, 2).matrix(data)
    terms = PolynomialFeatures(degree).fit_transform(x.to_numpy())
    basis = np.linalg.svd(terms / np.linalg.norm(terms, axis=0), full_matrices=False)[0]
    best = LinearRegression().fit(basis, data.y[x.index]).predict(basis)
    model = sn.nlarx(data, 3, 2, net=sn.Polynomial(degree), focus="prediction", penalty=0)
    assert_allclose(model.predict(data)[x.index], best, atol=1e-7)


def test_inputs_beyond_a_nonlinear_models_range_are_pointed_out():
    net = sn.nlarx(DATA, 2, 2, penalty=1.0, max_iterations=2)
    wider = DATA.replace(u=3 * DATA.u)
    for model in (net, sn.ensemble([sn.oe(DATA, 2, 2), net])):
        with pytest.warns(sn.ExtrapolationWarning, match="'u1' = .* is outside the range"):
            model.simulate(wider)
    result = sn.compare(wider, {"<net>": net, "linear": sn.oe(DATA, 2, 2)})
    assert [caution[:7] for caution in result.cautions] == ["<net>: "]
    assert "outside the range" in str(result) and "<net>" not in result._repr_html_()
    assert not sn.compare(DATA, net).cautions


def test_compare_says_which_models_are_unstable():
    models = {
        "discrete": sn.idpoly(B=[0, 1], F=[1, -1.001]),
        "continuous": sn.idss(0.001, 1, 1, dt=0),
        "integrator": sn.idpoly(B=[0, 1], F=[1, -3, 3, -1]),
    }
    cautions = sn.compare(DATA, models).cautions
    assert [caution.split()[0] for caution in cautions] == ["discrete", "continuous"]
    assert all("doubles every 693 samples" in caution for caution in cautions)
