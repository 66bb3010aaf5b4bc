"""`save` and `load`: models as versioned JSON. docs/model-file.md describes the format."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

import sysid_nn
from sysid_nn.base.files import FilePath, write_file
from sysid_nn.base.immutable import Immutable
from sysid_nn.errors import ModelFileError
from sysid_nn.io.migration import digest, from_version_1, is_whole_in_version_1

FORMAT = "sysid-nn model"
VERSION = 2
_ARRAYS = {"floats": "float64", "integers": "int64", "flags": "bool"}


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
    if isinstance(document.get("version"), float):  # Its last writer knew no whole numbers.
        document = json.loads(json.dumps(document), parse_float=_whole_if_it_is)
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ModelFileError(
            f"{path} has format version {version}, newer than the version {VERSION} that this "
            "release reads. Upgrade sysid-nn."
        )
    if version not in (1, VERSION):
        raise _damaged(path, f"its format version is {version!r}")
    body, checksum = document.get("model"), document.get("checksum")
    if not (is_whole_in_version_1(body, checksum) if version == 1 else checksum == _checksum(body)):
        raise _damaged(path, "its contents do not match its checksum")
    try:
        return _decode(from_version_1(body) if version == 1 else body)
    except ModelFileError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(path, f"it does not describe a model ({error})") from None


def _whole_if_it_is(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() and abs(number) < 2**53 else number


def _damaged(path: FilePath, fact: str) -> ModelFileError:
    return ModelFileError(f"The model file {path} is damaged: {fact}. Restore it or save it again.")


def _checksum(body: Any) -> str:
    """Return the digest with every number as a float: JSON's writers spell those as they like."""

    def as_float(text: str) -> float:
        return float(text) + 0.0

    return digest(json.loads(json.dumps(body), parse_int=as_float, parse_float=as_float))


def _encode(value: Any) -> Any:
    if isinstance(value, Immutable) and (name := value.stored_type):
        entries = {key: _encode(entry) for key, entry in value._to_stored().items()}
        # A user's settings may have any name, also "type".
        return {"type": name, **({"settings": entries} if name.startswith("user:") else entries)}
    if isinstance(value, dict) and "type" not in value and all(isinstance(k, str) for k in value):
        return {key: _encode(entry) for key, entry in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        name = {"f": "floats", "b": "flags"}.get(value.dtype.kind, "integers")
        values = [_number(item) for item in value.ravel().tolist()]
        return {"type": name, "shape": list(value.shape), "values": values}
    if isinstance(value, np.generic):
        return _encode(value.item())
    if isinstance(value, tuple | list):
        return [_encode(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": _number(value)}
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
    name = value.get("type")
    if name == "float":
        return float(value["value"])
    if name in _ARRAYS:
        return np.array(value["values"], dtype=_ARRAYS[name]).reshape(value["shape"])
    is_users = str(name).startswith("user:")
    entries = value["settings"] if is_users else {k: v for k, v in value.items() if k != "type"}
    entries = {key: _decode(entry) for key, entry in entries.items()}
    return entries if name is None else _class_of(name)._from_stored(entries)


def _class_of(name: str) -> type[Immutable]:
    # Classes register as they are imported. The package imports lazily, the lightest first here.
    for public in ("PolynomialModel", "StateSpaceModel", "NarxModel", *sysid_nn.__all__):
        if name in Immutable.stored_types:
            return Immutable.stored_types[name]
        getattr(sysid_nn, public)
    raise ModelFileError(
        f"The model uses a '{name.removeprefix('user:')}', which is not defined here. If it is "
        "your own class, define or import it before loading; otherwise upgrade sysid-nn."
    )
