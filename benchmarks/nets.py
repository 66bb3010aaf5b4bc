"""Nets: accuracy over seeds on the measured records, and speed beside the peers."""

import numpy as np
import scipy.optimize
from common import parser, record, run_peer, seconds, show

import sysid_nn as sn

SUBSET = ["force(t-1)", "velocity(t-1)", "velocity(t-2)"]
DAMPER = [
    ((2, 4, 1), {}),
    ((2, 3, 1), {"net": sn.SigmoidNet(12), "nonlinear": SUBSET}),
    ((4, 5, 0), {"net": sn.SigmoidNet(8)}),
    *(
        ((2, 4, 1), {"net": net})
        for net in (sn.MLP([8, 6]), sn.RBF(15), sn.NRBF(12), sn.Polynomial(3))
    ),
]


def spread(fits):
    return {
        "lowest": min(fits),
        "median": np.median(fits),
        "mean": np.mean(fits),
        "highest": max(fits),
    }


def damper(folder, seeds):
    data = record(folder, "mr_damper")
    linear = sn.compare(data.val, sn.oe(data.est, 4, 2, 1, offset=False)).fit.iloc[0, 0]
    rows = [{"model": "OE [4 2 1], no offset", **spread([linear])}]
    for orders, options in DAMPER:
        models = [sn.nlarx(data.est, *orders, **options, seed=seed) for seed in range(seeds)]
        rows.append({"model": models[0].name, **spread(list(map(data.fit, models)))})
    show(rows)


def elsewhere(folder, seeds):
    rows = []
    for name in ("hair_dryer", "buck", "cd_player_arm", "cascaded_tanks"):
        data = record(folder, name)
        fits = [data.fit(sn.nlarx(data.est, 2, 4, 1, seed=seed)) for seed in range(seeds)]
        rows.append(
            {"record": name, "OE [4 2 1]": data.fit(sn.oe(data.est, 4, 2, 1)), **spread(fits)}
        )
    for name in ("mr_damper", "cascaded_tanks"):
        data = record(folder, name)
        data = data._replace(warmup=max(data.warmup, 20))
        fits = [data.fit(sn.nlss(data.est, 2, seed=seed)) for seed in range(seeds)]
        rows.append({"record": f"{name}, nlss(2)", **spread(fits)})
    show(rows)


def scipy_net(x, y):
    """Return the RMS error after 50 evaluations of SciPy's LM, with an exact Jacobian."""
    padded = np.column_stack([x, np.ones(len(x))])

    def units(w):
        return np.tanh(padded @ w[:70].reshape(7, 10))

    def jacobian(w):
        h = units(w)
        inner = padded[:, :, None] * ((1 - h**2) * w[70:80])[:, None]
        return np.column_stack([inner.reshape(len(x), 70), h, padded[:, -1]])

    start = 0.3 * np.random.default_rng(0).normal(size=81)
    found = scipy.optimize.least_squares(
        lambda w: units(w) @ w[70:80] + w[80] - y, start, jacobian, method="lm", max_nfev=50
    )
    return np.sqrt(2 * found.cost / len(x))


def to_reach(x, y, rmse):
    """Return our time to a training error within 1% of `rmse`, or None if we end above that."""
    options = {"net": sn.MLP([10]), "penalty": 0}
    errors = sn.regress(x, y, **options).training.history["train"] * y.std()
    reached = np.flatnonzero(errors <= 1.01 * rmse)
    return (
        seconds(lambda: sn.regress(x, y, **options, max_iterations=reached[0]))
        if len(reached)
        else None
    )


def jax_fit(data, peers):
    """Return jax-sysid's fit to a record, and the seconds that it takes."""
    arrays = {"u": data.est.u, "y": data.est.y, "new_u": data.val.u, "new_y": data.val.y}
    return run_peer(peers, "jax", "nets.py", "fit_free_run", **arrays)


def speed(folder, peers):
    data, rng, rows = record(folder, "mr_damper"), np.random.default_rng(0), []

    def row(task, ours, peer, theirs):
        rows.append(
            {
                "task": task,
                "ours, s": ours,
                "peer": peer,
                "theirs, s": theirs,
                "times as fast": ours and theirs / ours,
            }
        )

    peer = jax_fit(data, peers)
    ours = np.median(
        [
            seconds(lambda s=s: sn.nlarx(data.est, 4, 5, 0, net=sn.SigmoidNet(8), seed=s), 2)
            for s in range(5)
        ]
    )
    row("fit the damper", ours, f"jax-sysid ({peer['fit']:.1f}%)", peer["seconds"])
    model, long = sn.nlarx(data.est, 2, 4, 1), sn.Data(u=5 * rng.normal(size=10**6), dt=data.est.dt)
    theirs = run_peer(peers, "jax", "nets.py", "free_run", u=long.u / 5)["seconds"]
    row("free run of 1,000,000", seconds(lambda: model.simulate(long), 5), "jax-sysid", theirs)
    for n in (2000, 100_000):
        x = rng.normal(size=(n, 6))
        y = (
            np.sin(x[:, 0] + x[:, 1])
            + np.tanh(x[:, 2] * x[:, 3])
            + 0.3 * x[:, 4]
            + 0.1 * rng.normal(size=n)
        )
        peer = run_peer(peers, "torch", "nets.py", "fit_static", x=x, y=y)
        row(
            f"static 6-10-1, {n:,} rows",
            to_reach(x, y, peer["rmse"]),
            "torch-levenberg-marquardt",
            peer["seconds"],
        )
        errors = []
        theirs = seconds(lambda x=x, y=y, errors=errors: errors.append(scipy_net(x, y)))
        row(f"static 6-10-1, {n:,} rows", to_reach(x, y, errors[0]), "SciPy", theirs)
    show(rows)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--seeds", type=int, default=25, help="0 skips the accuracy tables")
    arguments = options.parse_args()
    if arguments.seeds:
        damper(arguments.records, arguments.seeds)
        elsewhere(arguments.records, arguments.seeds)
    if arguments.peers:
        speed(arguments.records, arguments.peers)
