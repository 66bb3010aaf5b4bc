"""Formulas in plain NumPy as tapes: the arithmetic of their values and derivatives.

CasADi traces and differentiates the formula. One compiled loop replays any tape, so a new formula
costs no compilation.
"""

from collections.abc import Callable
from itertools import combinations, groupby
from typing import Any

import casadi
import numpy as np
from numba import uint64

from sysid_nn.base.arrays import Array
from sysid_nn.base.compiled import inlined
from sysid_nn.core.graph import Routine, lean_row_function
from sysid_nn.errors import SettingError

# NumPy applies these to any objects that have the operators.
_ARITHMETIC = {"add", "subtract", "multiply", "divide", "negative", "positive", "power", "matmul"}
# The others go by their own name in CasADi, unless they are listed here.
_COUNTERPARTS: dict[str, Callable[..., Any]] = {
    "absolute": casadi.fabs,
    "maximum": casadi.fmax,
    "minimum": casadi.fmin,
    "less": casadi.lt,
    "less_equal": casadi.le,
    "greater": casadi.gt,
    "greater_equal": casadi.ge,
    "equal": casadi.eq,
    "not_equal": casadi.ne,
    "bitwise_and": casadi.logic_and,
    "bitwise_or": casadi.logic_or,
    "invert": casadi.logic_not,
    "square": lambda x: x * x,
    "clip": lambda x, low, high: casadi.fmin(casadi.fmax(x, low), high),
}
# By CasADi's names, in the order of `_apply`.
_OPERATIONS = (
    *("MUL", "ADD", "SUB", "DIV", "EXP", "FMAX", "FMIN", "LE", "LT", "EQ", "NE", "AND", "OR"),
    *("IF_ELSE_ZERO", "FABS", "SIGN", "SQRT", "POW", "LOG", "TANH", "SIN", "COS", "ATAN2"),
    *("TAN", "ASIN", "ACOS", "SINH", "COSH", "LOG1P", "EXPM1", "HYPOT", "FLOOR"),
)
# The rest as one of those, with its operands; "a" and "b" are the operation's own.
_REWRITTEN: dict[str, tuple[str, str | float, str | float]] = {
    "SQ": ("MUL", "a", "a"),
    "TWICE": ("MUL", "a", 2.0),
    "NEG": ("MUL", "a", -1.0),
    "INV": ("DIV", 1.0, "a"),
    "NOT": ("EQ", "a", 0.0),
    "ATAN": ("ATAN2", "a", 1.0),
    "CONSTPOW": ("POW", "a", "b"),
}


