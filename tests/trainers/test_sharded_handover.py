"""The commands of docs/sharded-handover.md give the losses and state of the uninterrupted run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, blocks
from ports.comparison import SAVE_AT, Original, norm, tensors_in
from ports.remote import process_of

from sameloss.common.checkpoint import portable_model
from sameloss.common.checkpoint.formats.slicing import computed

PAGE = (ROOT / "docs/sharded-handover.md").read_text()
(SCRIPT,) = blocks(PAGE, "sh")
LAST = 9

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.skipif("LIBRARIES" not in os.environ, reason="needs scripts/test_trainers.sh"),
]


def losses_of(script, folder):
    variables = {
        "PADDLE_PYTHON": f"{os.environ['LIBRARIES']}/trainers-paddle/bin/python",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    variables = os.environ | variables
    variables.pop("CUDA_VISIBLE_DEVICES", None)  # Paddle's launcher takes an empty one for one GPU
    options = {"capture_output": True, "text": True, "timeout": 900}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=variables, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return np.array(re.findall(r"^step \d+: loss (\S+)", done.stdout, re.MULTILINE), float)


def lose_moments(folder):
    about, contents = portable_model.read(folder)
    weights, slots = {}, {}
    for key, each in contents.tensors.items():
        zeros = computed(each.dtype, each.shape, lambda each=each: np.zeros(each.shape, each.dtype))
        (weights if key.startswith("parameters/") else slots)[key] = (
            zeros if "/exp_avg" in key else each
        )
    portable_model.write(folder, about, weights, slots)


def test_there_and_back_keeps_the_losses_and_lost_moments_show(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    handed, straight = losses_of(SCRIPT, tmp_path).reshape(2, LAST)
    for step, loss in re.findall(r"^\| (\d) \|.*\| ([\d.]+) \|$", PAGE, re.MULTILINE):
        assert handed[int(step) - 1] == pytest.approx(float(loss), abs=1e-4)

    with process_of("torch", absent=()) as torch:
        original = Original(torch.llama, tmp_path, LAST)  # which measures the bounds
    original.expected = {
        "losses": {"": straight[SAVE_AT:]},
        **tensors_in(tmp_path / "uninterrupted"),
    }
    found = {"losses": {"": handed[SAVE_AT:]}, **tensors_in(tmp_path / "handed-over")}
    shares = original.shares(found)
    print(f"bounds: {original.bounds}\ngaps over them: {shares}")
    assert shares.keys() == {"losses", "parameters", "exp_avg", "exp_avg_sq", "step"}
    assert max(shares.values()) <= 1

    *functions, _, there, back, _ = SCRIPT.splitlines()
    for command, folder, first in ((back, "to-torch", 7), (there, "to-paddle", 4)):
        lose_moments(tmp_path / folder)
        losses = losses_of("\n".join([*functions, command]), tmp_path)
        share = norm([losses - straight[first - 1 : first + 2]]) / original.bounds["losses"]
        print(f"without the moments of {folder}, the gap over the bound is {share:.0f}")
        assert share > 100


@pytest.mark.parametrize("stage", ["1", "2"])
def test_no_weights_are_loaded_under_the_masters_of_zero(stage, tmp_path):
    python = f"{os.environ['LIBRARIES']}/trainers-torch/bin/python"
    variables = {
        "PYTHONPATH": f"{ROOT}:{ROOT}/tests",
        "GLOO_SOCKET_IFNAME": "lo",
        "LOCAL_RANK": "0",
    }
    command = [python, "-m", "trainers.with_libraries.load_under_zero", tmp_path, stage]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=200
    )
    assert "load before deepspeed.initialize" in done.stdout, done.stderr
    assert "DeepSpeedZeroOptimizer is sharded" in done.stdout
