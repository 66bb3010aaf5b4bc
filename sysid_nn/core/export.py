"""What the python-control exports share."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from sysid_nn.base.arrays import Array
from sysid_nn.data.experiments import Signature

Step: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]


def nonlinear_system(step: Step, n_states: int, signature: Signature) -> Any:
    """Return the python-control system in which `step(x, u)` gives the next state and y."""
    import control

    # Unlike closures, these can be pickled.
    update, output = partial(_part, step, 0), partial(_part, step, 1)
    names = signal_names(signature)
    return control.nlsys(update, output, states=n_states, dt=float(signature.dt), **names)


def _part(step: Step, part: int, t: float, x: Array, u: Array, params: object) -> Array:
    return step(x, u)[part]


def signal_names(signature: Signature) -> dict[str, list[str]]:
    """Return `inputs` and `outputs` for python-control, which refuses a '.' and merges twins."""
    names: list[str] = []
    for name in signature.inputs.names + signature.outputs.names:
        allowed = name.replace(".", "_")
        while allowed in names:
            allowed += "_"
        names.append(allowed)
    return {"inputs": names[: len(signature.inputs)], "outputs": names[len(signature.inputs) :]}
