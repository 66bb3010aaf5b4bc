import json

import plants
import pytest

import sysid_nn as sn


@pytest.fixture
def path(tmp_path):
    sn.save(plants.m1(), tmp_path / "model.json")
    return tmp_path / "model.json"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "not complete JSON"),
        (lambda text: "", "not complete JSON"),
        (lambda text: "[1]", "not a sysid-nn model"),
        (lambda text: text.replace('"sample_time": 1.0', '"sample_time": 2.0'), "checksum"),
        (lambda text: text.replace('"version": 2', '"version": 99'), "version 99, newer"),
    ],
)
def test_a_damaged_or_newer_file_is_named(path, damage, message):
    path.write_text(damage(path.read_text()))
    with pytest.raises(sn.ModelFileError, match=message):
        sn.load(path)


def test_a_reformatted_file_still_opens(path):
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True), encoding="utf-8-sig")
    assert sn.load(path).name == "ARX [1 1 1]"


def test_a_failed_write_leaves_the_old_file_and_no_litter(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(sn.SysidError, match="No space left"):
        sn.save(sn.oe(plants.linear([1], [1]), 1, 0, 0), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
