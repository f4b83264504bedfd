"""`save_portable` and `load_portable` on the ranks of real jobs, in both frameworks."""

import shutil
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from ports.jobs import jobs_of

from sameloss.common.checkpoint import portable_model, store
from sameloss.common.state.dtypes import recast

# Paddle saved it after two steps, under `tp2 pp2 sharding2 micro2 v2 main_grad small_buffers`.
SAMPLE = Path(__file__).parents[1] / "released/portable-model-2"
TORCH = ["fsdp3", "dp2", "dp2 fsdp2", "tp2", "fsdp2 tp2", "pp2", "pp2 chunks2", "pp2 fsdp2"]
PADDLE = [
    *("dp2", "tp2", "tp2 sp", "pp2 micro4", "pp3 chunks2 micro6", "pp2 micro4 dualpipe"),
    *("sharding3", "sharding2 main_grad", "sharding2 overlap", "sharding3 v2 main_grad"),
    *("sharding2 v2 main_grad overlap", "dp3 stage2", "dp3 stage3", "dp2 stage3 main_grad"),
    *("tp2 pp2 sharding2 micro2", "tp2 pp2 sharding2 micro2 v2 main_grad small_buffers"),
]
LAYOUTS = [*(f"torch {each}" for each in TORCH), *(f"paddle {each}" for each in PADDLE)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def started(framework):
            return stack.enter_context(jobs_of(framework, tmp_path_factory.mktemp(framework)))

        yield lambda layout, *calls, **more: started(layout.split()[0])(layout, *calls, **more)


@pytest.fixture(scope="module")
def after_step_4(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone") / "4"
    job("torch", ("load", SAMPLE), ("train", 3, 4), ("save", folder))
    return values(folder)


def values(folder):
    about, contents = portable_model.read(folder)
    aliases = {f"parameters/{name}" for name in about.tied}
    return {key: each.read() for key, each in contents.tensors.items() if key not in aliases}


def bits(folder):
    return {key: (each.dtype, each.shape, each.tobytes()) for key, each in values(folder).items()}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def error_of(outcomes, kind="UsageError"):
    """The one error that all ranks raised."""
    ((found, text),) = set(outcomes)
    assert found == kind, text
    return text


@pytest.mark.slow_except("torch fsdp3")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_takes_every_bit_and_trains_on_as_one_process_does(
    job, layout, after_step_4, tmp_path
):
    fresh, copy, first, second, again = (tmp_path / name for name in "abcde")
    job(
        layout,
        ("save", fresh),
        *[("load", SAMPLE), ("save", copy), ("train", 3, 4), ("save", first)],
        *[("evaluate",), ("load", SAMPLE), ("train", 3, 4), ("save", second)],
        *[("load", first), ("evaluate",), ("save", again)],
    )
    assert all(key.startswith("parameters/") for key in values(fresh))
    assert bits(copy) == bits(SAMPLE)
    assert bits(again) == bits(second) == bits(first)
    found = values(first)
    assert found.keys() == after_step_4.keys()
    for key, expected in after_step_4.items():
        # The layouts sum in different orders. A misplaced shard is off by about its own size.
        np.testing.assert_allclose(found[key], expected, 0, 1e-4 * np.abs(expected).max(), key)
    stored = sum(each.stat().st_size - header(each) for each in first.glob("*.safetensors"))
    assert stored == sum(each.nbytes for each in found.values())  # no replica is written twice


def header(path):
    return 8 + int.from_bytes(path.read_bytes()[:8], "little")


@pytest.mark.slow
def test_the_sample_is_what_one_process_trains(job, tmp_path):
    job("paddle", ("train", 1, 2), ("save", tmp_path / "a"))
    for key, expected in values(tmp_path / "a").items():
        bound = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(values(SAMPLE)[key], expected, 0, bound, key)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["tp2", "pp2 micro2", "sharding2", "sharding3 v2", "dp2 stage2", "dp2 stage3"]
)
def test_master_weights_keep_every_bit_and_the_model_gets_them_rounded(job, layout, tmp_path):
    calls = ("load", SAMPLE), ("save", tmp_path / "a")
    weights_only = ("outcome", "save", tmp_path / "b", {"optimizer": None})
    job(f"paddle {layout} half", *calls, weights_only)
    assert bits(tmp_path / "a") == bits(SAMPLE)
    masters = values(SAMPLE)
    for key, halves in values(tmp_path / "b").items():
        np.testing.assert_allclose(recast(halves, "bfloat16", "float32"), masters[key], 2**-7)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp2 stage2", "dp2 stage3"])
def test_weights_alone_are_not_loaded_under_masters_that_would_overwrite_them(job, layout):
    (found,) = job(f"paddle {layout} half", ("outcome", "load", SAMPLE, {"optimizer": None}))
    assert "would overwrite the weights with the optimizer's master" in error_of(found)


@pytest.mark.slow
def test_what_paddle_shards_in_another_way_is_refused(job, tmp_path):
    (found,) = job("paddle sharding2 fusion", ("outcome", "save", tmp_path / "a"))
    assert error_of(found).endswith("with tensor_fusion and fuse_optimizer")
    (found,) = job("paddle pp2 micro2", ("outcome", "load", SAMPLE, {"mapping": None}))
    assert error_of(found).splitlines()[1:] == ["  missing: 7.places.weight"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["torch fsdp2 tp2", "paddle tp2 sharding2 v2 main_grad"])
def test_a_mapping_cuts_and_joins_across_the_ranks_shards(job, layout, tmp_path):
    mapping = {
        "{n}.up.weight": {"{n}.a": 5, "{n}.b": 2, "groups": 2},
        ("1.down.weight", "2.down.weight"): "downs",
        "head.table": "shared_layers.embed.tokens.weight",
    }
    mapped, changes = tmp_path / "a", {"mapping": mapping}
    calls = [("outcome", name, mapped, changes) for name in ("save", "load")]
    results = job(
        layout, ("load", SAMPLE), calls[0], ("train", 3, 3), calls[1], ("save", tmp_path / "b")
    )
    assert {outcome for each in results for outcome in each} == {None}
    whole, found = values(SAMPLE), values(mapped)
    for key in ("parameters/{}", "optimizer/{}/exp_avg"):
        rows = whole[key.format("3.up.weight")].reshape(2, 7, -1)
        np.testing.assert_array_equal(found[key.format("3.b")], np.concatenate(rows[:, 5:]))
        downs = [whole[key.format(f"{n}.down.weight")] for n in (1, 2)]
        np.testing.assert_array_equal(found[key.format("downs")], np.concatenate(downs))
    assert bits(tmp_path / "b") == bits(SAMPLE)


def test_a_failure_of_one_rank_is_raised_on_all_and_changes_nothing(job, tmp_path):
    folder, damaged = tmp_path / "a", tmp_path / "damaged"
    shutil.copytree(SAMPLE, folder), shutil.copytree(SAMPLE, damaged)
    with (damaged / "rank-00003.safetensors").open("r+b") as file:
        file.seek(-1, 2), file.write(b"\1")
    for rank, source in enumerate((SAMPLE, SAMPLE.with_name("portable-model-1"))):
        shutil.copytree(source, tmp_path / f"mixed-{rank}")
    for rank, source in enumerate((SAMPLE, damaged)):
        shutil.copytree(source, tmp_path / f"copy-{rank}")
    before = files(tmp_path)
    start, *loads, end, _, _, full, _, unshared, _, _, forgetful = job(
        "torch fsdp2",
        ("bits",),
        ("outcome", "load", damaged),
        ("outcome", "load", tmp_path / "mixed-{}"),
        ("outcome", "load", tmp_path / "copy-{}"),
        ("outcome", "load", SAMPLE, {"mapping": {"1.{p}": "9.{p}"}}),
        ("bits",),
        *[("train", 1, 1), ("only", 1, "limit_files", 5000), ("outcome", "save", folder)],
        *[("limit_files", -1), ("outcome", "save", tmp_path / "own-{}")],
        *[("only", 1, "forget"), ("barrier",), ("outcome", "save", folder)],
    )
    assert start == end
    assert error_of(loads[0], "CheckpointError").endswith("00003.safetensors fails its checksum")
    assert "ranks 0 and 1 see different saves" in error_of(loads[1], "CheckpointError")
    assert error_of(loads[2], "CheckpointError").startswith(f"on rank 1: {tmp_path}/copy-1/")
    assert "missing: 9.up.bias, for 1.up.bias" in error_of(loads[3])
    assert error_of(full, "OSError") == "[Errno 27] on rank 1: File too large"
    assert "on a file system that they share" in error_of(unshared, "CheckpointError")
    assert "rank 1 has no optimizer state of 1.up.bias" in error_of(forgetful)
    assert files(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "moment"), [(0, "write"), (1, "write"), (1, "sync"), (0, "rename")]
)
def test_a_kill_of_any_rank_leaves_the_save_before(job, rank, moment, tmp_path):
    shutil.copytree(SAMPLE, folder := tmp_path / "a")
    job("torch fsdp2", ("only", rank, "die_at", moment), ("save", folder), status=1)
    assert bits(folder) == bits(SAMPLE)
    assert store.aside(folder).exists() or rank  # or rank 0 saw the death, and cleared up
    job("torch fsdp2", ("load", folder), ("train", 3, 3), ("save", folder))
    assert list(tmp_path.iterdir()) == [folder]
    assert values(folder)["optimizer/1.up.bias/step"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["notes.txt", "rank-00001.safetensors", "rank-00008.safetensors"])
