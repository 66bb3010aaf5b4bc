"""Numba compilation: on first call, for one signature, cached on disk.

A compiled function may call helpers from its own file only, or functions that it is handed as a
`FunctionType` argument. Numba's cache does not notice an edit to any other file.
"""

from collections.abc import Callable, Hashable
from functools import cached_property, update_wrapper
from types import CodeType, ModuleType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.errors import NumbaError

from sysid_nn.errors import SettingError

# No nnan or ninf flag: trial steps do diverge, and must be seen to.
_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "nsz"},
    "nogil": True,
}
INT, FLOAT, FLAG = types.int64, types.float64, types.boolean
INDICES = types.Array(INT, 1, "C", readonly=True)


def reads(dimensions: int) -> Any:
    """Return the type of a contiguous float array that is only read."""
    return types.Array(FLOAT, dimensions, "C", readonly=True)


def writes(dimensions: int) -> Any:
    """Return the type of a contiguous float array that is written."""
    return types.Array(FLOAT, dimensions, "C")


class Compiled:
    """A function that is compiled, or fetched from the disk cache, when first used.

    One that `allocates` no array is spared reference counting, which halves the time of a row.
    """

    def __init__(self, function: Callable[..., Any], signature: Any, allocates: bool) -> None:
        self.function = function
        self.signature = signature
        self.allocates = allocates
        update_wrapper(self, function)

    @cached_property
    def native(self) -> Any:
        """Numba's dispatcher."""
        options = {**_OPTIONS, "_nrt": self.allocates}
        try:
            return numba.njit(self.signature, cache=True, **options)(self.function)
        except RuntimeError, OSError:  # Nowhere to cache, or that folder is full or closed.
            return numba.njit(self.signature, **options)(self.function)

    @cached_property
    def pointer(self) -> Any:
        """What to pass for a `FunctionType` argument."""
        if self.native is self.function:  # NUMBA_DISABLE_JIT is set.
            return self.function
        return _Pointer(self.native.overloads[self.signature.args], self.signature)

    def __call__(self, *arguments: Any) -> Any:
        return self.native(*arguments)


class UsersFunction(Compiled):
    """A user's function, which reads its globals as they are.

    Numba freezes the globals that it reads, so it is never cached on disk, and is compiled again
    when one of them changes. Its indexes are checked, and its exceptions reach the caller.
    """

    _latest: tuple[list[Any], Any] | None = None

    @property
    def native(self) -> Any:
        frozen = [_fingerprint(value) for value in _outer_values(self.function)]
        if self._latest is None or self._latest[0] != frozen:
            try:
                jit = numba.njit(self.signature, boundscheck=True, **_OPTIONS)
                self._latest = frozen, jit(self.function)
            except NumbaError as error:
                name = self.function.__qualname__
                raise SettingError(f"Numba cannot compile {name}. {error}") from None
        return self._latest[1]

    @property
    def pointer(self) -> Any:
        # Numba's dispatcher: a bare address is called through a wrapper that swallows exceptions.
        return self.native


def _outer_values(function: Callable[..., Any]) -> list[Any]:
    """Return what a function may read from outside: globals, modules' attributes, its closure."""
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    names = [name for code in codes for name in code.co_names]
    values = [function.__globals__.get(name) for name in names]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    modules = [vars(value) for value in values if isinstance(value, ModuleType)]
    return values + [module.get(name) for module in modules for name in names]


def _fingerprint(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_fingerprint, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    return value if isinstance(value, Hashable) else id(value)


class _Pointer(types.WrapperAddressProtocol):  # type: ignore[misc]
    """Looks a function's address up once; Numba does so at every call for a dispatcher."""

    def __init__(self, compile_result: Any, signature: Any) -> None:
        self._wrapper = types.CompileResultWAP(compile_result)
        self._signature = signature
        self._numba_type_ = types.FunctionType(signature)

    def __wrapper_address__(self) -> int:
        return int(self._wrapper.address)

    def signature(self) -> Any:
        return self._signature


def compiled(*arguments: Any, returns: Any = types.void) -> Callable[..., Compiled]:
    """Decorate a function that takes arguments of these Numba types."""
    return lambda function: Compiled(function, returns(*arguments), allocates=True)


def inlined(function: Callable[..., Any]) -> Any:
    """Decorate a helper, which allocates nothing, of the compiled functions in the same file."""
    return numba.njit(forceinline=True, _nrt=False, **_OPTIONS)(function)
