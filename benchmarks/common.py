"""What the benchmarks share: the measured records, timing, and peers in their own environments."""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import sysid_nn as sn

# Where a record does not have one input and a warm-up of 20.
INPUTS = {"cd_player_arm": 2, "winding": 5, "glass_furnace": 3, "evaporator": 3, "building": 2}
WARMUPS = {
    "mr_damper": 4,
    "cascaded_tanks": 50,
    "silverbox": 50,
    "unbalanced_disk": 50,
    "wiener_hammerstein": 50,
    "ced_low": 10,
    "ced_high": 10,
}


class Record(NamedTuple):
    est: sn.Data
    val: sn.Data
    warmup: int

    def fit(self, model: sn.Model) -> float:
        """Return the validation fit under the benchmark's protocol, as a mean over outputs."""
        return float(sn.compare(self.val, model, warmup=self.warmup).fit.to_numpy().mean())

    def rmse(self, model: sn.Model) -> float:
        """Return the validation RMSE under the benchmark's protocol, as a mean over outputs."""
        return float(sn.compare(self.val, model, warmup=self.warmup).rmse.to_numpy().mean())


def record(folder: Path, name: str, validation: str = "validation") -> Record:
    """Read `folder/name/*.csv`: a time column, the inputs, then the outputs."""
    parts = []
    for part in ("estimation", validation):
        path, last = folder / name / f"{part}.csv", 1 + INPUTS.get(name, 1)
        columns = list(pd.read_csv(path, nrows=0).columns)
        parts.append(sn.read(path, columns[1:last], columns[last:]))
    return Record(*parts, WARMUPS.get(name, 20))


def parser(description: str) -> argparse.ArgumentParser:
    """Return the options of every benchmark."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("records", type=Path, help="the folder of measured records")
    options.add_argument(
        "--peers", type=Path, help="a folder of environments that peers/install.sh has made"
    )
    return options


def seconds(call: Callable[[], object], repeats: int = 3) -> float:
    """Return the least time of several calls; one that takes over two seconds is not repeated."""
    times = []
    while len(times) < repeats and min(times, default=0) < 2:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def run_peer(peers: Path, environment: str, script: str, task: str, **arrays: object) -> dict:
    """Run `peers/SCRIPT TASK ARRAYS.npz` in an environment; its last line of output is JSON."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder) / "arrays.npz", **arrays)
        command = [peers / environment / "bin" / "python", Path(__file__).parent / "peers" / script]
        done = subprocess.run([*command, task, path], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def show(rows: list[dict]) -> None:
    """Print rows as a Markdown table."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [
        columns,
        ["---"] * len(columns),
        *([row.get(key, "") for key in columns] for row in rows),
    ]
    for line in lines:
        print("|", " | ".join(f"{v:.4g}" if isinstance(v, float) else str(v) for v in line), "|")
    print(flush=True)
