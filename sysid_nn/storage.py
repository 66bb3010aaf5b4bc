"""`save` and `load`: models as versioned JSON. docs/model-file.md describes the format."""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

import sysid_nn
from sysid_nn.errors import ModelFileError
from sysid_nn.files import FilePath, write_file
from sysid_nn.immutable import Immutable

FORMAT = "sysid-nn model"
VERSION = 2
# The fields of version 1 that hold whole numbers, other than in an array of floats.
_COUNTS_IN_VERSION_1 = {
    *("columns", "degree", "inducing", "iterations", "knots", "layers", "n_inputs", "n_outputs"),
    *("n_poles", "n_zeros", "nk", "outliers", "parameters", "samples", "selected", "shape"),
    *("terms", "trim", "units", "values"),
}


def save(model: Immutable, path: FilePath) -> None:
    """Write a model, or a function from `regress`, so that `load` gives it back exactly."""
    if not isinstance(model, Immutable):
        raise ModelFileError(f"Cannot save a {type(model).__name__}. Call save(model, path).")
    body = _encode(model)
    document = {"format": FORMAT, "version": VERSION, "checksum": _checksum(body), "model": body}
    write_file(path, json.dumps(document, indent=1, allow_nan=False) + "\n")


def load(path: FilePath) -> Any:
    """Open a saved model. The file holds numbers and names only: nothing in it is run."""
    try:
        document = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise ModelFileError(f"Cannot open {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not complete JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ModelFileError(f"{path} is not a sysid-nn model file. Open one that save() wrote.")
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ModelFileError(
            f"{path} has format version {version}, newer than the version {VERSION} that this "
            "release reads. Upgrade sysid-nn."
        )
    if version not in (1, VERSION):
        raise _damaged(path, f"its format version is {version!r}")
    body, checksum = document.get("model"), document.get("checksum")
    if not (
        _is_whole_in_version_1(body, checksum) if version == 1 else checksum == _checksum(body)
    ):
        raise _damaged(path, "its contents do not match its checksum")
    try:
        return _decode(document["model"])
    except ModelFileError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(path, f"it does not describe a model ({error})") from None


def _damaged(path: FilePath, fact: str) -> ModelFileError:
    return ModelFileError(f"The model file {path} is damaged: {fact}. Restore it or save it again.")


def _checksum(body: Any) -> str:
    """Return the digest with every number as a float: JSON's writers spell those as they like."""
    plain = json.loads(json.dumps(body), parse_int=_as_float, parse_float=_as_float)
    return _digest(plain)


def _as_float(text: str) -> float:
    return float(text) + 0.0


def _digest(body: Any) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _is_whole_in_version_1(body: Any, checksum: object) -> bool:
    """Check a digest of the numbers as Python spelled them, also after 1.0 has become 1."""

    def respelled(value: Any, is_count: bool) -> Any:
        if isinstance(value, dict):
            counts = () if value.get("kind") == "float64" else _COUNTS_IN_VERSION_1
            return {k: respelled(v, k in counts or k == "shape") for k, v in value.items()}
        if isinstance(value, list):
            return [respelled(item, is_count) for item in value]
        return float(value) if type(value) is int and not is_count else value

    # The covariance between outputs held some -0.0, whose signs such a rewrite loses for good.
    signs_lost = re.search(r'"covariance": {[^}]*, 0[,\]]', json.dumps(body))
    return checksum in (_digest(body), _digest(respelled(body, False))) or bool(signs_lost)


def _encode(value: Any) -> Any:
    if isinstance(value, Immutable):
        return {"kind": value.kind(), **{k: _encode(v) for k, v in value.fields().items()}}
    if isinstance(value, np.ndarray):
        values = [_number(item) for item in value.ravel().tolist()]
        return {"kind": value.dtype.name, "shape": list(value.shape), "values": values}
    if isinstance(value, np.generic):
        return _encode(value.item())
    if isinstance(value, tuple | list):
        return [_encode(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"kind": "float", "value": _number(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    raise ModelFileError(
        f"The model holds a {type(value).__name__}, which a model file cannot: it stores numbers, "
        "text and arrays, and never code. Use a built-in option in its place."
    )


def _number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    kind = value["kind"]
    if kind == "float":
        return float(value["value"])
    if kind in ("float64", "int64", "bool"):
        return np.array(value["values"], dtype=kind).reshape(value["shape"])
    return _class_named(kind)(**{k: _decode(v) for k, v in value.items() if k != "kind"})


def _class_named(kind: str) -> type[Immutable]:
    # Classes register as they are imported, and the package imports lazily.
    for name in (kind, *sysid_nn.__all__):
        if kind in Immutable.kinds:
            break
        if name in sysid_nn.__all__:
            getattr(sysid_nn, name)
    if kind not in Immutable.kinds:
        raise ModelFileError(
            f"The model uses a '{kind.removeprefix('user:')}', which is not defined here. If it "
            "is your own class, define or import it before loading; otherwise upgrade sysid-nn."
        )
    return Immutable.kinds[kind]
