"""Our readers on files that the libraries wrote, against what their own loaders return."""

import json
import shutil
import sys

import numpy as np
import pytest
from writers.checking import check_all, check_joined, write
from writers.resealing import change_tensor

from sameloss.common.checkpoint.inspection.opening import open_checkpoint


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folders = {}

    def by(script):
        if script not in folders:
            folders[script] = write(sys.executable, script, tmp_path_factory.mktemp(script))
        return folders[script]

    return by


@pytest.mark.slow_except("torch", "paddle")
@pytest.mark.parametrize("script", ["torch", "paddle", "trainers", "torch_ranks"])
def test_every_value_is_what_the_own_loader_gives(written, script, command, tmp_path):
    check_all(written(script), command, tmp_path)


@pytest.mark.slow
def test_the_joined_ranks_are_fleets_whole_state(written):
    notes = sorted(written("fleet").glob("*.loaded"))
    assert notes
    for note in notes:
        check_joined(note)


@pytest.mark.parametrize(
    ("old", "new"),
    [("dcp", "dcp-safetensors"), ("dcp", "dcp-rank-local"), ("dcp-shards", "dcp-huggingface")],
)
def test_the_form_and_the_sharding_make_no_difference(written, command, old, new):
    status, output, _ = command("diff", written("torch") / old, written("torch") / new)
    assert (status, "\nSame: " in output) == (0, True)


@pytest.mark.parametrize(
    ("name", "lost", "told"),
    [
        ("dcp", [".metadata"], ".metadata is missing: the save is unfinished"),
        ("dcp-rank-local", ["__1.metadata"], "__1.metadata is missing: the save is unfinished"),
        ("dcp-rank-local", ["__1.metadata", "__1_0.distcp"], "lacks a shard of"),
        ("dcp-rank-local", ["__0.metadata", "__0_0.distcp"], "__0.metadata is missing"),
        ("dcp-shards", ["shard-00001-model-00001-of-00001.safetensors"], "lacks a shard of"),
        ("dcp-huggingface", ["model-00001-of-00001.safetensors"], "safetensors is missing"),
    ],
)
def test_a_lost_file_is_named(written, command, tmp_path, name, lost, told):
    copy = shutil.copytree(written("torch") / name, tmp_path / name)
    for file in lost:
        (copy / file).unlink()
    status, _, error = command("inspect", copy)
    assert (status, told in error) == (2, True)


def test_one_ranks_dtensors_and_sharded_tensors_show_as_tensors(written, command):
    path = written("torch") / "by-rank/model-1.pt"
    status, output, _ = command("inspect", path)
    assert (status, "one rank's part of a tensor" in output) == (0, True)
    contents = open_checkpoint(path).contents
    table = open_checkpoint(written("torch") / "dcp").contents.tensors["float32"].read()
    right = {"copied": table, "columns": table[:, 3:], "sharded.at[2, 0]": np.full((2, 3), 2)}
    np.testing.assert_equal({name: each.read() for name, each in contents.tensors.items()}, right)
    assert [contents.values[f"{n}.part_of"] for n in ("columns", "sharded")] == [[7, 5], [4, 3]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "told", "spares_the_weights"),
    [
        ("partial", "sum cannot be joined: it has the placement Partial", False),
        ("stages", "different tensors under the name state.0.exp_avg", True),
        ("verl-fsdp1", "as with FSDP1's flat parameters", True),
    ],
)
def test_what_cannot_be_placed_stays_in_pieces(written, name, told, spares_the_weights):
    found = open_checkpoint(written("torch_ranks") / name)
    assert (found.errors, found.unusable, len(found.unjoined)) == ([], [], 1)
    assert (told in found.unjoined[0], not found.unjoined_weights) == (True, spares_the_weights)
    whole = [each for each in found.contents.tensors if "_rank" not in each]
    assert whole and all(each.endswith(("weight", "bias", "shift")) for each in whole)


@pytest.mark.slow
def test_a_pipelines_missing_last_stage_is_named(written, command, tmp_path):
    for rank in (0, 1):
        shutil.copy(written("torch_ranks") / f"stages/model_rank{rank}.pt", tmp_path)
    status, _, error = command("inspect", tmp_path)
    assert (status, "model_rank2.pt is missing" in error) == (2, True)


