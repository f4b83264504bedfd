"""`sameloss inspect` on files of one's own: its summary, its verdict, and hostile pickles."""

import argparse
import json
import os
import pickle
import pty
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

FLOATS = ("float64", "float32", "float16", "bfloat16", "complex64", "float8_e5m2")
WITHOUT_INFINITY = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")


@pytest.fixture
def saved(tmp_path):
    def save(state, name="my state.pt"):
        torch.save(state, tmp_path / name)
        return tmp_path / name

    return save


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("dtype", FLOATS + WITHOUT_INFINITY)
def test_nan_and_infinities_are_found_in_every_type(saved, command, dtype, sign):
    def with_last(value):
        return torch.tensor([1.0, -2.0] * 150_000 + [sign * value]).to(getattr(torch, dtype))

    state = {"fine": with_last(2.0), "bad": with_last(torch.nan)}
    state |= {"large": with_last(torch.inf)} if dtype in FLOATS else {}
    status, output, _ = command("inspect", saved(state), "--json")
    tensors = json.loads(output)["tensors"]
    counts = {name: (each["nan"], each["infinite"]) for name, each in tensors.items()}
    right = {"fine": (0, 0), "bad": (1, 0), "large": (0, 1)}
    assert (status, counts) == (1, {name: right[name] for name in state})


def test_only_nan_is_red_and_it_is_named_with_its_file(saved, command):
    state = {"mask": torch.tensor([0, -torch.inf]), "bias": -torch.zeros(2), "w": torch.ones(2)}
    status, output, _ = command("inspect", saved(state))
    assert status == 0
    assert "Infinite (1)\n  mask  1 in my state.pt\n\nAll zero (1)\n  bias  float32 [2]" in output
    status, output, _ = command("inspect", saved(state | {"w": torch.full((3,), torch.nan)}))
    assert (status, "NaN (1)\n  w  3 in my state.pt" in output) == (1, True)


@pytest.mark.parametrize("view", [slice(None), slice(5, 9)])
def test_a_flipped_bit_is_named_even_outside_a_view(saved, command, view):
    path = saved({"first": torch.zeros(9), "table": torch.full((400_000,), 3.0)[view]})
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    torch.load(path)  # Torch itself does not notice
    status, output, error = command("inspect", path)
    assert (status, error) == (2, f"sameloss: {path} fails its checksum, in table\n")
    assert "Integrity: DAMAGED" in output
    assert json.loads(command("inspect", path, "--json")[1])["tensors"]["table"]["damaged"]
    assert command("diff", path, path)[0] == 2


def test_it_says_where_there_are_no_checksums(saved, command, tmp_path):
    assert "no checksums" not in command("inspect", saved({"w": torch.ones(2)}))[1]
    torch.serialization.set_crc32_options(False)
    try:
        without = saved({"w": torch.ones(2)})
    finally:
        torch.serialization.set_crc32_options(True)
    safetensors.torch.save_file({"w": torch.ones(2)}, renamed := tmp_path / "weights.dat")
    for path in (without, renamed):
        status, output, _ = command("inspect", path)
        assert (status, "There are no checksums" in output) == (0, True)


def test_settings_are_not_taken_for_state(saved, command):
    state = {"generator.conv.weight": torch.ones(4), "optimizer": None, "lr_schedulers": []}
    state |= {"args": argparse.Namespace(lr_scheduler_type="linear", rng_types=[], scaler=None)}
    output = command("inspect", saved(state))[1]
    assert "State: weights. Not found: optimizer, scheduler, generators, scaler." in output


def test_tied_weights_count_once_and_long_lists_fold(saved, command):
    table = torch.ones(10, 10)
    state = {"embed": table, "head": table} | {f"layers.{n}.w": torch.ones(2) for n in range(500)}
    path = saved(state | {"\x1b[2J\udcff": 1})
    output = command("inspect", path)[1]
    assert "Parameters: 1,100," in output and "layers.*.w (x500)" in output
    assert len(output.splitlines()) < 20 and "\x1b" not in output
    assert len(json.loads(command("inspect", path, "--json")[1])["tensors"]) == 502


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_what_a_file_names_is_shown_and_not_run(saved, command, tmp_path):
    path = saved({"trap": Trap(tmp_path / "sprung"), "model": torch.nn.Linear(2, 3)})
    status, output, _ = command("inspect", path)
    assert (status, "posix.mkdir('" in output, (tmp_path / "sprung").exists()) == (0, True, False)
    assert "model._parameters.weight  float32 [3, 2]" in output


