"""The names and units of a record's or a model's inputs or outputs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sysid_nn.base.immutable import Immutable
from sysid_nn.errors import DataError


class Channels(Immutable):
    """Names and units (empty if unknown). Channels that are not `named` match by position."""

    names: tuple[str, ...]
    units: tuple[str, ...]
    named: bool

    @classmethod
    def of(cls, names: Any, count: int, letter: str, units: Mapping[str, str]) -> "Channels":
        """Return `count` channels, called u1, u2.. or y1, y2.. if `names` is None."""
        if names is None:
            listed = tuple(f"{letter}{k + 1}" for k in range(count))
        else:
            several = isinstance(names, Iterable) and not isinstance(names, str)
            listed = tuple(map(str, names if several else [names]))
        if len(listed) != count:
            raise DataError(
                f"{letter} has {count} column(s) but {len(listed)} name(s): {quoted(listed)}. "
                "Give one name for each column; time runs down the rows."
            )
        return cls(listed, tuple(units.get(name, "") for name in listed), names is not None)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def labels(self) -> list[str]:
        """Each name with its unit, for an axis."""
        pairs = zip(self.names, self.units, strict=True)
        return [name if _shows(name, unit) else f"{name} [{unit}]" for name, unit in pairs]

    def positions_in(self, other: "Channels", role: str) -> list[int]:
        """Return where each of these channels is among `other`, the `role`s of some data."""
        if self.named and other.named:
            if absent := [name for name in self.names if name not in other.names]:
                raise DataError(
                    f"The data has no {role} {quoted(absent)}; its {role}s are "
                    f"{quoted(other.names)}. Choose or rename its columns to match."
                )
            positions = [other.names.index(name) for name in self.names]
        elif len(self) != len(other):
            raise DataError(
                f"The data has {len(other)} {role}(s), but {len(self)} are needed: "
                f"{quoted(self.names)}. Give data with the same channels."
            )
        else:
            positions = list(range(len(self)))
        for name, unit, found in zip(
            self.names, self.units, np.take(other.units, positions), strict=True
        ):
            if unit and found and unit != found:
                raise DataError(
                    f"The {role} '{name}' should be in {unit}, but the data has it in {found}. "
                    "Convert the data."
                )
        return positions


def _shows(name: str, unit: str) -> bool:
    """Return whether there is no unit to add to a name."""
    return not unit or name.endswith((f"[{unit}]", f"({unit})", f" {unit}", f"/{unit}"))


def quoted(names: Iterable[object]) -> str:
    """Return names as a list for a message."""
    return ", ".join(f"'{name}'" for name in names) or "none"
