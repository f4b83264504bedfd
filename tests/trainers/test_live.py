"""Live checks give their right verdicts, and record what the stored recordings have."""

import os
import subprocess
import sys

import pytest
from recorded import store
from trainers.catalogue import checks
from trainers.live import ROOT, Checker
from trainers.ports import FORMS

CHECKS = checks()
# One for each kind of state, framework and way of watching. The others take minutes.
QUICK = {
    "torch hooks no_model", "paddle hooks no_framework_rng", "torch probe no_scaler",
    "paddle probe no_optimizer", "paddle hooks no_scheduler", "torch hooks data_starts_over",
    "stateful eval", "stateful mid_window gradients", "stateful shadow", "stateful --thorough",
    "stateful on_term --signal TERM", "silent loader forgets", "silent best forgets",
    "port careless",
}  # fmt: skip


def marks(check):
    if check.environment:
        reason = "needs the environments of scripts/test_trainers.sh"
        return pytest.mark.libraries, pytest.mark.skipif(
            "LIBRARIES" not in os.environ, reason=reason
        )
    return () if check.name in QUICK else pytest.mark.slow


@pytest.fixture(scope="module")
def checker():
    pytest.importorskip("torch"), pytest.importorskip("paddle")
    with Checker() as running:
        yield running


def outline(runs, is_timed):
    """What does not depend on the processor or on timing: the runs, their steps and their keys."""
    return {
        label: (
            None if is_timed else run.numbers,
            [{*step.start, *step.end} for step in run.steps[:1]],
            not run.traces,
        )
        for label, run in runs.items()
        if not isinstance(run, store.Failure) and not label.endswith("again")  # noise decides
    }


@pytest.mark.parametrize("name", [pytest.param(n, marks=marks(c)) for n, (_, c) in CHECKS.items()])
def test_the_verdict(checker, tmp_path, name):
    group, check = CHECKS[name]
    result, runs = checker.run(check, tmp_path / "with space")
    check.verify(result)
    is_timed = "background" in name  # the stop follows the end of a save, whenever that comes
    stored = store.stored(group)[name]
    assert outline(runs, is_timed) == outline(stored, is_timed), "its recording is out of date"
    assert not list(tmp_path.rglob("store/gradient-*"))  # a port's whole gradients


def test_each_quick_check_exists():
    assert CHECKS.keys() >= QUICK


@pytest.mark.slow
def test_the_original_of_a_port_computes_what_it_does_unwatched(checker, tmp_path):
    result, _ = checker.run(CHECKS["port encoder"][1], tmp_path)
    command = [sys.executable, ROOT / FORMS, "torch", "encoder"]
    alone = subprocess.run(command, capture_output=True, text=True, check=True)
    losses = tuple(float(line.split()[1]) for line in alone.stdout.splitlines()[:3])
    assert [curve.losses for curve in result.curves[:2]] == [losses] * 2


@pytest.mark.slow
def test_a_plain_start_changes_no_number_and_runs_the_users_sitecustomize(python, tmp_path):
    site, losses = tmp_path / "site", tmp_path / "losses"
    site.mkdir()
    (site / "sitecustomize.py").write_text("import builtins\nbuiltins.ANSWER = OWN = 42\n")
    (script := tmp_path / "train.py").write_text(
        "import runpy, sitecustomize\nassert ANSWER == sitecustomize.OWN\n"
        "runpy.run_path('tests/trainers/stateful.py', run_name='__main__')\n"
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
