"""Holds `inspect` and `diff` against the checkpoints that a script of this folder wrote."""

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

from sameloss.common.checkpoint.inspection.names import NEEDED_JSON
from sameloss.common.checkpoint.inspection.opening import open_checkpoint


def write(python, script, out):
    done = subprocess.run(
        [python, Path(__file__).with_name(f"by_{script}.py"), out],
        cwd=out,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},  # for `trainers`
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return out


def check_all(out, command, scratch):
    notes = sorted(out.glob("*.loaded"))
    assert notes
    for note in notes:
        path, loaded = out / note.stem.replace(":", "/"), json.loads(note.read_text())
        _check_contents(path, loaded, command)
        _check_damage(path, loaded["facts"], command, scratch / note.stem / path.name)


def _check_contents(path, loaded, command):
    status, output, error = command("inspect", path, "--json")
    assert (status, error) == (0, ""), path
    found, facts, tensors = json.loads(output), loaded["facts"], {}
    for name, tensor in open_checkpoint(path).contents.tensors.items():
        raw = tensor.read().tobytes()
        assert raw == b"".join(block.tobytes() for block in tensor.blocks()), (path, name)
        tensors[name] = [tensor.dtype, list(tensor.shape), hashlib.sha256(raw).hexdigest()]
    # The loaders' objects are not looked into, and may hold further tensors.
    assert {name: tensors.get(name) for name in loaded["tensors"]} == loaded["tensors"], path
    assert len(tensors) == len(loaded["tensors"]), (path, tensors.keys() - loaded["tensors"].keys())
    values = {name: found["values"].get(name, "absent") for name in loaded["values"]}
    assert values == loaded["values"], path
    found["state"] = [kind for kind, is_there in found["state"].items() if is_there]
    for fact in facts.keys() & found.keys():
        assert found[fact] == facts[fact], (path, fact)
    assert found["format"].startswith(facts.get("writer", "")), path


def _check_damage(path, facts, command, copy):
    copy.parent.mkdir()
    (shutil.copytree if path.is_dir() else shutil.copy)(path, copy)
    assert command("diff", path, copy)[0] == 0, path
    for file, kind in open_checkpoint(copy).contents.files.items():
        is_side_file = kind == "json" and not NEEDED_JSON.search(file.name)
        if not is_side_file and len(content := file.read_bytes()) > 8:
            os.truncate(file, len(content) - 4)
            for status, _, error in (command("inspect", copy), command("diff", path, copy)):
                assert (status, file.name in error) == (2, True), (file, error)
            file.write_bytes(content)
    if last := facts.get("last"):
        (copy / last).unlink()
        status, _, error = command("inspect", copy)
        assert (status, f"{last} is missing: the save is unfinished" in error) == (2, True), path
