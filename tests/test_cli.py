import json
import re
import subprocess
import sys
from io import StringIO

import numpy as np
import pandas as pd
import plants
import pytest

import sysid_nn as sn
from sysid_nn.cli.main import main

COLUMNS = ["-u", "velocity", "-y", "force"]


@pytest.fixture
def log(tmp_path):
    sn.datasets.mr_damper()[:1000].to_pandas().to_csv(tmp_path / "log.csv")
    return str(tmp_path / "log.csv")


def test_fit_prints_the_comparison_and_saves_what_is_asked(log, tmp_path, capsys):
    saving = ["--save", str(tmp_path / "models"), "--plot", str(tmp_path / "fit.png")]
    assert main(["fit", log, "-u", "1", "-y", "force", "--split", "700", "--nb", "3", *saving]) == 0
    net = sn.load(tmp_path / "models" / "net.json")
    fit = sn.compare(sn.read(log, "velocity", "force")[700:], net).fit.iloc[0, 0]
    assert f"NARX [2 3 1] SigmoidNet(10)  {fit:.2f}%" in capsys.readouterr().out
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    assert main(["fit", log, *COLUMNS, *saving]) == 2
    assert "already exists" in capsys.readouterr().err


def test_fit_gives_json_and_a_report(log, tmp_path, capsys):
    assert (
        main(
            ["fit", log, *COLUMNS, "--split", "300", "--json", "--report", str(tmp_path / "r.html")]
        )
        == 0
    )
    fit = json.loads(capsys.readouterr().out)["fit"]["OE [4 2 1]"]["force"]
    assert f"{fit:.2f}%" in (tmp_path / "r.html").read_text("utf-8")


def test_fit_finds_a_long_delay_and_can_leave_spikes_unscored(tmp_path, capsys):
    table = plants.linear([0] * 9 + [1], [1, -0.8], noise=0.01).to_pandas()
    table.iloc[350, 1] += 100
    table.to_csv(log := str(tmp_path / "late.csv"))
    assert main(["fit", log, "-u", "1", "-y", "2", "--despike"]) == 0
    assert re.search(r"OE \[4 2 8\] +99\.", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["-u", "speed", "-y", "force"], "velocity"),
        ([*COLUMNS, "--split", "5000"], "Cannot split"),
        ([*COLUMNS, "--nb", "900"], "reach back"),
        ([*COLUMNS, "--validation", "absent.csv"], "absent.csv"),
    ],
)
def test_bad_input_gets_one_line(log, capsys, extra, message):
    assert main(["fit", log, *extra]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_log_is_never_overwritten(log, capsys):
    assert main(["fit", log, *COLUMNS, "--plot", log, "--force"]) == 2
    assert "is being read" in capsys.readouterr().err


def test_a_second_process_compiles_nothing(log):
    main(command := ["fit", log, *COLUMNS, "--split", "200"])
    script = "import sys; from sysid_nn.cli.main import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", script, *command], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_help_loads_no_numerical_library():
    script = "import sys, sysid_nn.cli.main; print({'numpy', 'numba', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("order", [1, -1])
def test_simulate_keeps_time_stamps_and_takes_its_files_in_either_order(order, tmp_path, capsys):
    stamps = [f"2024-03-01 23:59:{58 + k / 2:06.3f}" for k in range(4)]
    (tmp_path / "log.csv").write_text("when,valve\n" + "".join(f"{s},1\n" for s in stamps))
    sn.save(sn.idpoly(B=[0, 2], dt=0.5), tmp_path / "model.json")
    files = [str(tmp_path / "log.csv"), str(tmp_path / "model.json")][::order]
    assert main(["simulate", *files, "-u", "valve"]) == 0
    rows = capsys.readouterr().out.splitlines()[1:]
    assert rows == [f"{stamp},{y}" for stamp, y in zip(stamps, [0, 2, 2, 2], strict=True)]


def test_forecast_goes_on_from_the_last_measurement(tmp_path, capsys):
    data = plants.second_order(0)
    model, table = sn.oe(data, 2, 2), data.to_pandas()
    table.iloc[390:, 1] = np.nan
    table.to_csv(log := str(tmp_path / "log.csv"))
    sn.save(model, saved := str(tmp_path / "model.json"))
    assert main(["forecast", log, saved]) == 0
    written = pd.read_csv(StringIO(capsys.readouterr().out))
    expected = model.forecast(*data.split(390))
    assert list(written)[1:] == ["y1", "y1 low", "y1 high"]
    columns = expected.time[:, None], expected.mean, expected.low, expected.high
    assert written.to_numpy() == pytest.approx(np.hstack(columns))
    assert main(["forecast", log, saved, "--steps", "50", "--plot", str(tmp_path / "f.png")]) == 0
    assert (tmp_path / "f.png").read_bytes().startswith(b"\x89PNG")
    assert main(["forecast", log, saved, "--steps", "400"]) == 2
    assert "nothing to forecast" in capsys.readouterr().err
