import numpy as np
import pandas as pd
import plants
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import sysid_nn as sn


def test_takes_names_from_pandas_and_round_trips():
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 7], "c": pd.array([1, None, 2], "Int64")})
    data = sn.Data(u=frame[["a", "b"]], y=frame["c"], dt=0.25)
    assert (data.inputs, data.outputs, data.u.shape) == (("a", "b"), ("c",), (3, 2))
    assert_array_equal(data.y.ravel(), [1, np.nan, 2])
    assert list(data[1:].to_pandas().index) == [0.25, 0.5]


def test_is_a_read_only_copy():
    u = np.arange(4.0)
    data = sn.Data(u=u)
    u[0] = 9
    assert data.u[0, 0] == 0
    with pytest.raises(ValueError, match="read-only"):
        data.u[0] = 1


def test_splits_by_count_or_fraction():
    data = sn.Data(y=np.arange(10))
    assert [len(part) for part in (*data.split(3), *data.split(0.8))] == [3, 7, 8, 2]


def test_detrend_removes_a_line_and_keeps_gaps():
    y = 3 + 0.5 * np.arange(9.0)
    y[4] = np.nan
    assert_allclose(sn.Data(y=y).detrend("linear").y.ravel(), y * 0, atol=1e-12)


def test_resampling_keeps_the_slow_sine_and_drops_the_one_that_would_alias():
    t = np.arange(2000) * 0.01
    slower = sn.Data(y=5 + np.sin(2 * t) + np.sin(2 * np.pi * 19 * t), dt=0.01).resample(0.05)
    assert (len(slower), slower.dt) == (400, 0.05)
    assert_allclose(slower.y[20:-20, 0], 5 + np.sin(2 * slower.time[20:-20]), atol=0.01)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"u": [1, 2, 3], "y": [1, 2]}, "3 samples .* but y has 2"),
        ({"u": np.ones((1, 5)), "y": np.ones(5)}, "down the rows"),
        ({"y": [1, np.inf]}, "infinite at sample 1"),
        ({"y": ["a"]}, "real numbers"),
        ({"y": [1j]}, "real numbers"),
        ({"y": [1], "dt": 0}, "dt must be a positive"),
        ({"u": [1], "y": [1], "inputs": "a", "outputs": "a"}, "called 'a'"),
        ({"y": [1], "outputs": ["a", "b"]}, "one name for each"),
        ({"u": pd.Series([1, 2]), "y": pd.Series([1, 2], [1, 2])}, "different pandas indexes"),
        ({}, "empty"),
    ],
)
def test_bad_records_are_named(fields, message):
    with pytest.raises(sn.SysidError, match=message):
        sn.Data(**fields)


@given(st.integers(0, 4), st.integers(1, 4), st.integers(0, 3))
def test_regressors_are_pandas_shifts(na, nb, nk):
    data = plants.saturating(30)
    frame = data.to_pandas().reset_index(drop=True)
    lags = [(name, k) for name in data.outputs for k in range(1, na + 1)]
    lags += [(name, k) for name in data.inputs for k in range(nk, nk + nb)]
    shifted = pd.DataFrame({f"{n}(t-{k})" if k else f"{n}(t)": frame[n].shift(k) for n, k in lags})
    pd.testing.assert_frame_equal(
        sn.Regressors(na, nb, nk).matrix(data),
        shifted.dropna(),
        check_names=False,
        check_index_type=False,
    )


def test_lags_are_chosen_per_channel():
    data = plants.saturating(30)
    chosen = sn.Regressors(output_lags={"heat": [2]}, input_lags=[[0, 5], []])
    assert chosen.labels(data) == ["heat(t-2)", "valve(t)", "valve(t-5)"]
    assert sn.Regressors([0, 1], [1, 0], [3, 1]).labels(data) == ["heat(t-1)", "valve(t-3)"]


def test_the_oe_matrix_holds_simulated_outputs():
    data = plants.linear([1], [1], n=6)
    matrix = sn.Regressors(1, 1).matrix(data, outputs=np.arange(6))
    assert list(matrix["y1(t-1)"]) == [0, 1, 2, 3, 4]


def test_no_row_reaches_across_a_gap_or_into_another_experiment():
    data, regressors = plants.linear([1], [1], n=20), sn.Regressors(2, 2, 1)
    gap = np.where(np.arange(20) == 10, np.nan, 1.0)[:, None]
    rows = regressors.matrix(data.replace(y=data.y * gap)).index
    assert list(rows) == [*range(2, 10), *range(13, 20)]
    gap[7:10] = np.nan
    rows = regressors.matrix(data.replace(u=data.u * gap)).index
    assert list(rows) == [*range(2, 7), *range(13, 20)]
    assert list(regressors.matrix([data[:3], data[3:6]]).index) == [(0, 2), (1, 2)]


def test_the_bundled_record_is_what_its_generator_makes(pytestconfig):
    import runpy

    folder = pytestconfig.rootpath / "datasets"
    made = runpy.run_path(folder / "make_mr_damper.py")["simulate"]()
    assert_allclose(pd.read_csv(folder / "mr_damper.csv"), made, atol=2e-3)
    assert_allclose(sn.datasets.mr_damper().to_pandas().reset_index(), made, atol=2e-3)


def test_a_time_index_gives_the_sample_time():
    y = pd.Series([1, 2, 3], pd.date_range("2026-01-01", periods=3, freq="250ms", tz="UTC"))
    assert (sn.Data(y=y).dt, sn.Data(y=y, dt=1).dt, sn.Data(y=y.to_numpy()).dt) == (0.25, 1, 1)
    with pytest.raises(sn.DataError, match="unevenly"):
        sn.Data(y=y.set_axis(pd.to_timedelta([0, 1, 5], "s")))


def test_a_record_of_one_side_can_change_its_length():
    assert sn.Data(u=[1, 2]).replace(u=[1, 2, 3]).y.shape == (3, 0)
    assert sn.Data(y=[1, 2], outputs="level").replace(y=[1]).outputs == ("level",)
