"""The base of everything that a model file can hold."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np


def stored_as(key: str | None, *, default: Any = MISSING) -> Any:
    """Declare a field whose key in a model file is not its own name; with None it is left out."""
    return field(default=default, repr=False, metadata={"key": key})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(stored_as,))
class Immutable:
    """Makes each subclass a frozen dataclass with read-only arrays.

    One that gives a `stored_type` can be saved. That and its keys are the file's format, as
    docs/model-file.md lists it, so its class and fields are free to change their names.
    """

    stored_types: ClassVar[dict[str, type[Immutable]]] = {}
    stored_type: ClassVar[str | None] = None

    def __init_subclass__(cls, kw_only: bool = False, stored_type: str | None = None) -> None:
        own_repr = cls.__repr__ is not object.__repr__ and not getattr(cls, "_plain_repr", False)
        dataclass(frozen=True, eq=False, kw_only=kw_only, repr=not own_repr)(cls)
        cls._plain_repr = not own_repr  # type: ignore[attr-defined]
        is_ours = cls.__module__.startswith("sysid_nn.")
        cls.stored_type = stored_type if is_ours else f"user:{stored_type or cls.__name__}"
        if cls.stored_type:
            Immutable.stored_types[cls.stored_type] = cls

    def __post_init__(self) -> None:
        for name, value in self.fields().items():
            if isinstance(value, np.ndarray) and value.flags.writeable:
                frozen = value.copy()
                frozen.setflags(write=False)
                self._set(name, frozen)

    def fields(self) -> dict[str, Any]:
        """Return the arguments that build this object again."""
        return {own.name: getattr(self, own.name) for own in fields(self)}  # type: ignore[arg-type]

    def _to_stored(self) -> dict[str, Any]:
        """Return what a model file holds of this object, by key."""
        return {key: getattr(self, name) for key, name in self._stored_names().items()}

    @classmethod
    def _from_stored(cls, entries: dict[str, Any]) -> Self:
        """Undo `_to_stored`."""
        names = cls._stored_names()
        return cls(**{names[key]: value for key, value in entries.items()})

    @classmethod
    def _stored_names(cls) -> dict[str, str]:
        names = {own.metadata.get("key", own.name): own.name for own in fields(cls)}  # type: ignore[arg-type]
        return {key: name for key, name in names.items() if key}

    def _set(self, name: str, value: object) -> None:
        """Normalise a field; for `__post_init__` only."""
        object.__setattr__(self, name, value)


def contents(value: Any) -> Any:
    """Return everything that a value holds, in a form that `==` compares exactly."""
    if isinstance(value, Immutable):
        return type(value), contents(list(value._to_stored().values()))
    if isinstance(value, np.ndarray):
        return value.tolist()
    return list(map(contents, value)) if isinstance(value, tuple | list) else value
