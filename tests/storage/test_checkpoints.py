import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore
from support import TESTS

import shoal
from shoal.storage import arrays, checkpoints

ARRAYS = {
    "flags": np.array([True, False, True]),
    "count": np.array(2**32 - 1, np.uint32),
    "half": np.array([1.5, -2], jnp.bfloat16),
    "strided": np.arange(12, dtype=np.float32).reshape(3, 4).T,
    "large": np.arange(300_000, dtype=np.float32),
}


@pytest.mark.parametrize("names", [list(ARRAYS), ["large"], []])
def test_small_and_large_arrays_come_back_as_they_were(names, tmp_path):
    checkpoints.save(tmp_path, 7, {"state": {name: ARRAYS[name] for name in names}}, {}, keep=1)
    restored = checkpoints.Checkpoint(tmp_path, 7).arrays("state")
    assert restored.keys() == set(names)
    for name in names:
        np.testing.assert_array_equal(restored[name], ARRAYS[name], strict=True)


@pytest.mark.parametrize("change", [("uint32", "int32"), ("[4, 3]", "[3, 4]")])
def test_a_changed_packing_is_damage_although_the_bytes_are_whole(change, tmp_path):
    checkpoints.save(tmp_path, 7, {"state": ARRAYS}, {}, keep=1)
    index = tmp_path / "checkpoints/7/index/metadata"
    index.write_text(json.dumps(json.loads(index.read_text())).replace(*change))
    with pytest.raises(checkpoints.Damaged, match="checksum"):
        checkpoints.Checkpoint(tmp_path, 7).arrays("state")


@pytest.mark.parametrize("name", ["hidden=[64,64]", "a**b?", "50%20 é #1", "a|b\\c", "logs:", "x.__lock", "{a}'\n"])
def test_any_legal_path_holds_a_checkpoint(name, tmp_path):
    checkpoints.save(tmp_path / name, 7, {"state": ARRAYS}, {}, keep=1)
    np.testing.assert_equal(checkpoints.Checkpoint(tmp_path / name, 7).arrays("state"), ARRAYS)


def test_a_first_checkpoint_that_cannot_be_read_back_is_an_error(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(shoal.TrainingError, match="cannot be read back"):
        patch.setattr(arrays, "read", lambda item: {})
        checkpoints.save(tmp_path, 8, {"state": ARRAYS}, {}, keep=1)
    assert checkpoints.checkpoint_steps(tmp_path) == []


def test_what_the_first_format_wrote_under_a_bracket_is_recovered(tmp_path):
    stored = TESTS / "fixtures/v1/sac"
    copy = shutil.copytree(stored, tmp_path / "hidden=[4]")
    for item in ("state", "policies"):  # These two were never written there.
        (copy / f"checkpoints/40/{item}/manifest.ocdbt").unlink()
        shutil.rmtree(copy / f"checkpoints/40/{item}/d")
        np.testing.assert_equal(*(checkpoints.Checkpoint(run, 40).arrays(item) for run in (copy, stored)))


def test_a_large_array_is_plain_zarr(tmp_path):
    checkpoints.save(tmp_path, 7, {"state": ARRAYS}, {}, keep=1)
    stored = tensorstore.open({"driver": "zarr", "kvstore": f"file://{tmp_path}/checkpoints/7/state/large"}).result()
    np.testing.assert_array_equal(stored.read().result(), ARRAYS["large"])


DAMAGE = {
    "missing chunk": lambda chunk: chunk.unlink(),
    "cut chunk": lambda chunk: chunk.write_bytes(chunk.read_bytes()[:-9]),
    "altered chunk": lambda chunk: chunk.write_bytes(chunk.read_bytes()[:-1] + bytes([chunk.read_bytes()[-1] ^ 1])),
    "missing description": lambda chunk: chunk.with_name(".zarray").unlink(),
    "missing array": lambda chunk: shutil.rmtree(chunk.parent),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["+packed", "large", "zeros"])
def test_damage_to_any_array_is_found(name, damage, tmp_path):
    checkpoints.save(tmp_path, 7, {"state": ARRAYS | {"zeros": np.zeros(3_000_000, np.float32)}}, {}, keep=1)
    DAMAGE[damage](tmp_path / "checkpoints/7/state" / name / "0")
    with pytest.raises(checkpoints.Damaged):
        checkpoints.Checkpoint(tmp_path, 7).arrays("state")


def test_what_a_file_browser_leaves_in_a_checkpoint_is_no_damage(tmp_path):
    checkpoints.save(tmp_path, 7, {"state": ARRAYS}, {}, keep=1)
    (tmp_path / "checkpoints/7/state/.DS_Store").touch()
    (tmp_path / "checkpoints/7/state/.ipynb_checkpoints").mkdir()
    np.testing.assert_equal(checkpoints.Checkpoint(tmp_path, 7).arrays("state"), ARRAYS)
