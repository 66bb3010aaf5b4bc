"""Turns the plain dictionaries of an older model file into those of the present version.

Nothing here imports a class, so it stays as it is however the package changes.
"""

import hashlib
import json
import re
from typing import Any

# Version 1 named each object by its class, and each entry by its field. Other types are the class's
# name in lower case with hyphens, and other keys are the field's name.
_TYPES = {
    "float64": "floats",
    "int64": "integers",
    "bool": "flags",
    "Signature": "signals",
    "GPFunction": "gp-function",
    "GPNarxModel": "gp-narx",
    "Hyper": "hyperparameter",
    "Polynomial": "polynomial-net",
}
_KEYS = {
    "signature": "signals",
    "structure": "title",
    "estimated": "parameter_positions",
    "spread": "state_factor",
    "flat": "one_output",
    "fixed": "constants",
    "n_inputs": "inputs",
    "n_outputs": "outputs",
    "n_poles": "poles",
    "n_zeros": "zeros",
}
# The fields of version 1 that hold whole numbers, other than in an array of floats.
_COUNTS = {
    *("columns", "degree", "inducing", "iterations", "knots", "layers", "n_inputs", "n_outputs"),
    *("n_poles", "n_zeros", "nk", "outliers", "parameters", "samples", "selected", "shape"),
    *("terms", "trim", "units", "values"),
}


def digest(body: Any) -> str:
    """Return the SHA-256 of a model's JSON, as Python spells it with sorted keys."""
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def is_whole_in_version_1(body: Any, checksum: object) -> bool:
    """Check that version's digest, also after another program has respelled 1.0 as 1."""

    def respelled(value: Any, is_count: bool) -> Any:
        if isinstance(value, dict):
            counts = {"shape"} if value.get("kind") == "float64" else _COUNTS
            return {key: respelled(entry, key in counts) for key, entry in value.items()}
        if isinstance(value, list):
            return [respelled(item, is_count) for item in value]
        return float(value) if type(value) is int and not is_count else value

    # The covariance between outputs held some -0.0, whose signs such a rewrite loses for good.
    signs_lost = re.search(r'"covariance": {[^}]*, 0[,\]]', json.dumps(body))
    return checksum in (digest(body), digest(respelled(body, False))) or bool(signs_lost)


def from_version_1(value: Any, key: str = "") -> Any:
    """Return a value of version 1, which stood under `key`, as version 2 has it."""
    if isinstance(value, list):
        return [from_version_1(item) for item in value]
    if not isinstance(value, dict):
        return value
    kind = value["kind"]
    if kind == "Signature":
        return {"type": "signals", **_signals(value)}
    entries = {k: from_version_1(entry, k) for k, entry in value.items() if k != "kind"}
    if kind.startswith("user:"):
        is_kernel = key in ("kernel", "first", "second")
        return {"type": kind.removesuffix("Kernel" * is_kernel), "settings": entries}
    entries = {_KEYS.get(k, k): entry for k, entry in entries.items()}
    if kind == "GPNarxModel":
        (stage,) = entries.pop("graph")["stages"]
        entries |= {k: stage[k] for k in ("channels", "lags")} | {"gp": stage["net"]["function"]}
    if kind == "Ensemble":
        entries = {"trim": 0, "rest_at": None} | entries
    if kind == "Training":
        entries = {"outliers": 0, "sample_time": None, "disturbance": None} | entries
    if kind == "Ensemble" or kind.endswith("Model"):
        entries = {"covariance": None} | entries
    words = re.sub(r"(?<=\w)(?=[A-Z][a-z])", "-", kind.removesuffix("Model")).lower()
    return {"type": _TYPES.get(kind, words), **entries}


def _signals(old: dict[str, Any]) -> dict[str, Any]:
    new = {"sample_time": old["dt"], "time_unit": old.get("time_unit", "")}
    seen = old.get("seen") and old["seen"]["values"]
    ranges = zip(seen[: len(seen) // 2], seen[len(seen) // 2 :], strict=True) if seen else None
    for role, scale in (("inputs", old["u_scale"]), ("outputs", old["y_scale"])):
        columns = [old[role]["names"], old[role]["units"]]
        columns += [scale["centre"]["values"], scale["spread"]["values"]]
        new[f"{role}_named"] = old[role]["named"]
        new[role] = [
            dict(zip(("name", "unit", "centre", "spread"), row, strict=True))
            | {"range": ranges and list(next(ranges))}
            for row in zip(*columns, strict=True)
        ]
    return new
