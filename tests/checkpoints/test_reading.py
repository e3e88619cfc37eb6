"""Reading checkpoints, whole and damaged. format_1 was written by version 0.1: never remake it."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaysvc.checkpoints import reading, records
from replaysvc.checkpoints.reading import Checkpoint, find_checkpoint
from replaysvc.checkpoints.records import DamagedCheckpoint
from replaysvc.errors import ReplayError, SpecError

FORMAT_1 = Path(__file__).parent / "format_1/generation-00000001"
seeded = settings(derandomize=True, deadline=None, database=None)


def test_format_1_is_read():
    checkpoint = find_checkpoint(FORMAT_1.parent)
    checkpoint.verify()
    assert checkpoint.manifest.config.tables["steps"].sequence.length == 1
    assert checkpoint.tables()["queue"].rate_limiter.sample_count == 2
    assert [item.key for item in checkpoint.items() if item.table == "queue"] == [3, 4, 5]


@seeded
@given(st.lists(st.binary(max_size=300)))
def test_records_come_back(contents):
    with tempfile.NamedTemporaryFile() as file:
        records.write_frames(file, map(records.frame_of, contents))
        file.flush()
        assert list(map(records.content_of, records.read_frames(Path(file.name)))) == contents


@seeded
@given(st.sampled_from([*reading.DATA_FILES, reading.MANIFEST]), st.booleans(), st.data())
def test_a_cut_or_a_flipped_bit_is_found_and_the_file_named(name, is_stock, data):
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(FORMAT_1, Path(folder, "copy"))
        if is_stock and name != reading.MANIFEST:
            (path / reading.MANIFEST).unlink()
        content = bytearray((path / name).read_bytes())
        place = data.draw(st.integers(0, len(content) - 2))
        if data.draw(st.booleans()):
            del content[place:]
        else:
            content[place] ^= 0x40
        (path / name).write_bytes(content)
        try:
            Checkpoint(path).verify()
        except DamagedCheckpoint as error:
            assert error.path == path / name
        else:  # a compressed stream has bits that mean nothing
            assert list(Checkpoint(path).frames(name)) == list(Checkpoint(FORMAT_1).frames(name))
            assert is_stock


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    path = shutil.copytree(FORMAT_1, tmp_path / "copy")
    manifest = json.loads((path / reading.MANIFEST).read_text())
    (path / reading.MANIFEST).write_text(json.dumps(manifest | {"version": 2}))
    with pytest.raises(ReplayError, match="upgrade replaysvc") as raised:
        Checkpoint(path).verify()
    assert not isinstance(raised.value, DamagedCheckpoint)


def test_the_newest_checkpoint_is_found(tmp_path):
    with pytest.raises(SpecError, match="holds none"):
        find_checkpoint(tmp_path)
    for name in ("2030-01-01T00:00:00", "2030-01-02T00:00:00", "2030-01-03T00:00:00"):
        shutil.copytree(FORMAT_1, tmp_path / name, ignore=lambda *_: [reading.MANIFEST])
    (tmp_path / name / reading.DONE).unlink()
    assert find_checkpoint(tmp_path).path.name == "2030-01-02T00:00:00"
    for name in ("generation-99999999", "generation-100000000", "generation-100000001.damaged"):
        shutil.copytree(FORMAT_1, tmp_path / name)
    assert find_checkpoint(tmp_path).path.name == "generation-100000000"
