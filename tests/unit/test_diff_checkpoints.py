"""`sameloss diff` on two checkpoints."""

import math

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from sameloss.common.checkpoint.formats.contents import StoredShard, StoredTensor
from sameloss.common.checkpoint.formats.views import Computed
from sameloss.common.checkpoint.inspection.gaps import measure
from sameloss.common.state.regions import Region

W = torch.randn(600, 500, generator=torch.Generator().manual_seed(0))  # several blocks
SQUARE = W[:50, :50].clone()
LAYERS = {f"blocks.{n}.weight": SQUARE + n for n in range(3)}
MERGED = "are there in another order, as after a wrong merge"


def nudged(tensor, by):
    changed = tensor.clone()
    changed.view(-1)[-1] += by
    return changed


def prefixed(prefix):
    return {prefix + name: tensor for name, tensor in LAYERS.items()}


@pytest.fixture
def diff(command, tmp_path):
    def run(old, new, *options):
        torch.save(old, tmp_path / "old.pt")
        torch.save(new, tmp_path / "new.pt")
        return command("diff", tmp_path / "old.pt", tmp_path / "new.pt", *options)[:2]

    return run


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ({"w": W, "b": W[0]}, {"w": W}, "Missing from the new one (1)\n  b  float32 [500]"),
        ({"w": W}, {"w": W, "epoch": 3}, "Only in the new one (1)\n  epoch  3"),
        ({"w": W}, {"w": W[:9]}, "Reshaped (1)\n  w  float32 [600, 500] -> float32 [9, 500]"),
        ({"w": W}, {"w": W.double()}, "Recast (1)\n  w  float32 -> float64, with equal values"),
        ({"w": W}, {"w": nudged(W, 0.5)}, "Changed tensors (1)\n  w  gap 0.5, "),
        ({"w": W}, {"w": nudged(W, torch.nan)}, "w  NaN or an infinity on one side"),
        ({"w": W.double()}, {"w": -W.double()}, "Changed tensors (1)"),
        ({"w": W}, {"w": W.roll((1, 1), (0, 1))}, "Changed tensors (1)"),
        ({"w": W}, {"w": W * 0}, "to all zeros"),
        ({"w": W * 1j}, {"w": nudged(W * 1j, 2j)}, "w  gap 2, "),
        ({"n": torch.tensor(2**60)}, {"n": torch.tensor(2**60 + 1)}, "n  gap 1, "),
        ({"n": torch.tensor([-128]).char()}, {"n": torch.tensor([127]).char()}, "n  gap 255, "),
        ({"lr": 0.1}, {"lr": 0.2}, "Changed values (1)\n  lr  0.1 -> 0.2"),
        ({"betas": (0.9, 0.99)}, {"betas": (0.9, 0.95)}, "betas  at [1]: 0.99 -> 0.95"),
        ({"step": 3}, {"step": torch.tensor(3)}, "step  3 -> int64 []"),
        ({"a": {1: W, "1": W}}, {"a": {1: W, "1": -W}}, "Changed tensors (1)"),
        ({"raw": b"a"}, {"raw": b"b"}, "Changed values (1)"),
    ],
)
def test_each_kind_of_change_is_listed(diff, old, new, told):
    status, output = diff(old, new)
    assert (status, told in output, "Suspect" in output) == (1, True, False), output
    assert diff(new, new)[0] == 0


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        (LAYERS, prefixed("module."), "only the new names have `module.`"),
        (prefixed("model._orig_mod."), prefixed("model."), "only the old names have `_orig_mod.`"),
        ({"state_dict": LAYERS}, LAYERS, "only the old names have `state_dict.`"),
        (prefixed("a."), prefixed("b."), "the old names have `a.` where the new ones have `b.`"),
        ({"w": W}, {"w": W.T.contiguous()}, "the matrix is transposed"),
        ({"w": SQUARE}, {"w": SQUARE.T}, "the matrix is transposed"),
        ({"w": W}, {"w": W.roll(7, 0)}, f"the same rows {MERGED}"),
        ({"w": W.half()}, {"w": W.half().roll(7, 1)}, f"the same columns {MERGED}"),
        ({"w": W.view(6, -1, 500)}, {"w": W.view(6, -1, 500).flip(0)}, f"the same rows {MERGED}"),
        ({"b": W[0].double()}, {"b": W[0].double().flip(0)}, f"the same values {MERGED}"),
        ({"w": W}, {"w": W.bfloat16()}, "the new values are the others rounded to bfloat16"),
        ({"w": W.half().float()}, {"w": W}, "the old values are the others rounded to float16"),
    ],
)
def test_the_usual_suspects_are_pointed_out(diff, old, new, told):
    status, output = diff(old, new)
    assert (status, f"Suspect: {told}, in " in output) == (1, True), output
    assert ("Different in names only" in output) == ("names" in told)


