"""`identify` with no settings, on every measured record and on the bank of logged plants."""

import time
import warnings

import bank
import numpy as np
import pandas as pd
from common import parser, record, seconds, show
from joblib import Parallel, delayed
from nets import jax_fit
from plants import PLANTS, steps

import sysid_nn as sn


def measured(folder, name, effort, seeds):
    """Return a record's medians over seeds; the winner and the status are the first seed's."""
    data, runs = record(folder, name), []
    warmup = 20 if name == "mr_damper" else data.warmup
    for seed in seeds:
        start = time.perf_counter()
        study = sn.identify(data.est, data.val, effort, seed=seed)
        taken = time.perf_counter() - start
        best, single = (
            sn.compare(data.val, m, study.horizon, warmup) for m in (study.best, study.single)
        )
        runs.append(
            (study, *(t.to_numpy().mean() for t in (best.fit, best.rmse, single.fit)), taken)
        )
    studies, fits, errors, singles, times = zip(*runs, strict=True)
    return {
        "record": name,
        "winner": studies[0].best.name,
        "status": studies[0].status,
        "horizon": studies[0].horizon or "free run",
        "fit": np.median(fits),
        "lowest": min(fits),
        "single": np.median(singles),
        "RMSE": np.median(errors),
        "seconds": np.median(times),
    }


def logged(plant, way, seed, effort):
    """Return how a search does on one case of the bank."""
    warnings.simplefilter("ignore", sn.ExtrapolationWarning)
    case, start = bank.case(plant, way, seed), time.perf_counter()
    study = sn.identify(case.log, effort=effort, workers=1)
    taken = time.perf_counter() - start
    again = sn.compare(case.another, study.best, study.horizon, min(study.warmup, 50) + case.delay)
    return {
        "plant": plant,
        "way": way,
        "seed": seed,
        "winner": study.best.name,
        "status": study.status,
        "recovered": case.recovered(study.best),
        "seconds": taken,
        "quoted": study.comparison.fit.loc[study.best.name].mean(),
        "on a new log": again.fit.to_numpy().mean(),
        "doubts": " ".join(study.doubts),
    }


def timed(effort):
    """Yield the seconds that a search takes on simulated logs, with every core."""
    rng = np.random.default_rng(100)
    u = np.column_stack([steps(8)(rng, 5000) for _ in range(4)])
    lags = [PLANTS["linear"](rng).response(np.tanh(column), 0.0) for column in u.T]
    y = np.column_stack(lags) @ rng.normal(size=(4, 4)) + 0.05 * rng.normal(size=u.shape)
    logs = {
        f"{p}, {w}": bank.case(p, w, 100).log
        for p in ("linear", "valve")
        for w in ("clean", "gaps")
    }
    for name, log in (logs | {"4 x 4, 5,000 samples": sn.Data(u=u, y=y)}).items():
        yield {"log": name, "seconds": seconds(lambda log=log: sn.identify(log, effort=effort), 1)}


def summary(runs, by):
    for name, own in pd.DataFrame(runs).groupby(by, sort=False):
        good = own[own["status"] == "good"]
        yield {
            by: name,
            "runs": len(own),
            "median": own["recovered"].median(),
            "90% or more": (own["recovered"] >= 90).sum(),
            "good": len(good),
            "worst good": good["recovered"].min(),
            "quoted within 10": ((own["quoted"] - own["on a new log"]).abs() <= 10).sum(),
            "seconds": own["seconds"].median(),
        }


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", default=[], help="records' folders, and plants")
    options.add_argument("--ways", nargs="+", choices=bank.WAYS, default=list(bank.WAYS))
    options.add_argument("--effort", default="normal")
    options.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    options.add_argument("--each", action="store_true", help="show every run on the bank")
    given = options.parse_args()
    sn.identify(sn.datasets.mr_damper()[:300])  # Start the workers, and fill Numba's cache.
    if names := [name for name in given.only if name not in PLANTS]:
        show([measured(given.records, name, given.effort, given.seeds) for name in names])
    if given.peers:
        peer = jax_fit(record(given.records, "mr_damper"), given.peers)
        show([*timed(given.effort), {"log": "one jax-sysid fit", "seconds": peer["seconds"]}])
    cases = [(p, w) for p in given.only if p in PLANTS for w in given.ways if bank.exists(p, w)]
    if calls := [
        delayed(logged)(*own, seed, given.effort) for own in cases for seed in given.seeds
    ]:
        runs = Parallel(-1)(calls)
        for rows in [runs] * given.each + [list(summary(runs, by)) for by in ("plant", "way")]:
            show(rows)
