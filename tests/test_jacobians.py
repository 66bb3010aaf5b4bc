"""Every Jacobian against central differences, and the normal equations against dense algebra."""

from dataclasses import replace

import numpy as np
import plants
import pytest
from families import FAMILIES, fitted
from numpy.testing import assert_allclose

from sysid_nn.core.structure import Run
from sysid_nn.fit.error import OutputError
from sysid_nn.linear.continuous import Coefficients, Process
from sysid_nn.linear.path_search import ObservedPaths
from sysid_nn.linear.paths import PathDynamics
from sysid_nn.linear.predictor import Predictor
from sysid_nn.linear.realization import Realization, table_of
from sysid_nn.linear.ssest import Innovations

RNG = np.random.default_rng(0)
# Longer than a block of rows, so that the hand-over between blocks is checked.
U = RNG.normal(size=(2500, 2))


def check(dynamics, parameters, state, u, tolerance=1e-6):
    def outputs(x):
        return dynamics.trace(x[: len(parameters)], x[len(parameters) :], u).outputs.ravel()

    blocks = dynamics.trace(parameters, state, u).jacobian(len(state), True)
    expected = plants.central_differences(outputs, np.concatenate([parameters, state]))
    assert_allclose(np.concatenate(list(blocks)), expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("family", [name for name in FAMILIES if "ensemble" not in name])
def test_each_family(family):
    """A linear model runs without parameters; the forms that it is fitted in are tested below."""
    system = fitted(family)._system(0.5)
    assert bool(len(system.parameters)) != hasattr(fitted(family), "simulate_noisy")
    state = system.rest + 0.1 * np.random.default_rng(0).normal(size=len(system.rest))
    check(system.dynamics, system.parameters, state, 0.5 * U)


def test_the_output_error_predictor():
    dynamics = Predictor(np.array([2, 3]), np.array([2, 1]), np.array([0, 4]), True)
    check(dynamics, np.linspace(-0.3, 0.4, 10), np.ones(3), np.tile(U, (4, 1)))


@pytest.mark.parametrize("nf", [[2, 1], [0, 0]])
def test_the_polynomial_predictor_with_every_part(nf):
    dynamics = Predictor(np.array([2, 1]), np.array(nf), np.array([0, 3]), True, [1, 2], 2, 1, 1)
    parameters, state = np.linspace(-0.3, 0.4, dynamics.size), np.ones(dynamics.n_free_states)
    check(dynamics, parameters, state, np.tile(np.hstack([U, U[::-1]]), (2, 1)))


@pytest.mark.parametrize("predicts", [False, True])
def test_the_state_space_predictor(predicts):
    rng = np.random.default_rng(0)
    a, b, c, d, k = (0.3 * rng.normal(size=s) for s in [(3, 3), (3, 2), (2, 3), (2, 2), (3, 2)])
    model = Realization(a, b, c, d, k if predicts else None)
    dynamics = Innovations(model, table_of(model) != 0)
    check(dynamics, dynamics.pack(model), np.ones(3), np.hstack([U, U[::-1]]) if predicts else U)


@pytest.mark.parametrize("start", [{}, {"stepped": True}, {"at_rest": False, "skipped": 2}])
@pytest.mark.parametrize(
    ("form", "values"),
    [
        (Process("P2DUZ"), [1.5, 2.0, 0.4, -1.0, 0.8]),
        (Process("P1DI"), [0.1, 3.0, 0.3]),
        (Coefficients(2, 1), [1.0, 0.5, 0.9, 0.4, 1.2]),
    ],
)
def test_continuous_paths(form, values, start):
    values = np.outer([1, 1.1], values)
    dynamics = PathDynamics(form, values - 1, values + 1, 0.5, True, **start)
    # An integrator has no rest at another level.
    dynamics = replace(dynamics, stepped=dynamics.stepped and not form.integrates)
    state = np.linspace(0.1, 0.5, dynamics.n_free_states)
    check(dynamics, dynamics.pack(values, 0.2, 0.1), state, U[:300], 1e-5)


def test_unstable_paths_through_their_observer():
    values = np.array([[1.0, 0.9, -0.4, 0.7]])
    dynamics = ObservedPaths(Coefficients(2, 0), values - 1, values + 1, 0.5, True, at_rest=False)
    check(dynamics, dynamics.pack(values, 0.2, 0.1), np.array([0.3, -0.2]), U[:300], 1e-5)


def test_eliminating_the_initial_states_gives_the_dense_step():
    graph, rng = fitted("narx-sigmoid").graph, np.random.default_rng(0)
    targets = np.where(rng.random((120, 2)) < 0.1, np.nan, rng.normal(size=(120, 2)))
    state = np.zeros(len(graph.state_lags))
    problem = OutputError(
        graph, [Run(U[k : k + 40], targets[k : k + 40], state) for k in (0, 40, 80)]
    )
    x = problem.unknowns(graph.parameters)

    def residual(x):
        return np.nan_to_num(problem.errors(x)).ravel()

    jacobian, normal = plants.central_differences(residual, x), problem(x).quadratic()
    step = np.linalg.solve(jacobian.T @ jacobian + np.eye(len(x)), -jacobian.T @ residual(x))
    assert_allclose(normal.step(np.ones(len(x))), step, atol=1e-6)
    assert_allclose(normal.curvature(step), np.sum((jacobian @ step) ** 2), rtol=1e-6)
