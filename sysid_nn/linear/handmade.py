"""Linear models that are typed in, or taken from python-control.

Each takes `inputs` and `outputs` as names, and `u0` and `y0` as the operating point.
"""

from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.base.formatting import quoted
from sysid_nn.data.experiments import Scale, Signature
from sysid_nn.data.record import Channels, Names
from sysid_nn.errors import SettingError, positive_number
from sysid_nn.linear.continuous import Process, ProcessModel
from sysid_nn.linear.polynomial import PolynomialModel
from sysid_nn.linear.realization import minimal
from sysid_nn.linear.sampling import Rational, transfer_matrix
from sysid_nn.linear.statespace import StateSpaceModel


def idpoly(
    A: Any = None,
    B: Any = None,
    C: Any = None,
    D: Any = None,
    F: Any = None,
    *,
    dt: float = 1.0,
    inputs: Names = None,
    outputs: Names = None,
    u0: Any = 0.0,
    y0: Any = 0.0,
) -> PolynomialModel:
    """Return `A(q) y = (B(q) / F(q)) u + (C(q) / D(q)) e`; no B gives a time series.

    Each is a list of the coefficients of 1, q^-1.., so B's leading zeros are the delay. One left
    out is 1. For several channels give arrays in the shapes of `PolynomialModel`.

    >>> idpoly([1, -0.5], [0, 1]).to_control().dcgain()
    np.float64(2.0)
    """
    given = {"A": A, "B": B, "C": C, "D": D, "F": F}
    tables = {
        letter: _numbers(letter, value, 2 if letter in "CD" else 3)
        for letter, value in given.items()
        if value is not None
    }
    ny, nu = max(map(len, tables.values()), default=1), tables["B"].shape[1] if "B" in tables else 0
    leading = {"A": np.eye(ny), "C": np.ones(ny), "D": np.ones(ny)}
    leading |= {"B": np.ones((ny, nu)), "F": np.ones((ny, nu))}
    for letter, first in leading.items():
        table = tables.setdefault(letter, first[..., None])
        _check_shape(letter, table, (*first.shape, max(table.shape[-1], 1)))
        if letter != "B" and not np.array_equal(table[..., 0], first):
            start = "the identity matrix" if letter == "A" and ny > 1 else "1"
            raise SettingError(f"{letter} must start with {start}. Divide the equation through.")
    return PolynomialModel(
        signature=_signature(ny, nu, positive_number("dt", dt), inputs, outputs, u0, y0),
        structure="Polynomial model",
        **{letter.lower(): table for letter, table in tables.items()},  # type: ignore[arg-type]
    )


def idss(
    A: Any,
    B: Any,
    C: Any,
    D: Any = None,
    K: Any = None,
    *,
    dt: float = 1.0,
    inputs: Names = None,
    outputs: Names = None,
    u0: Any = 0.0,
    y0: Any = 0.0,
) -> StateSpaceModel:
    """Return `x(t+1) = A x + B u + K e` and `y = C x + D u + e`; `dt=0` makes it continuous.

    >>> idss(0.5, 1, 1).to_control().dcgain()
    np.float64(2.0)
    """
    a, b, c = _numbers("A", A, 2), _numbers("B", B, 2), _numbers("C", C, 2)
    b = b.T if np.ndim(B) == 1 and len(a) > 1 else b
    nx, nu, ny = len(a), b.shape[1], len(c)
    d = np.zeros((ny, nu)) if D is None else _numbers("D", D, 2)
    d = np.zeros((ny, nu)) if d.size == 1 and not d.any() else d
    k = None if K is None else _numbers("K", K, 2)
    k = k.T if k is not None and np.ndim(K) == 1 and nx > 1 else k
    shapes = {"A": (nx, nx), "B": (nx, nu), "C": (ny, nx), "D": (ny, nu), "K": (nx, ny)}
    for (letter, shape), matrix in zip(shapes.items(), (a, b, c, d, k), strict=True):
        if matrix is not None:
            _check_shape(letter, matrix, shape)
    if not (dt := positive_number("dt", dt, or_zero=True)) and k is not None:
        raise SettingError("A continuous-time model takes no K. Leave it out, or give dt.")
    signature = _signature(ny, nu, dt, inputs, outputs, u0, y0)
    return StateSpaceModel(signature=signature, A=a, B=b, C=c, D=d, K=k)


