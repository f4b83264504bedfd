"""Real mistakes in real trainers of both frameworks, and the cause that `check` names first."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TRAINERS = ROOT / "tests/trainers"

# The mistake, its cause, and the first step that it spoils. It saves at step 4 and stops at 6.
MISTAKES = [
    ("no_model", "parameters", 5),
    ("head_left_out", "parameters", 5),
    ("weights_in_half_precision", "parameters", 5),
    ("norm_statistics_left_out", "parameters", 5),
    ("no_optimizer", "optimizer", 5),
    ("first_moment_zeroed", "optimizer", 5),
    ("adam_count_reset", "optimizer", 5),
    ("optimizer_lost_the_second_time", "optimizer", 9),
    ("no_scheduler", "scheduler", 5),
    ("scheduler_stepped_again", "scheduler", 5),
    ("no_framework_rng", "rng", 5),
    ("rng_drawn_from_after_loading", "rng", 5),
    ("no_numpy_rng", "rng", 5),
    ("no_python_rng", "rng", 5),
    ("data_starts_over", "data", 5),
    ("data_one_batch_behind", "data", 5),
    ("next_epoch_shuffled_otherwise", "data", 7),
    ("step_repeated", "data", 4),
    ("steps_skipped", "data", 8),
]
SOUND = ["none", "none_but_a_generator_for_logging"]
# Each lost kind looks like the first step's, and so could mislead the search for the resumed step.
WITHOUT_PROBE = {
    "none": [],
    "no_model": ["parameters"],
    "weights_in_half_precision": ["parameters"],
    "weights_only": ["optimizer", "scheduler"],
    "optimizer_lost_the_second_time": ["optimizer"],
    "no_scheduler": ["scheduler"],
    "no_framework_rng": ["rng"],
    "data_starts_over": ["data"],
    "data_one_batch_behind": ["data"],
}
WARM = {"torch": "torch,torch._dynamo", "paddle": "paddle"}
FRAMEWORKS = list(WARM)


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    @functools.cache
    def check_all(framework, channel="probe"):
        if not importlib.util.find_spec(framework):
            pytest.skip(f"{framework} is not installed")
        out = tmp_path_factory.mktemp(framework)
        names = [*SOUND, "weights_only", *(name for name, _, _ in MISTAKES)]
        names = [name for name in names if channel == "probe" or name in WITHOUT_PROBE]
        names += ["no_scaler"] * (framework == "torch")
        checks = []
        for name in names:
            stops = ["--stop-at", "6", *["--stop-at", "10"] * ("second" in name or name == "none")]
            command = [sys.executable, str(TRAINERS / "mistaken.py"), framework, name, "{dir}"]
            command.append(channel)
            checks.append([*stops, "--out", str(out / name), "--", *command])
        subprocess.run(
            [sys.executable, TRAINERS / "warm_check.py", WARM[framework], json.dumps(checks)],
            env={**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
            check=True,
            timeout=1800,
        )
        return {n: json.loads((out / n / "results.json").read_text())["results"][0] for n in names}

    return check_all


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(("mistake", "cause", "step"), MISTAKES)
def test_a_mistake_is_named(checked, framework, mistake, cause, step):
    result = checked(framework)[mistake]
    assert (result["status"], result["lost"]) == ("fail", [cause]), result["message"]
    assert f"at step {step}" in result["message"].splitlines()[0]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("trainer", SOUND)
def test_a_sound_trainer_passes(checked, framework, trainer):
    result = checked(framework)[trainer]
    assert result["status"] == "pass", result["message"]
    assert "bit for bit" in result["message"]
    assert any("Python's generator" in note for note in result["notes"]) == (trainer != "none")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_several_things_lost_at_once_are_all_named(checked, framework):
    lost = checked(framework)["weights_only"]["lost"]
    assert set(lost) - {"scaler"} == {"optimizer", "scheduler"}


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(("mistake", "lost"), WITHOUT_PROBE.items())
def test_the_step_and_the_cause_are_found_with_no_probe(checked, framework, mistake, lost):
    result = checked(framework, "hooks")[mistake]
    assert [kind for kind in result["lost"] if kind != "scaler"] == lost, result["message"]
    assert result["status"] == ("fail" if lost else "pass")
    assert result["curves"][3]["steps"][0] == 5


@pytest.mark.parametrize("channel", ["probe", "hooks"])
def test_a_lost_scaler_is_named(checked, channel):
    result = checked("torch", *[channel] * (channel == "hooks"))["no_scaler"]
    assert (result["status"], result["lost"]) == ("fail", ["scaler"])
