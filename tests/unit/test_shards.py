"""Splitting and merging tensors over random layouts."""

from dataclasses import replace

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from sameloss import Layout, Model
from sameloss.common.models import family_of, initial_weights, parameter_shapes
from sameloss.common.models.decoder import EMBEDDING
from sameloss.common.recording.history import Snapshot
from sameloss.common.state.regions import Region, Shard, covers, merge


def split(name, values, layout, style):
    """As Torch does it (FSDP cuts rows), or as Paddle does ([in, out], and flat slices)."""
    row = family_of(Model("qwen2")).parameters[name]
    turned, axis = style == "paddle" and row.is_linear, row.split_axis
    for rank in range(layout.world):
        shard, stage, replica = map(layout.coordinates(rank).get, ("tp", "pp", "dp"))
        if stage and (name != EMBEDDING or stage != layout.pp - 1):
            continue  # the last stage has the tied copy
        region = Region.all_of(values.T.shape if turned else values.shape, turned)
        if axis is not None:
            region = region.chunk(1 - axis if turned else axis, shard, layout.tp)
        if style == "torch":
            region = region.chunk(0, replica, layout.dp)
        else:
            edges = np.linspace(0, region.size, layout.dp + 1).astype(int).tolist()
            region = replace(region, flat=(edges[replica], edges[replica + 1]))
        yield rank, Shard(name, region, region.cut(values))


@given(
    layout=st.builds(Layout, st.integers(1, 13), st.integers(1, 3), st.integers(1, 12)),
    vocabulary=st.integers(14, 99),
    queries=st.integers(1, 3),
    style=st.sampled_from(["torch", "paddle"]),
)
@example(Layout(11, 2, 1), 67, 1, "paddle")
@example(Layout(1, 2, 12), 67, 2, "torch")
def test_what_is_split_merges_back_in_any_order(layout, vocabulary, queries, style):
    heads = layout.tp * queries
    model = Model("qwen2", vocabulary, 2 * heads, 1, heads, queries)
    weights = initial_weights(model, seed=vocabulary)
    for name in (
        EMBEDDING,
        "blocks.0.qkv.weight",
        "blocks.0.out.weight",
        "final_norm.weight",
    ):
        shards = [shard for _, shard in split(name, weights[name], layout, style)]
        shuffled = [shards[i] for i in np.random.RandomState(vocabulary).permutation(len(shards))]
        assert covers(shard.region for shard in shuffled)
        np.testing.assert_array_equal(merge(shuffled), weights[name])
        gone = next(shard.region for shard in shuffled if shard.region.size)
        assert not covers(shard.region for shard in shuffled if shard.region != gone)


@given(st.integers(1, 12), st.integers(1, 3))
def test_each_shard_of_the_fused_qkv_has_whole_heads(shards, queries):
    model = Model("gpt", 67, 2 * shards * queries, 1, shards * queries, queries)
    rows = parameter_shapes(model)["blocks.0.qkv.bias"][0]
    key_head = np.arange(rows) // ((queries + 2) * model.head_size)
    for rank, shard in split("blocks.0.qkv.bias", key_head, Layout(shards), "torch"):
        assert shard.values.tolist() == [rank] * (queries + 2) * model.head_size


def test_overlap_does_not_make_up_for_a_hole():
    assert not covers([Region((6,), (0,), (3,)), Region((6,), (2,), (3,))])
    assert not covers([Region((6,), (0,), (3,)), Region((6,), (4,), (3,))])


def test_tied_copies_that_drift_are_found():
    layout, table = Layout(2, 2, 1), np.arange(21, dtype=np.float32).reshape(7, 3)
    held = list(split(EMBEDDING, table, layout, "torch"))
    assert not Snapshot("end", 1, layout, {"parameters/embed.weight": held}).disagreements
    held[3][1].values[0, 0] += 1e-6
    (text,) = Snapshot("end", 1, layout, {"parameters/embed.weight": held}).disagreements.values()
    assert "stage 0, rank 1" in text
    assert "stage 1, rank 3" in text
