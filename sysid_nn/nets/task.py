"""What is to be trained, and the options for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from sysid_nn.engine.dynamics import Run
from sysid_nn.errors import (
    one_of,
    positive_number,
    whole_number,
    within_limit,
)
from sysid_nn.nets.candidate import Candidate, Wired
from sysid_nn.optimize.minimize import Method, method_name

Penalty: TypeAlias = float | Literal["auto", "holdout", "evidence"]


@dataclass(frozen=True)
class Settings:
    """The training options that all nets' estimators share; docs/nets.md explains them."""

    penalty: Penalty
    early_stopping: bool
    method: Method
    starts: int
    max_iterations: int
    seed: int

    def __post_init__(self) -> None:
        if isinstance(self.penalty, str):
            one_of("penalty", self.penalty, ("auto", "holdout", "evidence"))
        else:
            positive_number("penalty", self.penalty, or_zero=True)
        one_of("early_stopping", self.early_stopping, (False, True))
        method_name(self.method)
        within_limit(whole_number("starts", self.starts, 1), 10_000, "starts", "Lower starts")
        whole_number("max_iterations", self.max_iterations)
        whole_number("seed", self.seed)

    @property
    def holds_out(self) -> bool:
        """Whether the penalty is left to held-out data."""
        return self.penalty in ("auto", "holdout")


@dataclass(frozen=True)
class Task:
    """`begin` draws rival starts, all for the same runs. The error on `test` is only recorded.

    With a `linear` model, the "auto" penalty is judged against it on held-out data. The first of
    each draw must then be that model with a silent net.
    """

    begin: Callable[[np.random.Generator], Sequence[Candidate]]
    focus: Literal["simulation", "prediction", "static"]
    linear: Wired | None = None
    test: Sequence[Run] = ()
