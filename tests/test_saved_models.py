"""Every file that a release wrote still opens, and gives all that it gave then."""

import json
import re

import pytest
from families import FAMILIES, FIXTURES
from numpy.testing import assert_allclose
from saved_models import GIVES, MAKERS, behaviour

import sysid_nn as sn
from sysid_nn.base.immutable import Immutable
from sysid_nn.io.migration import from_version_1

PATHS = sorted(set(FIXTURES.rglob("*.json")) - set(GIVES.iterdir()))


def check(model, name):
    expected, found = json.loads((GIVES / name).read_text("utf-8")), behaviour(model)
    # What 0.1.0 gave from a history is no longer wanted: it did not end where that was measured.
    assert found.keys() == expected.keys() - {"continued"}
    assert found.pop("printed") == expected["printed"]
    for key, values in found.items():
        # Bands are differences, and a fitted start is where a search ended.
        exact = not re.search("std|band|spread|3|None|predict", key)
        size = max((abs(value) for value in expected[key] if value == value), default=0)
        assert_allclose(values, expected[key], 0, size * (1e-9 if exact else 1e-5), err_msg=key)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: str(path.relative_to(FIXTURES)))
def test_it_gives_what_it_gave_also_when_saved_again(path, tmp_path):
    check(model := sn.load(path), path.name)
    sn.save(model, tmp_path / "again.json")
    check(sn.load(tmp_path / "again.json"), path.name)


def test_every_kind_of_model_has_a_fixture():
    assert {path.stem for path in PATHS} == {*FAMILIES, *MAKERS}


def objects_in(value):
    """Yield every dictionary with a type in a file's JSON."""
    if isinstance(value, dict) and "type" in value:
        yield value
    for entry in value.values() if isinstance(value, dict) else value * isinstance(value, list):
        yield from objects_in(entry) if isinstance(entry, dict | list) else ()


def written(path, tmp_path):
    sn.save(sn.load(path), tmp_path / "again.json")
    return json.loads((tmp_path / "again.json").read_text("utf-8"))["model"]


@pytest.mark.parametrize("path", PATHS, ids=lambda path: str(path.relative_to(FIXTURES)))
def test_the_migration_alone_gives_what_save_writes(path, tmp_path):
    old = json.loads(path.read_text("utf-8"))
    assert written(path, tmp_path) == (
        from_version_1(old["model"]) if old["version"] == 1 else old["model"]
    )


def test_the_manual_lists_every_type_with_its_keys(tmp_path):
    """So renaming a class or a field cannot change the format unseen."""
    page = (FIXTURES.parents[1] / "docs" / "model-file.md").read_text("utf-8")
    listed, quoted = {}, re.compile("`(.*?)`").findall
    for types, keys in re.findall(r"^\| (`[^|]*`) \|([^|]*)\|", page, re.MULTILINE):
        listed |= {name: set(quoted(keys)) for name in quoted(types)}
    found = {
        entries.pop("type"): set(entries)
        for path in PATHS
        for entries in list(objects_in(written(path, tmp_path)))
    }
    assert {name: keys for name, keys in found.items() if not name.startswith("user:")} == listed
    assert {name for name in Immutable.stored_types if not name.startswith("user:")} <= set(listed)
