"""Which of Torch's files are ranks, and what becomes of the plain tensors in them."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from sameloss.common.checkpoint.inspection.opening import open_checkpoint
from sameloss.common.checkpoint.mapping.storage import Storage

VERL = Path(__file__).parents[1] / "samples/verl-fsdp2"
W = torch.arange(16.0).reshape(4, 4)
MODEL, HALVES = {"fc.weight": W}, [{"fc.weight": each.clone()} for each in W.chunk(2)]
SPLIT = {"split": {"{a}.weight": 0}}


@pytest.fixture
def saved(tmp_path):
    def save(files):
        for name, state in files.items():
            (path := tmp_path / "saved" / name).parent.mkdir(parents=True, exist_ok=True)
            torch.save(state, path)
        return tmp_path / "saved"

    return save


@pytest.fixture
def weights(command, tmp_path):
    """The converted weights, or why there are none."""

    def convert(folder, **table):
        (mapping := tmp_path / "m.json").write_text(json.dumps({"files": table}))
        options = "--to=safetensors", "--force", "--mapping", mapping
        status, _, error = command("convert", folder, tmp_path / "out", *options)
        found = {} if status else safetensors.torch.load_file(tmp_path / "out/model.safetensors")
        return error if status else listed(found)

    return convert


@pytest.fixture
def sharded(tmp_path):
    """Saves W as a DTensor of two ranks, with what `beside` gives for each."""

    def save(name, beside=lambda rank: {}, scale=1):
        (folder := tmp_path / "saved").mkdir(exist_ok=True)
        for rank in range(2):
            dist.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
            try:
                local, mesh = scale * W.chunk(2)[rank], init_device_mesh("cpu", (2,))
                state = {"fc.weight": DTensor.from_local(local, mesh, [Shard(0)])}
                torch.save(state | beside(rank), folder / name.format(rank))
            finally:
                dist.destroy_process_group()
        return folder

    return save


def listed(state):
    return {name: each.tolist() for name, each in state.items()}


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("model_rank{rank}.pt", {"tp": 2}),
        ("model_tp{tp}_dp{dp}.pt", {}),
        ("dp_{dp}/model_mp{tp}.pt", {}),
        ("ckpt_tp2_rank{rank}.pt", {"tp": 2}),
        ("ckpt_rank{tp}.pt", {}),
        ("ckpt_rank{tp}_dp{dp}.pt", {"tp": 2}),
    ],
)
def test_a_split_goes_along_tp_and_replicas_are_compared(saved, weights, name, table):
    files = {name.format(rank=n, tp=n % 2, dp=n // 2): HALVES[n % 2] for n in range(4)}
    assert weights(saved(files), **SPLIT, **table) == listed(MODEL)
    if len(files) == 4:
        folder = saved({max(files): {"fc.weight": -W[2:]}})
        assert "replicas of fc.weight differ" in weights(folder, **SPLIT, **table)


@pytest.mark.parametrize(
    ("name", "ranks", "table", "told"),
    [
        ("model_rank{}.pt", range(4), SPLIT, "`tp = 2`"),
        ("model_rank{}.pt", range(3), SPLIT | {"tp": 2}, "lacks a rank's part"),
        ("model_rank{}.pt", [0], SPLIT, "only one TP rank"),
        ("model_rank{}.pt", [1], SPLIT, "model_rank0.pt is missing"),
        ("model_tp0_dp{}.pt", range(2), SPLIT, "only one TP rank"),
        ("model_dp{}.pt", range(2), SPLIT, "replicas of fc.weight differ"),
        ("model_dp{}.pt", range(2), SPLIT | {"tp": 2}, "the names show no TP"),
        ("model_tp1_dp{}.pt", range(2), SPLIT, "model_tp0_dp0.pt is missing"),
        ("model_tp{}.pt", range(2), SPLIT | {"tp": 4}, "model_tp2.pt is missing"),
        ("model_tp{}.pt", range(4), SPLIT | {"tp": 2}, "show 4 TP ranks"),
        ("model_rank{}_of_4.pt", range(2), SPLIT, "model_rank2_of_4.pt is missing"),
        ("ckpt_rank{}.pt", range(2), {}, "files.split"),
    ],
)
def test_pieces_that_do_not_fit_the_mapping_are_refused(saved, weights, name, ranks, table, told):
    assert told in weights(saved({name.format(n): HALVES[n % 2] for n in ranks}), **table)


def test_a_note_says_that_the_last_rank_may_be_lost(saved):
    folder = saved({f"model_rank{n}.pt": HALVES[n] for n in range(2)})
    (note,) = open_checkpoint(folder, Storage.of(SPLIT)).notes
    assert "2 ranks. Nothing records how many" in note


@pytest.mark.parametrize(
    "names",
    [
        "model_ep1.pt model_ep2.pt",
        "model_cp0.pt model_cp1.pt",
        "model_rank8.pt model_rank16.pt",
        "rank_8/model.pt rank_16/model.pt",
        "model_ep3_of_10.pt",
        "model_world_size_8_rank_0.pt",
        "ckpt_world_size_8_rank_0.pt",
    ],
)
def test_other_numbers_are_no_ranks(saved, names):
    found = open_checkpoint(saved({n: {"fc.weight": W + at} for at, n in enumerate(names.split())}))
    assert (found.errors, found.unusable, found.notes) == ([], [], [])
    assert len(found.contents.tensors) == len(names.split())


@pytest.mark.parametrize("name", ["fold_1_of_5_rank{}.pt", "model_ep{}.pt", "model_cp{}_ep7.pt"])
def test_the_meshes_show_which_number_is_the_rank(sharded, weights, name):
    assert weights(sharded(name)) == listed(MODEL)


def test_each_epochs_ranks_are_joined(sharded, weights):
    for epoch in (1, 2):
        folder = sharded(f"model_ep{epoch}_rank{{}}.pt", scale=epoch)
    assert weights(folder, model="model_ep2") == listed({"fc.weight": 2 * W})


def test_further_state_needs_its_first_rank_beside_pieces(tmp_path):
    folder = shutil.copytree(VERL, tmp_path / "copy")
    (folder / "extra_state_world_size_4_rank_0.pt").unlink()
    assert "extra_state_world_size_4_rank_0.pt is missing" in open_checkpoint(folder).damage[0]


def test_what_is_equal_on_all_ranks_is_joined_whatever_its_name(sharded, weights):
    names = "generator.bn.num_batches_tracked", "mixer.random_perm", "noise.seed"
    buffers = {name: torch.arange(3) for name in names}

    def beside(rank):
        return buffers | {"data_pos": torch.tensor(rank), "rng_state": torch.full((3,), rank)}

    assert weights(sharded("model_rank{}.pt", beside)) == listed(MODEL | buffers)


@pytest.mark.parametrize(("name", "kind"), [("loss", float), ("mixer.random_perm", int)])
def test_the_mapping_says_what_else_is_a_ranks_own(sharded, weights, name, kind):
    folder = sharded("model_rank{}.pt", lambda rank: {name: torch.tensor(kind(rank))})
    assert 'write "own"' in weights(folder)
    assert weights(folder, split={name: "own"}) == listed(MODEL)


def test_replicas_may_have_their_own_statistics_and_loaders(saved, weights):
    def state(rank):
        loader = {"order": torch.arange(3) + rank, "losses": W[rank]}
        return {"model": MODEL | {"bn.running_mean": W[rank]}, "loader": loader}

    folder = saved({f"model_rank{n}.pt": state(n) for n in range(2)})
    assert weights(folder) == listed(state(0)["model"])
    assert "Each rank has its own model.bn.running_mean" in open_checkpoint(folder).notes[0]


def test_replicas_under_any_name_are_one_model_with_one_optimizer(saved, command, tmp_path):
    optimizer = torch.optim.Adam((model := torch.nn.Linear(2, 3)).parameters())
    model(W[:, :2]).sum().backward()
    optimizer.step()
    state = {"net": model.state_dict(), "adam": optimizer.state_dict()}
    folder = saved({f"ckpt_rank{n}.pt": state for n in range(3)})
    assert "Adam, with the state of 2 parameters" in command("convert", folder, tmp_path / "out")[1]


@pytest.mark.parametrize("table", [{}, {"split": {"{a}": "whole"}}])
def test_plain_stages_are_joined(saved, weights, table):
    stages = [{f"layers.{n}.weight": W + n} for n in range(3)]
    folder = saved({f"model_rank{n}.pt": each for n, each in enumerate(stages)})
    assert weights(folder, **table) == listed(stages[0] | stages[1] | stages[2])
    (folder / "model_rank1.pt").unlink()
    assert "model_rank1.pt is missing" in weights(folder, **table)


def test_stages_may_be_split_too(saved, weights):
    files = {f"model_rank{n}.pt": {f"{n // 2}.weight": W.chunk(2)[n % 2]} for n in range(4)}
    assert weights(saved(files), **SPLIT) == listed({"0.weight": W, "1.weight": W})
    (saved({}) / "model_rank3.pt").unlink()
    assert "lacks a rank's part of 1.weight" in weights(saved({}), **SPLIT)


@pytest.mark.parametrize("name", ["model.pt", "final.pt"])
def test_each_ranks_side_file_does_not_hold_up_the_model(saved, weights, name):
    files = {f"losses_rank{n}.pt": {"last": W[n]} for n in range(2)}
    assert weights(saved(files | {name: MODEL})) == listed(MODEL)
