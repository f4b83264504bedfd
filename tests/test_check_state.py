"""State beside the weights, kills during a save and signals, on a trainer that was not edited."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

TRAINERS = Path(__file__).parent / "trainers"
TRAINER = ["python", str(TRAINERS / "stateful.py"), "{dir}"]


def resume_with(quirks):
    return f"--resume-with {shlex.quote(shlex.join([*TRAINER, 'flag', 'resume', *quirks.split()]))}"


# The trainer's quirks, the options, the status, what was lost, and a part of what it says.
ROWS = [
    ("", "", "pass", [], "Not covered: an epoch's end"),
    ("mid_window", "", "pass", [], "gradients (4)"),
    ("cache", "", "pass", [], "positions (non-persistent buffer) differs"),
    ("python", "", "pass", [], "Without effect up to step 11: Python's generator differs"),
    ("best", "", "pass", [], "Saved values that differ, with no effect so far: place.3"),
    ("epochs", "", "skip", [], "a saved counter differs (epochs in step-8"),
    ("shadow in_logs", "", "fail", ["extra"], "in logs/step-8"),
    ("background", "", "pass", [], "bit for bit"),
    ("autocast shrunk unsaved_damping", "", "fail", [], "Look for other state"),
    ("autocast other_sums shadow", "", "fail", ["extra"], "shadow.last"),
    ("in_place progress", "--kill-during-save", "fail", [], "just after step-0 was emptied"),
    ("two_renames", "--kill-during-save", "fail", ["parameters"], "weights was renamed into place"),
    ("shadow", "", "fail", ["extra"], "shadow.last in step-8, saved after step 8"),
    ("shadow", "--ignore shadow", "pass", [], "--ignore shadow left out step-"),
    ("shadow", "--ignore shade*", "fail", ["extra"], "--ignore shade* matches no name"),
    ("shadow probe extra", "--steps 7", "fail", ["extra"], "kept.last differs"),
    ("probe extra", "", "pass", [], "extra (1)"),
    ("average", "--steps 7", "fail", ["parameters"], "average: first.weight"),
    ("unsaved_load", "", "fail", ["parameters"], "load (non-persistent buffer) differs at the"),
    ("eval", "", "fail", ["mode"], "The mode is eval at the resume, expected train"),
    ("frozen", "", "fail", ["mode"], "frozen parameters is first.bias at the resume"),
    ("mid_window gradients", "", "fail", ["gradients"], "accumulated gradient of first.weight"),
    ("mid_window gradients probe", "", "fail", ["gradients"], "missing at the resume"),
    ("half_moments", "", "fail", ["optimizer"], "exp_avg and 3 more differ at the resume"),
    ("half_moments", "--rtol 0.01", "fail", ["optimizer"], "differ at the resume"),
    ("noise", "", "fail", ["rng"], "The generator `augment.noise` differs at the resume"),
    ("noise probe", "", "fail", ["rng"], "`augment.noise`"),
    ("shuffle", "", "skip", [], "the generator `shuffle` differs"),
    ("shuffle", "--thorough", "fail", ["rng"], "the batch of step 15 was drawn with it"),
    ("eval half_moments average", "", "fail", ["mode", "parameters", "optimizer"], "mode."),
    ("half_moments average", "", "fail", ["optimizer", "parameters"], "average: "),
    ("text_order", "--stop-at 13", "pass", [], "A newer one was passed over: step-12"),
    # Rounding is a pass, but a small gap in the loss does not make it rounding.
    ("other_sums", "", "pass", [], "Nothing was lost: the state is identical at the resume"),
    ("other_sums shadow", "", "fail", ["extra"], "shadow.last"),
    ("other_sums shadow probe extra", "--steps 7", "fail", ["extra"], "by more than rounding"),
    ("other_sums average", "", "fail", ["parameters"], "average: "),
    ("slow damped unsaved_damping", "", "fail", [], "Look for other state"),
    ("flag", resume_with(""), "pass", [], "bit for bit"),
    ("flag", resume_with("other_sums"), "pass", [], "Nothing was lost"),
    ("flag", resume_with("average"), "fail", ["parameters"], "average: "),
    ("flag probe", resume_with("probe half_moments"), "fail", ["optimizer"], "at the resume"),
    ("flag", "", "skip", [], "started over"),
    ("", "--thorough", "pass", [], "Covered: an epoch's end (before step 15), a later save"),
    ("in_place", "--kill-during-save", "fail", [], "just after step-0 was emptied"),
    ("deletes_first", "--kill-during-save", "fail", [], "The restart started over"),
    ("deletes_first probe", "--kill-during-save", "fail", [], "just after step-4 was deleted"),
    ("", "--kill-during-save --steps 8", "skip", [], "no kill could be made in a save"),
    ("on_term", "--signal TERM", "pass", [], "in steps 7 to 11"),
    ("on_term half_moments", "--signal sigterm", "fail", ["optimizer"], "Resumed at step 7"),
    ("on_term", "", "skip", [], "started over"),
    ("", "--signal TERM", "pass", [], "It saved nothing on SIGTERM"),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    out = tmp_path_factory.mktemp("with space")
    checks = [
        [*shlex.split(options), "--out", str(out / str(index)), "--", *TRAINER, *quirks.split()]
        for index, (quirks, options, *_) in enumerate(ROWS)
    ]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        [sys.executable, TRAINERS / "warm_check.py", "torch,torch._dynamo", json.dumps(checks)],
        env={**os.environ, "OMP_NUM_THREADS": "1", "PATH": path},
        check=True,
        timeout=1800,
    )
    found = (json.loads((out / f"{n}/results.json").read_text()) for n in range(len(ROWS)))
    return {row[:2]: run["results"][0] for row, run in zip(ROWS, found, strict=True)}


@pytest.mark.parametrize(("quirks", "options", "status", "lost", "said"), ROWS)
def test_the_verdict(results, quirks, options, status, lost, said):
    result = results[quirks, options]
    text = "\n".join([result["message"], *result["notes"]])
    assert (result["status"], result["lost"]) == (status, lost), text
    assert said in text
    assert "--rtol" not in result["message"]


def test_a_thorough_pass_has_resumed_twice_and_been_killed_in_a_save(results):
    result = results["", "--thorough"]
    assert "a kill during a save (points tried: 3), 2 resumes in a row" in result["message"]
    assert "Not covered" not in result["message"]
    starts = {curve["label"]: curve["steps"][0] for curve in result["curves"]}
    assert [starts[name] for name in ("resumed 1", "resumed 2", "restarted 2")] == [5, 9, 5]


def test_a_plain_start_changes_no_number_and_runs_the_users_sitecustomize(python, tmp_path):
    site, losses = tmp_path / "site", tmp_path / "losses"
    site.mkdir()
    (site / "sitecustomize.py").write_text("import builtins\nbuiltins.ANSWER = OWN = 42\n")
    (script := tmp_path / "train.py").write_text(
        "import runpy, sitecustomize\nassert ANSWER == sitecustomize.OWN\n"
        f"runpy.run_path({TRAINER[1]!r}, run_name='__main__')\n"
    )
    path = os.pathsep.join([str(site), os.environ["PYTHONPATH"]])
    variables = {"PYTHONPATH": path, "LOSSES": str(losses)}
    assert python(script, tmp_path, "prints", **variables).returncode == 0
    alone = losses.read_text().splitlines()
    losses.unlink()
    words = ["check", "--out", tmp_path / "out", "--", sys.executable, script, "{dir}", "prints"]
    done = python("-m", "sameloss", *words, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "the model `model` (Router)" in done.stdout
    assert set(losses.read_text().splitlines()) == set(alone[:10])
