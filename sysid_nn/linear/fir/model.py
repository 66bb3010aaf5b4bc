"""The finite impulse response model, and how it runs."""

from statistics import NormalDist
from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array, Indices, Mask
from sysid_nn.core.parameters import Parameters
from sysid_nn.errors import SettingError, plain_options, whole_number
from sysid_nn.linear.model import LinearModel
from sysid_nn.linear.realization import Realization
from sysid_nn.linear.statespace.model import StateSpaceModel

# The chance that noise alone makes some coefficient of a path look significant.
_FALSE_ALARM = 0.002


class FIRModel(LinearModel, kw_only=True, stored_type="fir"):
    """`y(t) = sum impulse[k] @ u(t - lags[k]) + e`, in deviations from `u0` and `y0`.

    `impulse` is (length, ny, nu), the response to a unit pulse, and is not scaled by 1 / dt.
    Negative lags are there to be looked at: the model runs and exports without them.

    Each output has its entry in `kernels`, `noise_std` and `log_marginal_likelihood`, and each
    path the (c, lam, rho) of its prior `c K` in `hyperparameters`; NaN where there is none. The
    likelihood is that of the rows that this length could use, so it does not compare lengths.
    """

    impulse: Array
    nk: int
    kernels: tuple[str, ...]
    hyperparameters: Array
    noise_std: Array
    log_marginal_likelihood: Array

    @property
    def name(self) -> str:
        kernels = "/".join(dict.fromkeys(self.kernels))
        return f"FIR [{len(self.impulse)} {self.nk}]" + f" {kernels} kernel" * (kernels != "none")

    @property
    def lags(self) -> Indices:
        """The lag of each coefficient, in samples."""
        return self.nk + np.arange(len(self.impulse))

    @property
    def impulse_std(self) -> Array:
        """The posterior standard deviation of each coefficient; 0 if they were given."""
        return self._errors["impulse"]

    @property
    def delay(self) -> Array:
        """Each path's first significant lag from 0 on, (ny, nu) in samples; NaN if it has none."""
        causal = self.lags >= 0
        found = self._significant()[causal]
        # A slow response may be clear in the sum of its coefficients, and in none of them alone.
        summed = (
            np.abs(self.impulse[causal].cumsum(axis=0)) > self._threshold * self._step_std[causal]
        )
        found = np.where(found.any(axis=0), found, summed)
        return np.where(found.any(axis=0), max(self.nk, 0) + found.argmax(axis=0), np.nan)

    @property
    def feedback(self) -> Mask:
        """Whether each path (ny, nu) seems to respond before its input, as it does in a loop."""
        if self.nk >= 0:
            raise SettingError("Feedback shows at negative lags. Estimate again with nk=-10.")
        return np.asarray(self._significant()[self.lags < 0].any(axis=0))

    @property
    def _parameters(self) -> Parameters:
        return Parameters({"impulse": self.impulse})

    def _fields_for(self, parameters: Array) -> dict[str, Any]:
        of_the_fit = ("hyperparameters", "noise_std", "log_marginal_likelihood")
        unknown = {name: np.nan * getattr(self, name) for name in of_the_fit}
        return super()._fields_for(parameters) | unknown

    @plain_options
    def reduce(self, order: int | None = None) -> StateSpaceModel:
        """Return a stable state-space model of low order, by balanced truncation.

        Without an `order`, it takes the lowest that differs from this response by no more than
        this response is expected to differ from the plant's, for a pulse and for a step.
        """
        response = self._causal(self.impulse)
        ny, nu = response.shape[1:]
        left, sizes, right = np.linalg.svd(_hankel(response), full_matrices=False)
        rank = int(np.sum(sizes > 1e-13 * sizes[0]))
        if order is not None and whole_number("order", order, 1) > rank:
            raise SettingError(f"order is {order}, but the response has only {rank}. Lower it.")
        root, left, right = np.sqrt(sizes[:rank]), left[:, :rank], right[:rank]
        a = (left[:-ny].T @ left[ny:]) * root / root[:, None]
        b, c = root[:, None] * right[:, :nu], left[:ny] * root
        allowed = [
            np.sum(self._causal(s) ** 2, axis=(0, 2)) for s in (self.impulse_std, self._step_std)
        ]
        for n in range(min(rank, 1), rank + 1) if order is None else [order]:
            reduced = Realization(a[:n, :n], b[:n], c[:, :n], response[0])
            error = reduced.pulse_response(len(response)) - response
            if (np.sum(np.square([error, error.cumsum(axis=0)]), axis=(1, 3)) <= allowed).all():
                break
        return StateSpaceModel.from_scaled(self.signature, reduced)

    @property
    def _step_std(self) -> Array:
        """The standard deviation of the sum of the coefficients from lag 0 to each lag."""
        if self.covariance is None:
            return self.impulse_std
        own = np.einsum("aijbij->abij", self.covariance.reshape(self.impulse.shape * 2))
        own = own * np.outer(self.lags >= 0, self.lags >= 0)[:, :, None, None]
        return np.sqrt(np.abs(np.einsum("aaij->aij", own.cumsum(axis=0).cumsum(axis=1))))

    @property
    def _threshold(self) -> float:
        return NormalDist().inv_cdf(1 - _FALSE_ALARM / (2 * len(self.impulse)))

    def _significant(self) -> Mask:
        size = np.abs(self.impulse)
        return (size > self._threshold * self.impulse_std) & (size > 1e-6 * size.max(axis=0))

    @property
    def b(self) -> Array:
        """The coefficients (ny, nu, .) of 1, q^-1, q^-2.., as in a `PolynomialModel`."""
        return np.moveaxis(self._from_lag_zero(self.impulse), 0, 2)

    def _from_lag_zero(self, impulse: Array) -> Array:
        """Return the coefficients from lag 0 to at least lag 1."""
        response = np.zeros((max(self.lags[-1], 1) + 1, *impulse.shape[1:]))
        response[self.lags[self.lags >= 0]] = impulse[self.lags >= 0]
        return response

    def _causal(self, impulse: Array) -> Array:
        """Return those coefficients between scaled signals."""
        response = self._from_lag_zero(impulse)
        return response * self.signature.u_scale.spread / self.signature.y_scale.spread[:, None]

    def _realize(self, dt: float, predictor: bool) -> Realization:
        """The state holds the past inputs, or what they will add to the outputs if that is less."""
        response = self._causal(self.impulse)
        depth, ny, nu = response[1:].shape
        if ny < nu:
            nx, pending = depth * ny, response[1:].reshape(-1, nu)
            return Realization(np.eye(nx, k=ny), pending, np.eye(ny, nx), response[0])
        nx, gains = depth * nu, np.hstack(list(response[1:]))
        return Realization(np.eye(nx, k=-nu), np.eye(nx, nu), gains, response[0])

    def _describe(self) -> list[str]:
        lines = [f"y(t) = sum of impulse(k) u(t-k) over k = {max(self.nk, 0)}..{self.lags[-1]}"]
        causal, delay = self.lags >= 0, self.delay
        spread, lasting = self._step_std[-1], self.hyperparameters[..., 1] ** causal.sum() > 0.01
        unsettled = (self._significant()[-1] | lasting) & (delay < self.lags[-1])
        for i, j in np.ndindex(delay.shape):
            facts = [f"gain {self.impulse[causal, i, j].sum():.4g} (std {spread[i, j]:.2g})"]
            facts += [f"delay {delay[i, j]:g}" if delay[i, j] >= 0 else "no significant lag"]
            facts += ["not died away at the last lag"] * bool(unsettled[i, j])
            facts += ["signs of feedback"] * bool(self.nk < 0 and self.feedback[i, j])
            lines.append(f"{self.inputs[j]} -> {self.outputs[i]}: {', '.join(facts)}")
        return lines + self._describe_operating_point()


def _hankel(response: Array) -> Array:
    """Return the block matrix whose block (i, j) is the response at lag `i + j + 1`."""
    depth, ny, nu = response[1:].shape
    padded = np.concatenate([response[1:], np.zeros((depth, ny, nu))])
    blocks = padded[np.add.outer(np.arange(depth), np.arange(depth))]
    return blocks.transpose(0, 2, 1, 3).reshape(depth * ny, depth * nu)
