"""Random plants of the kinds that users bring, each with an estimation and a validation record."""

import numpy as np
from scipy.signal import lfilter

import sysid_nn as sn


def steps(rng, n, hold, low=-1.0, high=1.0):
    holds = rng.integers(hold // 2 + 1, 2 * hold, n)
    return np.repeat(rng.uniform(low, high, n), holds)[:n]


def smooth(rng, n, pole):
    return lfilter([np.sqrt(1 - pole**2)], [1, -pole], rng.normal(size=n))


def second_order(rng, u, radius=(0.6, 0.9), angle=(0.1, 0.6), delay=1):
    pole = rng.uniform(*radius) * np.exp(1j * rng.uniform(*angle))
    y = lfilter([0] * delay + [1, rng.uniform(0, 1)], np.poly([pole, pole.conjugate()]).real, u)
    return y / y.std()


def integrated(slope, state, u, dt, substeps=5):
    """Return the states, by midpoint steps, with the input held between samples."""
    x, states, h = np.array(state, dtype=float), [], dt / substeps
    for level in u:
        states.append(x)
        for _ in range(substeps):
            x = x + h * np.array(slope(x + h / 2 * np.array(slope(x, level)), level))
    return np.array(states)


def linear(rng, n):
    u = smooth(rng, n, 0.5)
    return u, second_order(rng, u), 0.1


def resonant(rng, n):
    u = rng.normal(size=n)
    return u, sum(second_order(rng, u, (0.93, 0.99), (0.05, 0.8)) for _ in range(2)), 0.2


def drifting(rng, n):
    """A linear plant under a slow disturbance, which no model of the input can explain."""
    u = steps(rng, n, 10)
    return u, second_order(rng, u) + 0.25 * smooth(rng, n, 0.995), 0.03


def delayed(rng, n):
    u = steps(rng, n, 12)
    return u, second_order(rng, u + 0.5 * u**2, delay=rng.integers(8, 25)), 0.05


def saturating(rng, n):
    u = smooth(rng, n, 0.7)
    return u, np.clip(second_order(rng, u), -0.6, rng.uniform(0.8, 1.5)), 0.05


def dead_zone(rng, n):
    u = steps(rng, n, 6)
    return u, second_order(rng, u - np.clip(u, -0.3, rng.uniform(0.1, 0.4))), 0.05


def stiffening(rng, n):
    """Duffing's spring."""
    u, cubic = smooth(rng, n, 0.6), rng.uniform(0.1, 0.4)

    def slope(x, force):
        return x[1], 0.7 * force - 0.3 * x[1] - x[0] - cubic * x[0] ** 3

    return u, integrated(slope, [0, 0], u, 0.4)[:, 0], 0.03


def hysteretic(rng, n):
    """A mass on a Bouc-Wen spring."""
    u, beta = 2 * smooth(rng, n, 0.9), rng.uniform(0.5, 1)

    def slope(x, force):
        _, v, z = x
        return v, force - 0.8 * v - x[0] - z, 2 * v - beta * abs(v) * z - 0.3 * v * abs(z)

    return u, integrated(slope, [0, 0, 0], u, 0.3)[:, 0], 0.02


def tanks(rng, n):
    """Two draining tanks, the lower of which overflows."""
    u, drain = steps(rng, n, 30, 0.2, 1.3), rng.uniform(0.8, 1.2)

    def slope(x, pump):
        upper, lower = np.sqrt(np.maximum(x, 0))
        return pump - upper, upper - drain * lower - 5 * max(x[1] - 1, 0)

    return u, integrated(slope, [0.5, 0.5], u, 0.15, 2)[:, 1], 0.03


def reactor(rng, n):
    """Van de Vusse's reactor, whose gain changes sign."""
    u, rate = steps(rng, n, 15, 0.2, 3.0), rng.uniform(0.7, 1.0)

    def slope(x, flow):
        return flow * (10 - x[0]) - rate * x[0] - x[0] ** 2 / 6, rate * x[0] - (1.67 + flow) * x[1]

    return u, integrated(slope, [3, 1], u, 0.1, 2)[:, 1], 0.03


def sticking(rng, n):
    """A motor's speed under dry friction."""
    u, dry = smooth(rng, n, 0.95), rng.uniform(0.3, 0.6)

    def slope(x, volts):
        return 3 * (volts - x[0]), x[0] - 0.4 * x[1] - dry * np.tanh(10 * x[1])

    return u, integrated(slope, [0, 0], u, 0.2)[:, 1], 0.03


def multivariable(rng, n):
    u = np.column_stack([steps(rng, n, 8), smooth(rng, n, 0.8), steps(rng, n, 20)])
    mixed = np.column_stack([u[:, 0] * (1 + 0.6 * u[:, 2]), np.tanh(u[:, 1]), u[:, 2]])
    y = [sum(second_order(rng, each, delay=rng.integers(1, 4)) for each in mixed.T) for _ in "ab"]
    return u, np.column_stack(y), 0.05


def controlled(rng, n):
    """A linear plant under PI control and coloured noise, to estimate on; then in open loop."""
    a = np.poly([rng.uniform(0.7, 0.92), rng.uniform(0, 0.5)])
    gain, noise = rng.uniform(1, 3), 0.1 * smooth(rng, n, rng.choice([0.0, 0.6, 0.9]))
    b, law = np.array([0, a.sum(), 0]), np.array([1.1 * gain, -gain])
    loop = np.convolve(a, [1, -1]) + np.convolve(b, law)
    u = lfilter(np.convolve(law, a), loop, steps(rng, n, 25) - noise)
    u[n // 2 :] = 1.7 * u.std() * steps(rng, n - n // 2, 10)
    return u, lfilter(b, a, u), noise


PLANTS = {
    plant.__name__: plant
    for plant in (
        *(linear, resonant, drifting, delayed, saturating, dead_zone),
        *(stiffening, hysteretic, tanks, reactor, sticking, multivariable, controlled),
    )
}


def simulated(name, seed, n=1000):
    """Return n samples to estimate on, n to validate on, and the plant's own fit to the latter."""
    rng = np.random.default_rng([seed, list(PLANTS).index(name)])
    u, clean, noise = PLANTS[name](rng, 2 * n)
    if np.isscalar(noise):
        noise = noise * clean.std(axis=0) * rng.normal(size=clean.shape)
    y = clean + noise
    return *sn.Data(u=u, y=y).split(n), sn.fit_percent(y[n:], clean[n:]).mean()
