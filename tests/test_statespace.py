import tracemalloc

import numpy as np
import plants
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.signal import dlsim, lfilter

import sysid_nn as sn
from sysid_nn.data.experiments import Segment
from sysid_nn.data.lagged import Lagged, _gram_by_correlation, gram_of
from sysid_nn.linear.realization import Realization, table_of
from sysid_nn.linear.ssest import Innovations

ESTIMATORS = pytest.mark.parametrize("estimate", [sn.n4sid, sn.ssest])


def test_lagged_products_are_those_of_the_matrix():
    rng = np.random.default_rng(0)
    segments = [Segment(rng.normal(size=(n, 2)), rng.normal(size=(n, 1))) for n in (2500, 5, 3)]
    rows = np.vstack(
        [
            [*np.hstack([y, u])[t - 3 : t + 1][::-1].ravel(), 1]
            for u, y in segments
            for t in range(3, len(y))
        ]
    )
    assert_allclose(Lagged(segments, 3, True).products, rows.T @ rows / len(rows), atol=1e-12)


@ESTIMATORS
@given(st.integers(0, 10_000), st.integers(1, 3), st.integers(1, 2), st.booleans())
def test_noise_free_plants_are_recovered(estimate, seed, order, ny, direct):
    rng = np.random.default_rng(seed)
    poles = np.array([0.8, -0.5, 0.3][:order]) + rng.uniform(-0.1, 0.1, order)
    b, c, d = (rng.uniform(0.5, 2, shape) for shape in ((order, 2), (ny, order), (ny, 2)))
    u = rng.normal(size=(200, 2))
    y = dlsim((np.diag(poles), b, c, d * direct, 1), u, x0=np.ones(order))[1]
    model = estimate(data := sn.Data(u=u + 4, y=y - 2), order)
    assert_allclose(np.sort(np.linalg.eigvals(model.A).real), np.sort(poles), atol=1e-4)
    assert_allclose(model.simulate(data, warmup=10), data.y, atol=1e-3)


@ESTIMATORS
@pytest.mark.parametrize("seed", range(3))
def test_it_finds_the_order_of_a_slow_resonant_plant(estimate, seed):
    poles = np.array([0.98 * np.exp(0.1j), 0.95 * np.exp(0.4j)])
    a = np.poly([*poles, *poles.conj()]).real
    clean = plants.linear([0, 1, -1.8, 0.9], a, n=2000, seed=seed)
    model = estimate(plants.linear([0, 1, -1.8, 0.9], a, 2000, 0.3 * clean.y.std(), seed))
    assert len(model.A) == 4
    assert sn.compare(clean, model, warmup=50).fit.iloc[0, 0] > 95


@ESTIMATORS
def test_feedback_through_coloured_noise_gives_no_bias(estimate):
    rng = np.random.default_rng(0)
    r, v = rng.normal(size=6000), lfilter([1, 0.5], [1, -0.8], rng.normal(size=6000))
    y = lfilter([0, 1], [1, -0.3], r) + lfilter([1, -0.8], [1, -0.3], v)
    model = estimate(sn.Data(u=r - 0.5 * y, y=y), 1)
    assert_allclose([model.A.item(), (model.C @ model.B).item()], [0.8, 1], atol=0.04)


@ESTIMATORS
def test_an_integrator(estimate):
    data = plants.linear([0, 1], [1, -1], noise=0.1)
    model = estimate(data.replace(u=data.u + 2), 1)
    assert_allclose([model.A.item(), model.u0.item()], [1, 2], atol=0.02)


def test_memory_does_not_grow_as_the_square_of_the_record():
    data = plants.linear([0, 1], [1, -0.5], n=400_000)
    tracemalloc.start()
    model = sn.n4sid(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(model.A, [[0.5]], atol=1e-6)
    assert peak < 1e8


@pytest.mark.parametrize("focus", ["simulation", "prediction"])
def test_the_gains_standard_error_is_that_of_oe(focus):
    data = plants.linear([0, 1, 0.5], [1, -1.5, 0.7], n=3000, noise=1)
    data = data.replace(u=data.u * 30, y=data.y / 7)

    def error(model):
        def gain(parameters):
            return np.ravel(model.with_parameters(parameters).to_control().dcgain())

        slope = plants.central_differences(gain, model.parameters, 1e-8)
        return np.sqrt(slope @ model.covariance @ slope.T)

    model = sn.ssest(data, 2, focus=focus)
    assert model.standard_errors[:4].max() < 0.01
    assert_allclose(error(model), error(sn.oe(data, 2, 2)), rtol=0.1)


def test_the_singular_values_are_plotted():
    model = sn.n4sid(plants.linear([0, 1, 0.5], [1, -1.5, 0.7], n=2000, noise=0.3))
    heights = [bar.get_height() for bar in model.plot_singular_values().axes[0].patches]
    assert_allclose(heights, model.singular_values[:20])
    assert heights[1] > 3 * heights[2]


@ESTIMATORS
def test_bad_requests_are_refused(estimate):
    data = plants.linear([0, 1], [1, -0.5], n=60, noise=0.1)
    early = sn.Data(u=np.arange(60) > 0, y=1 - 0.9 ** np.arange(60))
    for given_data, order, message in [
        (data, 0, "whole number"),
        (data, 30, "too short"),
        (data, 10**6, "limit"),
        (early, 2, "procest"),
    ]:
        with pytest.raises(sn.SysidError, match=message):
            estimate(given_data, order)


@pytest.mark.parametrize("seed", [8, 12, 13])
def test_stopping_early_under_a_drift_leaves_a_stable_plant_stable(seed):
    model = sn.ssest(plants.drifting(seed)[0], 3, disturbance=False)
    assert "stopped early" in model.training.stop
    assert np.abs(np.linalg.eigvals(model.A)).max() < 1


@given(st.integers(0, 999), st.sampled_from([0, 0.02, 0.2]))
def test_the_gram_matrix_of_any_lags_through_gaps_is_that_of_the_matrix(seed, missing):
    rng = np.random.default_rng(seed)
    tables = [rng.normal(size=(n, 3)) for n in (*rng.integers(0, 60, 2), 700)]
    for table in tables:
        table[rng.random(table.shape) < missing] = np.nan
    channels, lags = rng.integers(0, 3, 9), rng.choice([0, 1, 2, 3, 5, 30, 31], 9)
    rows = np.array(
        [[*own[t - lags, channels], 1] for own in tables for t in range(lags.max(), len(own))]
    )
    rows = rows[~np.isnan(rows).any(axis=1)]
    for route in gram_of, _gram_by_correlation:
        assert_allclose(route(tables, channels, lags), rows.T @ rows, atol=1e-9)


def test_the_slopes_of_the_slowest_pole():
    rng = np.random.default_rng(0)
    model = Realization(*(rng.normal(size=size) for size in ((4, 4), (4, 2), (1, 4), (1, 2))))
    form = Innovations(model, np.ones(table_of(model).shape, dtype=bool))
    expected = plants.central_differences(lambda p: np.array([form.radius(p)]), form.pack(model))
    assert_allclose(form.radius_slopes(form.pack(model)), expected[0], atol=1e-7)
