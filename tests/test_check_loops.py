"""The hooks on loops of other shapes: each passes as it is, and fails with an optimizer lost."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

TRAINERS = Path(__file__).parent / "trainers"
STYLES = ("gan", "two_optimizers", "lbfgs", "recomputed", "noisy", "fsdp", "compiled")
STYLES += ("encoded", "vmapped", "dry_run")
LOOPS = [(style, *fault) for style in STYLES for fault in ((), ("forgets",))]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    out, loops = tmp_path_factory.mktemp("loops"), [*LOOPS, ("compiled_step",), ("by_hand",)]
    trainer = [sys.executable, str(TRAINERS / "unusual.py"), "{dir}"]
    checks = [["--out", str(out / "-".join(loop)), "--", *trainer, *loop] for loop in loops]
    warm = "torch,torch._dynamo,torch._inductor.compile_fx,torch.distributed.fsdp"
    subprocess.run(
        [sys.executable, TRAINERS / "warm_check.py", warm, json.dumps(checks)],
        env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(out)},
        check=True,
        timeout=1800,
    )
    return {
        loop: json.loads((out / "-".join(loop) / "results.json").read_text())["results"][0]
        for loop in loops
    }


@pytest.mark.parametrize("loop", [*LOOPS, ("compiled_step",)], ids=" ".join)
def test_the_verdict(results, loop):
    result, wanted = results[loop], ("fail", ["optimizer"]) if loop[1:] else ("pass", [])
    assert (result["status"], result["lost"]) == wanted, result["message"]


def test_noise_does_not_weaken_the_comparison_at_the_resume(results):
    assert "Compared at the resume: data, parameters" in results["noisy",]["message"]
    assert "missing at the resume" in results["noisy", "forgets"]["message"]


def test_an_update_by_hand_is_pointed_to_the_probe(results):
    assert results["by_hand",]["status"] == "error"
    assert "no step that the hooks could see" in results["by_hand",]["message"]
    assert "probe.step(step, loss=loss)" in results["by_hand",]["message"]
