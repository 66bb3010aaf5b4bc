"""Simulated plants whose truth is known, made without the package's own simulators."""

import numpy as np
from scipy.signal import cont2discrete, lfilter

import sysid_nn as sn


def linear(b, a, n=400, noise=0.0, seed=0, **fields):
    """Return white input through b / a, plus white output noise."""
    rng = np.random.default_rng(seed)
    u = rng.normal(size=n)
    return sn.Data(u=u, y=lfilter(b, a, u) + noise * rng.normal(size=n), **fields)


def m1():
    """Return the model y(k) = 0.5 y(k-1) + u(k-1)."""
    return sn.arx(linear([0, 1], [1, -0.5]), 1, 1, 1, offset=False)


def saturating(n=500, noise=0.02, seed=0):
    """Return a plant with two inputs and two coupled outputs, mild nonlinearities and offsets."""
    rng = np.random.default_rng(seed)
    u, y = rng.normal(size=(n, 2)), np.zeros((n, 2))
    for t in range(1, n):
        y[t, 0] = 0.6 * y[t - 1, 0] + np.tanh(u[t - 1, 0]) + 0.3 * u[t - 1, 1]
        y[t, 1] = 0.5 * y[t - 1, 1] + 0.2 * y[t - 1, 0] + u[t - 1, 1] + 0.2 * u[t - 1, 1] ** 2
    y += noise * rng.normal(size=y.shape)
    names = {"inputs": ["valve", "fan"], "outputs": ["level", "heat"]}
    return sn.Data(u=u * [2, 0.1] + [10, -1], y=y * [0.5, 30] + [3, 200], dt=0.5, **names)


def drifting(seed):
    """Return steps through a linear plant under a slow disturbance, and the plant's own output."""
    rng = np.random.default_rng(seed)
    u = np.repeat(rng.uniform(-1, 1, 100), 10)
    clean = lfilter([0, 0.2, 0.1], [1, -1.4, 0.6], u)
    drift = lfilter([0.03], [1, -0.995], rng.normal(size=1000))
    return sn.Data(u=u, y=clean + drift + 0.03 * rng.normal(size=1000)), clean


def central_differences(function, x, step=1e-6):
    """Return the Jacobian of a vector function."""
    moves = step * np.eye(len(x))
    return np.column_stack([(function(x + d) - function(x - d)) / (2 * step) for d in moves])


CONTROLLED = [0, 0.105, 0], [1, -1.15, 0.255]


def controlled(seed, colour=0.9, size=0.1, n=1000):
    """That plant under PI control, with a stepping set point and coloured noise on the output."""
    rng, (b, a), law = np.random.default_rng(seed), CONTROLLED, [3.1, -3]
    noise = size * lfilter([np.sqrt(1 - colour**2)], [1, -colour], rng.normal(size=n))
    set_point = rng.uniform(-1, 1, n)[np.arange(n) // 25]
    loop = np.convolve(a, [1, -1]) + np.convolve(b, law)
    u = lfilter(np.convolve(law, a), loop, set_point - noise)
    return sn.Data(u=u, y=lfilter(b, a, u) + noise)


def held(rng, n, hold):
    """Return normal values, each held for some samples."""
    return np.repeat(rng.normal(size=n // hold + 1), hold)[:n]


def lag(u, pole=0.9):
    """Return the response of a first-order plant with a gain of 1."""
    return lfilter([0, 1 - pole], [1, -pole], u)


def zero_order_hold(numerator, denominator, dt):
    """Return B and A of a continuous-time plant, as SciPy samples it."""
    b, a, _ = cont2discrete((numerator, denominator), dt)
    return b.ravel(), a


def second_order(seed, n=400, hold=3, noise=0.05):
    """Return held steps through a damped plant with a gain of 0.75, plus white noise."""
    rng = np.random.default_rng(seed)
    u = held(rng, n, hold)
    return sn.Data(u=u, y=lfilter([0, 0.1, 0.05], [1, -1.5, 0.7], u) + noise * rng.normal(size=n))
