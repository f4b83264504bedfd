"""Joining the files of fleet's ranks, on samples that real ranks have written."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from writers.checking import check_joined

from sameloss.common.checkpoint.inspection.opening import open_checkpoint
from sameloss.common.checkpoint.mapping.files import load_mapping
from sameloss.common.checkpoint.mapping.storage import Storage
from sameloss.common.errors import UsageError

SAMPLES = Path(__file__).parents[1] / "samples/fleet"
TABLE = "shared_layers.embed.tokens.weight"
SPLITS = {"{n}.up.weight": 1, "{n}.down.weight": 0, TABLE: 0}


@pytest.fixture
def sample(tmp_path):
    return lambda name: shutil.copytree(SAMPLES / name, tmp_path / name)


def opened(folder, **table):
    """Open it with the sample's own mapping, unless another is given."""
    own = SAMPLES / f"{folder.name}.toml"
    mapping = load_mapping(own if own.exists() else None)
    return open_checkpoint(folder, Storage.of(table) if table else mapping.storage)


def change(file, ending, how=lambda values: values + 1):
    saved = pickle.loads(file.read_bytes())
    (key,) = (each for each in saved if each.endswith(ending))
    saved[key] = how(saved[key])
    file.write_bytes(pickle.dumps(saved))


def same_tensors(one, other):
    ours, theirs = one.contents.tensors, other.contents.tensors
    return ours.keys() == theirs.keys() and all(ours[n].has_same_bits(theirs[n]) for n in ours)


@pytest.mark.parametrize("note", sorted(SAMPLES.glob("*.loaded")), ids=lambda note: note.stem)
def test_the_whole_tensors_are_those_of_the_live_ranks(note):
    check_joined(note)


def test_inspect_asks_for_the_splits_and_takes_them(command, tmp_path):
    status, output, _ = command("inspect", SAMPLES / "tp2-dp2")
    asked = output.split("`")[1]
    assert (status, asked) == (0, f'"{TABLE}" = ?, "{{n}}.up.weight" = ?, "{{n}}.down.weight" = ?')
    assert "2 TP ranks, 1 pipeline rank, 2 data-parallel ranks" in output
    lines = asked.replace(", ", "\n").replace("?", "%d") % (0, 1, 0)
    (mapping := tmp_path / "mapping.toml").write_text(f"[files.split]\n{lines}")
    found = json.loads(command("inspect", SAMPLES / "tp2-dp2", "--json", "--mapping", mapping)[1])
    assert (found["parameters"], len(found["notes"])) == (630, 1)


def test_a_tied_head_is_its_table_and_the_layers_keep_their_own_names():
    contents = opened(SAMPLES / "llama-tp2-pp2").contents
    for name in ("{}.weight", "optimizer/{}.weight.moment2_0"):
        head, table = (contents.tensors[name.format(n)] for n in ("lm_head", "model.embed_tokens"))
        assert head is table
    assert contents.paddle_names["model.layers.1.self_attn.q_proj.weight"] == "linear_0.w_0"
    assert contents.values["optimizer/LR_Scheduler.last_epoch"] == 2


@pytest.mark.parametrize(
    ("name", "lost", "told"),
    [
        ("llama-tp2-pp2", "*_pp01.*", "model_state.tp00_pp01.pdparams is missing"),
        ("llama-tp2-pp2", "*.tp01_*", "model_state.tp01_pp00.pdparams is missing"),
        ("ernie-tp2-v1", "*_shard01.pdopt", "optimizer.tp00_shard01.pdopt is missing"),
        ("phi3-loaded", "*.tp01.*", "model_state.tp01.pdparams is missing"),
        ("tp2-dp2", "tp0_*", "tp0_pp0_dp0.pdopt is missing"),
        ("tp2-dp2", "tp1_*.pdopt", "tp1_pp0_dp0.pdopt is missing"),
        ("v2", "*sharding_01*/*", "mp_00_sharding_01_pp_00/model.pdparams is missing"),
        ("v2", "*sharding_02*/*", "the sharding rank after that of"),
        ("stage3", "*.rank1.*", "the sharding rank after that of"),
        ("numbered-tp2-pp2", "*.rank3.*", "the file of rank 3 is missing"),
        ("numbered-tp2-pp2", "*.rank1.*", "model.rank1.pdparams is missing"),
        ("layers", "layer_02-tensor_01*", "layer_02-tensor_01-model_states.pdparams is missing"),
    ],
)
def test_a_missing_rank_is_named(sample, command, name, lost, told):
    for file in (folder := sample(name)).glob(lost):
        file.unlink()
    status, _, error = command("inspect", folder)
    assert (status, told in error) == (2, True), error


def test_the_weights_whose_state_may_be_lost_with_the_last_rank_are_noted(sample):
    folder = sample("v1")
    assert "no rank has optimizer state" not in "".join(opened(folder).notes)
    shutil.rmtree(folder / "mp_00_sharding_02_pp_00")
    assert "no rank has optimizer state for " in "".join(opened(folder).notes)


