"""`sameloss record` and `replay`, on archives that other versions of the frameworks wrote."""

import hashlib
import io
import json
import os
import pickle
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from sameloss.suite.archive import files, selection

RELEASED = Path(__file__).parents[1] / "released/archive-1"


@pytest.fixture
def replay(command, tmp_path):
    def run(folder, *options):
        out = tmp_path / "out"
        status, said, _ = command("replay", folder, "--device=cpu", "--out", out, *options)
        results = json.loads((out / "results.json").read_text())["results"]
        return status, {each["scenario"]: each for each in results}, said

    return run


def entry(name):
    return next(each for each in files.read(RELEASED) if each.name == name)


def with_file(own, name, content, tmp_path):
    """An entry with one file changed, and with checksums that agree, as a forger's would."""
    listed = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    replace(own.manifest, files=own.manifest.files | {name: listed}).write(tmp_path)
    changed = {name: content, "manifest.json": (tmp_path / "manifest.json").read_bytes()}
    return replace(own, files=own.files | changed)


def archive_of(tmp_path, *entries):
    (folder := tmp_path / "my archive").mkdir()
    files.write(folder, entries)
    return folder


def test_an_archive_of_format_1_from_older_frameworks_replays(replay):
    status, results, said = replay(RELEASED)
    assert status == 0, said
    assert results["torch_pipeline"]["id"] == "replay.torch_2_8_0.dcp_pipeline"
    assert {name: each["status"] for name, each in results.items()} == {
        "torch_pipeline": "pass",
        "torch_generators": "pass",
        "paddle_layer_files": "pass",
        "paddle_one_rank": "known",
    }


@pytest.mark.slow
def test_what_is_recorded_replays_and_is_never_replaced(command, replay, monkeypatch, tmp_path):
    every = selection.cases
    monkeypatch.setattr(selection, "cases", lambda name: list(every(name))[:1])
    status, said, _ = command("record", tmp_path / "new/archive", "--device=cpu")
    assert (status, "Recorded 2 checkpoints" in said) == (0, True), said
    status, results, said = replay(tmp_path / "new/archive")
    assert [each["status"] for each in results.values()] == ["pass", "pass"], said
    assert command("record", tmp_path / "new/archive")[0] == 2
    assert command("record", tmp_path / "new/archive/archive.json")[0] == 2


def test_a_load_that_gives_other_state_or_other_losses_fails(replay, tmp_path):
    own, key = entry("torch_pipeline"), "optimizer/embed.weight/exp_avg"
    other_state = replace(
        own, name="torch_state", state=own.state | {key: own.state[key] * 1.0000002}
    )
    steps = (*own.steps[:-1], replace(own.steps[-1], loss=own.steps[-1].loss + 1e-3))
    dropout = entry("torch_generators")
    generator = dropout.state["rng/generator 1"][::-1]
    other_rng = replace(dropout, state=dropout.state | {"rng/generator 1": generator})
    folder = archive_of(
        tmp_path, other_state, replace(own, name="torch_losses", steps=steps), other_rng
    )
    status, results, _ = replay(folder)
    assert status == 1
    assert (results["torch_state"]["lost"], results["torch_generators"]["lost"]) == (
        ["optimizer"],
        ["rng"],
    )
    assert "at step 5: loss" in results["torch_losses"]["message"]


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def in_a_dcp_value(own, payload):
    """Overwrite the first value of a shard file by a zip of the same size with this pickle."""
    shard = own.files["__0_0.distcp"]
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as value:
        value.writestr("archive/data.pkl", payload)
    size = shard.index(b"PK\x05\x06") + 22
    return packed.getvalue().ljust(size, b"\0") + shard[size:]


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("torch_pipeline", ".metadata"),
        ("torch_pipeline", "__0_0.distcp"),
        ("paddle_one_rank", "0.metadata"),
        ("paddle_one_rank", "0_0.distcp"),
        ("paddle_one_rank", "rank-0.pdstates"),
        ("paddle_one_rank", "1_0.distcp"),
        ("paddle_layer_files", "rank-3.pdopt"),
    ],
)
def test_no_pickle_gets_to_a_framework_unchecked(command, tmp_path, name, file):
    own, payload = entry(name), pickle.dumps(MakesAFolder(tmp_path / "ran"))
    content = in_a_dcp_value(own, payload) if file.startswith("__") else payload
    folder = archive_of(tmp_path, with_file(own, file, content, tmp_path))
    status, _, said = command("replay", folder, "--out", tmp_path / "out")
    assert (status, said.count("\n"), "calls for 'posix.mkdir'" in said) == (2, 1, True), said
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("payload", "told"),
    [
        (b"ctorch.distributed.checkpoint.metadata\nos\n.", "calls for"),
        (b"cbuiltins\ngetattr\n(ctorch\nSize\nV__class__\ntR.", "asks for '__class__'"),
    ],
)
def test_an_allowed_name_is_no_way_to_another(command, tmp_path, payload, told):
    own = with_file(entry("torch_pipeline"), ".metadata", payload, tmp_path)
    status, _, said = command("replay", archive_of(tmp_path, own))
    assert (status, told in said) == (2, True), said


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def reword(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("file", "spoil", "told"),
    [
        ("torch_pipeline.zip", flip, "torch_pipeline.zip fails its checksum"),
        ("torch_pipeline.zip", Path.unlink, "torch_pipeline.zip is missing"),
        ("archive.json", Path.unlink, "is no archive"),
        ("archive.json", lambda path: path.write_text("[1]"), "is not the index"),
        ("archive.json", lambda path: path.write_text("{"), "truncated or damaged"),
        ("archive.json", lambda path: reword(path, '"loss": ', '"loss": 1'), "its own checksum"),
        ("archive.json", lambda path: reword(path, '"format": 1', '"format": 2'), "has format 2"),
    ],
)
def test_a_damaged_or_foreign_archive_gets_one_line(command, tmp_path, file, spoil, told):
    spoil(shutil.copytree(RELEASED, tmp_path / "archive") / file)
    status, _, said = command("replay", tmp_path / "archive", "--out", tmp_path / "out")
    assert (status, said.count("\n"), told in said) == (2, 1, True), said
    assert not (tmp_path / "out").exists()


def test_a_file_cannot_be_put_outside_its_checkpoint(command, tmp_path):
    own = entry("paddle_one_rank")
    folder = archive_of(tmp_path, replace(own, files=own.files | {"../../x": pickle.dumps(1)}))
    status, _, said = command("replay", folder)
    assert (status, "holds a file called '../../x'" in said) == (2, True), said


def test_an_index_that_git_gave_other_line_endings_still_opens(tmp_path):
    index = shutil.copytree(RELEASED, tmp_path / "archive") / "archive.json"
    index.write_text("\ufeff" + index.read_text(), newline="\r\n")
    assert len(files.read(index.parent)) == 4
