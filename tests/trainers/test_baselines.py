"""`check --record` and `check --baseline` on live trainers."""

import json
import re
import sys
from fnmatch import fnmatch
from importlib.util import find_spec

import pytest
from helpers import ROOT
from trainers.baselines import PAIR, Baselines, pair, text
from trainers.catalogue import TORCH
from trainers.live import Checker
from trainers.parallel_bugs import BUGS
from trainers.port_pair import MISTAKES

from sameloss.suite.check.baseline import files

IN_TORCH = pair("torch")
# Where a baseline says it otherwise than `--against` does.
SAID = {
    "dropout_left_on": ("output of `drop`, on agreeing", "Only the new run draws random numbers"),
    "pixel_scale": ("step 1, in the batch", "The batch is not the recorded one"),
    "adam_beta2": ("step 1, in a setting of `conv.weight`", "beta2 is 0.98 in the baseline"),
    "late_batches": ("step 5, in the batch", "The batch is not the recorded one"),
}


@pytest.fixture(scope="module")
def baselines(tmp_path_factory):
    if not (find_spec("torch") and find_spec("paddle")):  # an import would take seconds
        pytest.skip("needs both frameworks")
    with Checker() as checker:
        yield Baselines(checker, tmp_path_factory.mktemp("with space"))


def verify(result, status, *said):
    assert result.status == status, text(result)
    for part in said:
        assert part in text(result)


def test_a_trainer_is_identical_then_rounds_otherwise_and_then_changes(baselines):
    def check(words, *options):
        return baselines.check(IN_TORCH, pair(words), *options, warm=TORCH)

    verify(check("torch", "--exact"), "pass", "Identical. In steps 1 to 11")
    rounded = check("torch ulp=11")
    verify(rounded, "pass", "Rounding only.", "gradients (20), updates (20), buffers (2)")
    verify(rounded, "pass", "The fingerprints or the losses first differ at step 11")
    assert [curve.label for curve in rounded.curves] == ["baseline", "new run"]
    assert rounded.gaps[0].label == "new run against baseline"
    changed = check("torch relu")
    verify(
        changed, "fail", "Changed. The new run first differs at step 1, in the output of `mlp.1`"
    )
    assert next(each.key for each in changed.layers if each.ratio > 1) == "output of mlp.1"


@pytest.mark.slow
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_baseline_of_torch_locates_each_mistake_in_paddle(baselines, mistake):
    own = (t.replace("original", "baseline").replace("port", "new run") for t in MISTAKES[mistake])
    result = baselines.check(IN_TORCH, pair(f"paddle {mistake}"))
    verify(result, "fail", "Changed.", *SAID.get(mistake, own))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recorded", "words", "status", "said"),
    [
        ("torch", "paddle", "pass", ["Rounding only.", "in the baseline, Paddle 3."]),
        ("paddle", "torch probe", "pass", ["Rounding only.", "updates (20)"]),
        ("paddle", "paddle", "pass", ["Identical."]),
        ("torch", "torch probe", "pass", ["Identical."]),
        ("torch", "torch micro_batches", "skip", ["also changes bn.", "micro-batches: 1 in the"]),
        ("torch", "torch bf16", "fail", ["output of `conv`", "float32 in the baseline, bfloat16"]),
        ("torch", "torch late=7", "fail", ["step 7, in the loss, although it starts from the rec"]),
        ("torch", "torch start=1", "fail", ["The starting weights are not the recorded ones"]),
        ("torch", "torch seed=1 start=0", "fail", ["The batch is not the recorded one"]),
        ("torch", "paddle stock_norm", "fail", ["frameworks differ here", "--ignore running_var"]),
        ("torch bf16", "torch bf16 other_order", "pass", ["Rounding only."]),
        ("torch bf16", "torch bf16 relu", "fail", ["step 1", "`mlp."]),
        ("torch dropout", "torch dropout", "pass", ["Identical."]),
        ("torch dropout", "torch dropout ulp=1", "pass", ["Rounding only."]),
        ("torch dropout", "torch dropout masks=1", "skip", ["`drop`", "masks may not be the rec"]),
        ("torch dropout", "paddle dropout", "skip", ["`drop`", "masks may not be the recorded"]),
    ],
)
def test_the_verdict(baselines, recorded, words, status, said):
    verify(baselines.check(pair(recorded), pair(words)), status, *said)


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.id)
def test_a_baseline_of_one_process_judges_other_layouts(baselines, bug):
    right, wrong = (baselines.check(bug.reference, c, *bug.options) for c in (bug.twin, bug.port))
    if bug.layout == "tensor-by-hand":  # only values could place its shards
        verify(right, "skip", "training also changes blocks.0.attention.query.weight")
    else:
        verify(right, "pass", "Rounding only.", "ranks: 1 in the baseline, 2 now")
    verify(wrong, "fail", f"first differs at step {bug.step}")
    names = re.findall("`(.*?)`", wrong.message.partition("\n")[0]) or [""]
    assert any(fnmatch(name, pattern) for name in names for pattern in bug.names), wrong.message


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fused-halves", "stage-clip"])
def test_a_baseline_of_several_ranks_judges_them_and_one_process(baselines, name):
    bug = next(each for each in BUGS if each.id == name)
    verify(baselines.check(bug.twin, bug.twin), "pass", "Identical.")
    verify(baselines.check(bug.twin, bug.port), "fail", "first differs at step 1")
    alone = baselines.check(bug.twin, bug.reference)
    verify(alone, "pass", "Rounding only.", "ranks: 2 in the baseline, 1 now")


