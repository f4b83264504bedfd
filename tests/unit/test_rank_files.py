"""Rank files that libraries wrote become whole tensors, and what is wrong with them is named."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp
from writers.checking import check_contents
from writers.resealing import change_pickle, change_tensor

from sameloss.common.checkpoint.inspection.opening import open_checkpoint
from sameloss.common.checkpoint.mapping.storage import Storage

SAMPLES = Path(__file__).parents[1] / "samples"
MODEL_2, MODEL_3 = "mp_rank_00_model_states.pt", "zero_pp_rank_{}_mp_rank_00_model_states.pt"
OPTIM_3 = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
OPTIM_2, VERL = f"bf16_{OPTIM_3}", "{}_world_size_4_rank_{}.pt"
W = torch.arange(12.0).reshape(4, 3)


@pytest.fixture
def sample(tmp_path):
    return lambda name, to="copy": shutil.copytree(SAMPLES / name, tmp_path / to)


@pytest.fixture
def saved(tmp_path):
    def save(files):
        for name, state in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            torch.save(state, tmp_path / name)
        return tmp_path

    return save


@pytest.mark.parametrize("name", ["zero-2-bf16", "zero-3", "verl-fsdp2", "megatron-bf16"])
def test_a_sample_is_what_its_library_merges(command, name):
    loaded = json.loads((SAMPLES / f"{name}.loaded").read_text())
    found = check_contents(SAMPLES / name, loaded, command)
    assert set(found["files"]) == set(map(str, (SAMPLES / name).iterdir()))
    assert found["notes"] == []


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("zero-2-bf16", MODEL_2),
        ("zero-2-bf16", OPTIM_2.format(0)),
        ("zero-2-bf16", OPTIM_2.format(2)),
        ("zero-3", MODEL_3.format(0)),
        ("zero-3", MODEL_3.format(2)),
        ("zero-3", OPTIM_3.format(1)),
        ("verl-fsdp2", VERL.format("model", 0)),
        ("verl-fsdp2", VERL.format("optim", 3)),
        ("verl-fsdp2", VERL.format("extra_state", 3)),
        ("megatron-bf16", "__3_0.distcp"),
        ("megatron-bf16", "common.pt"),
        ("megatron-bf16", "metadata.json"),
    ],
)
def test_a_missing_file_is_named(sample, command, name, lost):
    (folder := sample(name)).joinpath(lost).unlink()
    status, _, error = command("inspect", folder)
    assert (status, f"{lost} is missing" in error) == (2, True)


@pytest.mark.parametrize(
    ("name", "file", "tensor", "told"),
    [
        ("zero-3", MODEL_3.format(2), "module.shift", "shift"),
        (
            "zero-2-bf16",
            OPTIM_2.format(1),
            "optimizer_state_dict.base_optimizer_state.state.1.step",
            "state.1.step",
        ),
        ("verl-fsdp2", VERL.format("model", 3), "shift", "shift"),
        ("verl-fsdp2", VERL.format("optim", 1), "state.2.step", "state.2.step"),
    ],
)
def test_replicas_that_differ_are_named(sample, command, name, file, tensor, told):
    change_tensor((folder := sample(name)) / file, tensor)
    status, output, _ = command("inspect", folder, "--json")
    (reason,) = json.loads(output)["unusable"]
    assert (status, f"replicas of {told} differ" in reason, file in reason) == (1, True, True)


def test_batch_norms_statistics_may_differ(sample, command):
    change_tensor((folder := sample("zero-3")) / MODEL_3.format(2), "module.shift")
    for rank in range(3):
        change_pickle(folder / MODEL_3.format(rank), b"\x05\0\0\0shift", b"\x0b\0\0\0running_var")
    status, output, _ = command("inspect", folder)
    assert (status, "Each rank has its own running_var" in output) == (0, True)


@pytest.mark.parametrize(
    ("name", "source", "target", "told"),
    [
        ("zero-2-bf16", OPTIM_2.format(0), OPTIM_2.format(1), "not hold rank 1's part"),
        ("verl-fsdp2", VERL.format("model", 0), VERL.format("model", 1), "the same rank's part"),
    ],
)
def test_one_ranks_file_in_place_of_anothers_is_damage(sample, command, name, source, target, told):
    shutil.copy((folder := sample(name)) / source, folder / target)
    status, _, error = command("inspect", folder)
    assert (status, told in error) == (2, True), error


def test_the_checksum_of_a_replica_that_is_not_taken_is_verified(sample, command):
    path = sample("zero-3") / MODEL_3.format(1)
    extent = open_checkpoint(path).contents.tensors["module.shift"].shards[0].array.extent
    content = bytearray(path.read_bytes())
    content[extent.offset] ^= 1
    path.write_bytes(content)
    status, _, error = command("inspect", path.parent)
    assert (status, f"{path} fails its checksum" in error) == (2, True)


def test_tied_names_are_one_tensor():
    for name in ("zero-2-bf16", "zero-3"):
        tensors = open_checkpoint(SAMPLES / name).contents.tensors
        assert tensors["head.weight"] is tensors["table.weight"]


def test_a_model_that_a_trainer_saved_twice_counts_once(sample, command):
    folder = sample("zero-3", "checkpoint-3/global_step3").parent
    tensors = open_checkpoint(SAMPLES / "zero-3").contents.tensors
    weights = {n: t.read() for n, t in tensors.items() if "/" not in n and n != "head.weight"}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    (folder / "trainer_state.json").write_text('{"global_step": 3}')
    found = json.loads(command("inspect", folder, "--json")[1])
    assert (found["status"], found["parameters"], found["step"]) == ("whole", 91, 3)


def test_megatrons_common_file_in_another_format_is_damage(sample, command):
    shutil.make_archive((folder := sample("megatron-bf16")) / "x", "zip", SAMPLES / "fleet/stage3")
    (folder / "x.zip").replace(folder / "common.pt")
    status, _, error = command("inspect", folder)
    assert (status, "common.pt is damaged" in error) == (2, True), error


def test_megatrons_pointer_names_the_latest_checkpoint(sample, command):
    run = sample("megatron-bf16", "run/iter_0000002").parent
    (pointer := run / "latest_checkpointed_iteration.txt").write_text("2")
    assert json.loads(command("inspect", run, "--json")[1])["latest"] == str(run / "iter_0000002")
    pointer.write_text("4")
    assert command("inspect", run)[0] == 2


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_megatrons_sections_are_joined_in_their_order_or_named(saved):
    state = {f"a.conv1d.weight.{end}": W[row, None].clone() for row, end in enumerate("xBC")}
    dcp.save(state | {"b.conv1d.weight.x": W}, checkpoint_id=(folder := saved({"common.pt": {}})))
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    found = open_checkpoint(folder)
    np.testing.assert_array_equal(found.contents.tensors["a.conv1d.weight"].read(), W[:3])
    assert "b.conv1d.weight.x cannot be joined" in found.unjoined_weights[0]


def test_the_mesh_shows_that_the_last_rank_is_missing(tmp_path, command):
    for rank in range(3):
        source = SAMPLES / "verl-fsdp2" / VERL.format("model", rank)
        shutil.copy(source, tmp_path / f"net-{rank}.pt")
    status, _, error = command("inspect", tmp_path)
    assert (status, "net-3.pt is missing" in error) == (2, True)


def test_one_ranks_saves_of_several_steps_are_not_joined(tmp_path):
    for step in range(4):
        shutil.copy(SAMPLES / "verl-fsdp2" / VERL.format("model", 1), tmp_path / f"net-{step}.pt")
    found = open_checkpoint(tmp_path)
    assert (found.errors, "net-3/0.weight" in found.contents.tensors) == ([], True)


def test_plain_tensors_that_differ_are_joined_only_as_the_mapping_says(saved):
    rows = [W[[0, 2]], W[[1, 3]]]
    folder = saved({f"model_rank{n}.pt": {"w": rows[n], "b": W[0] * 0} for n in (0, 1)})
    fused = {"w": {"axis": 0, "blocks": 2}}
    for split, asked in (({}, "w and 1 more"), (fused, "b cannot")):  # equal zeros prove nothing
        found = open_checkpoint(folder, Storage.of({"split": split}))
        assert asked in found.unjoined_weights[0] and "w" not in found.contents.tensors
    found = open_checkpoint(folder, Storage.of({"split": fused | {"b": "whole"}}))
    np.testing.assert_array_equal(found.contents.tensors["w"].read(), W)
    found = open_checkpoint(folder, Storage.of({"split": {"w": "whole", "b": "whole"}}))
    assert "replicas of w differ" in found.unusable[0]


def test_equal_models_of_all_ranks_are_one(saved):
    found = open_checkpoint(saved({f"rank_{n}/model.pt": {"w": W} for n in (0, 1)}))
    assert (list(found.contents.tensors), found.unjoined) == (["w"], [])
