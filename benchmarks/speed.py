"""Times every call and command on fresh random plants; with --peers, the peers' tasks too."""

import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from functools import partial
from itertools import product
from pathlib import Path

import gp
import linear
import nets
import numpy as np
import reading
from common import parser, seconds, show
from scipy.signal import lfilter

import sysid_nn as sn
from sysid_nn.base.process import single_threaded_blas
from sysid_nn.core.structure import Run
from sysid_nn.fit.error import OutputError

ESTIMATORS = {
    "arx": (2, 2),
    "iv": (2, 2),
    "oe": (2, 2),
    "armax": (2, 2, 2),
    "bj": (2, 1, 1, 2),
    "n4sid": (),
    "ssest": (),
    "tfest": (2,),
    "procest": ("P2D",),
    "impulseest": (),
    "nlarx": (2, 2),
    "nlhw": (2, 2),
    "nlwh": (1, 1),
    "nlss": (2,),
}
NETS = ("nlarx", "nlhw", "nlwh", "nlss")
COMMAND = [sys.executable, "-c", "import sys; from sysid_nn.cli.main import main; sys.exit(main())"]


def plant(n, channels, rng):
    """Return saturating inputs through random second-order filters, with 5% noise."""
    signals = rng.spawn(1)[0]
    u, y = signals.normal(size=(n, channels)), np.zeros((n, channels))
    for i, j in np.ndindex(channels, channels):
        if not j:
            poles = np.poly(
                rng.uniform(0.5, 0.9) * np.exp(np.array([1j, -1j]) * rng.uniform(0.1, 1))
            ).real
        y[:, i] += lfilter([0, *rng.uniform(0.5, 1, 2)], poles, np.tanh(u[:, j]))
    return sn.Data(u=u, y=y + 0.05 * y.std(axis=0) * signals.normal(size=y.shape))


def calls(data, folder):
    """Yield each call with its name. A net does a fixed amount of work, so that sizes compare."""
    for name, orders in ESTIMATORS.items():
        options = {"penalty": 0.1, "max_iterations": 10} if name in NETS else {}
        label = name + ", 10 iterations" * bool(options)
        yield label, partial(getattr(sn, name), data, *orders, **options)
    yield (
        "regress, 10 iterations",
        partial(sn.regress, data.u, data.y, sn.SigmoidNet(10), max_iterations=10),
    )
    yield from ((name, partial(getattr(sn, name), data)) for name in ("delayest", "spa"))
    few = data[:2000]
    models = {"OE": sn.oe(few, 2, 2), "net": sn.nlarx(few, 2, 2, penalty=0.1, max_iterations=20)}
    for label, model in models.items():
        yield f"simulate, {label}", partial(model.simulate, data)
        yield f"compare, {label}", partial(sn.compare, data, model)
        yield f"resid, {label}", partial(sn.resid, data, model)
    yield "predict 5 steps, net", partial(models["net"].predict, data, 5)
    log, saved = folder / "log.csv", folder / "net.json"
    data.to_pandas().to_csv(log, float_format="%.7g")
    sn.save(models["net"], saved)
    yield "read", partial(sn.read, log, data.inputs, data.outputs)
    yield "write_report", partial(sn.write_report, folder / "report.html", data, models)
    columns = [f"-{name[0]}{name}" for name in data.inputs + data.outputs]
    commands = {
        "inspect": [],
        "compare": [saved],
        "simulate": [saved],
        "fit": columns,
        "identify": [*columns, "--effort", "quick"],
    }
    for name, arguments in commands.items():
        label = f"sysid-nn {name}" + ", quick" * (name == "identify")
        yield label, partial(run, *COMMAND, name, log, *arguments)


def run(*command, **environment):
    subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)


def sizes(lengths, seed):
    """Time every call. Each length gets the same plant, so that only the size differs."""
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for channels, n in product((1, 2), lengths):
            data = plant(n, channels, np.random.default_rng([seed, channels]))
            for name, call in calls(data, Path(folder)):
                took = float(f"{seconds(call):.3g}")
                rows.setdefault(name, {"seconds": name})[f"{n:,} x {channels}"] = took
    show(list(rows.values()))


def engine(seed):
    """Compare one LM iteration with its floor, and train on a million samples."""
    rng = np.random.default_rng(seed)
    data = plant(100_000, 1, rng)
    model = sn.nlarx(data[:2000], 2, 4, penalty=0.1, max_iterations=20)
    problem = OutputError(model.graph, [Run(*model.signature.scaled(data), model.rest)])
    x = problem.unknowns(model.graph.parameters)
    jacobian = rng.normal(size=(len(data), len(x)))
    with single_threaded_blas():
        iteration = seconds(lambda: problem(x).quadratic().step(np.ones(len(x))), 9)
    rows = {
        f"LM iteration, 100,000 x {len(x)}": iteration,
        "J'J of that size": seconds(lambda: jacobian.T @ jacobian, 9),
    }
    for n in (100_000, 1_000_000):
        script = (
            "import resource, time, speed, numpy as np, sysid_nn as sn\n"
            f"data = speed.plant({n}, 1, np.random.default_rng({seed}))\n"
            "sn.nlarx(data[:300], 1, 1)\n"
            "start = time.perf_counter(); sn.nlarx(data, 2, 4)\n"
            "print(time.perf_counter() - start)\n"
            "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        )
        took, kilobytes = subprocess.check_output(
            [sys.executable, "-c", script], cwd=Path(__file__).parent
        ).split()
        rows[f"default nlarx(2, 4) on {n:,} samples, at most {int(kilobytes) // 1024} MB"] = float(
            took
        )
    show([{"task": name, "seconds": value} for name, value in rows.items()])


def start_up(records):
    python = [sys.executable, "-c"]
    fit = [*COMMAND, "fit", records / "mr_damper" / "estimation.csv", "-u", "1", "-y", "2"]
    commands = {
        "import numpy": [*python, "import numpy"],
        "import sysid_nn": [*python, "import sysid_nn"],
        "sysid-nn --help": [*COMMAND, "--help"],
        "import numpy, scipy, pandas, matplotlib, control, numba": [
            *python,
            "import scipy.linalg, pandas, matplotlib.pyplot, control, numba",
        ],
        "sysid-nn fit, damper": fit,
    }
    rows = [
        {"command": name, "seconds": seconds(lambda c=c: run(*c))} for name, c in commands.items()
    ]
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        run(*fit, NUMBA_CACHE_DIR=cache)
        rows.append({"command": "the same, first run", "seconds": time.perf_counter() - start})
    show(rows)


def peers(arguments):
    nets.speed(arguments.records, arguments.peers)
    show(list(linear.speed(arguments.peers, False)))
    show(gp.impulse_speed(Namespace(**vars(arguments))))
    show(reading.speed(1_000_000))


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", choices=("sizes", "engine", "start-up", "peers"))
    options.add_argument(
        "--lengths", type=int, nargs="+", default=[500, 20_000, 100_000, 1_000_000]
    )
    options.add_argument(
        "--seed", type=int, default=int(time.time()), help="(default: a fresh one)"
    )
    arguments = options.parse_args()
    parts = {
        "sizes": lambda: sizes(arguments.lengths, arguments.seed),
        "engine": lambda: engine(arguments.seed),
        "start-up": lambda: start_up(arguments.records),
        "peers": lambda: arguments.peers and peers(arguments),
    }
    for part in [arguments.only] if arguments.only else parts:
        parts[part]()
