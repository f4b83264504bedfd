"""`sameloss convert` and `diff` on the files of a Torch trainer that we did not write."""

import argparse
import copy
import json
import os
import pickle
import resource

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from sameloss import save_portable
from sameloss.common.checkpoint.conversion import choosing, converting
from sameloss.common.checkpoint.manifest import list_files


class Net(nn.Module):
    """It has a tie, a buffer, square matrices, and layers of one shape."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(7, 4), nn.BatchNorm1d(4)
        self.q, self.k, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("mask", torch.ones(4), persistent=False)

    def forward(self, tokens):
        return self.head(self.k(self.q(self.norm(self.embed(tokens))).tanh()))


def trained(make=lambda model: torch.optim.AdamW(model.named_parameters()), steps=2):
    torch.manual_seed(0)
    optimizer = make(model := Net())
    for _ in range(steps):
        model(torch.arange(7)).square().mean().backward()
        optimizer.step()
    return model, optimizer


MODEL, OPTIMIZER = trained()
WEIGHTS, STATE = MODEL.state_dict(), OPTIMIZER.state_dict()
NUMBERED = trained(lambda model: torch.optim.AdamW(model.parameters()))[1].state_dict()
OTHER = {name: tensor + 1 for name, tensor in WEIGHTS.items()}


def prefixed(prefix):
    return {prefix + name: tensor for name, tensor in WEIGHTS.items()}


@pytest.fixture
def convert(command, tmp_path):
    """Saves what it is given, and converts that to `out`."""

    def run(saved, *options, mapping=None):
        torch.save(saved, tmp_path / "saved.pt")
        if mapping:
            (tmp_path / "mapping.json").write_text(json.dumps(mapping))
            options = (*options, "--mapping", tmp_path / "mapping.json")
        status, output, error = command(
            "convert", tmp_path / "saved.pt", tmp_path / "out", *options
        )
        assert (tmp_path / "out").exists() == (status == 0) and not [*tmp_path.glob(".*")], error
        assert (status, error.count("\n")) in ((0, 0), (2, 1))
        return output + error

    return run


def tensors_in(folder):
    files = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in file.items()}


def assert_is_as_saved_live(folder, mapping=None):
    save_portable(folder.with_name("live"), MODEL, OPTIMIZER, mapping=mapping)
    torch.testing.assert_close(
        tensors_in(folder), tensors_in(folder.with_name("live")), rtol=0, atol=0
    )


SAVED = {
    "usual": {"model": WEIGHTS, "optimizer": STATE, "step": 2, "best": torch.tensor(0.5)},
    "any keys": {"a": [{"net": WEIGHTS}], "state": {"b": STATE}, "losses": torch.ones(9)},
    "wrapped": {"state_dict": prefixed("module._orig_mod."), "optimizer_states": [STATE]},
    "at the top": {**WEIGHTS, "opt": STATE, "rng_state": torch.get_rng_state()},
    "with an average": {"ema": OTHER, "g": WEIGHTS, "o": STATE, "args": argparse.Namespace(lr=1)},
    "with a frozen model": {"vae": {"fc.weight": torch.ones(2, 2)}, "unet": WEIGHTS, "o": STATE},
    "with a stray tensor": {"best_model": WEIGHTS, "class_weights": torch.ones(7), "o": STATE},
    "with a copy": {"a": copy.deepcopy(WEIGHTS), "b": WEIGHTS, "o": STATE},
    "a pickled module": {"model": MODEL, "optimizer": STATE},
}


@pytest.mark.parametrize("name", SAVED)
def test_it_finds_the_model_and_the_optimizer_under_any_keys(convert, tmp_path, name):
    assert "AdamW, with the state of 7 parameters" in convert(SAVED[name])
    assert_is_as_saved_live(tmp_path / "out")


def test_it_lists_what_it_left_out(convert):
    rows = convert(SAVED["with an average"]).partition("Left out\n")[2].splitlines()
    assert [row.split()[0] for row in rows] == ["ema", "o.param_groups", "args"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loses_only_its_own_key(command, tmp_path):
    weights, state = get_state_dict(
        model := nn.ModuleDict({"model": MODEL}), torch.optim.SGD(model.parameters())
    )
    dcp.save({"app": {"model": weights, "optim": state}}, checkpoint_id=tmp_path / "dcp")
    assert "Optimizer: SGD," in command("convert", tmp_path / "dcp", tmp_path / "out")[1]
    assert set(tensors_in(tmp_path / "out")) == {f"parameters/model.{name}" for name in WEIGHTS}


def state_of(kind):
    return trained(lambda model: kind(model.parameters()))[1].state_dict()


RMSPROP = state_of(torch.optim.RMSprop)
STRANGER = copy.deepcopy(STATE)
STRANGER["param_groups"][0]["param_names"][0] = "table.weight"
WITH_MASTER = copy.deepcopy(STATE)
WITH_MASTER["state"][0]["master"] = OTHER["embed.weight"]


@pytest.mark.parametrize(
    ("saved", "told", "helps"),
    [
        ({"G": WEIGHTS, "D": OTHER}, "several models, in `G`, `D`", {"model": "G"}),
        (
            {"m": WEIGHTS, "a": STATE, "b": STATE},
            "several optimizers, in `a`, `b`",
            {"optimizer": "b"},
        ),
        ({"m": WEIGHTS, "o": RMSPROP}, "keeps square_avg, and is no SGD", {"optimizer": ""}),
        ({"m": WEIGHTS, "o": state_of(torch.optim.RAdam)}, "is no SGD", None),
        ({"m": WEIGHTS, "a": STATE, "b": state_of(torch.optim.Adafactor)}, "several opt", None),
        ({**WEIGHTS, "b": OTHER, "o": NUMBERED}, "several models", {"model": "b"}),
        ({"m": {"position": torch.ones(3), "encoder": WEIGHTS}}, "several models", {"model": "m"}),
        ({"m": WEIGHTS, "o": STRANGER}, "do not show which weights", {"optimizer": ""}),
        ({"m": WEIGHTS, "o": WITH_MASTER}, "copy of embed.weight is not that", {"optimizer": ""}),
        ({"m": {"fc.weight": torch.ones(3)}, "o": NUMBERED}, "shapes that the model lacks", None),
        ({"optimizer": STATE}, "holds no weights", None),
        (torch.ones(3), "a tensor with no name", None),
        ({"fc.weight": torch.eye(3).to_sparse()}, "fc.weight is no plain tensor", None),
        ({"fc.weight": torch.ones(3, device="meta")}, "on the meta device", None),
        ({"fc.weight": torch.ones(3, dtype=torch.complex128)}, "complex128, which", None),
    ],
)
def test_it_refuses_what_the_files_do_not_settle(convert, saved, told, helps):
    assert told in convert(saved)
    assert not helps or convert(saved, mapping={"files": helps}).startswith("Wrote")


def test_numbers_get_their_owners_from_the_mapping_and_not_from_their_order(convert, tmp_path):
    names = [name for name, _ in MODEL.named_parameters()][::-1]
    state = trained(lambda model: torch.optim.AdamW([*model.parameters()][::-1]))[1].state_dict()
    saved = {"model": WEIGHTS, "optimizer": state}
    assert "has 7 parameters" in convert(saved, mapping={"files": {"owners": names[1:]}})
    assert "[7, 4], and its exp_avg" in convert(saved, mapping={"files": {"owners": names[::-1]}})
    convert(saved, mapping={"files": {"owners": names}})
    assert_is_as_saved_live(tmp_path / "out")
    assert "only numbers" in convert(saved, "--force")
    assert "optimizer/#0/exp_avg" in tensors_in(tmp_path / "out")


def test_a_mapping_rearranges_the_weights_and_their_state(convert, tmp_path):
    rules = {"q.{p} + k.{p}": {"parts": ["qk.{p}"], "groups": 2}, "norm.{p}": "bn.{p}"}
    assert "only numbers" in convert({"model": WEIGHTS, "o": NUMBERED}, mapping=rules)
    assert "applies to no tensor" in convert(SAVED["usual"], mapping={"tpyo": "a"})
    convert(SAVED["usual"], mapping=rules)
    assert_is_as_saved_live(tmp_path / "out", tmp_path / "mapping.json")


def test_a_mapping_that_would_do_nothing_is_refused(convert):
    saved = {"fc.weight": torch.ones(2, 2), "experts.up": torch.ones(3, 2, 2)}
    for pattern, told in (("fx.{p}", "applies to no tensor"), ("experts.up", "is for matrices")):
        assert told in convert(saved, mapping={"files": {"transposed": {pattern: True}}})
    assert "groups need several" in convert(saved, mapping={"a": {"parts": ["b"], "groups": 2}})


SQUARE = torch.arange(9.0).reshape(3, 3)


def save_as_paddle(path, matrix):
    """A pickle of arrays is what `paddle.save` makes of arrays."""
    path.write_bytes(pickle.dumps({"fc.weight": matrix.numpy()}))
    return path


def test_safetensors_of_no_known_framework_need_their_orientation(command, tmp_path):
    safetensors.torch.save_file({"fc.weight": SQUARE}, path := tmp_path / "a.safetensors")
    arguments = "convert", path, tmp_path / "out", "--to", "safetensors"
    assert "do not say which way to read fc.weight" in command(*arguments)[2]
    (tmp_path / "m.toml").write_text('files.transposed."{p}" = true')
    assert command(*arguments, "--mapping", tmp_path / "m.toml")[0] == 0
    assert tensors_in(tmp_path / "out")["fc.weight"].equal(SQUARE.T)


def test_diff_tells_a_square_matrix_that_a_port_did_not_transpose(command, tmp_path):
    torch.save({"fc.weight": SQUARE}, original := tmp_path / "a.pt")
    (mapping := tmp_path / "m.toml").write_text('files.transposed."{p}" = true')
    command("convert", original, tmp_path / "original")
    for status, matrix in enumerate((SQUARE.T, SQUARE)):
        port = save_as_paddle(tmp_path / f"{status}.pdparams", matrix)
        command("convert", port, converted := tmp_path / f"port{status}")
        for pair in (original, port), (port, original), (tmp_path / "original", converted):
            assert command("diff", *pair, "--mapping", mapping)[0] == status
        found, output, _ = command("diff", tmp_path / "original", converted)
        assert (found, "weights are the same" in output) == (2, False)


def test_one_ranks_file_is_not_taken_for_the_model(command, tmp_path):
    for rank in range(2):
        torch.save({"fc.weight": SQUARE + rank}, path := tmp_path / f"model_tp{rank}.pt")
    assert "convert their folder" in command("convert", path, tmp_path / "out")[2]


def test_a_layers_buffer_stays_though_it_is_named_like_a_generator(convert, tmp_path):
    bits = torch.arange(3, dtype=torch.uint8)
    buffers = {"generator.mask": bits, "noise.rng_state": bits + 1}
    convert(WEIGHTS | buffers | {"rng_states": [bits], "rng": {"cpu": bits}}, "--to=safetensors")
    assert tensors_in(tmp_path / "out").keys() - WEIGHTS.keys() == buffers.keys()


def test_choosing_among_many_saves_tries_few_pairs(convert, monkeypatch):
    tried, fits = [], choosing.fits
    monkeypatch.setattr(choosing, "fits", lambda *pair: tried.append(pair) or fits(*pair))
    saves = {f"save{n}": {"m": {"w": torch.ones(3)}, "o": STATE} for n in range(20)}
    saves |= {f"other{n}": {"m": WEIGHTS, "o": STATE} for n in range(20)}
    assert "several optimizers" in convert(saves)
    assert len(tried) <= 3 * len(saves)


def test_paddles_optimizer_goes_with_the_weights_of_its_name(command, tmp_path):
    (run := tmp_path / "run").mkdir()
    for name, scale in (("first", 1), ("final", 2)):
        save_as_paddle(run / f"{name}.pdparams", SQUARE * scale)
        (run / f"{name}.pdopt").write_bytes(
            pickle.dumps({"fc.weight.velocity_0": SQUARE.numpy() * scale})
        )
    (tmp_path / "m.toml").write_text('files.model = "final.pdparams"')
    for source, options in (run, ["--mapping", tmp_path / "m.toml"]), (run / "final.pdparams", []):
        assert command("convert", source, tmp_path / "out", "--force", *options)[0] == 0
        assert tensors_in(tmp_path / "out")["optimizer/fc.weight/momentum"].equal(SQUARE * 2)


def test_the_weights_alone_come_in_shards_with_an_index(convert, tmp_path, monkeypatch):
    monkeypatch.setattr(converting, "MAX_SHARD", 150)
    output = convert({"m": WEIGHTS, "o": RMSPROP}, "--to", "safetensors")
    assert "Left out\n  o " in output
    torch.testing.assert_close(tensors_in(tmp_path / "out"), dict(WEIGHTS), rtol=0, atol=0)
    places = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    assert places.keys() == WEIGHTS.keys() and len(set(places.values())) == 4
    assert all(n in safetensors.torch.load_file(tmp_path / "out" / f) for n, f in places.items())


@pytest.mark.parametrize("form", ["portable", "safetensors"])
def test_no_file_of_the_users_is_replaced(convert, command, tmp_path, form):
    convert(WEIGHTS, "--to", form)
    again = "convert", tmp_path / "saved.pt", tmp_path / "out", "--to", form
    assert "exists" in command(*again)[2]
    (tmp_path / "out/notes").write_text("mine")
    before = list_files(tmp_path)
    assert command(*again, "--force")[0] == 2
    assert command(*again[:2], tmp_path / "saved.pt", "--force", "--to", form)[0] == 2
    assert list_files(tmp_path) == before


@pytest.mark.parametrize("form", ["portable", "safetensors"])
def test_a_full_disk_or_a_changed_bit_leaves_nothing(command, tmp_path, form):
    torch.save({"fc.weight": torch.ones(300, 300)}, path := tmp_path / "saved.pt")
    arguments, limits = (
        (path, tmp_path / "out", "--to", form),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        error = command("convert", *arguments)[2]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write" in error
    raw = bytearray(path.read_bytes())
    raw[len(raw) // 2] ^= 1
    path.write_bytes(raw)
    assert "saved.pt fails its checksum" in command("convert", *arguments)[2]
    assert os.listdir(tmp_path) == ["saved.pt"]


def test_what_a_killed_conversion_left_is_cleared(convert, tmp_path):
    (tmp_path / ".out.partial").mkdir()
    (tmp_path / ".out.partial/model-00001-of-00002.safetensors").write_text("half")
    convert(WEIGHTS, "--to", "safetensors")
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]


@pytest.mark.parametrize(
    ("saved", "status", "told"),
    [
        (SAVED["any keys"], 0, "The weights are the same, in 11 tensors.\nSame: "),
        (WEIGHTS, 1, "The weights are the same, in 11 tensors.\nDifferent: 21 changes"),
        ({"m": WEIGHTS, "o": NUMBERED}, 2, "The weights are the same, in 11 tensors.\nCannot tell"),
        ({"m": WEIGHTS | {"q.weight": MODEL.q.weight.T}, "o": STATE}, 1, "is transposed"),
        ({"m": WEIGHTS | {"head.weight": OTHER["head.weight"]}, "o": STATE}, 1, "parameters/head"),
        ({"m": WEIGHTS, "o": trained(steps=1)[1].state_dict()}, 1, "optimizer/k.bias/exp_avg"),
    ],
)
def test_diff_compares_a_portable_model_with_anyones(command, tmp_path, saved, status, told):
    torch.save(saved, tmp_path / "saved.pt")
    save_portable(tmp_path / "live", MODEL, OPTIMIZER)
    for pair in (("saved.pt", "live"), ("live", "saved.pt")):
        found, output, _ = command("diff", *(tmp_path / name for name in pair))
        assert (found, told in output) == (status, True), output
        assert ("weights are the same" in output) == (not told.startswith(("is", "parameters")))


def test_diff_takes_a_mapping_for_either_side(command, tmp_path):
    fused = torch.stack([MODEL.q.weight.view(2, 2, 4), MODEL.k.weight.view(2, 2, 4)], 1)
    torch.save({"qk.weight": fused.reshape(8, 4)}, tmp_path / "fused.pt")
    torch.save({"model": {n: WEIGHTS[n] for n in ("q.weight", "k.weight")}}, tmp_path / "split.pt")
    for groups, status, told in ((2, 0, "weights are the same"), (1, 1, "same rows are there in")):
        rule = f'"q.weight + k.weight" = {{parts = ["qk.weight"], groups = {groups}}}'
        (tmp_path / "m.toml").write_text(rule)
        for pair in (("fused.pt", "split.pt"), ("split.pt", "fused.pt")):
            paths = (tmp_path / name for name in pair)
            found, output, _ = command("diff", *paths, "--mapping", tmp_path / "m.toml")
            assert (found, told in output) == (status, True), output
