"""Several models averaged into one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from sysid_nn.base.arrays import Array
from sysid_nn.core.disturbance import Disturbance
from sysid_nn.core.model import Model, Response
from sysid_nn.core.tracker import Follower
from sysid_nn.data.experiments import Records, Segment
from sysid_nn.data.record import Data
from sysid_nn.errors import SettingError, plain_options, whole_number
from sysid_nn.linear.model import plant_of
from sysid_nn.linear.statespace import StateSpaceModel


class Ensemble(Model, kw_only=True, stored_type="ensemble"):
    """The mean of its `members`' outputs. One that diverges on a record is left out of it.

    So are the `trim` highest and the `trim` lowest values at each sample. From rest, the members
    start at their equilibria for the inputs `rest_at`, or if that is None for their own.
    """

    members: tuple[Model, ...]
    trim: int = 0
    rest_at: Array | None = None

    @property
    def name(self) -> str:
        names = {member.name for member in self.members}
        kinds = f"x {names.pop()}" if len(names) == 1 else "models"
        return f"{'Trimmed mean' if self.trim else 'Mean'} of {len(self.members)} {kinds}"

    @property
    def y0(self) -> Array:
        still = Data(u=self.u0[None], dt=self.dt)
        return self._resting_at(self.u0).respond(still, None, 0).outputs[0]

    @property
    def focus(self) -> str:
        simulates = any(member.focus == "simulation" for member in self.members)
        return "simulation" if simulates else "prediction"

    @property
    def parameters(self) -> Array:
        return np.concatenate([member.parameters for member in self.members])

    @property
    def standard_errors(self) -> Array:
        return np.concatenate([member.standard_errors for member in self.members])

    @property
    def disturbance(self) -> Disturbance | None:
        """That of its first member which has one; each member is tracked with its own."""
        return next(filter(None, (member.disturbance for member in self.members)), None)

    def _parameter_names(self) -> list[str]:
        numbered = enumerate(self.members, start=1)
        return [f"{k}: {name}" for k, member in numbered for name in member._parameter_names()]

    def _follower(self, dt: float, u: Array, y: Array) -> Follower:
        return _Together([member._follower(dt, u, y) for member in self._at_rest], self.trim)

    def respond(
        self, record: Data, horizon: int | None, warmup: int | None, initial: Any = None
    ) -> Response:
        sound, last = self._responses(record, horizon, warmup, initial)
        return Response(trimmed_mean(sound, self.trim), None) if sound else last

    def std(self, data: Records, warmup: int | None = None) -> Array | list[Array]:
        """Return the standard deviation (N, ny) of the members' simulations; a list for a list."""

        def spread(record: Data) -> Response:
            sound, last = self._responses(record, None, warmup, None)
            return (
                Response(np.std(sound, axis=0), None)
                if sound
                else last._replace(outputs=0 * last.outputs)
            )

        return self._each(data, spread)

    def _step(self, x: Any, u: Any) -> tuple[Any, Any]:
        """Step the members side by side. None is left out if it diverges."""
        states = np.split(x, np.cumsum([member._n_states for member in self.members])[:-1])
        steps = [member._step(own, u) for member, own in zip(self._at_rest, states, strict=True)]
        following, outputs = zip(*steps, strict=True)
        return np.concatenate(following), trimmed_mean(outputs, self.trim)

    @property
    def _n_states(self) -> int:
        return sum(member._n_states for member in self.members)

    def _order(self, dt: float) -> int:
        return max(member._order(dt) for member in self.members)

    def _resting_at(self, u: Array) -> Ensemble:
        return replace(self, rest_at=u)

    @cached_property
    def _at_rest(self) -> list[Model]:
        return [_moved(member, self.rest_at) for member in self.members]

    def _linearize(self, u: Array) -> StateSpaceModel:
        """Return the mean of the members' linear models."""
        models = [member._linearize(u) for member in self.members]
        systems = [plant_of(model)[0] for model in models]
        settled = [model.y0 for model in models]
        ranks = np.argsort(np.argsort(settled, axis=0), axis=0)
        counted = (ranks >= self.trim) & (ranks < len(models) - self.trim)
        shares = (counted / counted.sum(axis=0))[..., None]
        kept = [pair for pair in zip(systems, shares, strict=True) if pair[1].any()]
        return StateSpaceModel(
            signature=self.signature.centred_on(u, trimmed_mean(settled, self.trim)),
            A=block_diag(*(system.A for system, _ in kept)),
            B=np.vstack([system.B for system, _ in kept]),
            C=np.hstack([share * system.C for system, share in kept]),
            D=np.sum([share * system.D for system, share in kept], axis=0),
        )

    def _guessing(self, low: Array, high: Array) -> str | None:
        return next(filter(None, (member._guessing(low, high) for member in self.members)), None)

    def _radius(self, dt: float) -> float:
        return max(member._radius(dt) for member in self.members)

    def _responses(
        self, record: Data, horizon: int | None, warmup: int | None, initial: Any
    ) -> tuple[list[Array], Response]:
        """Return the outputs of the members that stay finite, and the longest-lived response."""
        from_rest = initial is None and (warmup == 0 or np.isnan(record.y).all())
        members = self._at_rest if from_rest else self.members
        responses = [member.respond(record, horizon, warmup, initial) for member in members]
        sound = [response.outputs for response in responses if response.diverged_at is None]
        return sound, max(responses, key=lambda response: response.diverged_at or 0)

    def _describe(self) -> list[str]:
        lines = []
        for k, member in enumerate(self.members, start=1):
            lines += [f"{k}: {member.name}", *(f"   {line}" for line in member._describe())]
        trimming = f"At each sample the {self.trim} highest and lowest are left out."
        lines += [trimming] * bool(self.trim)
        return lines + ([self.disturbance.describe(self.outputs)] if self.disturbance else [])


