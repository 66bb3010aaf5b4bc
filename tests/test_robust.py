import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import sysid_nn as sn

ESTIMATORS = {
    "arx": lambda data, **options: sn.arx(data, 1, 1, **options),
    "oe": lambda data, **options: sn.oe(data, 1, 1, **options),
    "nlarx": lambda data, **options: sn.nlarx(data, 1, 1, net=sn.SigmoidNet(2), **options),
}


def plant(u, pole=0.8, noise=0.01):
    y = lfilter([0, 1], [1, -pole], u) + noise * np.random.default_rng(1).normal(size=len(u))
    return sn.Data(u=u, y=y)


CLEAN = plant(np.random.default_rng(0).normal(size=600))


def spiked(data, rows, size):
    y = data.y.copy()
    y[rows] += size
    return data.replace(y=y)


@pytest.mark.parametrize("size", [3, 1e6])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_spikes_are_set_aside_and_counted(name, size):
    model = ESTIMATORS[name](spiked(CLEAN, [40, 41, 200, 333, 470, 599], size), loss="robust")
    assert model.training.outliers == 6
    assert "6 outliers set aside" in repr(model)
    assert sn.compare(CLEAN, model).fit.iloc[0, 0] > 99


def test_the_squared_loss_is_the_default_and_suffers():
    model = sn.arx(spiked(CLEAN, [40, 200], 50), 1, 1)
    assert model.training.outliers == 0 and model.A[1] > -0.5


def test_clean_data_gives_the_ordinary_fit():
    assert_allclose(sn.oe(CLEAN, 1, 1, loss="robust").B, sn.oe(CLEAN, 1, 1).B)


@pytest.mark.parametrize("name", ["arx", "oe"])
def test_a_sharp_response_to_pulses_is_kept(name):
    data = plant(1.0 * (np.arange(600) % 75 == 30), pole=0.05, noise=0.001)
    model = ESTIMATORS[name](data, loss="robust")
    assert model.training.outliers == 0
    assert model.B[1] == pytest.approx(1, abs=0.01)


def test_despiking_spares_responses_to_steps_and_is_not_put_off_by_a_glitch_in_the_input():
    u = np.repeat(np.random.default_rng(0).normal(size=20), 30)
    edges = sn.Data(u=u, y=lfilter([0, 0, 1, -1], [1], u) + 1e-3 * CLEAN.u[:, 0])
    assert edges.despike() is edges
    glitched = spiked(CLEAN.replace(u=CLEAN.u[:, 0] + 40 * (np.arange(600) == 9)), [200, 333], 50)
    assert np.flatnonzero(np.isnan(glitched.despike().y)).tolist() == [200, 333]


def test_spikes_neither_move_the_delay_nor_let_a_wrong_model_pass():
    u = np.repeat(np.random.default_rng(0).normal(size=300), 5)
    noise = 0.01 * np.random.default_rng(1).normal(size=1500)
    clean = sn.Data(u=u, y=lfilter([0] * 5 + [0.05], [1, -0.95], u) + noise)
    data = spiked(clean, [200, 700, 1100, 1300], 30)
    assert sn.delayest(data) == sn.delayest(clean) == 5
    tests = sn.resid(data, sn.oe(clean, 1, 1, 7))
    assert not tests.passed and "spikes" in tests.verdict


def test_compare_scores_spikes_and_says_so():
    model, data = sn.oe(CLEAN, 1, 1), spiked(CLEAN, [40, 200], 50)
    assert "2 spike(s)" in str(sn.compare(data, model))
    result = sn.compare(data.despike(), model)
    assert result.fit.iloc[0, 0] > 99 and "spike" not in str(result)


def test_several_experiments_by_keyword(tmp_path):
    parts = [spiked(part, [100], 20) for part in CLEAN.split(300)]
    sn.save(sn.arx(data=parts, na=1, nb=1, loss="robust"), tmp_path / "model.json")
    assert sn.load(tmp_path / "model.json").training.outliers == 2


def test_an_unknown_loss_is_refused():
    with pytest.raises(sn.SettingError, match="'squared', 'robust'"):
        sn.arx(CLEAN, 1, 1, loss="huber")
