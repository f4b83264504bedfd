"""Rarer valid files: each is read rightly, or refused by its true name and never called damaged."""

import dataclasses
import gzip
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.testing._internal.two_tensor import TwoTensor

from sameloss.common.checkpoint import formats

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.arange(6.0).reshape(2, 3)
TURNED = np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0)
Z = torch.tensor([1 + 2j, -3j])


class Trainer:
    @dataclasses.dataclass
    class Config:
        rate: float = 0.1


def by_hand(path, dtype, shape, padding=b""):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, 3]}
    header = padding + json.dumps({"w": entry}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + b"abc")
    assert safetensors.deserialize(path.read_bytes())


def without_data(path):
    with torch.serialization.skip_data():
        torch.save({"w": X}, path)


def scripted(path):
    torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), path)


def exported(path):
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),)), path)


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("set/data/first.txt", "text")


# Each file's name, with what writes it and what it must be called.
REFUSED = {
    "scripted.pt": (scripted, "a TorchScript archive"),
    "exported.pt2": (exported, "a PT2 archive"),
    "skipped.pt": (without_data, "`skip_data`"),
    "axes.pt": (lambda at: torch.save(torch.ones([1] * 33), at), "over 32 axes"),
    "mask.pt": (lambda at: torch.save(torch.ones(1).expand(1 << 27), at), "over 256 MiB"),
    "f6.safetensors": (lambda at: by_hand(at, "F6_E2M3", [4]), "F6_E2M3"),
    "f4.safetensors": (lambda at: by_hand(at, "F4", [2, 3]), "type F4"),
    "weights.npz": (lambda at: np.savez(at, w=X), "a NumPy archive"),
    "weights.npy": (lambda at: np.save(at, X), "a NumPy array"),
    "plain.pkl": (lambda at: at.write_bytes(pickle.dumps(X)), "a plain pickle of Torch's"),
    "packed.pt": (lambda at: at.write_bytes(gzip.compress(b"x")), "a gzip archive"),
    "data.zip": (zipped, "a zip archive"),
    "model.safetensors": (
        lambda at: at.write_text("version https://git-lfs.github.com/spec/v1\n"),
        "a Git LFS pointer",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_valid_file_that_is_not_read_is_refused_by_its_name(command, tmp_path, name):
    write, told = REFUSED[name]
    write(path := tmp_path / name)
    for arguments in (("inspect", path), ("inspect", tmp_path), ("diff", path, path)):
        status, output, error = command(*arguments)
        assert (status, told in error, "damaged" in (output + error).lower()) == (2, True, False)
    found = json.loads(command("inspect", path, "--json")[1])
    assert (found["status"], found["damage"], len(found["refused"])) == ("refused", [], 1)


def test_an_export_beside_the_weights_is_named_and_a_cut_one_is_damage(command, tmp_path):
    torch.save({"w": X}, tmp_path / "model.pt")
    scripted(export := tmp_path / "scripted.pt")
    assert formats.recognise(export)
    status, output, _ = command("inspect", tmp_path)
    assert (status, "scripted.pt is a TorchScript archive" in output) == (0, True)
    assert command("diff", tmp_path, tmp_path)[0] == 0
    export.write_bytes(export.read_bytes()[:-30])
    status, _, error = command("inspect", tmp_path)
    assert (status, "scripted.pt is truncated" in error) == (2, True)


def test_a_refused_file_leaves_the_verdict_open_and_the_rest_is_read(command, tmp_path):
    torch.save({"w": X}, tmp_path / "model.pt")
    without_data(tmp_path / "ema.pt")
    status, output, _ = command("inspect", tmp_path)
    assert (status, "Integrity: unknown" in output, "w  float32" in output) == (2, True, True)
    status, output, _ = command("diff", tmp_path, tmp_path)
    assert (status, "Cannot tell, with 1 file not read: 1 tensor" in output) == (2, True)


# Each gives a view, and a plain tensor with the same values.
VIEWS = {
    "conj and neg": lambda: (torch._neg_view(Z.conj()), -Z.conj().resolve_conj()),
    "bf16 neg": lambda: (torch._neg_view(X.bfloat16()), -X.bfloat16()),
    "complex32 conj": lambda: (Z.chalf().conj(), Z.conj().resolve_conj().chalf()),
    "complex32 neg": lambda: (torch._neg_view(Z.chalf()), (-Z).chalf()),
    "turned array": lambda: (TURNED, TURNED.copy()),
}


@pytest.mark.parametrize("name", VIEWS)
def test_what_is_saved_with_a_flag_or_an_order_has_its_true_values(command, tmp_path, name):
    saved, plain = VIEWS[name]()
    torch.save({"w": saved}, tmp_path / "saved.pt", pickle_protocol=5)
    torch.save({"w": plain}, tmp_path / "plain.pt")
    status, output, _ = command("diff", tmp_path / "saved.pt", tmp_path / "plain.pt")
    assert (status, "Same: 1 tensor" in output) == (0, True), output


def test_rarer_types_classes_and_subclasses_are_read(command, tmp_path):
    bits = ("bits1x8", "bits2x4", "bits4x2")
    state = {name: torch.ones(8, dtype=torch.uint8).view(getattr(torch, name)) for name in bits}
    state |= {"packed": torch.quantize_per_tensor(X, 0.1, 0, torch.quint4x2)}
    torch.save(state | {"config": Trainer.Config()}, tmp_path / "model.pt")
    dcp.save({"w": TwoTensor(X, -X)}, checkpoint_id=tmp_path / "subclass", no_dist=True)
    by_hand(tmp_path / "spaced.safetensors", "U8", [3], padding=b" ")
    (tmp_path / "old.pkl").write_bytes(pickle.dumps({"w": X.numpy()}, 0))
    status, output, _ = command("inspect", tmp_path, "--json")
    found = json.loads(output)
    assert (status, found["values"]["config.rate"]) == (0, 0.1)
    assert found["values"]["config"]["record"].endswith("Trainer.Config()")
    assert {name: each["dtype"] for name, each in found["tensors"].items()} == {
        **{name: name for name in bits},
        "packed.0": "quint4x2",
        "old/w": "float32",
        "spaced/w": "uint8",
        "subclass/w.a": "float32",
        "subclass/w.b": "float32",
    }


def test_diff_compares_the_metadata_of_safetensors(command, tmp_path):
    for name, metadata in (("a", {"step": "1"}), ("b", {"step": "2"}), ("c", {"format": "pt"})):
        safetensors.torch.save_file({"w": X}, tmp_path / name, metadata)
    status, output, _ = command("diff", tmp_path / "a", tmp_path / "b")
    assert (status, "__metadata__.step  '1' -> '2'" in output) == (1, True)
    torch.save({"w": X}, tmp_path / "d")
    assert command("diff", tmp_path / "c", tmp_path / "d")[0] == 0