class Symbols(np.ndarray[Any, Any]):
    """An array whose entries are CasADi's expressions; a single entry is one too, with no axis.

    >>> x = Symbols.named("x", 2)
    >>> np.maximum(x, 0).sum().column()
    SX(@1=0, (fmax(x_0,@1)+fmax(x_1,@1)))
    """

    @classmethod
    def named(cls, name: str, count: int) -> Symbols:
        """Return a vector of new unknowns."""
        return cls.of(casadi.SX.sym(name, count).elements())

    @classmethod
    def of(cls, values: Any) -> Symbols:
        """Return numbers or expressions, alone or in nested lists, as symbols."""
        if isinstance(values, list | tuple) and len(values):
            return np.stack([cls.of(value) for value in values]).view(cls)
        if isinstance(values, casadi.SX):
            (entry := np.empty((), object))[()] = values
            return entry.view(cls)
        return np.asarray(values, object).view(cls)

    def column(self) -> Any:
        """Return the entries as one of CasADi's vectors."""
        return casadi.SX(casadi.vertcat(*np.asarray(self).flat))

    def __getitem__(self, index: Any) -> Symbols:
        return self.of(super().__getitem__(index))

    def __bool__(self) -> bool:
        raise SettingError(
            "A formula cannot branch on a signal or a weight. In place of `if a > b`, write "
            "np.where(a > b, this, that); in place of max and min, np.maximum and np.minimum."
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Symbols:
        name = ufunc.__name__
        if name not in _ARITHMETIC:
            own = name.replace("arc", "a").replace("logical", "logic")
            if not (function := _COUNTERPARTS.get(name) or getattr(casadi, own, None)):
                raise SettingError(f"A formula cannot use np.{name}. Write it in simpler terms.")
            ufunc = np.frompyfunc(function, ufunc.nin, 1, identity=None)
        if "out" in options:
            options["out"] = tuple(map(np.asarray, options["out"]))
        return self.of(getattr(ufunc, method)(*map(_entries, inputs), **options))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.where:
            return self.of(np.frompyfunc(casadi.if_else, 3, 1)(*map(_entries, arguments)))
        if function is np.sort:
            return _sorted(*arguments, **options)
        result = super().__array_function__(function, types, arguments, options)
        is_table = isinstance(result, np.ndarray) and result.dtype == object
        return (
            result.view(Symbols) if is_table else self.of(result) if function is np.dot else result
        )


def _entries(values: Any) -> Any:
    return np.asarray(Symbols.of(values))


def _sorted(values: Symbols, axis: int = -1) -> Any:
    """Sort by exchanging each pair, which needs no branch."""
    rows = list(np.moveaxis(values, axis, 0))
    for i, j in combinations(range(len(rows)), 2):
        rows[i], rows[j] = np.minimum(rows[i], rows[j]), np.maximum(rows[i], rows[j])
    return np.moveaxis(np.stack(rows), 0, axis)


@inlined
def _apply(operation: int, a: Any, b: Any) -> Any:
    if operation == 0:
        return a * b
    if operation == 1:
        return a + b
    if operation == 2:
        return a - b
    if operation == 3:
        return a / b
    if operation == 4:
        return np.exp(a)
    if operation == 5:
        return np.maximum(a, b)
    if operation == 6:
        return np.minimum(a, b)
    if operation == 7:
        return 1.0 * (a <= b)
    if operation == 8:
        return 1.0 * (a < b)
    if operation == 9:
        return 1.0 * (a == b)
    if operation == 10:
        return 1.0 * (a != b)
    if operation == 11:
        return 1.0 * (a != 0 and b != 0)
    if operation == 12:
        return 1.0 * (a != 0 or b != 0)
    if operation == 13:
        return b if a else 0.0
    if operation == 14:
        return abs(a)
    if operation == 15:
        return np.sign(a)
    return np.sqrt(a) if operation == 16 else _transcendental(operation, a, b)


@inlined
def _transcendental(operation: int, a: Any, b: Any) -> Any:
    if operation == 17:
        return a**b
    if operation == 18:
        return np.log(a)
    if operation == 19:
        return np.tanh(a)
    if operation == 20:
        return np.sin(a)
    if operation == 21:
        return np.cos(a)
    if operation == 22:
        return np.arctan2(a, b)
    if operation == 23:
        return np.tan(a)
    if operation == 24:
        return np.arcsin(a)
    if operation == 25:
        return np.arccos(a)
    if operation == 26:
        return np.sinh(a)
    if operation == 27:
        return np.cosh(a)
    if operation == 28:
        return np.log1p(a)
    if operation == 29:
        return np.expm1(a)
    if operation == 30:
        return np.hypot(a, b)
    return np.floor(a)
    # fmt: on


@inlined
def _play(code: Any, part: int, work: Array) -> None:
    """Do one part's runs of like steps: the operation, then each step's target and operands."""
    at = uint64(code[part])
    while at < code[part + 1]:
        operation, end = code[at], uint64(code[at + uint64(1)])
        steps = range(at + uint64(2), end, uint64(3))
        # The commonest operations get loops without a branch.
        if operation == 0:
            for k in steps:
                work[code[k]] = work[code[k + uint64(1)]] * work[code[k + uint64(2)]]
        elif operation == 1:
            for k in steps:
                work[code[k]] = work[code[k + uint64(1)]] + work[code[k + uint64(2)]]
        else:
            for k in steps:
                a, b = work[code[k + uint64(1)]], work[code[k + uint64(2)]]
                work[code[k]] = _apply(operation, a, b)
        at = end


@lean_row_function
def _replay(
    x: Array,
    weights: Array,
    tape: Array,
    work: Array,
    value: Array,
    d_x: Array,
    d_weights: Array,
    derivatives: bool,
) -> None:
    """`work` holds a flag, x, the weights, the constants, then the result of each step.

    The code begins with where each part begins: the steps that need no x, those of the value, those
    of the derivatives, the results to copy, and the constants.
    """
    code, first = tape.view(np.uint32), 1 + len(x)
    if not work[0]:  # The weights stay the same for as long as `work` lives.
        work[0], constants = 1.0, tape[(code[4] + 1) // 2 :]
        for k in range(len(weights)):
            work[first + k] = weights[k]
        for k in range(len(constants)):
            work[first + len(weights) + k] = constants[k]
        _play(code, 0, work)
    for j in range(len(x)):
        work[1 + j] = x[j]
    _play(code, 1, work)
    if derivatives:
        _play(code, 2, work)
    for i in range(len(value)):
        at = code[3] + i * (first + len(weights))
        value[i] = work[code[at]]
        for j in range(len(x) * derivatives):
            d_x[i, j] = work[code[uint64(at + 1 + j)]]
        for k in range(len(weights) * derivatives):
            d_weights[i, k] = work[code[uint64(at + first + k)]]


def taped(formula: Callable[[Any, Any], Any], n_x: int, n_weights: int, n_values: int) -> Routine:
    """Return the routine for `formula(x, weights)`, as its globals are now."""
    unknowns = Symbols.named("z", n_x + n_weights)
    values = Symbols.of(formula(unknowns[:n_x], unknowns[n_x:])).column()
    values = casadi.SX(n_values, 1) if values.is_zero() else values
    if values.numel() != n_values:
        raise SettingError(
            f"The formula gives {values.numel()} value(s), but {n_values} are needed: one for each "
            "column of the y that start is given."
        )
    z = unknowns.column()
    table = casadi.densify(casadi.horzcat(values, casadi.jacobian(values, z)).T)
    steps, constants, results = _steps(casadi.Function("f", [z], [table], {"cse": True}))
    first = 1 + len(unknowns) + len(constants)
    # A step's depth is how many must come before it. Those of one depth do not wait for each other.
    depths, moves, is_value = [0] * first, [0 < k <= n_x for k in range(first)], set[int]()
    for _, a, b in steps:
        depths.append(1 + max(depths[a], depths[b]))
        moves.append(moves[a] or moves[b])
    is_value.update(results[:: 1 + len(unknowns)])
    for target in range(len(depths) - 1, first - 1, -1):
        is_value.update(steps[target - first][1:] if target in is_value else ())
    ordered = sorted(
        (moves[k] * (2 - (k in is_value)), depths[k], operation, k, a, b)
        for k, (operation, a, b) in enumerate(steps, start=first)
    )
    code = [0] * 5
    for part in range(3):
        code[part] = len(code)
        for operation, run in groupby((s for s in ordered if s[0] == part), key=lambda s: s[2]):
            places = [place for step in run for place in step[3:]]
            code += [operation, len(code) + 2 + len(places), *places]
    code[3:5] = len(code), len(code) + len(results)
    packed = np.array(code + results + [0] * (code[4] % 2), np.uint32).view(float)
    return Routine(_replay.pointer, np.append(packed, constants), len(depths))


def _steps(function: Any) -> tuple[list[tuple[int, int, int]], list[float], list[int]]:
    """Return each step's operation and operands, the constants, and where the results stand."""
    names = {code: name[3:] for name, code in vars(casadi).items() if name.startswith("OP_")}
    kinds = [names[function.instruction_id(k)] for k in range(function.n_instructions())]
    numbers = [function.instruction_constant(k) for k, kind in enumerate(kinds) if kind == "CONST"]
    constants = list(dict.fromkeys([-1.0, 0.0, 1.0, 2.0, *numbers]))
    # CasADi uses each of its registers many times; here every result has a place of its own.
    places: dict[Any, int] = {c: k for k, c in enumerate(constants, 1 + function.nnz_in(0))}
    registers, steps, results = dict[int, int](), list[Any](), [0] * function.nnz_out(0)
    for k, kind in enumerate(kinds):
        sources, target = function.instruction_input(k), function.instruction_output(k)[-1]
        if kind == "INPUT":
            registers[target] = 1 + sources[1]
        elif kind == "CONST":
            registers[target] = places[function.instruction_constant(k)]
        elif kind == "OUTPUT":
            results[target] = registers[sources[0]]
        else:
            kind, a, b = _REWRITTEN.get(kind, (kind, "a", "b"))
            if kind not in _OPERATIONS:
                raise SettingError(f"A formula cannot use {kind.lower()}. Write it in other terms.")
            places.update(a=registers[sources[0]], b=registers[sources[-1]])
            registers[target] = 1 + function.nnz_in(0) + len(constants) + len(steps)
            steps.append((_OPERATIONS.index(kind), places[a], places[b]))
    return steps, constants, results
