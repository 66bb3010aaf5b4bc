"""Random plants of the kinds that users bring, as differential equations in time steps of one."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter


def steps(hold, low=-1.0, high=1.0):
    def draw(rng, n):
        return np.repeat(rng.uniform(low, high, n), rng.integers(hold // 2 + 1, 2 * hold, n))[:n]

    return draw


def smooth(pole, size=1.0):
    return lambda rng, n: lfilter([size * np.sqrt(1 - pole**2)], [1, -pole], rng.normal(size=n))


class Plant(NamedTuple):
    """`slope(x, u)` and `output(x)`; `excite(rng, n)` draws an input that suits it."""

    slope: Callable
    order: int
    excite: Callable
    output: Callable = lambda x: x[0]
    delay: int = 0

    def stepper(self, level, rate=1):
        """Return `step(u)`, which holds u for one of `rate` samples and gives the next output.

        The plant has settled at the input `level`.
        """
        x, h, queue = np.zeros(self.order), 0.25 / rate, deque([level] * self.delay * rate)

        def step(u):
            nonlocal x
            queue.append(u)
            u = queue.popleft()
            for _ in range(4):
                x = x + h * np.array(self.slope(x + h / 2 * np.array(self.slope(x, u)), u))
            return self.output(x)

        for _ in range(150 * rate):
            step(level)
        return step

    def response(self, u, level, rate=1):
        step = self.stepper(level, rate)
        return np.array([step(now) for now in [level, *u[:-1]]])


def mode(rng, damping=(0.3, 0.9), frequency=(0.2, 0.6)):
    """Return the slope of a second-order plant with a gain of one."""
    zeta, omega = rng.uniform(*damping), rng.uniform(*frequency)
    return lambda x, u: (omega * x[1], omega * (u - x[0] - 2 * zeta * x[1]))


def linear(rng):
    return Plant(mode(rng), 2, steps(8))


def resonant(rng):
    low, high = mode(rng, (0.04, 0.15), (0.1, 0.3)), mode(rng, (0.04, 0.15), (0.4, 0.8))
    return Plant(lambda x, u: (*low(x, u), *high(x[2:], u)), 4, smooth(0.3), lambda x: x[0] + x[2])


def delayed(rng):
    lag = mode(rng)
    return Plant(lambda x, u: lag(x, u + 0.4 * u**2), 2, steps(12), delay=rng.integers(8, 25))


def saturating(rng):
    top = rng.uniform(0.5, 1.0)
    return Plant(mode(rng), 2, smooth(0.7), lambda x: min(max(x[0], -0.4), top))


def valve(rng):
    """A dead zone, before a linear plant."""
    lag, edge = mode(rng), rng.uniform(0.1, 0.4)
    return Plant(lambda x, u: lag(x, u - min(max(u, -0.3), edge)), 2, steps(6))


def stiffening(rng):
    """Duffing's spring."""
    cubic = rng.uniform(0.1, 0.4)

    def slope(x, force):
        return 0.4 * x[1], 0.4 * (0.7 * force - 0.3 * x[1] - x[0] - cubic * x[0] ** 3)

    return Plant(slope, 2, smooth(0.6))


def hysteretic(rng):
    """A mass on a Bouc-Wen spring."""
    beta = rng.uniform(0.5, 1)

    def slope(x, force):
        _, v, z = x
        loop = 2 * v - beta * abs(v) * z - 0.3 * v * abs(z)
        return 0.3 * v, 0.3 * (force - 0.8 * v - x[0] - z), 0.3 * loop

    return Plant(slope, 3, smooth(0.9, 2))


def tanks(rng):
    """Two draining tanks, the lower of which overflows."""
    drain = rng.uniform(0.8, 1.2)

    def slope(x, pump):
        lower, upper = np.sqrt(np.maximum(x, 0))
        return 0.15 * (upper - drain * lower - 5 * max(x[0] - 1, 0)), 0.15 * (pump - upper)

    return Plant(slope, 2, steps(30, 0.2, 1.3))


def reactor(rng):
    """Van de Vusse's reactor, whose gain changes sign."""
    rate = rng.uniform(0.7, 1.0)

    def slope(x, flow):
        made, lost = rate * x[1], x[1] ** 2 / 6
        return 0.1 * (made - (1.67 + flow) * x[0]), 0.1 * (flow * (10 - x[1]) - made - lost)

    return Plant(slope, 2, steps(15, 0.2, 3.0))


def friction(rng):
    """A motor's speed under dry friction."""
    dry = rng.uniform(0.3, 0.6)

    def slope(x, volts):
        return 0.2 * (x[1] - 0.4 * x[0] - dry * np.tanh(5 * x[0])), 0.6 * (volts - x[1])

    return Plant(slope, 2, smooth(0.9))


def multivariable(rng):
    """Three inputs, of which two multiply, and two outputs."""
    lags = [mode(rng) for _ in range(3)]
    mix = rng.uniform(0.3, 1, (2, 3)) * [[1, 1, 1], [1, -1, 1]]

    def slope(x, u):
        drives = u[0] * (1 + 0.6 * u[2]), np.tanh(u[1]), u[2]
        return np.ravel([lag(x[2 * k :], drives[k]) for k, lag in enumerate(lags)])

    def excite(rng, n):
        return np.column_stack([draw(rng, n) for draw in (steps(8), smooth(0.8), steps(20))])

    return Plant(slope, 6, excite, lambda x: mix @ x[::2])


PLANTS = {
    plant.__name__: plant
    for plant in (
        *(linear, valve, friction, resonant, delayed, saturating),
        *(stiffening, hysteretic, tanks, reactor, multivariable),
    )
}
