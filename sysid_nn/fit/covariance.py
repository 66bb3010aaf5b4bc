"""The covariance of parameters that minimise a sum of squared errors, white or coloured.

It is `H^-1 J' S J H^-1`, where `H = J'J` and S is the covariance of the errors over time and
outputs. S comes from an autoregression of each output's errors.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.base.filtering import filtered
from sysid_nn.data.lagged import whitener
from sysid_nn.fit.error import Fit, OutputError

# Correlation between one chunk of the Jacobian and the next is neglected, so chunks are long.
_CHUNK_NUMBERS = 2_000_000


def inverse(information: Array) -> Array:
    """Invert J'J. A direction that the data does not see gets a huge variance, not zero."""
    norms = np.sqrt(np.abs(information.diagonal())) + 1e-100
    values, vectors = np.linalg.eigh(information / np.outer(norms, norms))
    vectors /= norms[:, None]
    return (vectors / np.maximum(values, 1e-14)) @ vectors.T


@np.errstate(all="ignore")
def covariance_at(fit: Fit[Any], directions: Array | None = None) -> Array:
    """Return the parameters' covariance at a minimum; they can move only along `directions`."""
    problem, x = fit.problem, fit.solution.x
    normal, size = problem(x).quadratic(), len(fit.parameters)
    if not np.isfinite(normal.diagonal).all():
        return np.full((size, size), np.nan)
    information = normal.marginal()
    # What the initial states can stand in for is left with mere rounding, which must not spread.
    own = information.diagonal() > 1e-10 * normal.shared.diagonal()
    information *= np.outer(own, own)
    information += np.diag(1e-14 * normal.shared.diagonal() * ~own)
    if directions is None:
        bread = inverse(information)
    else:
        bread = directions @ inverse(directions.T @ information @ directions) @ directions.T
    errors = problem.errors(x)
    errors[np.isnan(errors)] = 0.0
    colours = [whitener(column) for column in errors.T]
    white = np.array(
        [filtered(e, np.ones(1), colour) for e, colour in zip(errors.T, colours, strict=True)]
    )
    freedom = max(problem.n_counted - len(x), 1) / len(white)
    noise = white @ white.T / freedom
    if len(colours) == len(colours[0]) == 1:
        return bread * noise[0, 0]
    values, vectors = np.linalg.eigh(noise)
    mixing = (vectors * np.sqrt(np.abs(values))).T
    meat = np.zeros((size, size))
    for slopes in _slopes(problem, x, np.linalg.pinv(normal.own, hermitian=True) @ normal.cross):
        for own, colour in zip(slopes, colours, strict=True):
            for column in own if len(colour) > 1 else ():
                column[::-1] = filtered(column[::-1], colour)
        for mixed in np.tensordot(mixing, slopes, 1):
            meat += mixed @ mixed.T
    return bread @ meat @ bread


def _slopes(problem: OutputError[Any], x: Array, following: Array) -> Iterator[Array]:
    """Yield chunks (ny, parameters, samples) of J, with each run's initial state following."""
    n_states, size = following.shape[1:]
    for run, trace, follows in zip(problem.runs, problem.traces(x), following, strict=True):
        done, ny = 0, run.y.shape[1]
        for chunk in _chunks(trace.jacobian(n_states, True)):
            slopes = (chunk[:, :size] - chunk[:, size:] @ follows).reshape(-1, ny, size)
            slopes[np.isnan(run.y[done : done + len(slopes)])] = 0.0
            done += len(slopes)
            yield np.ascontiguousarray(slopes.transpose(1, 2, 0))


def _chunks(blocks: Iterable[Array]) -> Iterator[Array]:
    held: list[Array] = []
    for block in blocks:
        held.append(block)
        if len(held) * block.size >= _CHUNK_NUMBERS:
            yield np.concatenate(held)
            held = []
    if held:
        yield np.concatenate(held)