def idproc(
    structure: str,
    *,
    Kp: Any = None,
    Tp1: Any = None,
    Tp2: Any = None,
    Tp3: Any = None,
    Tw: Any = None,
    Zeta: Any = None,
    Tz: Any = None,
    Td: Any = None,
    inputs: Names = None,
    outputs: Names = None,
    u0: Any = 0.0,
    y0: Any = 0.0,
) -> ProcessModel:
    """Return a process model, named as in `procest`. Each value is a number or an array (ny, nu).

    >>> print(idproc("P1D", Kp=0.7, Tp1=150, Td=15))
    Process P1D: u1 -> y1, continuous time
      G(s) = Kp exp(-Td s) / (1 + Tp1 s)
        Kp = 0.7
        Tp1 = 150
        Td = 15
    """
    form = Process(structure)
    every = {
        "Kp": Kp,
        "Tp1": Tp1,
        "Tp2": Tp2,
        "Tp3": Tp3,
        "Tw": Tw,
        "Zeta": Zeta,
        "Tz": Tz,
        "Td": Td,
    }
    given = {name: _numbers(name, value, 2) for name, value in every.items() if value is not None}
    needed = form.names[: None if form.has_delay else -1]
    if set(given) != set(needed):
        raise SettingError(f"{form.kind} takes {quoted(needed)}, but got {quoted(given)}.")
    shape = max((table.shape for table in given.values()), key=np.prod)
    values = np.zeros((*shape, len(form.names)))
    for name, table in given.items():
        if table.size > 1:
            _check_shape(name, table, shape)
        if (name == "Td" and table.min() < 0) or (name[:2] in ("Tp", "Tw") and not table.all()):
            raise SettingError(f"{name} is {every[name]}. Give a positive time.")
        values[..., form.names.index(name)] = table
    return ProcessModel(
        signature=_signature(shape[0], shape[1], 0.0, inputs, outputs, u0, y0),
        structure=form.kind,
        values=values,
        free=np.broadcast_to(np.isin(form.names, needed), values.shape).copy(),
    )


def from_control(system: Any, *, u0: Any = 0.0, y0: Any = 0.0) -> StateSpaceModel:
    """Return a python-control `StateSpace` or `TransferFunction` as a model, with dt and names.

    >>> import control
    >>> from_control(control.tf([1], [1, -0.5], 0.1)).A
    array([[0.5]])
    """
    import control

    if not isinstance(system, control.StateSpace | control.TransferFunction):
        raise SettingError(
            f"Cannot make a model of a {type(system).__name__}. Give a python-control StateSpace "
            "or TransferFunction."
        )
    plant = system
    if isinstance(system, control.TransferFunction):
        paths = [
            Rational(np.array(system.num[i][j], float), np.array(system.den[i][j], float), 0.0)
            for i, j in np.ndindex(system.noutputs, system.ninputs)
        ]
        if any(len(path.numerator) > len(path.denominator) for path in paths):
            raise SettingError("The system has more zeros than poles. Add poles to make it proper.")
        plant = transfer_matrix([path.realized() for path in paths], system.noutputs)
        plant = minimal(plant) if len(paths) > 1 else plant
    if system.dt is None and len(plant.A):
        raise SettingError(
            "The system has dt=None, which leaves open whether it is continuous or discrete. "
            "Make it with dt=0, or with its sample time."
        )

    def names(labels: list[str], letter: str) -> Names:
        return None if labels == [f"{letter}[{k}]" for k in range(len(labels))] else labels

    inputs, outputs = names(system.input_labels, "u"), names(system.output_labels, "y")
    dt = float(system.dt or 0.0)
    return idss(
        plant.A, plant.B, plant.C, plant.D, dt=dt, inputs=inputs, outputs=outputs, u0=u0, y0=y0
    )


def _numbers(name: str, values: Any, dimensions: int) -> Array:
    try:
        table = np.array(values, ndmin=dimensions).astype(float, casting="same_kind")
    except TypeError, ValueError:
        table = np.array(np.nan)
    if table.ndim != dimensions or not np.isfinite(table).all():
        raise SettingError(
            f"{name} must hold finite real numbers, in rows of equal length on at most "
            f"{dimensions} axes, but it is {values!r}."
        )
    return table


def _check_shape(name: str, table: Array, shape: tuple[int, ...]) -> None:
    if table.shape != shape:
        raise SettingError(f"{name} has shape {table.shape}. To match the others, give {shape}.")


def _signature(
    ny: int, nu: int, dt: float, inputs: Names, outputs: Names, u0: Any, y0: Any
) -> Signature:
    scales = []
    for name, level, count in (("u0", u0, nu), ("y0", y0, ny)):
        centre = _numbers(name, level, 1)
        if len(centre) != 1:
            _check_shape(name, centre, (count,))
        scales.append(Scale(centre + np.zeros(count), np.ones(count)))
    channels = Channels.of(inputs, nu, "u", {}), Channels.of(outputs, ny, "y", {})
    return Signature(channels[0], channels[1], dt, scales[0], scales[1])