def test_ranks_replace_no_file_of_someone_else(job, name, tmp_path):
    shutil.copytree(SAMPLE, folder := tmp_path / "a")
    size = (SAMPLE / "rank-00001.safetensors").stat().st_size
    (folder / name).write_bytes(bytes(size))
    before = files(tmp_path)
    (found,) = job("torch fsdp2", ("outcome", "save", folder))
    assert name in error_of(found, "CheckpointError")
    assert files(tmp_path) == before


@pytest.mark.slow
def test_replicas_must_be_equal_except_for_a_batch_norms_statistics(job, tmp_path):
    *_, buffer, _, weight = job(
        "torch tp2",
        *[("add_buffer", "running_mean"), ("save", tmp_path / "a")],
        *[("add_buffer", "mine"), ("outcome", "save", tmp_path / "b")],
        *[("only", 1, "drift"), ("outcome", "save", tmp_path / "b")],
    )
    assert values(tmp_path / "a")["parameters/running_mean"] == 0
    assert error_of(buffer).splitlines()[1:] == ["  the replicas of mine differ, on ranks 0, 1"]
    assert "the replicas of shared_layers.embed.tokens.weight differ" in error_of(weight)
    assert not (tmp_path / "b").exists()


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_under_data_parallelism_one_rank_saves_or_all_do(job, framework, tmp_path):
    one, own = tmp_path / "one", tmp_path / "own-{}"
    job(
        f"{framework} dp3",
        *[("train", 1, 1), ("only", 0, "save", one), ("train", 2, 2), ("save", one)],
        *[("load", one), ("save", own), ("only", 2, "save", tmp_path / "last")],
    )
    assert sorted(each.name for each in one.iterdir()) == [
        "manifest.json",
        "optimizer.safetensors",
        "parameters.safetensors",
    ]
    assert values(one)["optimizer/1.up.bias/step"] == 2
    assert [bits(each) for each in tmp_path.iterdir()] == 5 * [bits(one)]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["stages", "modules"])
