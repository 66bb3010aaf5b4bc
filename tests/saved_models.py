"""Saved models that are no family of their own, and all that a saved model must still give."""

import warnings

import control
import numpy as np
import plants
from families import FIXTURES, probe

import sysid_nn as sn
from sysid_nn import kernels as k

OTHERS, GIVES = FIXTURES / "others", FIXTURES / "gives"
QUICK = {"penalty": 0.1, "max_iterations": 10}
NAMES = {"inputs": ["valve", "fan"], "outputs": ["level", "heat"], "u0": [10, -1], "y0": [3, 200]}


class Drag(sn.Net):
    """A user's own net, as the manual of 0.1.0 has it, with a setting."""

    power: float = 2.0

    @sn.row_function
    def evaluate(x, weights, fixed, work, value, d_x, d_weights, derivatives):
        for i in range(len(value)):
            value[i] = 0.0
            for j in range(len(x)):
                size = abs(x[j]) ** (fixed[0] - 1)
                value[i] += weights[i * len(x) + j] * x[j] * size
                if derivatives:
                    d_x[i, j] = fixed[0] * weights[i * len(x) + j] * size
                    d_weights[i, i * len(x) + j] = x[j] * size

    def start(self, x, y, rng):
        count = x.shape[1] * y.shape[1]
        return sn.Start(np.zeros(count), np.ones(count, bool), np.array([self.power]))


def every_kernel():
    smooth = k.Matern(k.bounded([1, 2], 0.1, 10), nu=1.5) * k.Periodic(period=k.fixed(3.0))
    dots = k.Linear(9.0) + k.Polynomial(9.0, degree=2) + k.Bilinear([[2, 1], [1, 2]], 1e-3)
    rough = k.OnColumns(k.Exponential(), [1]) + k.Exp(k.RationalQuadratic()) + k.Constant(0.5)
    return smooth + dots + rough + k.SquaredExponential() ** 2 + k.White(0.1)


def rows(data):
    return data.u[:20], data.y[1:21]


MAKERS = {
    "constant": sn.constant,
    "time-series": lambda d: sn.armax(d.replace(u=None), 1, nc=1),
    "units": lambda d: sn.arx(d.replace(units={"fan": "rpm", "heat": "K"}, time_unit="min"), 1, 1),
    "robust": lambda d: sn.oe(d, 1, 1, loss="robust"),
    "fir-ahead": lambda d: sn.impulseest(d, 5, "dc", nk=-2),
    "dead-time": lambda d: sn.procest(d, "P1D", bounds={"Td": (0.2, 0.2)}),
    "idpoly": lambda _: sn.idpoly(B=np.ones((2, 2, 2)), C=[[1, 0.5]] * 2, dt=0.5, **NAMES),
    "idss": lambda _: sn.idss(-np.eye(2), np.eye(2), [[1, 2], [3, 4]], dt=0, **NAMES),
    "idproc": lambda _: sn.idproc("P2DUZ", Kp=np.eye(2), Tw=1, Zeta=0.5, Tz=-1, Td=0.7, **NAMES),
    "narx-users-net": lambda d: sn.nlarx(d, 1, 1, net=Drag(1.5), **QUICK),
    "narx-integrating": lambda d: sn.nlarx(
        d.replace(y=(d.y - d.y.mean(axis=0)).cumsum(axis=0)),
        1,
        1,
        net=sn.SigmoidNet(2),
        integrating=True,
        **QUICK,
    ),
    "disturbed": lambda d: sn.nlss(
        d.replace(y=d.y + 0.02 * d.y.std(axis=0) * np.sin(d.time[:, None] / [9, 30])),
        2,
        net=sn.SigmoidNet(1),
        disturbance=True,
        **QUICK,
    ),
    "narx-gp-free-run": lambda d: sn.nlarx(
        d[:150], 1, 1, net=sn.GP(k.Matern(), inducing=6), nonlinear=["valve(t-1)", "fan(t-1)"]
    ),
    "narx-gp-any-kernel": lambda d: sn.nlarx(
        d[:25], 1, 1, net=sn.GP(k.RationalQuadratic(30.0), tune=None), focus="prediction"
    ),
    "ensemble-mixed": lambda d: sn.ensemble(
        [sn.arx(d[:200], 1, 1), sn.nlarx(d[200:], 1, 1, net=sn.Polynomial(2), **QUICK)]
    ),
    "function": lambda d: sn.regress(d.u[:-1], d.y[1:, 0], sn.RBF(3, "ratsch")),
    "gp": lambda d: sn.regress(*rows(d), sn.GP(every_kernel(), "linear", tune=None)),
    "gp-sparse": lambda d: sn.regress(*rows(d), sn.GP(mean=2.0, noise=0.5, inducing=5)),
}


def fitted(name):
    return MAKERS[name](plants.saturating())


def behaviour(model):
    """Return, by name, what a user can ask of a model or a static function."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = _of_model(model) if isinstance(model, sn.Model) else _of_function(model)
    if (training := model.training) is not None:
        found |= {f"training.{key}": getattr(training, key) for key in ("fit", "rmse", "curve")}
    for key, value in getattr(model, "weights", {}).items():
        parts = value if isinstance(value, list) else [value]
        found[f"weights.{key}"] = np.concatenate([np.ravel(part) for part in parts])
    numbers = {key: np.ravel(v).astype(float).tolist() for key, v in found.items() if v is not None}
    return {"printed": str(model), **numbers}


def _of_function(function):
    x = probe().u[:6]
    found = {"predict": function.predict(x)}
    if isinstance(function, sn.GPFunction):
        found |= {"std": function.std(x, noise=True), "covariance": function.covariance(x)}
    return found


def _of_model(model):
    data = probe()[:16] if model.inputs else probe()[:16].replace(u=None)
    found = {f"simulate, warmup {n}": model.simulate(data, n) for n in (0, 3, None)}
    found |= {f"predict {n}": model.predict(data, n, 3) for n in (1, 3)}
    found |= {"u0": model.u0, "range": list(model.fitted_range.values())}
    if hasattr(model, "simulate_noisy"):
        found |= {"parameters": model.parameters, "standard errors": model.standard_errors}
        found["covariance"] = None if model.covariance is None else model.covariance[::3, ::3]
        found["noisy"] = model.simulate_noisy(data, 0.1).y
    if model.disturbance and not isinstance(model, sn.Ensemble):
        forecast = model.forecast(data[:8], data[8:])
        found |= {"forecast": forecast.mean, "forecast's std": forecast.std}
    if isinstance(model, sn.Ensemble):
        found["spread"] = model.std(data, 3)
    else:
        found["y0"] = model.y0
    if isinstance(model, sn.GPNarxModel):
        found["band"] = model.band(data, 3).std
    if isinstance(model, sn.BlockModel):
        found["ranges"] = model.ranges
    if model.inputs:
        system = model.to_control() if model.dt else model.to_control().sample(0.5)
        found["export"] = control.input_output_response(system, data.time, data.u.T).outputs
    if model.inputs and "increments" not in str(model):
        step = sn.step(model, duration=3)
        every = 1 + len(step.time) // 8
        found["step"] = step.response[::every]
        found["step's std"] = None if step.std is None else step.std[::every]
    return found
