"""Another sample time keeps the plant's dynamics, and each channel's meaning."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from plants import held, lag

import sysid_nn as sn

RNG = np.random.default_rng(0)
INPUTS = {
    "held on the new grid": held(RNG, 5000, 50),
    "held off it": held(RNG, 5000, 37),
    "held and noisy": held(RNG, 5000, 50) + 0.02 * RNG.normal(size=5000),
    "one step": 1.0 * (np.arange(5000) >= 1003),
    "whole volts": np.repeat(RNG.integers(0, 6, 715), 7)[:5000],
    "pulses": RNG.choice(3, 5000, p=[0.98, 0.01, 0.01]),
    "smooth": sn.multisine(5000, band=(0, 0.03)),
    "white": RNG.normal(size=5000),
}


@pytest.mark.parametrize("dt", [10, 2.5, 0.5])
@pytest.mark.parametrize("kind", INPUTS)
def test_the_time_constant_and_gain_are_kept(kind, dt):
    data = sn.Data(u=INPUTS[kind], y=lag(INPUTS[kind], np.exp(-1 / 20)))
    model = sn.procest(data.resample(dt), "P1")
    assert_allclose(
        [model.Tp1, model.Kp],
        [20, 1],
        rtol=0.08 if kind in ("white", "pulses", "whole volts") else 0.03,
    )


@given(st.integers(0, 99), st.integers(20, 60), st.sampled_from([0.25, 1.5, 4, 10]))
def test_a_mode_stays_a_mode(seed, hold, dt):
    mode = np.repeat(np.random.default_rng(seed).integers(0, 3, 40), hold)
    slower = sn.Data(u=mode, y=mode).resample(dt)
    assert set(slower.u.flat) == set(slower.y.flat) == {0, 1, 2}


@given(st.integers(0, 99), st.integers(1, 30), st.sampled_from([0.5, 3, 7.5]))
def test_an_input_stays_within_its_range(seed, hold, dt):
    u = held(np.random.default_rng(seed), 400, hold)
    slower = sn.Data(u=u).resample(dt).u
    assert u.min() <= slower.min() and slower.max() <= u.max()


def test_an_input_on_the_new_grid_is_unchanged_and_a_gap_stays_one():
    u = held(np.random.default_rng(0), 100, 10)
    u[57] = np.nan
    assert_array_equal(
        sn.Data(u=u).resample(5).u[:, 0], np.where(np.arange(20) == 11, np.nan, u[::5])
    )
