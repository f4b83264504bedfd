"""`inspect` and `diff` on folders: nothing is passed over, and nothing is blamed wrongly."""

import cProfile
import json
import pickle
import pstats
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp

W = np.ones((3, 3), "float32")
MODEL = {"fc.weight": W, "fc.bias": W[0]}
OTHER = MODEL | {"fc.weight": 2 * W}
EMPTIED = MODEL | {"fc.weight": np.empty(0, "float32")}
ADAM = {"state": {0: {"exp_avg": W}}}
CUT = pickle.dumps(MODEL)[:100]
RUN = {"step_1/model.pdparams": MODEL}
INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
SHARDED = {
    INDEX: json.dumps({"weight_map": {"fc.weight": FIRST, "fc.bias": SECOND}}),
    FIRST: {"fc.weight": W},
    SECOND: {"fc.bias": W[0]},
}


@pytest.fixture
def folder(tmp_path):
    """Writes files by their names. Text and bytes go as they are, and a path becomes a link."""

    def write(files, name="out"):
        for relative, content in files.items():
            (path := tmp_path / name / relative).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                path.symlink_to(content)
            elif isinstance(content, str | bytes):
                path.write_bytes(content.encode() if isinstance(content, str) else content)
            elif path.suffix == ".safetensors":
                safetensors.numpy.save_file(content, path, {"format": "pt", "note": "x"})
            elif path.suffix == ".pt":
                torch.save(content, path)
            else:
                path.write_bytes(pickle.dumps(content))
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"model_best.pth.tar": CUT}, "model_best.pth.tar"),
        ({"model_best.pth.tar": b""}, "model_best.pth.tar"),
        ({"best": CUT}, "best"),
        ({"best": Path("step_2")}, "best"),
        ({"final/unet/model.pdparams": CUT}, "unet/model.pdparams"),
        ({"export/model.pdiparams": bytes(5)}, "model.pdiparams"),
        ({INDEX: SHARDED[INDEX]}, FIRST),
        ({"final/model.pdparams": MODEL, "final/config.json": '{"a": '}, "config.json"),
        ({"step_2/config.json": "{}"}, "step_2 holds no checkpoint"),
        ({"latest": "step_2"}, "latest"),
        ({"latest": "/moved/step_1/step_2"}, "latest"),
    ],
)
def test_damage_anywhere_in_a_runs_folder_is_named(folder, command, files, named):
    whole, run = folder(RUN, "whole"), folder(RUN | files)
    for arguments in (("inspect", run), ("diff", run, run), ("diff", whole, run)):
        status, _, error = command(*arguments)
        assert (status, named in error) == (2, True), error
    found = json.loads(command("inspect", run, "--json")[1])
    assert (found["status"], found["checkpoints"][0]["status"]) == ("damaged", "whole")


def test_our_latest_checkpoint_does_not_excuse_a_cut_best_model(folder, command):
    run = folder({"latest": "step-2", "step-1/model.pdparams": CUT})
    shutil.copytree(Path(__file__).parents[1] / "released/portable-model-1", run / "step-2")
    (run / "step-2/added.pt").write_bytes(CUT)
    status, output, _ = command("inspect", run)
    assert (status, "added.pt, which the manifest leaves out" in output) == (0, True)
    (run / "best.pdparams").write_bytes(CUT)
    assert command("inspect", run)[0] == 2


def test_each_damaged_file_is_named_and_the_others_are_read(folder, command):
    path = folder({"a.pdopt": CUT, "model.pdparams": MODEL, "z.pdopt": CUT})
    status, output, error = command("inspect", path)
    assert (status, "a.pdopt" in error, "z.pdopt" in error) == (2, True, True)
    assert "fc.weight  float32 [3, 3]" in output