def test_a_torch_pipeline_is_given_as_stages_or_modules_and_its_copies_tie_again(
    job, form, tmp_path
):
    apart = ("outcome", "save", tmp_path / "a", {"mapping": None})
    job("torch pp2 chunks2", ("pass_as", form), ("load", SAMPLE), apart)
    assert "optimizer/head.table/exp_avg" in values(tmp_path / "a")
    load = ("outcome", "load", tmp_path / "a", {"mapping": None})
    assert job("torch", load, ("save", tmp_path / "b"))[0] == (None,)
    assert bits(tmp_path / "b") == bits(SAMPLE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "form"), [("pp2", "first module"), ("pp2 chunks2", "first stage")]
)
def test_no_stage_of_a_torch_pipeline_is_lost_in_silence(job, layout, form, tmp_path):
    save = ("outcome", "save", tmp_path / "a", {"mapping": None})
    load = ("outcome", "load", SAMPLE)
    _, found, loads, _, frozen = job(
        f"torch {layout}", ("pass_as", form), save, load, ("freeze",), save
    )
    assert frozen == found
    assert all("pass the schedule or all the rank's stages" in text for _, text in found)
    assert all("left over" in text for _, text in loads)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_model_that_is_split_by_hand_is_saved_only_from_a_list(job, tmp_path):
    _, bare, _, alike, _, _ = job(
        "torch dp2",
        *[("split_by_hand", "ab", False), ("outcome", "save", tmp_path / "bare")],
        *[("split_by_hand", "aa", True), ("outcome", "save", tmp_path / "alike")],
        *[("split_by_hand", "ab", True), ("save", tmp_path / "listed")],
    )
    (error,) = filter(None, bare)
    assert not (tmp_path / "bare").exists()
    assert error[1].endswith("pass that part in a list: [model]")
    assert "the replicas of a.weight differ" in error_of(alike)
    assert len(values(tmp_path / "listed")) == 4