def test_a_rank_of_an_earlier_save_is_not_joined(sample):
    folder = sample("phi3-loaded")
    shutil.copy(folder / "model_state.tp01.pdparams", folder / "model_state.tp02.pdparams")
    assert "3 TP ranks, but config.json records 2" in opened(folder).damage[0]


def test_a_missing_layer_is_noted_and_its_state_has_no_owner(sample):
    for file in (folder := sample("layers")).glob("layer_01-*"):
        file.unlink()
    found = opened(folder)
    assert "no file for layer 1" in "".join(found.notes) and found.unjoined


@pytest.mark.parametrize(
    ("name", "file", "key", "told"),
    [
        ("tp2-dp2", "tp1_pp0_dp1.pdparams", "1.up.weight", "1.up.weight"),
        ("tp2-dp2", "tp0_pp0_dp1.pdopt", "linear_1.w_0_moment2_0", "1.down.weight.moment2_0"),
        ("v2", "mp_00_sharding_02_pp_00/model.pdparams", "1.norm.bias", "1.norm.bias"),
        ("stage3", "model.rank1.pdparams", "1.up.weight", "1.up.weight"),
        ("stage3", "optimizer.rank1.pdopt", "norm_0.b_0_moment1_0", "1.norm.bias.moment1_0"),
        ("llama-tp2-pp2", "model_state.tp01_pp01.pdparams", ".norm.weight", "model.norm.weight"),
        ("llama-tp2-pp2", "optimizer.tp00_pp01.pdopt", "pipe_0.w_0_moment1_0", "embed_tokens"),
        ("numbered-tp2-pp2", "model.rank2.pdparams", "tokens.weight", TABLE),
    ],
)
def test_replicas_that_differ_are_named_with_their_files(sample, name, file, key, told):
    change((folder := sample(name)) / file, key)
    (fault,) = opened(folder).unusable
    assert told in fault and file in fault and fault.count(str(folder)) == 2


def test_a_stage_of_another_step_is_named(sample):
    file = sample("llama-tp2-pp2") / "optimizer.tp01_pp01.pdopt"
    change(file, "LR_Scheduler", lambda state: state | {"last_epoch": 1})
    assert file.name in opened(file.parent).unusable[0]


def test_numbers_that_are_not_ranks_are_no_damage(tmp_path, command):
    for name in ("adapter_rank8", "adapter_rank16", "model_ep10", "model_tp2_pp2"):
        shutil.copy(SAMPLES / "stage3/model.rank0.pdparams", tmp_path / f"{name}.pdparams")
    assert command("inspect", tmp_path)[0] == 0


@pytest.mark.parametrize(
    "names", [["adapter_rank1", "adapter_rank2", "adapter_rank4"], ["gpt_mp1"]]
)
def test_numbers_that_do_not_start_at_0_need_the_users_word(tmp_path, command, names):
    (folder := tmp_path / "saved").mkdir()
    for name in names:
        shutil.copy(SAMPLES / "stage3/model.rank0.pdparams", folder / f"{name}.pdparams")
    assert command("inspect", folder)[0] == 0
    assert "files.model" in command("convert", folder, tmp_path / "out")[2]
    (mapping := tmp_path / "m.toml").write_text(f'files.model = "{names[0]}"')
    assert command("convert", folder, tmp_path / "out", "--mapping", mapping)[0] == 0


@pytest.mark.parametrize("side", ["rng_shard{}", "loader_dp{}", "loader_rank{}"])
@pytest.mark.parametrize("dtype", ["uint32", "float32"])
def test_each_ranks_own_arrays_are_not_the_model(tmp_path, side, dtype):
    for rank, folder in enumerate(sorted((SAMPLES / "v1").iterdir())):
        shutil.copy(folder / "model.pdparams", tmp_path)
        shutil.copy(folder / "model_state.pdopt", tmp_path / f"opt_shard{rank}.pdopt")
        own = {"order": np.arange(4, dtype=dtype) + rank}
        (tmp_path / f"{side.format(rank)}.pdparams").write_bytes(pickle.dumps(own))
    found = opened(tmp_path)
    assert (found.errors, found.unusable, found.unjoined) == ([], [], [])
    for rank in range(3):
        assert found.contents.tensors.pop(f"{side.format(rank)}/order").read()[0] == rank
    assert same_tensors(found, opened(SAMPLES / "v1"))


def test_the_mappings_tp_is_held_against_the_files(sample):
    folder = sample("tp2-dp2")
    assert same_tensors(opened(folder, split=SPLITS, tp=2), opened(folder))
    assert "2 TP ranks, but the mapping records 1" in opened(folder, tp=1).damage[0]
    assert "files.tp is 4" in opened(SAMPLES / "phi3-loaded", tp=4).unjoined_weights[0]
    for file in folder.glob("tp1*"):
        file.unlink()
    assert "tp1_pp0_dp0.pdopt is missing" in opened(folder, split=SPLITS, tp=2).damage[0]
    assert "only one TP rank" in opened(folder).unjoined_weights[0]
    assert not opened(folder, split=SPLITS, tp=1).unjoined


