"""Single fits to disturbed logs; the coverage of bands; and forecasts on measured records."""

import time
import warnings

import numpy as np
from bank import case
from common import parser, record, show
from plants import smooth, steps
from scipy.signal import lfilter

import sysid_nn as sn

FITS = {
    "linear": lambda log: sn.ssest(log, 2),
    "valve": lambda log: sn.nlhw(log, 2, 2),
    "friction": lambda log: sn.nlarx(log, 2, 2),
}
PLANT = [0, 0.1, 0.05], [1, -1.5, 0.7]
NOISES = {
    "white": lambda rng, n: 0.1 * rng.normal(size=n),
    "coloured": smooth(0.9, 0.1),
    "drift": lambda rng, n: 0.01 * rng.normal(size=n).cumsum() + 0.03 * rng.normal(size=n),
}


def recovery(seeds):
    for plant, fit in FITS.items():
        row = {"plant": plant}
        for way in ("coloured", "drift", "zeros", "pi_stepped"):
            cases = [case(plant, way, seed) for seed in seeds]
            fits = np.array([own.recovered(fit(own.log)) for own in cases])
            row[way] = f"{np.median(fits):.0f}, {fits.min():.0f}, {np.sum(fits >= 90)}"
        yield row


def coverage(runs):
    for name, noise in NOISES.items():
        forecasts, responses = [], []
        for rng in map(np.random.default_rng, range(1000, 1000 + runs)):
            u = steps(5)(rng, 1030)
            past, future = sn.Data(u=u, y=lfilter(*PLANT, u) + noise(rng, len(u))).split(1000)
            model = sn.ssest(past, 2)
            forecasts.append(model.forecast(past, future).coverage)
            step = sn.step(model, duration=30)
            errors = step.response.ravel() - lfilter(*PLANT, np.ones(len(step.time)))
            responses.append((np.abs(errors) <= 1.96 * step.std.ravel())[1:])
        shares = {"forecast": 100 * np.mean(forecasts), "step": 100 * np.mean(responses)}
        yield {"noise": name, **shares}


def building(folder):
    est, val, _ = record(folder, "building")
    whole = est.replace(u=np.vstack([est.u, val.u]), y=np.vstack([est.y, val.y]))
    starts = range(len(est), len(whole) - 23, 6)
    last = [whole.y[at : at + 24] - whole.y[at - 1] for at in starts]
    yield {"model": "the last value", "RMSE, K": np.sqrt(np.mean(np.square(last)))}
    for model in (sn.arx(est, 2, 2), sn.armax(est, 2, 2, 2), sn.ssest(est), sn.nlarx(est, 2, 2)):
        made = [model.forecast(whole[:at], whole[at : at + 24]) for at in starts]
        yield {
            "model": model.name,
            "RMSE, K": np.sqrt(np.mean([(own.mean - own.measured) ** 2 for own in made])),
            "inside the band, %": 100 * np.mean([own.coverage for own in made]),
        }


def disk(folder):
    est, val, warmup = record(folder, "unbalanced_disk")
    model = sn.nlss(est, 2)
    tracker, samples = model.tracker(val[:warmup]), list(zip(val.u, val.y, strict=True))[warmup:]
    start = time.perf_counter()
    errors = [tracker.step(u, y) - y for u, y in samples]
    each = (time.perf_counter() - start) / len(samples)
    yield {"tracked disk, rad": np.sqrt(np.mean(np.square(errors))), "step, µs": 1e6 * each}


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--seeds", type=int, default=10)
    options.add_argument("--runs", type=int, default=200)
    given = options.parse_args()
    warnings.simplefilter("ignore", sn.ExtrapolationWarning)
    show(list(recovery(range(100, 100 + given.seeds))))
    show(list(coverage(given.runs)))
    show(list(building(given.records)))
    show(list(disk(given.records)))