@pytest.mark.slow
def test_a_trainer_that_does_not_repeat_itself_leaves_the_old_baseline(baselines):
    before = (file := baselines.file(IN_TORCH)).read_bytes()
    result = baselines.run(["--record", file, "--", *pair("torch dropout masks=any")])
    verify(result, "skip", "does not repeat itself", "Nothing was recorded")
    assert file.read_bytes() == before


@pytest.mark.slow
def test_the_options(baselines):
    verify(baselines.check(IN_TORCH, pair("paddle"), "--exact"), "fail", "Rounding", "--exact")
    result = baselines.check(IN_TORCH, pair("paddle stock_norm"), "--ignore", "running_var")
    verify(result, "pass", "buffers (1)", "--ignore running_var left out")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recorded", "new", "status", "said"),
    [
        ("one temperature", "ddp temperature", "skip", "also trains parameter 17"),
        ("one two_groups", "one two_optimizers", "pass", "batches, learning rates"),
        ("one two_groups", "one two_optimizers late_rate", "fail", "rate"),
        ("local", "local", "pass", "Identical."),
    ],
)
def test_unusual_optimizers(baselines, recorded, new, status, said):
    trainer = ["python", "tests/trainers/port_layouts.py"]
    verify(baselines.check(trainer + recorded.split(), trainer + new.split()), status, said)


@pytest.mark.slow
def test_recording_again_gives_the_same_bytes(baselines):
    file = baselines.file(IN_TORCH)
    before, written = file.read_bytes(), file.stat().st_ino
    verify(baselines.run(["--record", file, "--", *IN_TORCH]), "pass", "Recorded steps 1 to 11")
    assert file.read_bytes() == before and file.stat().st_ino != written
    assert files.read(file).is_repeatable


@pytest.mark.slow
@pytest.mark.parametrize("words", ["torch", "paddle"])
def test_the_released_baseline_still_judges_its_trainer(baselines, words):
    released = ["--baseline", ROOT / "tests/released/baseline-1.json", "--"]
    verify(baselines.run([*released, *pair(words)]), "pass")


@pytest.mark.slow
def test_the_command_gives_its_exit_status_and_its_reports(baselines, python, tmp_path):
    words = ["-m", "sameloss", "check", "--out", tmp_path, "--baseline", baselines.file(IN_TORCH)]
    done = python(*words, "--", sys.executable, PAIR, "torch", "relu")
    assert done.returncode == 1 and "Changed." in done.stdout, done.stdout + done.stderr
    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert result["id"] == "check.baseline" and "--baseline" in result["repeat"]
    assert "mlp.1" in next(tmp_path.glob("junit/*.xml")).read_text()
    assert "mlp.1" in (tmp_path / "report.html").read_text()
