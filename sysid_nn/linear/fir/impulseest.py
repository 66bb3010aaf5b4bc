"""`impulseest`: an impulse response with a Gaussian-process prior."""

from __future__ import annotations

from itertools import repeat
from numbers import Integral
from typing import Literal

import numpy as np
from scipy import fft

from sysid_nn.base.arrays import Array
from sysid_nn.core.training import Training
from sysid_nn.data.excerpts import liveliest
from sysid_nn.data.excitation import check_informative
from sysid_nn.data.experiments import Experiments, Records, Segment
from sysid_nn.data.regressors import Regressors
from sysid_nn.errors import (
    MOST_UNKNOWNS,
    DataError,
    SettingError,
    one_of,
    whole_number,
    within_limit,
)
from sysid_nn.fit.estimator import Loss, estimator
from sysid_nn.linear.fir.model import FIRModel
from sysid_nn.linear.fir.output_fit import Fitted, OutputFit
from sysid_nn.linear.fir.priors import FAMILIES
from sysid_nn.linear.fir.products import OutputRecord

_SHORTEST = 70
_PROBED_ROWS = 25_000
# A length that is chosen for the user keeps to these, for one output and for all.
_USUAL_PER_OUTPUT, _USUAL_IN_ALL = 800, 2000
# With a prior the input need not excite every lag, but one sine says nothing of the dynamics.
_LEAST_EXCITED = 3


@estimator
def impulseest(
    data: Records,
    length: int | None = None,
    kernel: Literal["tc", "dc", "ss", "di", "hf", "auto", "none"] | None = "tc",
    nk: int = 0,
    *,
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

    longest = length or _longest(records, n_ahead, kernels == ["none"])
    size = length or min(_SHORTEST + n_ahead, longest)
    part = liveliest(segments, _PROBED_ROWS)
    parts = [OutputRecord(part, output, int(nk)) for output in range(len(records))]
    while True:
        posed = [OutputFit(record, size, n_ahead, offset) for record in records]
        fits = [problem.fit(kernels) for problem in posed]
        if (
            size == longest
            or (wanted := max(map(_wanted, posed, fits, parts, repeat(longest)))) <= size
        ):
            return _model(experiments, list(map(OutputFit.finished, posed, fits)), int(nk), offset)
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


def _model(experiments: Experiments, fits: list[Fitted], nk: int, offset: bool) -> FIRModel:
    signature, ny, nu = experiments.signature, experiments.n_outputs, experiments.n_inputs
    spread = signature.y_scale.spread
    units = spread[:, None] / signature.u_scale.spread
    impulse = np.array([fit.estimate.mean.reshape(nu, -1) for fit in fits]).transpose(2, 0, 1)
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
    targets, errors = _errors(experiments.segments, impulse[max(-nk, 0) :], max(nk, 0), levels)
    training = Training.scored(
        targets,
        errors,
        spread,
        method="least squares" if fits[0].kernel == "none" else "marginal likelihood",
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


def _errors(segments: list[Segment], impulse: Array, nk: int, levels: Array) -> tuple[Array, Array]:
    """Return the targets and simulation errors, once the unknown past has left the model.

    If that leaves too little, all is scored, from rest at the mean or the first input.
    """
    reach, targets, errors = nk + len(impulse) - 1, [], []
    settled = sum(max(len(y) - reach, 0) for _, y in segments)
    first = reach if settled > min(1000, sum(len(y) for _, y in segments) / 2) else 0
    for u, y in (segment for segment in segments if len(segment.y) > first):
        size = fft.next_fast_len(len(u) + len(impulse), real=True)
        pending = np.zeros(y.shape)
        pending[:] = impulse.sum(axis=0) @ u[0]
        pending[nk : nk + len(impulse)] -= (impulse.cumsum(axis=0) @ u[0])[: max(len(y) - nk, 0)]
        pending[reach + 1 :] = 0.0
        spectrum = np.einsum("fij,fj->fi", fft.rfft(impulse, size, 0), fft.rfft(u, size, 0))
        moves = np.vstack([np.zeros((nk, len(levels))), fft.irfft(spectrum, size, 0)])[: len(y)]
        targets.append(y[first:])
        rivals = [(moves + past + levels - y)[first:] for past in (0.0, pending)]
        errors.append(min(rivals, key=lambda error: float(np.nansum(error**2))))
    return np.concatenate(targets), np.concatenate(errors)