@pytest.mark.slow
def test_no_part_of_a_model_takes_the_place_of_the_whole(job, tmp_path):
    whole, new = tmp_path / "whole", tmp_path / "new"
    *_, over_whole, fresh = job(
        "torch dp3",
        *[("split_by_hand", "aba", False), ("outcome", "save", tmp_path / "again"), ("barrier",)],
        *[("split_by_hand", "abc", True), ("save", whole), ("split_by_hand", "abc", False)],
        *[("outcome", "save", whole), ("outcome", "save", new)],
    )
    assert all("which this rank's model lacks" in text for _, text in over_whole)
    assert len(values(whole)) == 6
    assert ["was removed" in text for _, text in filter(None, fresh)] == [True, True]
    assert list(tmp_path.iterdir()) == [whole]


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_ranks_take_turns_at_a_folder_without_step_counts(job, framework, tmp_path):
    def save(name):
        return "outcome", "save", tmp_path / name, {"optimizer": None}

    results = job(
        f"{framework} dp2",
        *[("only", 0, *save("all")), ("only", 0, *save("turns")), ("train", 1, 1)],
        *[("only", 1, *save("all")), ("barrier",), ("only", 0, *save("all"))],
        *[("only", 1, *save("turns")), ("only", 0, *save("right"))],
    )
    assert {outcome for each in results for outcome in each} == {None}
    assert bits(tmp_path / "all") == bits(tmp_path / "turns") == bits(tmp_path / "right")


@pytest.mark.slow
def test_a_rank_whose_values_differ_at_the_same_step_leaves_the_first_save(job, tmp_path):
    *_, (_, (_, text)) = job(
        "torch dp2",
        *[("train", 1, 1), ("only", 0, "save", tmp_path / "a"), ("only", 1, "drift")],
        *[("only", 0, "save", tmp_path / "b"), ("barrier",)],
        ("only", 1, "outcome", "save", tmp_path / "a"),
    )
    assert "the two are not replicas" in text
    assert bits(tmp_path / "a") == bits(tmp_path / "b")


