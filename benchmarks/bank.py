"""Every plant of `plants.py`, logged in every way that plants really are.

A model is scored on the plant's noise-free response to a new open-loop input. Its level is left out
of that score, since a drift or a sensor's zero leaves it open.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from plants import PLANTS, smooth, steps

import sysid_nn as sn

SAMPLES = 1500
# Of the output's spread: the sensor's noise, and a disturbance.
NOISE, DISTURBANCE = 0.03, 0.25
OVERSAMPLING = 10


class Rig:
    """A plant, the spread of its output under its usual input, and a source of chance."""

    def __init__(self, plant, rng, rate=1):
        self.plant, self.rng, self.rate = plant, rng, rate
        u = plant.excite(rng, SAMPLES)
        self.level, self.limits = u.mean(axis=0), (u.min(axis=0), u.max(axis=0))
        y = plant.response(u, self.level)
        self.centre, self.spread = y.mean(axis=0), y.std(axis=0)

    def excite(self, n):
        return np.repeat(self.plant.excite(self.rng, n // self.rate), self.rate, axis=0)

    def true(self, u):
        return sn.Data(u=u, y=self.plant.response(u, self.level, self.rate))

    def white(self, n, size=NOISE):
        return size * self.spread * self.rng.normal(size=(n, np.size(self.spread)))

    def slow(self, n, pole):
        v = np.column_stack([smooth(pole)(self.rng, n) for _ in np.atleast_1d(self.spread)])
        return DISTURBANCE * self.spread * v

    def log(self, u=None, added=0.0):
        data = self.true(self.excite(SAMPLES) if u is None else u)
        return data.replace(y=data.y + self.white(len(data)) + added)

    def loop(self, set_point, law):
        """Return a log in which `law(error)` sets the input, under a slow disturbance."""
        step, n = self.plant.stepper(self.level), len(set_point)
        v = (0.5 * self.slow(n, 0.95) + self.white(n))[:, 0]
        u, y, now = np.zeros(n), np.zeros(n), step(self.level)
        for t in range(n):
            y[t] = now + v[t]
            u[t] = law(self.centre + self.spread * set_point[t] - y[t])
            now = step(u[t])
        return sn.Data(u=u, y=y)


def clean(rig):
    return rig.log()


def coloured(rig):
    return rig.log(added=rig.slow(SAMPLES, 0.9))


def drift(rig):
    walk = rig.white(SAMPLES).cumsum(axis=0)
    return rig.log(added=DISTURBANCE * rig.spread * walk / walk.std(axis=0))


def zeros(rig):
    return [rig.log(rig.excite(SAMPLES // 5), rig.white(1, 1.0)) for _ in range(5)]


def pi(rig, set_point):
    """A PI controller, tuned from a step, whose output stays in the input's usual range."""
    size = (rig.limits[1] - rig.level) / 2
    rise = rig.plant.response(np.full(200, rig.level + size), rig.level)
    rise -= rise[0]
    gain, lag = rise[np.abs(rise).argmax()] / size, np.argmax(np.abs(rise) > 0.63 * abs(rise[-1]))
    integral = rig.level

    def law(error):
        nonlocal integral
        integral = np.clip(integral + error / gain / max(lag, 5), *rig.limits)
        return np.clip(integral + 1.5 * error / gain, *rig.limits)

    return rig.loop(set_point, law)


def pi_stepped(rig):
    return pi(rig, steps(25, -1.8, 1.8)(rig.rng, SAMPLES))


def pi_smooth(rig):
    angles = np.arange(SAMPLES)[:, None] / rig.rng.uniform([10, 35], [20, 60])
    return pi(rig, np.sin(angles).sum(axis=1))


def pi_constant(rig):
    return pi(rig, np.zeros(SAMPLES))


def thermostat(rig):
    """A relay with hysteresis, which knows two inputs only."""
    levels, is_on = rig.level + 0.7 * (np.array(rig.limits) - rig.level), True

    def law(error):
        nonlocal is_on
        is_on = error > 0.3 * rig.spread * (-1 if is_on else 1)
        return levels[int(is_on)]

    return rig.loop(np.zeros(SAMPLES), law)


