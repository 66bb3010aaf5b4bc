"""`identify` with no settings, on every measured record and on simulated plants."""

import time

import numpy as np
from common import parser, record, show
from nets import jax_fit
from plants import PLANTS, simulated

import sysid_nn as sn


def measured(folder, name, effort, seeds):
    """Return a record's medians over seeds; the winner is that of the first seed."""
    data, runs = record(folder, name), []
    warmup = 20 if name == "mr_damper" else data.warmup
    for seed in range(seeds):
        start = time.perf_counter()
        study = sn.identify(data.est, data.val, effort, seed=seed)
        seconds = time.perf_counter() - start
        result = sn.compare(data.val, study.best, study.horizon, warmup)
        runs.append((study, result.fit.to_numpy().mean(), result.rmse.to_numpy().mean(), seconds))
    studies, fits, errors, times = zip(*runs, strict=True)
    return {
        "record": name,
        "winner": studies[0].best.name,
        "horizon": studies[0].horizon or "free run",
        "fit": np.median(fits),
        "lowest": min(fits),
        "RMSE": np.median(errors),
        "seconds": np.median(times),
    }


def made_up(name, effort, seeds):
    """Return the mean fits to fresh plants of one kind, beside that of the plants themselves."""
    fits, n_linear = [], 0
    for seed in range(100, 100 + seeds):
        est, val, ceiling = simulated(name, seed)
        study = sn.identify(est, val, effort)
        scores = study.comparison.fit.mean(axis=1)
        fits.append((scores[study.best.name], scores[study.linear.name], ceiling))
        n_linear += study.best is study.linear
    means = dict(zip(("winner", "best linear", "true plant"), np.mean(fits, axis=0), strict=True))
    return {"plant": name, **means, "linear winners": f"{n_linear} of {seeds}"}


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", help="records' folders and plants (default: all)")
    options.add_argument("--effort", default="normal")
    options.add_argument("--seeds", type=int, default=3)
    given = options.parse_args()
    names = given.only or [*sorted(p.name for p in given.records.iterdir() if p.is_dir()), *PLANTS]
    # Start the workers, and fill Numba's cache.
    sn.identify(sn.datasets.mr_damper()[:300])
    settings = given.effort, given.seeds
    if rows := [measured(given.records, name, *settings) for name in names if name not in PLANTS]:
        show(rows)
    if given.peers:
        peer = jax_fit(record(given.records, "mr_damper"), given.peers)
        show([{"one fit to the damper": "jax-sysid", **peer}])
    if rows := [made_up(name, *settings) for name in names if name in PLANTS]:
        show(rows)
