"""Who writes each part of a sharded model, how a rank cuts its part out, and the ranks' files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from sameloss.common.checkpoint import manifest, portable_model, tensorfile
from sameloss.common.checkpoint.formats import safetensors, slicing
from sameloss.common.errors import CheckpointError
from sameloss.common.state.regions import Region, flat_boxes
from sameloss.suite.portable import shards
from sameloss.suite.portable.outline import WholeTensor
from sameloss.suite.portable.planning import Offer, Plan

SAMPLE = Path(__file__).parents[1] / "released/portable-model-2"
KEY, SHAPE = "parameters/a", (5, 6)


def plan_of(*ranges):
    return Plan([{KEY: Offer("float32", SHAPE, [*flat_boxes(SHAPE, *each)])} for each in ranges])


def counts(tasks):
    found = np.zeros(SHAPE, int)
    for task in tasks:
        Region(SHAPE, *task.box).paste(found, Region(SHAPE, *task.box).cut(found) + 1)
    return found


def test_copies_that_are_cut_unalike_are_compared_everywhere_and_written_once():
    plan = plan_of((0, 8), (8, 30), (0, 17), (17, 30))
    assert not plan.problems
    assert (counts(t for each in plan.tasks for t in each.written) == 1).all()
    assert (counts(t for each in plan.tasks for t in each.compared) == 2).all()
    digests = [[b""] * len(each.compared) for each in plan.tasks]
    assert not list(plan.differences(digests))
    digests[3][-1] = b"other"
    assert list(plan.differences(digests)) == ["the replicas of a differ, on ranks 1, 3"]


def test_a_gap_between_the_shards_is_a_problem():
    assert plan_of((0, 8), (9, 30), (0, 7)).problems == ["the ranks have only a part of a"]


def test_replicas_share_the_writing():
    offers = {f"parameters/{n}": Offer("float32", (4,), [((0,), (4,))]) for n in range(6)}
    assert [len(each.written) for each in Plan([offers] * 3).tasks] == [2, 2, 2]


FUSED = Region.all_of((6, 8)).in_blocks(1, 2).chunk(2, 1, 2)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("region", [Region.all_of((6, 8)).chunk(1, 2, 3), FUSED, FUSED.run(3, 14)])
def test_a_shard_is_cut_out_of_slabs_and_goes_back_to_its_place(
    region, transposed, tmp_path, monkeypatch
):
    monkeypatch.setattr(shards, "SLAB", 64)
    own = np.arange(1, 49, dtype="float32").reshape(6, 8)
    neutral = own.T if transposed else own
    whole = WholeTensor("a", neutral.shape, "float32", transposed)
    tensorfile.write(tmp_path / "a", {"a": ("float32", neutral.shape)}, [neutral])
    stored = shards.in_slabs(safetensors.read(tmp_path / "a").tensors["a"])
    assert len(stored.shards) > 2
    values = shards.cut(stored, whole, region)
    np.testing.assert_array_equal(values, region.cut(own.reshape(region.whole)))
    back = shards.as_neutral(whole, "float32", region, lambda: np.append(values, [0, 0]))
    boxes = list(slicing.boxes(back))
    assert sum(each.region.size for each in boxes) == region.size
    for each in boxes:
        assert each.array.read().ravel().tolist() == each.region.cut(neutral).ravel().tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["files"].pop("rank-00007.safetensors"), "lacks a shard of"),
        (lambda c: c["files"].pop("rank-00003.safetensors"), "it lists other files"),
        (lambda c: c["sharded"].pop("parameters/1.up.bias"), "damaged"),
        (lambda c: c["sharded"].update({"parameters/1.up.bias": ["int32", [14]]}), "not as the"),
        (lambda c: c["sharded"].update({"parameters/1.up.bias": ["float32", [13]]}), "lacks a"),
        (lambda c: c["sharded"].update({"parameters/x": ["float32", [0, -1]]}), "impossible"),
        (lambda c: c.update(sharded=3), "damaged"),
    ],
)
def test_a_manifest_that_does_not_describe_the_ranks_files_is_refused(change, message, tmp_path):
    shutil.copytree(SAMPLE, folder := tmp_path / "a")
    content = json.loads((folder / manifest.NAME).read_text())
    del content["sha256"]
    change(content)
    manifest.write_json(folder, content)
    with pytest.raises(CheckpointError, match=message):
        portable_model.read(folder)
