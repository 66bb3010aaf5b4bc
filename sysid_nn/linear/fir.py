"""`impulseest`: a finite impulse response with a Gaussian-process prior, and its model."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from numbers import Integral
from statistics import NormalDist
from typing import Any, Literal

import numpy as np
from scipy import fft

from sysid_nn.base.arrays import Array, Indices, Mask, bridged
from sysid_nn.core.disturbance import Whitener
from sysid_nn.core.structure import Parameters
from sysid_nn.core.training import Training
from sysid_nn.data.diagnosis import check_informative, controlled_inputs
from sysid_nn.data.experiments import Experiments, Records, Segment, liveliest, of_output
from sysid_nn.data.regressors import Regressors
from sysid_nn.errors import (
    MOST_UNKNOWNS,
    DataError,
    SettingError,
    one_of,
    plain_options,
    whole_number,
    within_limit,
)
from sysid_nn.fit.disturbed import (
    ALLOWANCES,
    ANY_LEVEL,
    Allowance,
    disturbance_of,
    is_lasting,
    is_told_by_inputs,
    whitened,
)
from sysid_nn.fit.estimator import Loss, estimator
from sysid_nn.fit.score import Score
from sysid_nn.linear.fir_fit import Fitted, OutputFit, OutputRecord
from sysid_nn.linear.fir_priors import FAMILIES
from sysid_nn.linear.model import LinearModel
from sysid_nn.linear.realization import Realization
from sysid_nn.linear.statespace import StateSpaceModel

# The chance that noise alone makes some coefficient of a path look significant.
_FALSE_ALARM = 0.002
_SHORTEST = 70
_PROBED_ROWS = 25_000
# A length that is chosen for the user keeps to these, for one output and for all.
_USUAL_PER_OUTPUT, _USUAL_IN_ALL = 800, 2000
# With a prior the input need not excite every lag, but one sine says nothing of the dynamics.
_LEAST_EXCITED = 3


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

    def _entry_name(self, letter: str, index: tuple[int, ...]) -> str:
        return f"g{self.nk + index[0]}{self._path_name(index[1], self.inputs[index[2]])}"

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


@estimator
def impulseest(
    data: Records,
    length: int | None = None,
    kernel: Literal["tc", "dc", "ss", "di", "hf", "auto", "none"] | None = "tc",
    nk: int = 0,
    *,
    disturbance: Allowance = "auto",
    offset: bool = True,
    loss: Loss = "squared",
) -> FIRModel:
    """Fit `y(t) = sum g(k) u(t-k) + e` at `length` lags from `nk` on, with the prior `N(0, c K)`.

    The kernel K says that g dies away, and "tc", "dc" and "ss" that it is smooth. Its
    hyperparameters and the noise maximise the marginal likelihood. "auto" takes the kernel with
    the best one, and None is least squares. Without a `length`, the response is followed until it
    is lost in the noise. A negative `nk` reveals feedback.

    >>> from sysid_nn import Data
    >>> u = np.random.default_rng(0).normal(size=200)
    >>> model = impulseest(Data(u=u, y=np.convolve(u, [0, 0, 1, 0.5])[:200]))
    >>> model.impulse[2:4, 0, 0].round(4), model.delay
    (array([1. , 0.5]), array([[2.]]))
    """
    one_of("kernel", kernel, (*FAMILIES, "auto", "none", None))
    one_of("disturbance", disturbance, ALLOWANCES)
    kernels: list[str] = list(FAMILIES) if kernel == "auto" else [kernel or "none"]
    experiments = Experiments.of(data, centred=offset)
    signature, segments = experiments.signature, experiments.segments
    if not experiments.n_inputs:
        raise DataError("An impulse response needs an input. For a plain time series use arx.")
    _check_lags(length, nk, experiments)
    n_ahead = max(-nk, 0)
    needed = length if length and kernels == ["none"] else min(length or 99, _LEAST_EXCITED)
    taps = Regressors(0, needed, max(nk, 0)).taps(signature.inputs, signature.outputs)
    check_informative(experiments, taps, "length or nk")
    records = [OutputRecord(segments, output, int(nk)) for output in range(experiments.n_outputs)]
    for record, name in zip(records, signature.outputs.names, strict=True):
        if (record.seen & (record.position >= n_ahead)).sum() < 5 or record.sizes.max() < (
            length or 0
        ):
            raise DataError(
                f"'{name}' has too few samples in a row for these lags. Lower length or the size "
                "of nk, or use a longer record."
            )

    fit = partial(_fit_outputs, length=length, kernels=kernels, nk=int(nk), offset=offset)
    fits = plain = fit([of_output(segments, i) for i in range(experiments.n_outputs)])
    # A level would stand in for the offset that was ruled out.
    if disturbance and offset and nk >= 0:
        errors = Score(*(own - y for y, own in _responses(segments, plain, int(nk))))
        # Past a disturbance, a direct term would be the controller's.
        is_needed = is_lasting(errors) and (nk > 0 or not controlled_inputs(segments).any())
        if disturbance is True or is_needed:
            others, is_misfit = _past_a_disturbance(segments, plain, fit, int(nk))
            fits = plain if is_misfit and disturbance == "auto" else others
    return _fitted_model(experiments, fits, int(nk), offset, fits is not plain)


def _fit_outputs(
    by_output: list[list[Segment]], length: int | None, kernels: list[str], nk: int, offset: bool
) -> list[Fitted]:
    """Fit each output, at one length that is long enough for all."""
    n_ahead, records = max(-nk, 0), [OutputRecord(own, 0, nk) for own in by_output]
    longest = length or _longest(records, n_ahead, kernels == ["none"])
    size = length or min(_SHORTEST + n_ahead, longest)
    parts = [OutputRecord(liveliest(own, _PROBED_ROWS), 0, nk) for own in by_output]
    while True:
        posed = [OutputFit(record, size, n_ahead, offset) for record in records]
        fits = [problem.fit(kernels) for problem in posed]
        if (
            size == longest
            or (wanted := max(map(_wanted, posed, fits, parts, repeat(longest)))) <= size
        ):
            return list(map(OutputFit.finished, posed, fits, strict=True))
        size = min(wanted, longest)


def _wanted(problem: OutputFit, fit: Fitted, part: OutputRecord, longest: int) -> int:
    """Return the length to try next, if it is more than the present one."""

    def probe(length: int) -> OutputFit:
        return OutputFit(part, length, problem.n_ahead, problem.offset)

    if problem.is_cut_short(fit):
        return 2 * problem.length
    if fit.colour > 1 and probe(min(4 * problem.length, longest)).beats(fit):
        return 4 * problem.length
    # A response may begin, or come back, long after the lags that were tried.
    useful = probe(longest).useful_length(fit.overlap)
    return useful if useful > 1.3 * problem.length or useful == longest else 0


def _check_lags(length: int | None, nk: int, experiments: Experiments) -> None:
    if isinstance(nk, bool) or not isinstance(nk, Integral):
        raise SettingError(f"nk must be a whole number, but it is {nk!r}.")
    if length is not None and whole_number("length", length, 1) + nk <= 0:
        raise SettingError(f"All {length} lags from {nk} on are negative. Raise length or nk.")
    ny, nu = experiments.n_outputs, experiments.n_inputs
    size = max((length or 1 - min(nk, 0)) * ny * nu, (nk + (length or 1)) * min(ny, nu))
    remedy = "Lower length or nk, or resample the data at a lower rate"
    within_limit(size, MOST_UNKNOWNS, "coefficients", remedy)


def _longest(records: list[OutputRecord], n_ahead: int, unregularised: bool) -> int:
    """Return the longest length that the records and a modest computation allow."""
    nu = records[0].u.shape[1]
    longest = max(min(_USUAL_PER_OUTPUT // nu, _USUAL_IN_ALL // (nu * len(records))), 5)
    for record in records:
        # The size of the segment that the typical sample is in.
        typical = np.median(np.repeat(record.sizes, record.sizes))
        longest = min(longest, int(typical * (0.3 if unregularised else 0.9)))
        longest = min(longest, record.seen.sum() // (3 * nu) if unregularised else longest)
    return int(max(longest, n_ahead + 2))


def _fitted_model(
    experiments: Experiments, fits: list[Fitted], nk: int, offset: bool, disturbed: bool
) -> FIRModel:
    signature, ny, nu = experiments.signature, experiments.n_outputs, experiments.n_inputs
    spread = signature.y_scale.spread
    units = spread[:, None] / signature.u_scale.spread
    impulse = _impulse(fits, nu)
    length, levels = len(impulse), np.array([fit.level for fit in fits])
    covariance, hyperparameters = np.zeros(impulse.shape * 2), np.full((ny, nu, 3), np.nan)
    for i, (estimate, kernel, *_) in enumerate(fits):
        own = estimate.covariance.reshape(nu, length, nu, length).transpose(1, 0, 3, 2)
        covariance[:, i, :, :, i] = own * np.outer(units[i], units[i])[:, None]
        for j, (log_size, log_rate, *more) in enumerate(estimate.point):
            # The priors count lags from 0, and the kernels' equations from 1.
            size = np.exp(log_size + np.exp(log_rate) * (3 if kernel == "ss" else 1))
            row = [size * estimate.noise * units[i, j] ** 2, np.exp(-np.exp(log_rate))]
            hyperparameters[i, j, : 2 + len(more)] = [*row, *np.tanh(more)]
    targets, outputs = zip(*_responses(experiments.segments, fits, nk), strict=True)
    method = "least squares" if fits[0].kernel == "none" else "marginal likelihood"
    training = Training.scored(
        np.concatenate(targets),
        list(map(np.subtract, outputs, targets, strict=True)),
        spread,
        method=method + " with a disturbance" * disturbed,
        focus="simulation",
        stop="solved directly" if fits[0].kernel == "none" else "tuned by L-BFGS-B",
        iterations=max(fit.estimate.iterations for fit in fits),
        parameters=impulse.size + offset * ny,
    )
    return FIRModel(
        signature=signature.centred_on(signature.u_scale.centre, signature.y_scale.undo(levels)),
        training=training,
        covariance=covariance.reshape(impulse.size, -1),
        impulse=impulse * units,
        nk=nk,
        kernels=tuple(fit.kernel for fit in fits),
        hyperparameters=hyperparameters,
        noise_std=np.sqrt([fit.estimate.noise for fit in fits]) * spread,
        log_marginal_likelihood=np.array(
            [
                f.estimate.log_likelihood - (f.n_rows - offset) * np.log(s)
                for f, s in zip(fits, spread, strict=True)
            ]
        ),
    )


def _impulse(fits: list[Fitted], nu: int) -> Array:
    return np.array([fit.estimate.mean.reshape(nu, -1) for fit in fits]).transpose(2, 0, 1)


def _responses(
    segments: Sequence[Segment], fits: list[Fitted], nk: int
) -> list[tuple[Array, Array]]:
    """Return each segment's targets, from where the unknown past has left the model, and outputs.

    If that leaves too little, all is scored, from rest at the mean or the first input.
    """
    impulse, nk = _impulse(fits, segments[0].u.shape[1])[max(-nk, 0) :], max(nk, 0)
    reach, levels, responses = nk + len(impulse) - 1, np.array([fit.level for fit in fits]), []
    settled = sum(max(len(y) - reach, 0) for _, y in segments)
    first = reach if settled > min(1000, sum(len(y) for _, y in segments) / 2) else 0
    for u, y in segments:
        size = fft.next_fast_len(len(u) + len(impulse), real=True)
        pending = np.zeros(y.shape)
        pending[:] = impulse.sum(axis=0) @ u[0]
        pending[nk : nk + len(impulse)] -= (impulse.cumsum(axis=0) @ u[0])[: max(len(y) - nk, 0)]
        pending[reach + 1 :] = 0.0
        spectrum = np.einsum("fij,fj->fi", fft.rfft(impulse, size, 0), fft.rfft(u, size, 0))
        moves = np.vstack([np.zeros((nk, len(levels))), fft.irfft(spectrum, size, 0)])[: len(y)]
        targets = np.where(np.arange(len(y))[:, None] < first, np.nan, y)
        misfits = [np.nansum((moves + past + levels - y) ** 2) for past in (0.0, pending)]
        responses.append((targets, moves + levels + pending * (misfits[1] < misfits[0])))
    return responses


def _past_a_disturbance(
    segments: Sequence[Segment], plain: list[Fitted], fit: Callable[..., list[Fitted]], nk: int
) -> tuple[list[Fitted], bool]:
    """Fit again to signals that have passed the disturbance's inverse; and say if that was misfit.

    The first time it is any level, which a long response may have hidden.
    """
    fits, laws = plain, np.tile(ANY_LEVEL, (len(plain), 1))
    for _ in range(2):
        outputs = [modelled for _, modelled in _responses(segments, fits, nk)]
        # Each run's zero is taken off, so that the filter is the same at all times.
        errors = [bridged(y - own) for (_, y), own in zip(segments, outputs, strict=True)]
        filled = [own + e - e.mean(axis=0) for own, e in zip(outputs, errors, strict=True)]
        passed = [
            [
                _passed(u, y[:, [i]], own[:, [i]], law * [1, 1, 0, 1, 1, 1])
                for (u, y), own in zip(segments, filled, strict=True)
            ]
            for i, law in enumerate(laws)
        ]
        fits = [own._replace(level=0.0) for own in fit(passed)]
        responses = _responses(segments, fits, nk)
        levels = np.nanmean(np.concatenate([y - own for y, own in responses]), axis=0)
        errors = [y - own - levels for y, own in responses]
        fits = [own._replace(level=level) for own, level in zip(fits, levels, strict=True)]
        laws = disturbance_of(errors).laws
    runs = [
        (u, own, whitened(e, laws))
        for (u, _), (_, own), e in zip(segments, responses, errors, strict=True)
    ]
    return fits, is_told_by_inputs(runs)


def _passed(u: Array, y: Array, filled: Array, law: Array) -> Segment:
    table = np.hstack([u, filled])
    table *= np.exp(Whitener(law, table.shape[1])(np.zeros(len(table)), table) / len(table))
    return Segment(table[:, :-1], np.where(np.isnan(y), np.nan, table[:, -1:]))