def _doubling(kind, times):
    nested = kind((1.5, None))
    for _ in range(times):
        nested = kind((nested, nested))
    return nested


HOSTILE = {
    "a list that doubles": pickle.dumps(_doubling(list, 60), 2),
    "a key that doubles": b"\x80\x02}" + pickle.dumps(_doubling(tuple, 60), 2)[2:-1] + b"Ns.",
    "a deep key": b"\x80\x02}N" + b"\x85" * 200_000 + b"Ns.",
    "a deep list": b"\x80\x02" + b"]" * 50_000 + b"a" * 49_999 + b".",
    "a huge bytearray": b"\x80\x05\x96" + (1 << 40).to_bytes(8, "little") + b".",
    "a huge text": b"\x80\x04\x8d" + (1 << 40).to_bytes(8, "little") + b".",
    "a huge frame": b"\x80\x04\x95" + (1 << 40).to_bytes(8, "little") + b"]",
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_pickle_is_refused_at_once(command, tmp_path, name):
    (path := tmp_path / "model.pdparams").write_bytes(HOSTILE[name])
    status, _, error = command("inspect", path)
    assert (status, error.count("\n"), "MemoryError" in error) == (2, 1, False)


def test_a_tensor_that_expands_beyond_the_limit_is_refused(saved, command):
    status, _, error = command("inspect", saved(torch.ones(1).expand(1 << 20, 1 << 20)))
    assert (status, "expands to over 256 MiB" in error) == (2, True)


def test_an_index_may_not_point_outside_its_folder(saved, command, tmp_path):
    saved({"w": torch.ones(1)}, "outside.bin")
    (index := tmp_path / "in/pytorch_model.bin.index.json").parent.mkdir()
    index.write_text(json.dumps({"weight_map": {"w": "../outside.bin"}}), "utf-8-sig")
    assert "points outside its folder" in command("inspect", index.parent)[2]


def test_paddles_slices_of_a_large_tensor_are_joined(command, tmp_path):
    table = np.arange(6, dtype="float32")
    slices = {"w": {"OriginShape": (2, 3), "slices": ["w@@.0", "w@@.1"]}}
    cut = {"w@@.0": table[:4], "w@@.1": table[4:], "UnpackBigParamInfor@@": slices}
    (tmp_path / "cut").write_bytes(pickle.dumps(cut, 2))
    (tmp_path / "whole").write_bytes(pickle.dumps({"w": table.reshape(2, 3).astype(">f4")}, 4))
    assert command("diff", tmp_path / "cut", tmp_path / "whole")[0] == 0


@pytest.mark.parametrize(("content", "told"), [(b"", "is empty"), (b"<html>", "no format that")])
def test_a_file_that_is_not_what_its_name_says_spoils_its_folder(saved, command, content, told):
    folder = saved({"w": torch.ones(1)}, "model.pt").parent
    (folder / "notes.txt").write_bytes(content)
    assert "Not read: notes.txt." in command("inspect", folder)[1]
    (folder / "OPTIMIZER.PT").write_bytes(content)
    status, _, error = command("inspect", folder)
    assert (status, told in error, "OPTIMIZER.PT" in error) == (2, True, True)


def test_it_needs_no_framework_and_shows_a_bar_only_in_a_terminal(saved):
    code = "import sys; sys.modules.update(torch=None, paddle=None); import sameloss.__main__ as m"
    line = [sys.executable, "-c", f"{code}; sys.exit(m.main())", "inspect", saved(torch.ones(9))]
    assert subprocess.run(line, capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    with open(screen, "rb", 0) as shown, open(terminal, "wb"):
        variables = os.environ | {"TERM": "xterm"}
        subprocess.run(line, stdout=subprocess.PIPE, stderr=terminal, env=variables, check=True)
        assert b"36 bytes" in shown.read(1 << 16)
