"""`sameloss convert` on the rank files that real libraries wrote, against what their ranks held."""

import hashlib
import json
import re
from pathlib import Path

import pytest

from sameloss.common.checkpoint import portable_model

NOTES = sorted((Path(__file__).parents[1] / "samples").rglob("*.loaded"))
SLOTS = {"exp_avg": "exp_avg|moment1_0", "exp_avg_sq": "exp_avg_sq|moment2_0", "": "master|w_0"}


@pytest.mark.parametrize("note", NOTES, ids=lambda note: note.stem)
def test_each_weight_and_moment_arrives_under_its_name(command, tmp_path, note):
    source, mapping = note.parent / note.stem.replace(":", "/"), note.with_suffix(".toml")
    options = ["--mapping", mapping] if mapping.exists() else []
    status, _, error = command("convert", source, tmp_path / "out", *options)
    assert (status, error) == (0, "")
    about, contents = portable_model.read(tmp_path / "out")
    held = {name: each[2] for name, each in json.loads(note.read_text())["tensors"].items()}
    compared = 0
    for key, tensor in contents.tensors.items():
        _, name, slot = (*key.split("/"), "")[:3]
        if slot in SLOTS and name not in about.tied:
            own = re.compile(
                rf"optimizer[./](state\.)?{re.escape(name.lstrip('#'))}\.({SLOTS[slot]})"
            )
            weights = [each for each in held if re.fullmatch(rf"(\w+[./])?{re.escape(name)}", each)]
            right = [*filter(own.fullmatch, held), *weights][0]
            values = tensor.read().T if name in about.in_out else tensor.read()
            assert hashlib.sha256(values.tobytes()).hexdigest() == held[right], key
            compared += bool(slot)
    assert compared or not any("optimizer" in name for name in held)