def test_what_a_run_holds_and_is_not_read_is_named(folder, command):
    files = {"export/net.onnx": b"\x08\x07", ".best.pt": CUT, "logs/0.txt": "", "train.log": ""}
    status, output, _ = command("inspect", folder(RUN | files))
    assert (status, "1 checkpoint, of which 1 whole" in output) == (0, True)
    assert all(name in output for name in ("net.onnx is an ONNX", ".best.pt", "logs", "train.log"))


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ({"model.pdparams": MODEL}, {"model.pdparams": OTHER}, "\n  fc.weight  gap 1"),
        ({"best/a/b.pkl": MODEL}, {"best/a/b.pkl": OTHER}, "best/a/b/fc.weight  gap 1"),
        ({"step_0.pdparams": MODEL}, {"step_0.pdparams": OTHER}, "step_0.pdparams/fc.weight"),
        ({}, {"final/model.pdparams": MODEL}, "final  a checkpoint"),
        ({"final/net.onnx": "a"}, {"final/net.onnx": "b"}, "final/net.onnx  a file, with other"),
        ({"step_2.pdparams": MODEL}, {"step_2.pdparams": MODEL, "latest": "2"}, "step_1 -> step_2"),
    ],
)
def test_diff_compares_every_checkpoint_of_two_runs(folder, command, old, new, told):
    run = RUN | {"latest": "step_1"}
    one, other = folder(run | old | {"train.log": "a"}, "old"), folder(run | new, "new")
    status, output, _ = command("diff", one, other)
    assert (status, told in output) == (1, True), output
    status, output, _ = command("diff", one, folder(run | old | {"train.log": "b"}, "again"))
    assert (status, "Not compared: train.log." in output) == (0, True)


def test_a_run_against_one_checkpoint_names_what_is_left_out(folder, command):
    run = folder(RUN | {"latest": "step_1", "best/model.pdparams": OTHER})
    status, output, _ = command("diff", run, run / "step_1")
    assert (status, f"Not compared in {run}: best." in output) == (0, True)


@pytest.mark.parametrize(
    "latest", ["/moved/run/step_1\n", "step_1/model.pdparams", "./step_1/", "1", Path("step_1")]
)
def test_latest_may_be_a_path_a_number_or_a_link(folder, command, latest):
    run = folder(RUN | {"latest": latest})
    status, output, _ = command("inspect", run, "--json")
    assert (status, json.loads(output)["latest"]) == (0, str(run / "step_1"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metrics.json", '{"loss": 1}\n{"loss": 2}\n'),
        ("metrics.json", '{"loss": '),
        ("metrics.json", "[" * 200 + "]" * 200),
        ("manifest.json", '{"audio": "a"}\n{"audio": "b"}\n'),
        ("ds_config.json", '{\n  // for two GPUs\n  "stage": 2\n}'),
        ("config.json", '{"stage": 2,}'),
        ("train-00000-of-00009.parquet", "PAR1"),
        ("latest", "global_step10"),
        ("wandb/latest-run", Path("gone")),
        ("samples_step100/0.png", "image"),
        ("a/b/c/d/e/f/g/h/notes.txt", ""),
        ("rewards.npy", b"\x93NUMPY"),
    ],
)
def test_a_side_file_never_stops_the_reading(folder, command, name, content):
    path = folder({"model.pdparams": MODEL, name: content})
    status, output, _ = command("inspect", path, "--json")
    found = json.loads(output)
    assert (status, list(found["tensors"])) == (0, list(MODEL))
    assert found["not_read"] == [str(path / name)]
    assert command("diff", path, path)[0] == 0


def test_the_limit_on_json_holds_for_an_index_and_spares_the_weights(folder, command, monkeypatch):
    monkeypatch.setattr("sameloss.common.checkpoint.formats.contents.MAX_JSON", 50)
    status, _, error = command("inspect", folder(SHARDED))
    assert (status, f"{INDEX} is not read: it is JSON of over" in error) == (2, True)
    large = folder({"model.pdparams": MODEL, "config.json": json.dumps([0] * 50)}, "large")
    assert command("inspect", large)[0] == 0


