"""Whole tensors across layouts, from the sums of their shards."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from sameloss.common.state.keys import Key, Role
from sameloss.common.state.regions import Region
from sameloss.suite.check.probe.log import Entry, ShardSums
from sameloss.suite.check.probe.values import Values
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.resume import batches, scaling, wholes
from sameloss.suite.live import summaries

A, B = np.random.default_rng(0).standard_normal((2, 6, 4), np.float32)
ALL = Region.all_of(A.shape)


def sums(values, region):
    shard = values, region or Region.all_of(values.shape)
    (mark,), (bag,) = (
        summaries.fingerprints(summaries.ARRAYS, [shard]),
        summaries.unordered(summaries.ARRAYS, [values]),
    )
    return ShardSums(region, values.dtype.name, values.size, mark, *bag)


def key_of(name):
    name, _, slot = name.partition("/")
    model, _, name = name.rpartition(":")
    role = Role.SLOT if slot else Role.BUFFER if name == "mean" else Role.PARAMETER
    return Key(role, name, slot, model)


def ranks(*held, framework="torch"):
    """Each rank has tensors by name. One with no region claims to be whole."""
    found = {}
    for rank, tensors in enumerate(held):
        shards = {
            key_of(name): [sums(*(x if isinstance(x, tuple) else (x, Region.all_of(x.shape))))]
            for name, x in tensors.items()
        }
        found[rank] = Entry(before=dict.fromkeys(shards, ""), shards=shards, frameworks=[framework])
    return found


def placed(whole, axis, count):
    regions = [ALL.chunk(axis, index, count) for index in range(count)]
    return [(region.cut(whole), region) for region in regions]


def outcome(ours, theirs):
    found = vars(wholes.match(ours, theirs))
    return {
        name: sorted(key.path.partition("/")[2] for key in keys)
        for name, keys in found.items()
        if keys
    }


def test_placed_shards_are_compared_bit_for_bit_however_they_are_cut():
    flat = [replace(ALL, flat=edges) for edges in ((0, 7), (7, 24))]
    saved = ranks(*({"w": each} for each in placed(A, 1, 3)))
    assert outcome(ranks(*({"w": each} for each in placed(A, 0, 4)[:3])), saved) == {"same": ["w"]}
    assert outcome(ranks(*({"w": (r.cut(A), r)} for r in flat)), saved) == {"same": ["w"]}
    changed = A.copy()
    changed[5, 3] = np.nextafter(changed[5, 3], 9)
    assert outcome(ranks({"w": changed}), saved) == {"lost": ["w"]}
    assert outcome(ranks({"w": A[::-1].copy()}), saved) == {"reordered": ["w"]}


def test_a_shard_that_no_rank_has_is_lost():
    assert outcome(ranks({"w": placed(A, 0, 2)[0]}), ranks({"w": A})) == {"lost": ["w"]}


def test_a_replica_whose_moments_are_zeros_is_found():
    resumed = ranks({"w": A, "w/m": B}, {"w": A, "w/m": 0 * abs(B)})
    found = wholes.match(resumed, ranks({"w": A, "w/m": B}))
    assert [(str(key), *each) for key, each in found.apart.items()] == [("w m", True, [0, 1])]
    assert found.lost == list(found.apart)


def test_a_replica_with_no_moments_is_found_unless_it_never_keeps_any():
    both = {"w": A, "w/m": B}
    saved, resumed = ranks(both), ranks({"w": A}, both)
    assert not wholes.match(resumed, saved, following=resumed).lost
    assert [str(key) for key in wholes.match(resumed, saved, ranks(both, both)).apart] == ["w m"]


def test_replicas_that_differed_in_the_run_that_saved_are_found():
    assert outcome(ranks({"w": A}), ranks({"w": A}, {"w": B})) == {"lost": ["w"], "apart": ["w"]}


def test_each_ranks_own_statistics_may_become_those_of_one():
    assert outcome(ranks({"mean": A}), ranks({"mean": A}, {"mean": B})) == {"same": ["mean"]}


def test_a_split_by_hand_is_compared_in_any_order():
    halves, zeros = np.split(A, 2), np.zeros((3, 4), np.float32)
    split = [{"w": half} for half in halves]
    assert outcome(ranks(*split, *split), ranks({"w": A})) == {"unordered": ["w"]}
    for wrong in ([split[0], {"w": zeros}], [split[0], split[0]], [*split, {"w": zeros}]):
        assert outcome(ranks(*wrong), ranks({"w": A})) == {"lost": ["w"]}


def test_stages_that_number_their_layers_from_zero_are_matched_by_their_values():
    stages = ranks({"0": A, "0/m": 2 * A}, {"0": B, "0/m": 2 * B})
    whole = {"0": A, "0/m": 2 * A, "1": B, "1/m": 2 * B}
    assert outcome(stages, ranks(whole)) == {"unordered": sorted(whole)}
    assert outcome(stages, ranks(whole | {"1/m": 3 * B}))["lost"] == ["1/m"]


def test_fused_and_split_tensors_have_the_same_values():
    fused = ranks({"ab": np.concatenate([A, B])})
    assert outcome(fused, ranks({"a": A, "b": B})) == {"unordered": ["a", "b"]}
    assert outcome(fused, ranks({"a": A, "b": 2 * B})) == {"lost": ["a", "b"]}


def test_a_missing_slot_is_lost_and_a_master_that_is_only_a_copy_is_not():
    assert outcome(ranks({"w": A}), ranks({"w": A, "w/master": A})) == {"same": ["w"]}
    found = outcome(ranks({"w": A}), ranks({"w": A, "w/master": B}))
    assert found == {"same": ["w"], "lost": ["w/master"], "missing": ["w/master"]}


def test_an_average_counts_and_another_type_is_not_compared():
    saved = ranks({"w": A, "average:w": B})
    assert outcome(ranks({"w": A, "average:w": A}), saved)["lost"] == ["average: w"]
    assert outcome(ranks({"w": A.astype("float16")}), ranks({"w": A})) == {"other_type": ["w"]}


def test_the_other_frameworks_slots_have_other_names_and_lie_transposed():
    paddle = {"w": A.T.copy(), "w/moment1": B.T.copy(), "w/beta1_pow_acc": A[0, :1]}
    found = outcome(ranks(paddle, framework="paddle"), ranks({"w": A, "w/exp_avg": B}))
    assert found == {"reordered": ["w", "w/exp_avg"]}


def test_ranks_line_up_only_with_the_same_shards_of_weights_and_slots():
    both, first = {"w": A, "w/m": B}, {"w": A}
    assert wholes.line_up(ranks(both, both), ranks(first, first))  # the slots may have been lost
    assert not wholes.line_up(ranks(both, both), ranks(both, first))
    assert not wholes.line_up(*(ranks(*({"w": e} for e in placed(A, n, 2))) for n in (0, 1)))


def batch_of(*shares):
    entries = {rank: Entry() for rank in range(len(shares))}
    for entry, micro_batches in zip(entries.values(), shares, strict=True):
        for rows in micro_batches:
            Values([]).add_samples(entry.batch, "input", [rows])
    return batches.marks(entries)


def test_the_global_batch_is_a_set_of_samples():
    whole = batch_of([A])
    assert whole == batch_of([A[::2]], [A[1::2]]) == batch_of([A[4:], A[:4]], [A[4:], A[:4]])
    assert whole != batch_of([A[:3]], [A[:3]])
    assert whole != batch_of([A.reshape(4, 6).T.copy()])


@pytest.mark.parametrize(
    ("losses", "factor"),
    [
        ([[3.0], [3.0]], 1),
        ([[1.0], [2.0]], 2),
        ([[2.0, 4.0], [3.0, 3.0]], Fraction(1, 2)),
        ([[], [1.0, 1.0, 1.0]], 1),
        ([[0.6], [0.6]], 1),  # no sum or mean over two ranks gives a fifth
        ([[1.5]], 1),  # the layout is the same
    ],
)
def test_a_loss_may_be_summed_or_averaged_over_ranks_and_micro_batches(losses, factor):
    def run(by_rank):
        return Recording("", {5: {rank: Entry(5, each) for rank, each in enumerate(by_rank)}})

    assert scaling.factor(run(losses), run([[3.0]]), 1e-5) == factor
