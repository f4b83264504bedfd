"""Transformers' ResNet with the microsoft/resnet-50 weights, against paddle.vision's resnet50.

scripts/test_ports.sh runs this. With `-s`, it prints each gap as a share of its bound.
"""

import pytest
from ports.comparison import Original
from ports.remote import process_of


@pytest.fixture(scope="module")
def sides(plain_environment):
    with process_of("torch", absent=()) as torch, process_of("paddle") as paddle:
        yield {"torch": torch, "paddle": paddle}


# In float32, rounding flips some of the ReLUs, and so the bound is wide. In float64 it flips none.
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("origin", "target"), [("torch", "paddle"), ("paddle", "torch")])
def test_the_resnet_goes_on_in_the_other_framework(sides, origin, target, dtype, tmp_path):
    pretrained = sides["torch"].example("resnet", dtype)
    pretrained.save(tmp_path / "pretrained", weights_only=True)
    sizes = pretrained.batch_norm_sizes()
    pretrained.close()

    def start():
        run = sides[origin].example("resnet", dtype)
        if origin == "paddle":
            run.load(tmp_path / "pretrained", weights_only=True)
        return run

    def shares(what, found):
        found = original.shares(found)
        print(f"\n{what}:", ", ".join(f"{kind} {share:.2g}" for kind, share in found.items()))
        return found

    original = Original(start, tmp_path)
    print(f"\n{origin} to {target}, {dtype}: the losses' bound is {original.bounds['losses']:.2g}")
    right = original.hand_to(sides[target].example("resnet", dtype))
    assert shares("as it is", right)["running_var"] > 1
    right = original.with_own_variance(right, sizes, origin)
    assert max(shares("with one rule for the variance", right).values()) <= 1

    faulty = original.hand_to(sides[target].example("resnet", dtype), "forget_moments")
    assert shares("with the momentum lost", faulty)["losses"] > 1


def test_the_resnet_comes_back_with_every_bit(sides, tmp_path):
    first, there, back = (sides[name].example("resnet") for name in ("torch", "paddle", "torch"))
    first.train(1, 2)
    first.save(tmp_path / "out")
    there.load(tmp_path / "out")
    there.save(tmp_path / "back")
    back.load(tmp_path / "back")
    has_every_bit = back.bits() == first.bits()  # too large for pytest to explain
    assert has_every_bit
