"""A call harms no file, leaves the process as it was, and meets its limits with a clear error."""

import json
import os
import pickle
import stat
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pandas as pd
import plants
import pytest
from families import FIXTURES
from numpy.testing import assert_allclose

import sysid_nn as sn
from sysid_nn.base.compiled import FLOAT, compiled
from sysid_nn.cli.main import main

DATA = plants.second_order(0)
POWER = 2.0


def run(script, *arguments, **environment):
    command = [sys.executable, *script, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        sn.save(plants.m1(), path)
        assert json.load(reader)["format"] == "sysid-nn model"
    assert stat.S_ISFIFO(path.stat().st_mode)


def test_a_read_only_file_is_refused_and_a_private_one_stays_private(tmp_path):
    (path := tmp_path / "model.json").write_text("old")
    path.chmod(0o444)
    with pytest.raises(sn.SysidError, match="read-only"):
        sn.save(plants.m1(), path)
    assert path.read_text() == "old"
    path.chmod(0o600)
    sn.save(plants.m1(), path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_closed_folder_is_named(tmp_path, monkeypatch):
    def closed(*_, **__):
        raise PermissionError(13, "Permission denied")

    model = plants.m1()
    with monkeypatch.context() as patch, pytest.raises(sn.SysidError, match="Permission denied"):
        patch.setattr(Path, "stat", closed)
        sn.save(model, tmp_path / "model.json")


def test_a_failed_plot_leaves_the_old_one(tmp_path, monkeypatch):
    def half_written(self, file, **_):
        (file if hasattr(file, "write") else Path(file).open("wb")).write(b"half")  # noqa: SIM115
        raise ValueError("no room")

    DATA.to_pandas().to_csv(log := tmp_path / "log.csv")
    (plot := tmp_path / "plot.png").write_text("old")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", half_written)
    assert main(["inspect", str(log), "--plot", str(plot), "--force"]) == 2
    assert plot.read_text() == "old"


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.json")), ids=lambda path: path.stem)
def test_a_model_file_opens_after_another_program_has_respelled_its_numbers(path, tmp_path):
    def whole(text):
        return int(float(text)) if float(text).is_integer() else float(text)

    sn.save(model := sn.load(path), again := tmp_path / "again.json")
    for source in (again, path):
        for spelling in ({"parse_float": whole}, {"parse_int": float}):
            again.write_text(json.dumps(json.loads(source.read_text(), **spelling)))
            assert str(sn.load(again)) == str(model)


def test_fits_in_threads_give_blas_its_threads_back_and_match_a_lone_fit():
    script = """
from concurrent.futures import ThreadPoolExecutor
from threadpoolctl import threadpool_info
import sysid_nn as sn
from sysid_nn.base.process import single_threaded_blas
data = sn.datasets.mr_damper()
sn.oe(data, 2, 2)
before = threadpool_info()
@single_threaded_blas()
def fit(order):
    sn.oe(data, order, order)
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}
with ThreadPoolExecutor(2) as pool:
    assert set().union(*pool.map(fit, [2, 4] * 5)) <= {1}
assert threadpool_info() == before
"""
    run(["-c", script])


def test_reading_a_matlab_file_changes_no_pandas_option(tmp_path):
    import matio

    matio.save_to_mat(path := tmp_path / "log.mat", {"u": DATA.u, "y": DATA.y}, version="v7.3")
    script = """
import sys, pandas as pd, sysid_nn as sn
pd.set_option("future.infer_string", False)
assert len(sn.read(sys.argv[1], "u", "y")) == 400 and not pd.get_option("future.infer_string")
"""
    run(["-c", script], path)


def test_it_runs_without_numbas_compiler():
    script = """
import sysid_nn as sn
print(sn.nlarx(sn.datasets.mr_damper()[:60], 1, 1, penalty=1.0, max_iterations=2).training.fit[0])
"""
    model = sn.nlarx(sn.datasets.mr_damper()[:60], 1, 1, penalty=1.0, max_iterations=2)
    assert_allclose(float(run(["-c", script], NUMBA_DISABLE_JIT="1")), model.training.fit, 1e-6)


def test_a_full_cache_disk_only_costs_the_cache(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(numba.core.caching.IndexDataCacheFile, "save", full)
    assert compiled(FLOAT, returns=FLOAT)(lambda x: 2 * x)(1.5) == 3


class Power(sn.Net):
    @sn.row_function
    def evaluate(x, weights, fixed, work, value, d_x, d_weights, derivatives):
        if POWER < 0:
            raise ArithmeticError("a negative power")
        value[0] = weights[int(POWER > 9)] * abs(x[0]) ** POWER
        if derivatives:
            d_weights[0, 0] = abs(x[0]) ** POWER

    def start(self, x, y, rng):
        return sn.Start(weights=np.zeros(1), outer=np.ones(1, bool))


def test_a_users_net_reads_its_globals_as_they_are_and_may_raise(monkeypatch):
    def fitted(power):
        monkeypatch.setitem(globals(), "POWER", power)
        x = np.linspace(-2, 2, 50)
        return sn.regress(x, abs(x) ** abs(power), Power(), penalty=0)

    square, fourth = fitted(2.0), fitted(4.0)
    assert_allclose([square.predict([1.5]), fourth.predict([1.5])], [[1.5**2], [1.5**4]])
    assert_allclose(pickle.loads(pickle.dumps(fourth)).predict([1.5]), 1.5**4)
    with pytest.raises(ArithmeticError, match="a negative power"):
        fitted(-1.0)
    with pytest.raises(IndexError):
        fitted(10.0)


@pytest.mark.parametrize(
    ("call", "arguments", "options"),
    [
        (sn.oe, (DATA, 2, 2, 1), {"offset": True, "max_iterations": 255}),
        (sn.armax, (DATA, 2, 2, 1), {"offset": False, "loss": "squared"}),
        (sn.ssest, (DATA, 2), {"focus": "prediction", "feedthrough": False}),
        (sn.impulseest, (DATA, 130, "tc"), {}),
        (sn.nlarx, (DATA, 1, 1), {"penalty": 0.5, "early_stopping": False, "max_iterations": 2}),
        (sn.spa, (DATA,), {"window": 130}),
        (sn.cra, (DATA,), {"lags": 130}),
        (sn.rbs, (200,), {"channels": 2}),
        (sn.compare, (DATA, plants.m1(), 200, 200), {}),
        (sn.MLP, (3, "relu"), {}),
        (sn.identify, (DATA, None, "quick"), {"families": "linear", "workers": 1, "seed": 255}),
    ],
)
def test_numpy_scalars_serve_as_options(call, arguments, options):
    def converted(value):
        kinds = {int: np.uint8, float: np.float32, bool: np.bool_, str: np.str_}
        return kinds.get(type(value), lambda same: same)(value)

    given = {name: converted(value) for name, value in options.items()}
    assert str(call(*map(converted, arguments), **given)) == str(call(*arguments, **options))


def test_workers_may_count_back_from_every_core():
    names = {sn.identify(DATA, None, "quick", families=[], workers=n).best.name for n in (-1, 1)}
    assert len(names) == 1


LONG = sn.Data(u=sn.prbs(60_000), y=sn.rbs(60_000))


@pytest.mark.parametrize(
    "call",
    [
        lambda: sn.ssest(LONG, 200),
        lambda: sn.nlss(LONG, 2, nk=20_000),
        lambda: sn.arx(LONG, 9000, 9000),
        lambda: sn.armax(LONG, 1, 1, 20_000),
        lambda: sn.arx(LONG, 1, 1, 20_000).simulate(LONG),
        lambda: sn.cra(LONG, lags=20_000),
        lambda: sn.pexcit(LONG, most=10_000),
        lambda: sn.feedback_test(LONG, lags=5000),
        lambda: sn.Regressors(20_000, 1).matrix(LONG),
        lambda: LONG.resample(0.001),
        lambda: sn.rbs(10**10),
        lambda: sn.steps(10, channels=10**10),
        lambda: sn.multisine(100, period=10**10),
        lambda: sn.kernels.Linear()(np.zeros(10**6)),
    ],
)
def test_what_would_not_fit_in_memory_is_refused_first(call):
    with pytest.raises(sn.SettingError, match="the limit is"):
        call()


def test_a_clock_is_taken_from_either_table_or_from_a_duration():
    stamps = pd.date_range("2024", periods=len(DATA), freq="10s")
    assert sn.Data(u=pd.Series(DATA.u[:, 0], stamps), y=DATA.y).dt == 10
    for step in (np.timedelta64(100, "ms"), pd.Timedelta("100ms")):
        timed = sn.Data(u=DATA.u, dt=step)
        assert (timed.dt, timed.time_unit) == (0.1, "s")
    for odd in ({"start": stamps[0]}, {"units": ["V"]}, {"origin": "noon"}):
        with pytest.raises(sn.SettingError, match=next(iter(odd))):
            sn.Data(u=DATA.u, **odd)


def test_rows_with_different_labels_are_never_paired():
    x = pd.DataFrame({"a": DATA.u[:, 0]})
    shuffled = x["a"].sample(frac=1, random_state=0)
    for call in (
        lambda: sn.regress(x, shuffled),
        lambda: sn.regress(x, x["a"], test=(x, shuffled)),
        lambda: sn.fit_percent(x, shuffled),
    ):
        with pytest.raises(sn.DataError, match="different pandas indexes"):
            call()