@pytest.mark.parametrize(
    ("files", "told"),
    [
        ({"adapter_model.safetensors": {}}, "holds no weights"),
        ({"lora_rank8.safetensors": {}}, "holds no weights"),
        ({"best.pt": {}}, "holds no weights"),
        ({"model.pt": {"epoch": 3, "optimizer": ADAM}}, "holds no weights"),
        ({"state.pt": {"model": {}, "optimizer": ADAM}}, "holds no weights"),
        ({"config.json": '{"model_type": "gpt2"}', "optimizer.pt": ADAM}, "but no weights"),
        (
            {"model.safetensors": {}, "trainer_state.json": "{}", "optimizer.pt": ADAM},
            "holds no weights",
        ),
        ({"net.pt": EMPTIED}, "the shape [0] for fc.weight"),
        ({"model.pt": EMPTIED | {"table": W}}, "the shape [0] for fc.weight"),
        ({"model.pt": {"w1": W[0, :0], "b1": W[0]}}, "the shape [0] for w1"),
        (RUN | {"final/model.safetensors": EMPTIED}, "the shape [0] for fc.weight"),
        ({"net.pt": torch.nn.Linear(2, 2, device="meta").state_dict()}, "on the meta device"),
        (SHARDED | {"model.safetensors": OTHER}, "one of them is stale"),
        (SHARDED | {SECOND: OTHER}, f"fc.weight is in both {FIRST} and {SECOND}"),
    ],
)
def test_a_model_that_cannot_be_used_gives_status_1(folder, command, files, told):
    path = folder(files)
    for target in (path, *(path / name for name in files if len(files) == 1)):
        status, output, _ = command("inspect", target)
        assert (status, told in output) == (1, True), output
    assert json.loads(command("inspect", path, "--json")[1])["status"] == "unusable"
    assert told in command("diff", path, path)[1]


@pytest.mark.parametrize(
    "files",
    [
        {"optimizer.pt": ADAM},
        {"model_optimizer.pt": ADAM},
        {"model.pdopt": {}},
        {"checkpoint.pt": ADAM},
        {"model.pt": MODEL, "scaler.pt": {}, "model_args.pt": {"width": 3}},
        {"model.pt": MODEL | {"dummy": W[0, :0]}},
        {"model.pdparams": {"opt.decoder.weight": W}},
        {"model_rank_3.pt": EMPTIED},
        {"model_state.tp00_pp01.pdparams": {}},
        {"mp_00_sharding_00_pp_00/model.pdparams": MODEL},
        {"model.pt": EMPTIED, "zero/optim_states.pt": {"fp32_flat_groups": [W]}},
        {"rank_0/model.pt": MODEL, "rank_1/model.pt": MODEL},
        SHARDED | {"model.safetensors": MODEL},
        SHARDED | {SECOND: MODEL},
        {f"model-0000{n}-of-00002.safetensors": {f"w{n}": W} for n in (0, 1)},
    ],
    ids=lambda files: " ".join(files),
)
def test_an_optimizer_one_ranks_part_and_replicas_are_whole(folder, command, files):
    status, output, error = command("inspect", folder(files))
    assert status == 0, output + error


def test_shards_are_the_same_as_one_file_with_their_metadata(folder, command):
    assert command("diff", folder(SHARDED), folder({"model.safetensors": MODEL}, "one"))[0] == 0


def assert_linear(command, name, folders):
    """The folders grow by equal steps, so the counts of function calls must too."""
    counts = []
    for path in (folders[0], *folders):  # the first run fills the caches
        with cProfile.Profile() as profile:
            assert command(name, *{"inspect": [path], "diff": [path, path]}[name])[0] == 0
        counts.append(pstats.Stats(profile).total_calls)
    _, few, more, most = counts
    assert most - more < 1.015 * (more - few), counts


@pytest.mark.parametrize(
    "name", ["rank_{}/model.pdparams", "{}/model.pdparams", "rank{}-00001-of-00001.pdparams"]
)
def test_the_work_is_linear_in_the_ranks(folder, command, name):
    sizes = (2, 42, 82)
    folders = [folder({name.format(r): MODEL for r in range(n)}, f"of-{n}") for n in sizes]
    assert_linear(command, "inspect", folders)
    assert_linear(command, "diff", folders)


@pytest.mark.filterwarnings("ignore")
def test_the_work_is_linear_in_the_ranks_of_a_rank_local_dcp(command, tmp_path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path / "one", no_dist=True)
    folders = []
    for ranks in (2, 62, 122):
        folders.append(path := shutil.copytree(tmp_path / "one", tmp_path / f"of-{ranks}"))
        metadata = (path / ".metadata").rename(path / "__0.metadata")
        for rank in range(1, ranks):
            shutil.copy(metadata, path / f"__{rank}.metadata")
    assert_linear(command, "inspect", folders)
