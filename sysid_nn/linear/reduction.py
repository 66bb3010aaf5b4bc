"""Smaller realizations: without copies of shared poles, or with only the states that matter."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from scipy.linalg import (
    block_diag,
    matrix_balance,
    schur,
    solve_discrete_lyapunov,
)
from scipy.sparse.csgraph import connected_components

from sysid_nn.base.arrays import Array
from sysid_nn.data.lagged import root
from sysid_nn.linear.realization import Realization, showing_states

# Rounding scatters a fourfold pole by this share of its size.
_SAME_POLE = 1e-3
# Of the largest gain: what counts as zero, and how far the response may move.
_ROUNDING, _UNCHANGED = 1e-8, 1e-5


def minimal(system: Realization) -> Realization:
    """Return the system without the states that no input moves or no output shows.

    It stays as it is if its poles are too sensitive to rounding for that.
    """
    if not len(system.A):
        return system
    # Beside each pole, and off the axes and the unit circle.
    points = system.poles + (0.03 + 0.1j) * _sizes(system.poles)
    gains = np.abs(_response(system, points)).max(axis=0)
    on_outputs = 1 / np.where(gains.any(axis=1), gains.max(axis=1), 1.0)
    on_inputs = 1 / np.where(gains.any(axis=0), (gains.T * on_outputs).max(axis=1), 1.0)
    even = system.rescaled(on_inputs, on_outputs)
    with suppress(np.linalg.LinAlgError):
        reduced = _reduced(even)
        before, after = _response(even, points), _response(reduced, points)
        allowed = _UNCHANGED * np.abs(before).max(axis=(1, 2), keepdims=True)
        if len(reduced.A) < len(system.A) and (np.abs(after - before) <= allowed).all():
            return reduced.rescaled(1 / on_inputs, 1 / on_outputs)
    return system


def _sizes(poles: Array) -> Array:
    """Return the poles' magnitudes; one at zero borrows from the others."""
    return np.abs(poles) + _SAME_POLE * np.abs(poles).max() if poles.any() else np.ones(len(poles))


def _response(system: Realization, points: Array) -> Array:
    """Return the response (n, ny, nu), without the direct term, at these values of s or z."""
    identity = np.eye(len(system.A))
    return np.array([system.C @ np.linalg.solve(z * identity - system.A, system.B) for z in points])


def _reduced(system: Realization) -> Realization:
    """Reduce each group of equal poles by itself: among all, rounding would hide the copies."""
    a, (scale, _) = matrix_balance(system.A, permute=False, separate=True)
    b, c = system.B / scale[:, None], system.C * scale
    # Each path's gain is shared evenly between its B and C, so that its states compare with others.
    paths = connected_components(a != 0)[1]
    driven, shown = (np.bincount(paths, np.square(m).sum(axis=1))[paths] for m in (b, c.T))
    share = ((shown + 1e-150) / (driven + 1e-150)) ** 0.25
    b, c = b * share[:, None], c / share
    poles = np.linalg.eigvals(a)
    poles = poles.real + 1j * np.abs(poles.imag)
    sizes = _sizes(poles)
    count, groups = connected_components(np.abs(poles - poles[:, None]) <= _SAME_POLE * sizes)
    parts = []
    for group in range(count):

        def is_own(real: float, imaginary: float, group: int = group) -> bool:
            return bool(groups[np.argmin(np.abs(poles - real - 1j * abs(imaginary)))] == group)

        right, left = (schur(m, sort=is_own)[1][:, : np.sum(groups == group)] for m in (a, a.T))
        onto = np.linalg.solve(left.T @ right, left.T)
        size = sizes[groups == group].max()
        own_a, own_b, own_c = _reached(onto @ a @ right, onto @ b, c @ right, size)
        own_a, own_c, own_b = _reached(own_a.T, own_c.T, own_b.T, size)
        parts.append((own_a.T, own_b.T, own_c.T))
    blocks, drives, views = zip(*parts, strict=True)
    return Realization(block_diag(*blocks), np.vstack(drives), np.hstack(views), system.D)


def _reached(a: Array, b: Array, c: Array, size: float) -> tuple[Array, Array, Array]:
    """Return (A, B, C) on the states that the inputs move; `size` is that of the poles."""
    basis, newest = b[:, :0], b / (np.linalg.norm(b) + 1e-300)
    while newest.size and basis.shape[1] < len(a):
        for _ in range(2):
            newest = newest - basis @ (basis.T @ newest)
        directions, strengths, _ = np.linalg.svd(newest, full_matrices=False)
        found = directions[:, strengths > _ROUNDING]
        basis, newest = np.hstack([basis, found]), a @ found / size
    return basis.T @ a @ basis, basis.T @ b, c @ basis


def reduced(plant: Realization, order: int, inputs: Sequence[Array]) -> Realization:
    """Return a stable plant with only the states that these inputs move most and the outputs show.

    It is a balanced truncation. The last input is a constant, which keeps the outputs' means.
    """
    rest, moves = np.zeros(len(plant.A)), showing_states(plant.A, plant.B)
    visited = np.concatenate([moves.run(rest, u - u.mean(axis=0)) for u in inputs])
    moved = root(visited.T @ visited / len(visited))
    shown = root(solve_discrete_lyapunov(plant.A.T, plant.C.T @ plant.C))
    left, sizes, right = np.linalg.svd(shown.T @ moved)
    weights = sizes[:order] ** -0.5
    onto, back = (shown @ left[:, :order] * weights).T, moved @ right[:order].T * weights
    small = Realization(onto @ plant.A @ back, onto @ plant.B, plant.C @ back, plant.D.copy())
    mean = np.concatenate(inputs).mean(axis=0)
    lost = [m.C @ np.linalg.lstsq(np.eye(len(m.A)) - m.A, m.B @ mean)[0] for m in (plant, small)]
    small.D[:, -1] += lost[0] - lost[1]
    return small
