"""The base of everything that a model file can hold."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, dataclass_transform

import numpy as np


@dataclass_transform(frozen_default=True, eq_default=False)
class Immutable:
    """Makes each subclass a frozen dataclass with read-only arrays, known to `load` by its name.

    Class and field names are part of the model file's format.
    """

    kinds: ClassVar[dict[str, type["Immutable"]]] = {}

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        own_repr = cls.__repr__ is not object.__repr__ and not getattr(cls, "_plain_repr", False)
        dataclass(frozen=True, eq=False, kw_only=kw_only, repr=not own_repr)(cls)
        cls._plain_repr = not own_repr  # type: ignore[attr-defined]
        Immutable.kinds[cls.kind()] = cls

    @classmethod
    def kind(cls) -> str:
        """Return the name in a model file. A user's class never takes the name of one of ours."""
        return cls.__name__ if cls.__module__.startswith("sysid_nn.") else f"user:{cls.__name__}"

    def __post_init__(self) -> None:
        for name, value in self.fields().items():
            if isinstance(value, np.ndarray) and value.flags.writeable:
                frozen = value.copy()
                frozen.setflags(write=False)
                self._set(name, frozen)

    def fields(self) -> dict[str, Any]:
        """Return the arguments that build this object again."""
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]

    def _set(self, name: str, value: object) -> None:
        """Normalise a field; for `__post_init__` only."""
        object.__setattr__(self, name, value)


def contents(value: Any) -> Any:
    """Return everything that a value holds, in a form that `==` compares exactly."""
    if isinstance(value, Immutable):
        return type(value), contents(list(value.fields().values()))
    if isinstance(value, np.ndarray):
        return value.tolist()
    return list(map(contents, value)) if isinstance(value, tuple | list) else value
