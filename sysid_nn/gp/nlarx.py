"""Fits a NARX model whose nonlinearity is a `GP`."""

from dataclasses import replace

import numpy as np

from sysid_nn.base.arrays import Array, Indices
from sysid_nn.core.graph import Graph
from sysid_nn.core.training import Training
from sysid_nn.data.channels import Channels
from sysid_nn.data.experiments import Experiments, Signature
from sysid_nn.data.regressors import Taps
from sysid_nn.errors import DataError, SettingError
from sysid_nn.fit.error import OutputError
from sysid_nn.fit.probe import StressTest
from sysid_nn.gp.expansion import as_stage
from sysid_nn.gp.free_runs import HeldOutRuns
from sysid_nn.gp.narx import GPNarxModel
from sysid_nn.gp.regress import fit_gp, rows_by_output
from sysid_nn.gp.settings import GP
from sysid_nn.nonlinear.narx_start import (
    linear_starts,
    measured_runs,
    measured_states,
    one_step_rows,
)

# The likelihood only gives the free runs their start, so it need not see more rows than this.
_START_ROWS = 500


@np.errstate(all="ignore")
def fit_gp_narx(
    net: GP,
    experiments: Experiments,
    taps: Taps,
    selected: Indices,
    focus: str,
    starts: int,
    seed: int,
) -> GPNarxModel:
    """Train by marginal likelihood; under simulation focus, then tune on held-out free runs."""
    if net.mean not in (None, "linear"):
        raise SettingError("In nlarx a GP's mean is the model's linear term. Leave out mean.")
    signature, segments, ny = experiments.signature, experiments.segments, experiments.n_outputs
    static, run = _static_signature(signature, taps), one_step_rows(segments, taps)
    if np.isnan(run.y).all(axis=0).any():
        raise DataError("An output has no sample with all its lags. Use a record with fewer gaps.")
    x, y = static.u_scale.undo(run.u), static.y_scale.undo(run.y)
    # A time series has no input to simulate from.
    free_runs = focus == "simulation" and net.tune is not None and (taps.channels >= ny).any()
    if free_runs and net.inducing is None:
        raise SettingError(
            "Tuning on free runs needs a sparse GP. Leave out inducing=None, or use "
            "focus='prediction'."
        )
    few = _spread_out(y, seed) if free_runs else slice(None)
    function = fit_gp(
        replace(net, mean="linear", inducing=None if free_runs else net.inducing),
        static,
        x[few],
        y[few],
        starts=starts,
        seed=seed,
        columns=selected.tolist() if len(selected) < len(taps.lags) else None,
    )
    assert function.training is not None
    band_scale: Array = np.ones(ny)
    training = replace(function.training, focus="prediction")
    function = replace(function, net=replace(net, mean="linear"), training=None)
    if free_runs:
        linear = linear_starts(segments, taps)[0]
        rows = rows_by_output(function, x, y)
        runs = HeldOutRuns(function, linear.graph, segments, taps, rows, seed)
        best, iterations = runs.tune(
            StressTest(linear.graph, linear.runs, np.random.default_rng(seed)).passes
        )
        function, band_scale = runs.conditioned(best), runs.band_scale(best)
    graph = Graph((as_stage(function, taps.channels, taps.lags),), experiments.n_inputs, ny)
    return GPNarxModel(
        signature=signature,
        training=_tuned(training, graph, experiments, iterations) if free_runs else training,
        graph=graph,
        selected=tuple(selected.tolist()),
        band_scale=band_scale,
        **measured_states(graph, segments),
    )


def _tuned(start: Training, graph: Graph, experiments: Experiments, iterations: int) -> Training:
    """Return the record of a training that went on from `start`, on free runs."""
    problem = OutputError(graph, measured_runs(graph, experiments.segments))
    return Training.scored(
        problem.targets,
        problem.errors(problem.unknowns(graph.parameters)),
        experiments.signature.y_scale.spread,
        method=f"{start.method}, then held-out free runs",
        focus="simulation",
        stop="tuned by Levenberg-Marquardt",
        iterations=iterations,
        parameters=start.parameters + graph.n_outputs,
    )


def _spread_out(y: Array, seed: int) -> Indices:
    """Return rows from all over the data, with enough of each output among them."""
    order = np.random.default_rng(seed).permutation(len(y))
    return np.unique(np.concatenate([order[~np.isnan(own[order])][:_START_ROWS] for own in y.T]))


def _static_signature(signature: Signature, taps: Taps) -> Signature:
    """Return the signature of the function from the regressors to the next outputs."""
    labels = taps.labels(signature.outputs.names + signature.inputs.names)
    inputs, scale = Channels.of(labels, len(labels), "x", {}), signature.scale_of(taps.channels)
    return Signature(inputs, signature.outputs, 0.0, scale, signature.y_scale)
