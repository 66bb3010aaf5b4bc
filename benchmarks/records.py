"""The public nonlinear benchmarks: validation RMSE under the official protocol, and the time."""

import time
from typing import NamedTuple

import numpy as np
from common import parser, record, show

import sysid_nn as sn
from sysid_nn.select.candidates import Recipe, recipe
from sysid_nn.select.splits import folds_of
from sysid_nn.select.trial import Scoring, run_trial


class Entry(NamedTuple):
    """`plain` recipes give only orders and net. The `shortlist` is ranked on estimation data."""

    estimation: list[str]
    scored: dict[str, tuple[str, str, float]]  # title: folder, file, best published
    factor: float
    plain: list[Recipe]
    shortlist: list[Recipe]
    members: int


WIDE = {"net": sn.SigmoidNet(16), "penalty": 1e-3, "max_iterations": 400}
FRICTION = {"integrating": True, "nonlinear": ["position(t-1)"], "penalty": "evidence"}
ENTRIES = {
    "silverbox": Entry(
        ["silverbox"],
        {
            "Silverbox multisine, mV": ("silverbox", "validation", 0.301),
            "Silverbox arrow, mV": ("silverbox", "validation_arrow", 0.26),
        },
        1000,
        [recipe("nlarx", 3, 4, 0), recipe("nlarx", 3, 4, 0, net=sn.Polynomial(3))],
        [recipe("nlarx", 2, 3, 0, **WIDE), recipe("nlarx", 3, 4, 0, **WIDE)],
        2,
    ),
    "wiener_hammerstein": Entry(
        ["wiener_hammerstein"],
        {"Wiener-Hammerstein, mV": ("wiener_hammerstein", "validation", 0.241)},
        1000,
        [recipe("nlwh", 3, 3)],
        [recipe("nlwh", 3, 3), recipe("nlss", 6, nk=0, net=sn.SigmoidNet(14), max_iterations=500)],
        1,
    ),
    "cascaded_tanks": Entry(
        ["cascaded_tanks"],
        {"Cascaded tanks, V": ("cascaded_tanks", "validation", 0.306)},
        1,
        [recipe("nlss", 2)],
        [recipe("nlss", 2), recipe("nlss", 3), recipe("nlhw", 2, 2)],
        4,
    ),
    "emps": Entry(
        ["emps"],
        {"EMPS, mm": ("emps", "validation", 2.64)},
        1000,
        [],
        [recipe("nlarx", 1, 1, **FRICTION), recipe("nlarx", 1, 3, **FRICTION)],
        4,
    ),
    "ced": Entry(
        ["ced_low", "ced_high"],
        {
            "Coupled drives, low": ("ced_low", "validation", 0.096),
            "Coupled drives, high": ("ced_high", "validation", 0.074),
        },
        1,
        [],
        [recipe("nlss", 3), recipe("nlss", 4), recipe("nlhw", 3, 3)],
        2,
    ),
}


def held_out_error(candidate, records, warmup):
    squares, scoring = [], Scoring(None, np.ones(1), None)
    for fold in folds_of(records, warmup, 4):
        if isinstance(found := run_trial(candidate, fold, scoring), str):
            return np.inf
        squares.append(np.nanmean(np.concatenate(found[1])[np.concatenate(fold.hidden)] ** 2))
    return np.mean(squares)


def rows_of(entry, folder, seeds):
    parts = [record(folder, name) for name in entry.estimation]
    records = [part.est for part in parts]
    chosen = min(entry.shortlist, key=lambda r: held_out_error(r, records, parts[0].warmup))
    for candidate, members in [*((r, 1) for r in entry.plain), (chosen, entry.members)]:
        start = time.perf_counter()
        models = [
            sn.ensemble(
                [
                    candidate.with_options(seed=seed * members + k).fit(records)
                    for k in range(members)
                ]
            )
            for seed in range(seeds)
        ]
        each = (time.perf_counter() - start) / seeds
        for title, (name, file, published) in entry.scored.items():
            errors = [entry.factor * record(folder, name, file).rmse(model) for model in models]
            yield {
                "set": title,
                "model": f"mean of {members} " * (members > 1) + candidate.name,
                "median": np.median(errors),
                "worst": max(errors),
                "published": published,
                "seconds": each,
            }


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    options.add_argument("--seeds", type=int, default=5)
    arguments = options.parse_args()
    for name in arguments.only:
        show(list(rows_of(ENTRIES[name], arguments.records, arguments.seeds)))