@pytest.mark.slow
def test_ranks_save_after_the_store_has_ended(job, tmp_path):
    *_, parts = job(
        "torch dp3",
        *[("train", 1, 1), ("save", tmp_path / "right"), ("lose_the_store",)],
        *[("only", 1, "save", tmp_path / "one"), ("barrier",), ("save", tmp_path / "all")],
        *[("split_by_hand", "abc", False), ("outcome", "save", tmp_path / "parts")],
    )
    assert bits(tmp_path / "one") == bits(tmp_path / "all") == bits(tmp_path / "right")
    assert len([*filter(None, parts)]) == 2
    assert len([*tmp_path.iterdir()]) == 4


@pytest.mark.slow
def test_all_ranks_hear_of_a_list_with_no_model(job, tmp_path):
    *_, saves, loads = job(
        "torch dp2",
        *[("split_by_hand", "ab", True), ("only", 1, "pass_nothing")],
        *[("outcome", "save", tmp_path / "a"), ("outcome", "load", SAMPLE)],
    )
    assert error_of(saves + loads) == "on rank 1: the list of the model's chunks is empty"


@pytest.mark.slow
def test_a_tie_across_the_chunks_of_one_rank_keeps_both_names(job, tmp_path):
    job("torch", ("tie_two_chunks",), ("load", SAMPLE), ("save", tmp_path / "a"))
    about, _ = portable_model.read(tmp_path / "a")
    assert about.tied == {"head.table": "shared_layers.embed.tokens.weight"}
    assert bits(tmp_path / "a") == bits(SAMPLE)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp2 stage2", "sharding2", "sharding2 v2 main_grad"])
def test_the_optimizer_inside_a_sharder_does_not_pass_for_a_whole_one(job, layout, tmp_path):
    _, _, (save, _), loads, weights = job(
        f"paddle {layout}",
        *[("train", 1, 1), ("unwrap",), ("only", 0, "outcome", "save", tmp_path / "a")],
        *[("outcome", "load", SAMPLE), ("outcome", "save", tmp_path / "b", {"optimizer": None})],
    )
    assert error_of([save, *loads]).startswith("the optimizer is sharded by ")
    assert weights == (None, None)
    assert list(tmp_path.iterdir()) == [tmp_path / "b"]


@pytest.mark.slow
def test_a_sharder_counts_although_its_optimizer_is_not_passed(job, tmp_path):
    save = ("outcome", "save", tmp_path / "a", {"optimizer": None})
    _, wrapped, _, bare = job("paddle dp2 stage2", ("overlap",), save, ("unwrap",), save)
    assert error_of(wrapped + bare).endswith("a broadcast that overlaps the next pass")
    load = ("outcome", "load", SAMPLE, {"optimizer": None})
    _, found = job("paddle dp2 stage2 half", ("unwrap",), load)
    assert "would overwrite the weights" in error_of(found)


@pytest.mark.slow
def test_a_rank_needs_memory_for_its_own_shard_only(job, tmp_path):
    job("torch large", ("save", tmp_path / "whole"))
    calls = ("peak", "load", tmp_path / "whole"), ("peak", "save", tmp_path / "shards")
    for peaks in job("torch tp8 large", *calls):
        assert max(peaks) < 48 << 20  # a matrix has 64 MiB, and is read in slabs of 16
    assert bits(tmp_path / "shards") == bits(tmp_path / "whole")


def test_inspect_and_diff_read_the_ranks_files(job, command, tmp_path):
    status, out, _ = command("inspect", SAMPLE)
    assert status == 0
    assert "Step 2," in out and "match their checksums" in out
    job("torch", ("load", SAMPLE), ("save", tmp_path / "a"))
    assert command("diff", SAMPLE, tmp_path / "a")[0] == 0