def test_folders_that_are_named_after_their_degrees_are_no_ranks(tmp_path):
    for name in ("tp2", "tp4"):
        shutil.copytree(SAMPLES / "phi3-loaded", tmp_path / name)
    assert not opened(tmp_path / "tp2").unjoined
    assert "tp4/model/lm_head.weight" in opened(tmp_path).contents.tensors


def test_equal_zeros_do_not_prove_a_replica(sample):
    for file in (folder := sample("tp2-sequence")).glob("*.pdparams"):
        change(file, "places.weight", np.zeros_like)
    assert not opened(folder).unjoined  # its moments still show it
    for file in folder.glob("*.pdopt"):
        file.unlink()
    assert "places.weight" in opened(folder).unjoined[0]


def test_a_column_layer_that_may_be_fused_is_asked_for(sample):
    for file in (folder := sample("tp2-sequence")).glob("*.pdparams"):
        change(file, "1.up.weight", lambda values: np.tile(values, 2))
    assert '`"{n}.up.weight" = ?`' in opened(folder).unjoined[0]


def test_the_mapping_gives_what_the_configuration_would(sample):
    (folder := sample("phi3-loaded")).joinpath("config.json").unlink()
    split = {"{a}.qkv_proj.weight": {"axis": 1, "blocks": [2, 1, 1]}, "{a}.weight": 0}
    split |= {"{a}norm.weight": "whole", "{a}.gate_up_proj.weight": {"axis": 1, "blocks": 2}}
    right = opened(SAMPLES / "phi3-loaded")
    assert same_tensors(opened(folder, split=split), right)
    assert not same_tensors(opened(folder, split=split | {"{a}.gate_up_proj.weight": 1}), right)


@pytest.mark.parametrize(
    ("given", "told"), [(2, "no axis 2"), ({"axis": 1, "blocks": 2}, "cannot be cut")]
)
def test_a_split_that_does_not_fit_joins_nothing(given, told):
    found = opened(SAMPLES / "tp2-dp2", split=SPLITS | {"{n}.up.weight": given})
    assert told in found.unjoined[0] and "1.up.weight" not in found.contents.tensors


@pytest.mark.parametrize(
    "table",
    [{"tp": 0}, {"split": {"a": {"blocks": 2}}}, {"split": {"a": {"axis": 0, "blocks": [0]}}}],
)
def test_a_wrong_mapping_is_refused(table):
    with pytest.raises(UsageError):
        Storage.of(table)


def test_numbered_replicas_are_not_taken_for_tp_ranks():
    assert "`tp = 2`" in opened(SAMPLES / "stage3", split=SPLITS).unjoined[0]
    assert same_tensors(opened(SAMPLES / "stage3", split=SPLITS, tp=1), opened(SAMPLES / "stage3"))


def test_a_shared_layers_own_weights_are_dropped_only_if_they_are_idle(sample):
    folder = sample("numbered-tp2-pp2")
    for rank in (2, 3):
        file = folder / f"optimizer.rank{rank}.pdopt"
        state = {"embedding_2.w_0_moment1_0": np.ones((4, 11), "float32")}
        file.write_bytes(pickle.dumps(pickle.loads(file.read_bytes()) | state))
    assert "places.weight, as several stages" in opened(folder).unjoined[0]
    for file in folder.glob("*.pdopt"):
        file.unlink()
    found = opened(folder)
    assert "have not tied" in "".join(found.notes)
    assert "model.rank2/_layers.shared_layers.embed.places.weight" in found.contents.tensors


def test_each_of_several_saves_in_one_folder_is_joined_under_its_name(tmp_path, command):
    for step in (1, 2):
        for file in (SAMPLES / "tp2-dp2").iterdir():
            shutil.copy(file, tmp_path / f"step{step}_{file.name}")
    mapping = SAMPLES / "tp2-dp2.toml"
    tensors = json.loads(command("inspect", tmp_path, "--json", "--mapping", mapping)[1])["tensors"]
    assert {"step1/1.up.weight", "step2.pdopt/1.up.weight.moment1_0"} <= tensors.keys()


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [("_dp", "_moe", "different experts"), (".pdparams", ".log", "only a .pdparams")],
)
def test_what_cannot_be_placed_stays_in_pieces(sample, old, new, told):
    for file in list((folder := sample("tp2-dp2")).iterdir()):
        file.rename(file.with_name(file.name.replace(old, new)))
    assert told in opened(folder).unjoined[0]


def test_one_ranks_file_is_not_converted_as_a_model(command, tmp_path):
    file = SAMPLES / "llama-tp2-pp2/model_state.tp00_pp00.pdparams"
    status, _, error = command("convert", file, tmp_path / "out")
    assert (status, "only one rank's part" in error) == (2, True)
    assert command("inspect", file)[0] == 0