class _Together(NamedTuple):
    """Each member's own filter. How far they differ stands for the doubt about the parameters."""

    followers: list[Follower]
    trim: int

    @property
    def state(self) -> Array:
        return np.concatenate([follower.state for follower in self.followers])

    def run(self, u: Array, y: Array) -> Array:
        return trimmed_mean(_finite([follower.run(u, y) for follower in self.followers]), self.trim)

    def ahead(self, past: Segment | None, u: Array) -> tuple[Array, Array]:
        results = _finite([np.array(own.ahead(None, u)) for own in self.followers])
        means, variances = np.stack(results, axis=1)
        return trimmed_mean(list(means), self.trim), np.median(variances, axis=0) + means.var(
            axis=0
        )


def _finite(results: list[Array]) -> list[Array]:
    """Return the results of the members that have not diverged, if there are any."""
    return [own for own in results if np.isfinite(own).all()] or results


def _moved(member: Model, u: Array | None) -> Model:
    """Return a member at rest at these inputs; an integrator has no such rest, and stays."""
    with suppress(SettingError):
        return member if u is None or (member.u0 == u).all() else member._resting_at(u)
    return member


def trimmed_mean(tables: Sequence[Array], trim: int) -> Array:
    """Return the mean without each entry's `trim` highest and lowest; at most down to the median.

    >>> trimmed_mean([np.array([1.0]), np.array([2.0]), np.array([90.0])], 1)
    array([2.])
    """
    trim = min(trim, (len(tables) - 1) // 2)
    kept = np.sort(np.stack(tables), axis=0)[trim:-trim] if trim else np.stack(tables)
    return kept.sum(axis=0) / len(kept)


@plain_options
def ensemble(models: Sequence[Model], *, trim: int = 0) -> Ensemble:
    """Average models of one plant: several seeds of one structure, or several structures.

    With `trim`, that many of the highest and of the lowest values are left out at each sample, so
    that a member which strays cannot carry the mean away. All take the first one's operating point.

    >>> from sysid_nn import datasets, nlarx
    >>> data = datasets.mr_damper()[:500]
    >>> ensemble([nlarx(data, 1, 2, seed=seed) for seed in range(3)]).name
    'Mean of 3 x NARX [1 2 1] SigmoidNet(10)'
    """
    members = tuple(models) if np.iterable(models) else ()
    if not members or not all(isinstance(member, Model) for member in members):
        raise SettingError("Give ensemble a list of fitted models.")
    if 2 * whole_number("trim", trim) >= len(members):
        raise SettingError(f"trim={trim} leaves none of {len(members)} model(s). Lower it.")
    first = members[0]
    for member in members:
        if (member.inputs, member.outputs, member.dt) != (
            first.inputs,
            first.outputs,
            first.dt,
        ) or not member.dt:
            raise SettingError(
                f"{member.name} cannot join {first.name}. Members must be in discrete time, with "
                "one sample time and the same channels in the same order."
            )
    return Ensemble(signature=first.signature, members=members, trim=trim, rest_at=first.u0)
