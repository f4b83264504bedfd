"""Folders of checkpoints, and the files in them."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sameloss import Layout, Recipe, Referee
from sameloss.common.checkpoint import portable, tensorfile
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.checkpoint.store import Store, aside
from sameloss.common.errors import CheckpointError

TENSORS = {"a": np.arange(6, dtype=np.float32).reshape(2, 3).T, "count": np.array(7)}


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    for step in (2, 9, 10):
        store.begin(f"step-{step}")
        (aside(tmp_path / f"step-{step}") / "shard").write_bytes(b"0123456789")
        store.commit(
            f"step-{step}", Manifest("dcp", "torch", Layout(), Recipe(), step, 0, {"step": step})
        )
    return store


def test_the_fallback_goes_by_step_and_not_by_name(store):
    (store.root / "latest").unlink()
    found, damage = store.find(None)
    assert found.name == "step-10"
    assert damage == [f"{store.root}/latest is missing"]


def test_a_latest_saved_by_an_editor_works(store):
    (store.root / "latest").write_bytes(b"\xef\xbb\xbfstep-9\r\n")
    assert store.find(None) == (store.root / "step-9", [])


def test_pruning_never_removes_the_only_whole_checkpoint(store):
    for tag in ("step-10", "step-9"):
        (store.root / tag / "shard").write_bytes(b"0123456780")
    store.prune(1)
    assert store.find(None)[0].name == "step-2"


def test_pruning_keeps_the_last_ones(store):
    store.prune(2)
    assert sorted(path.name for path in store.root.iterdir()) == ["latest", "step-10", "step-9"]


def test_the_manifest_guards_its_own_content_but_not_its_spelling(store):
    path = store.root / "step-9/manifest.json"
    content = json.loads(path.read_text())
    path.write_bytes(json.dumps(content, indent=4).replace("\n", "\r\n").encode("utf-8-sig"))
    assert Manifest.read(path.parent).step == 9
    path.write_text(json.dumps({**content, "consumed_samples": 8}))
    with pytest.raises(CheckpointError, match="its own checksum"):
        Manifest.read(path.parent)


def test_our_tensor_files_are_safetensors_both_ways(tmp_path):
    outline = {key: (str(value.dtype), value.shape) for key, value in TENSORS.items()}
    tensorfile.write(tmp_path / "ours", outline, TENSORS.values())
    save_file(
        {key: value.copy() for key, value in TENSORS.items()}, tmp_path / "theirs", {"a": "b"}
    )
    np.testing.assert_equal(load_file(tmp_path / "ours"), TENSORS)
    np.testing.assert_equal(dict(tensorfile.TensorFile(tmp_path / "theirs")), TENSORS)


@pytest.mark.parametrize("version", [1, 2])
def test_a_portable_checkpoint_of_each_released_format_still_opens_whole(version):
    """Never write these again: add another beside them. The second has experts, a buffer, frozen
    parameters, an untied head and an average."""
    folder = Path(__file__).parents[1] / f"released/portable-{version}"
    manifest = Manifest.read(folder)
    manifest.verify(folder)
    assert (manifest.step, manifest.consumed_samples) == (2, 16)
    assert manifest.extra_files(folder)["note.txt"].read_text() == "kept"
    saved, truth = portable.read(folder, manifest), Referee(manifest.recipe).state(2)
    assert truth.keys() - saved.keys() == {"data/consumed"}
    for key in saved:
        assert (np.abs(saved[key] - truth[key].value) <= truth[key].bound).all(), key


def test_a_kill_between_the_two_renames_of_a_replacement_loses_nothing(store):
    (store.root / "step-10").rename(store.root / ".step-10.old")
    assert store.find(None) == (store.root / "step-10", [])