def still_tail(rig):
    u = rig.excite(SAMPLES)
    u[2 * SAMPLES // 3 :] = u[2 * SAMPLES // 3]
    return rig.log(u)


def gaps(rig):
    """Dropouts of the whole logger, and single lost outputs."""
    data = rig.log()
    u, y = data.u.copy(), data.y.copy()
    for start, length in rig.rng.integers([0, 1], [SAMPLES, 25], (10, 2)):
        u[start : start + length] = y[start : start + length] = np.nan
    y[rig.rng.random(SAMPLES) < 0.02] = np.nan
    return data.replace(u=u, y=y)


def spikes(rig):
    """Single wild values, and a burst of twelve error codes."""
    data = rig.log(added=rig.white(SAMPLES, 10) * (rig.rng.random((SAMPLES, 1)) < 0.01))
    y, start = data.y.copy(), rig.rng.integers(SAMPLES - 12)
    y[start : start + 12] = rig.centre - 100 * rig.spread
    return data.replace(y=y)


def short(rig):
    return rig.log(rig.excite(300))


def with_dead_time(plant, rng):
    return Rig(plant._replace(delay=rng.integers(100, 300)), rng)


def with_pulses(plant, rng):
    """A relief valve adds a real pulse to the output after each of the highest inputs."""
    rig = Rig(plant, rng)
    edge, excite, true = np.quantile(plant.excite(rng, 20_000), 0.8), rig.excite, rig.true
    reach = rig.limits[1] - edge

    def kicked(n):
        return np.where(
            rng.random(n) < 0.03, edge + reach * rng.uniform(0.2, 1, n), np.minimum(excite(n), edge)
        )

    def relieved(u):
        data, pulses = true(u), 10 * rig.spread * np.maximum(u - edge, 0) / reach
        return data.replace(y=data.y + np.append(0, pulses[:-1])[:, None])

    rig.excite, rig.true = kicked, relieved
    return rig


LOOPS = (pi_stepped, pi_smooth, pi_constant, thermostat)
WAYS = {
    **{way.__name__: (Rig, way) for way in (clean, coloured, drift, zeros, *LOOPS)},
    "dead_time": (with_dead_time, clean),
    "oversampled": (partial(Rig, rate=OVERSAMPLING), lambda rig: rig.log(rig.excite(4 * SAMPLES))),
    **{way.__name__: (Rig, way) for way in (still_tail, gaps, spikes, short)},
    "pulses": (with_pulses, clean),
}


class Case(NamedTuple):
    """A `log` to fit, `another` that was logged in the same way, and the open-loop `truth`."""

    log: sn.Data | list[sn.Data]
    another: sn.Data | list[sn.Data]
    truth: sn.Data
    delay: int

    def recovered(self, model):
        """Return the percent fit of a run from rest, once that start has been forgotten."""
        settled = slice(len(self.truth) // 4, None)
        true, run = self.truth.y[settled], model.respond(self.truth, None, 0).outputs[settled]
        fit = sn.fit_percent(true, run - run.mean(axis=0) + true.mean(axis=0)).mean()
        return -np.inf if np.isnan(fit) else float(fit)


def exists(plant, way):
    """Loops and pulses are for one input."""
    return plant != "multivariable" or not (WAYS[way][1] in LOOPS or way == "pulses")


def case(plant, way, seed):
    rng = np.random.default_rng([seed, list(PLANTS).index(plant), list(WAYS).index(way)])
    build, log = WAYS[way]
    rig = build(PLANTS[plant](rng), rng)
    logs, u = (log(rig), log(rig)), rig.excite(2000 * rig.rate)
    if log in LOOPS:  # No log tells of inputs that its controller never came near.
        seen = logs[0].u
        u = seen.mean() + (u - u.mean()) * min(seen.std() / u.std(), 1)
        u = u.clip(seen.min(), seen.max())
    return Case(*logs, rig.true(u), rig.plant.delay)
