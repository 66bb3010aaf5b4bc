"""Every file that a release wrote still opens, and gives all that it gave then."""

import json
import re

import pytest
from families import FAMILIES, FIXTURES
from numpy.testing import assert_allclose
from saved_models import GIVES, MAKERS, behaviour

import sysid_nn as sn

PATHS = sorted(set(FIXTURES.rglob("*.json")) - set(GIVES.iterdir()))


def check(model, name):
    expected, found = json.loads((GIVES / name).read_text("utf-8")), behaviour(model)
    assert found.keys() == expected.keys()
    assert found.pop("printed") == expected["printed"]
    for key, values in found.items():
        # Bands are differences, and a fitted start is where a search ended.
        exact = not re.search("std|band|spread|3|None|predict|continued", key)
        size = max((abs(value) for value in expected[key] if value == value), default=0)
        assert_allclose(values, expected[key], 0, size * (1e-9 if exact else 1e-5), err_msg=key)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: str(path.relative_to(FIXTURES)))
def test_it_gives_what_it_gave_also_when_saved_again(path, tmp_path):
    check(model := sn.load(path), path.name)
    sn.save(model, tmp_path / "again.json")
    check(sn.load(tmp_path / "again.json"), path.name)


def test_every_kind_of_model_has_a_fixture():
    assert {path.stem for path in PATHS} == {*FAMILIES, *MAKERS}