def test_renamed_tensors_are_still_compared(diff):
    output = diff(LAYERS, prefixed("module.") | {"module.blocks.1.weight": -SQUARE})[1]
    assert "Changed tensors (1)\n  blocks.1.weight" in output


def test_rtol_is_a_share_of_the_largest_value_and_spares_only_floats(diff):
    old = {"w": torch.tensor([100.0, 0.0]), "lr": 1.0}
    new = {"w": torch.tensor([100.0, 0.5]), "lr": 1.001}
    status, output = diff(old, new, "--rtol", "0.0051")
    assert (status, "2 within --rtol, the farthest w at 0.005" in output) == (0, True)
    assert diff(old, new, "--rtol", "0.0049")[0] == 1
    for one, other in (
        (1000, 1001),
        (torch.tensor(1000), torch.tensor(1001)),
        (1.0, math.nan),
        (W, nudged(W, torch.inf)),
        (nudged(W, torch.inf), W),
        (W, W.half()),
    ):
        assert diff({"x": one}, {"x": other}, "--rtol", "0.5")[0] == 1
    for bad in ("-1", "nan", "inf"):
        assert diff(old, old, f"--rtol={bad}")[0] == 2


def test_equal_nan_is_the_same_but_is_said(diff):
    status, output = diff(*[{"w": nudged(W, torch.nan)}] * 2)
    assert (status, "Both have NaN in the same places" in output) == (0, True)


def test_a_folders_weights_match_in_any_format_and_other_files_by_their_bytes(command, tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "merges.txt").write_text("a b")
        (tmp_path / name / "results.json").write_text('{"loss": 1}')
    torch.save(LAYERS, tmp_path / "old/pytorch_model.bin")
    safetensors.torch.save_file(LAYERS, tmp_path / "new/model.safetensors")
    assert command("diff", tmp_path / "old", tmp_path / "new")[0] == 0
    (tmp_path / "new/merges.txt").write_text("a c")
    assert (
        "merges.txt  a file, with other" in command("diff", tmp_path / "old", tmp_path / "new")[1]
    )
    status, _, error = command("diff", tmp_path / "old", tmp_path / "absent")
    assert (status, "absent does not exist" in error) == (2, True)


def sharded(values, axis, count):
    regions = (Region.all_of(values.shape).chunk(axis, index, count) for index in range(count))
    shards = (StoredShard(r, Computed(lambda r=r: r.cut(values))) for r in regions)
    return StoredTensor("float32", values.shape, tuple(shards)[::-1])


cuts = st.tuples(st.integers(0, 2), st.integers(1, 5))


@given(cuts, cuts, st.integers(0, 59))
def test_one_changed_element_is_found_under_any_two_shardings(one, other, place):
    values = np.arange(60, dtype="float32").reshape(5, 4, 3)
    changed = values.copy()
    changed.flat[place] += 0.25
    for new, gap in ((values, 0), (changed, 0.25)):
        assert measure(sharded(values, *one), sharded(new, *other), lambda _: None).largest == gap