@pytest.mark.slow
def test_hsdps_replicas_that_differ_are_named(written, command, tmp_path):
    copy = shutil.copytree(written("torch_ranks") / "hsdp", tmp_path / "hsdp")
    change_tensor(copy / "rank_3/model.pt", "1.weight")
    status, output, _ = command("inspect", copy)
    told = f"1.weight differ between {copy}/rank_1/model.pt and {copy}/rank_3/model.pt"
    assert (status, told in output) == (1, True)


def test_paddles_tensors_in_a_plain_pickle_are_those_of_its_own_save(written, command):
    folder = written("paddle")
    assert command("diff", folder / "model.pdparams", folder / "dumped.pkl")[0] == 0


def test_a_shard_that_the_metadata_leaves_out_is_named(written, command, tmp_path):
    copy = shutil.copytree(written("torch") / "dcp", tmp_path / "dcp")
    shutil.copy(copy / "__1_0.distcp", copy / "__2_0.distcp")
    status, output, _ = command("inspect", copy)
    assert (status, "__2_0.distcp, which .metadata leaves out" in output) == (0, True)


def test_a_shard_of_zeros_is_damage(written, command, tmp_path):
    shard = shutil.copytree(written("torch") / "dcp", tmp_path / "dcp") / "__1_0.distcp"
    shard.write_bytes(bytes(shard.stat().st_size))
    status, _, error = command("inspect", shard)
    assert (status, "__1_0.distcp is damaged" in error) == (2, True)


@pytest.mark.slow
def test_a_runs_folder_is_listed_in_numeric_order(written, command, tmp_path):
    run = shutil.copytree(written("trainers") / "trainer", tmp_path / "my run")
    assert command("inspect", run)[0] == 0
    (run / "checkpoint-10/trainer_state.json").unlink()
    status, output, error = command("inspect", run)
    rows = [line.split(maxsplit=1) for line in output.splitlines() if line.startswith("  ")]
    assert [name for name, _ in rows] == [f"checkpoint-{step}" for step in (2, 4, 6, 8, 10)]
    assert [text.startswith("whole") for _, text in rows] == [True] * 4 + [False]
    assert (status, "checkpoint-10/trainer_state.json is missing" in error) == (2, True)
    assert "name one" in command("diff", run, run / "checkpoint-2")[2]
    listed = json.loads(command("inspect", written("trainers") / "lightning", "--json")[1])
    assert [each["step"] for each in listed["checkpoints"]] == list(range(2, 23, 2))


@pytest.mark.slow
def test_a_trainers_folder_without_its_weights_is_damaged(written, command, tmp_path):
    copy = shutil.copytree(written("trainers") / "trainer/checkpoint-2", tmp_path / "copy")
    (copy / "optimizer.pt").unlink()  # people delete it to save space
    status, output, _ = command("inspect", copy)
    assert (status, "Not found: optimizer, scaler." in output) == (0, True)
    (copy / "model.safetensors").unlink()
    status, _, error = command("inspect", copy)
    assert (status, "has no weights" in error) == (2, True)


@pytest.mark.slow
def test_a_trainers_checkpoint_converts_for_both_loaders(written, command, python, tmp_path):
    """GPT-2 has a tied table, and linear layers that lie as Paddle's do."""
    run = written("trainers") / "trainer/checkpoint-10"
    assert command("convert", run, tmp_path / "portable")[0] == 0
    assert (
        command("convert", tmp_path / "portable", tmp_path / "weights", "--to=safetensors")[0] == 0
    )
    shutil.copy(run / "config.json", tmp_path / "weights")
    done = python("tests/writers/loading_converted.py", run, tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    status, output, _ = command("diff", run, tmp_path / "live")
    assert (status, "The weights are the same, in 28 tensors" in output) == (1, True)


@pytest.mark.slow
def test_spoiled_files_give_no_traceback_no_hang_and_no_huge_allocation(written, python):
    folders = *map(written, ("torch", "paddle", "trainers")), "tests/samples/fleet"
    folders += ("tests/samples",)
    done = python("tests/writers/fuzzing.py", 0, 400, *folders, OPENBLAS_NUM_THREADS="1")
    assert done.returncode == 0, done.stdout[-200:] + done.stderr[-3000:]
