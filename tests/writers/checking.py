"""Holds `inspect` and `diff` against the checkpoints that a script of this folder wrote."""

import hashlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from sameloss.common.checkpoint.inspection.kinds import summarise
from sameloss.common.checkpoint.inspection.names import NEEDED_JSON
from sameloss.common.checkpoint.inspection.opening import open_checkpoint
from sameloss.common.checkpoint.mapping.files import load_mapping


def write(python, script, out):
    done = subprocess.run(
        [python, Path(__file__).with_name(f"by_{script}.py"), out],
        cwd=out,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))},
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
        check_contents(path, loaded, command)
        _check_damage(path, loaded["facts"], command, scratch / note.stem / path.name)
        if loaded["facts"].get("writer") and "optimizer" in loaded["facts"].get("state", ()):
            _check_conversion(path, command, scratch / note.stem / "converted")


def check_joined(note):
    """Hold the whole tensors of fleet's ranks against a note. Its mapping lies beside it."""
    path, loaded = note.with_suffix(""), json.loads(note.read_text())
    mapping = note.with_suffix(".toml")
    storage = load_mapping(mapping if mapping.exists() else None).storage
    found = open_checkpoint(path, storage)
    unjoined = found.unjoined_weights if storage.optimizer == "" else found.unjoined
    assert (found.errors, found.unusable, unjoined) == ([], [], []), path
    tensors = {
        name: [each.dtype, list(each.shape), hashlib.sha256(each.read().tobytes()).hexdigest()]
        for name, each in found.contents.tensors.items()
        if ".pdopt/" not in name  # where the mapping leaves the optimizer out
    }
    assert tensors == loaded["tensors"], path
    summary = summarise(found.contents)
    assert summary.parameters == loaded["facts"]["parameters"], path
    assert [kind for kind, names in summary.kinds.items() if names] == loaded["facts"]["state"]
    assert set(found.contents.files) >= {p for p in path.rglob("*.pd*") if p.is_file()}, path


def check_contents(path, loaded, command):
    status, output, error = command("inspect", path, "--json")
    assert (status, error) == (0, ""), path
    found, facts, tensors = json.loads(output), loaded["facts"], {}
    for name, tensor in open_checkpoint(path).contents.tensors.items():
        raw = tensor.read().tobytes()
        assert raw == b"".join(block.tobytes() for block in tensor.blocks()), (path, name)
        tensors[name] = [tensor.dtype, list(tensor.shape), hashlib.sha256(raw).hexdigest()]
    # The loaders' objects are not looked into, and may hold further tensors.
    assert {name: tensors.get(name) for name in loaded["tensors"]} == loaded["tensors"], path
    further = tensors.keys() - loaded["tensors"].keys()
    assert all(re.match(facts.get("others", "$"), name) for name in further), (path, further)
    values = {name: found["values"].get(name, "absent") for name in loaded["values"]}
    assert values == loaded["values"], path
    found["state"] = [kind for kind, is_there in found["state"].items() if is_there]
    for fact in facts.keys() & found.keys():
        assert found[fact] == facts[fact], (path, fact)
    assert found["format"].startswith(facts.get("writer", "")), path
    return found


def _check_conversion(path, command, target):
    """A trainer's checkpoint needs no mapping, and brings its optimizer's state."""
    status, output, error = command("convert", path, target)
    assert status == 0 and re.search(r"with the state of [1-9]", output), (path, output, error)
    assert command("diff", path, target)[0] == 0, path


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
