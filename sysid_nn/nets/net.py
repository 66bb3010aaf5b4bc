"""The interface of a static nonlinearity. docs/nets.md shows how to write one."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, Indices, Mask
from sysid_nn.base.compiled import Compiled
from sysid_nn.base.immutable import Immutable, contents
from sysid_nn.core.graph import Routine
from sysid_nn.data.experiments import Experiments, Scale, Signature
from sysid_nn.data.regressors import Taps
from sysid_nn.errors import SettingError, plain


class Start(NamedTuple):
    """A net's first weights.

    `outer` marks those that multiply the units: with them at zero the net is silent, and it is
    linear in them. `fixed` holds constants that training leaves alone. The penalty is
    `sum(stiffness (weights - anchor)²)`, by default the plain sum of squares. `offset` is added
    to the model's own constant term.
    """

    weights: Array
    outer: Mask
    fixed: Array = np.zeros(0)
    anchor: Array | float = 0.0
    stiffness: Array | float = 1.0
    offset: Array | float = 0.0


class Net(Immutable):
    """Settings of a nonlinearity, which always sees standardised inputs and outputs.

    A subclass gives `formula` and `start`. One that gives `evaluate`, a `row_function` with its
    own derivatives, is run and trained by that.
    """

    evaluate: ClassVar[Compiled | None] = None
    # Whether `regress` puts a linear term beside the net unless told otherwise.
    with_linear_term: ClassVar[bool] = False
    # Whether it is the whole of a static block, with no linear term beside it.
    replaces_linear_term: ClassVar[bool] = False

    def formula(self, x: Any, weights: Any, fixed: Array) -> Any:
        """Return a value for each output, from one row `x`, in plain NumPy."""
        raise SettingError(
            f"{type(self).__name__} has no formula. Give it one, as in docs/nets.md."
        )

    def routine(self, n_inputs: int, n_outputs: int, n_weights: int, fixed: Array) -> Routine:
        """Return the net in the form that the compiled loops take."""
        if self.evaluate is None:
            from sysid_nn.core.tape import taped

            return taped(lambda x, w: self.formula(x, w, fixed), n_inputs, n_weights, n_outputs)
        return Routine(self.evaluate.pointer, fixed, self.work_size(n_inputs, fixed))

    def start(self, x: Array, y: Array, rng: np.random.Generator) -> Start:
        """Return first weights for learning the rows `y` from the rows `x`."""
        raise NotImplementedError

    @property
    def finished_by_start(self) -> bool:
        """Whether `start` is the whole of its training, except under simulation focus."""
        return False

    def size(self, n_inputs: int, n_outputs: int) -> int:
        """Return the number of weights, so that too large a net is refused before it is made."""
        return 0

    def work_size(self, n_inputs: int, fixed: Array) -> int:
        """Return how much scratch space `evaluate` needs."""
        return 0

    def physical(self, weights: Array, fixed: Array, x: Scale, y_spread: Array) -> dict[str, Any]:
        """Return the weights by name, in the units of the data."""
        return {"standardised": weights}

    def equations(
        self,
        weights: dict[str, Any],
        x: Scale,
        inputs: Sequence[str],
        selected: Indices,
        outputs: Sequence[str],
    ) -> list[str]:
        """Return the whole function written out, if that is short enough to read."""
        return []

    @property
    def name(self) -> str:
        """The call that makes this net, without the arguments that have their default."""
        shown = []
        for k, (key, value) in enumerate(self.fields().items()):
            text = repr(list(value) if isinstance(value, tuple) else plain(value))
            if k == 0:
                shown.append(text)
            elif contents(value) != contents(getattr(type(self), key, None)):
                shown.append(f"{key}={text}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Net) and contents(self) == contents(other)

    def __hash__(self) -> int:
        return hash(type(self))


class SelfFitting(Net):
    """A nonlinearity that has no weights to train, and is fitted by a method of its own."""

    def fit_rows(self, signature: Signature, x: Array, y: Array, flat: bool, **options: Any) -> Any:
        """Return what `regress` does. `options` are those of its own that are not at defaults."""
        raise NotImplementedError

    def fit_narx(
        self, experiments: Experiments, taps: Taps, selected: Indices, focus: str, **options: Any
    ) -> Any:
        """Return what `nlarx` does, likewise."""
        raise NotImplementedError


def some_rows(rng: np.random.Generator, most: int, *tables: Array) -> list[Array]:
    """Return the tables, or the same random `most` rows of each."""
    if len(tables[0]) <= most:
        return list(tables)
    rows = rng.choice(len(tables[0]), most, replace=False)
    return [table[rows] for table in tables]
