"""Operating points as users give them: by the inputs, or by the outputs that are wanted."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array, as_columns
from sysid_nn.data.channels import Channels, quoted
from sysid_nn.data.experiments import Signature
from sysid_nn.errors import SettingError, SysidError
from sysid_nn.optimize.least_squares import least_squares

# Of an output's spread.
_REACHED = 1e-6


def levels_of(name: str, given: Any, channels: Channels) -> Array:
    """Return a value for each channel from a number, a list or a dict; NaN where none is given."""
    if given is None or isinstance(given, Mapping):
        if unknown := [key for key in given or () if key not in channels.names]:
            raise SettingError(
                f"{name} names {quoted(unknown)}, which the model has not. Choose among "
                f"{quoted(channels.names)}."
            )
        return np.array(
            [_vector(name, (given or {}).get(key, np.nan), 1)[0] for key in channels.names]
        )
    return _vector(name, given, len(channels))


def _vector(name: str, given: Any, count: int) -> Array:
    if np.size(given) != count:
        raise SettingError(f"{name} must be {count} number(s), one a channel, or a dict by name.")
    return as_columns(np.ravel(given), name)[:, 0] if count else np.zeros(0)


def inputs_for(
    wanted: Array, given: Array, signature: Signature, settled: Callable[[Array], Array]
) -> Array:
    """Fill in the inputs that are NaN, so that the outputs have `settled` at those `wanted`."""
    free, counted = np.isnan(given), ~np.isnan(wanted)
    if not free.any():
        raise SettingError("u sets every input, so none is left to reach y with. Leave one out.")

    def inputs(scaled: Array) -> Array:
        filled = np.zeros(len(given))
        filled[free] = scaled
        return np.where(free, signature.u_scale.undo(filled), given)

    def miss(scaled: Array) -> Array:
        with suppress(SettingError):  # No equilibrium there, so the step is refused.
            return ((settled(inputs(scaled)) - wanted) / signature.y_scale.spread)[counted]
        return np.full(counted.sum(), np.inf)

    with suppress(SysidError):
        found = least_squares(miss, np.zeros(free.sum()), max_iterations=50)
        if np.abs(miss(found.x)).max(initial=0.0) < _REACHED:
            return inputs(found.x)
    raise SettingError(
        f"No constant input was found that holds the outputs at y = {wanted}. Choose values that "
        "the plant can rest at, or give u."
    )
