"""`sameloss check` as a command: exit statuses, files, and the processes that it leaves (none)."""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from sameloss.common.errors import UsageError
from sameloss.suite.cli import check as command

ROOT = Path(__file__).parents[2]
TRAINER = [sys.executable, str(ROOT / "tests/trainers/numpy_only.py")]
PATIENCE = 300


class Checker:
    def __init__(self, folder):
        self.out, self.temporary = folder / "the results", folder / "temporary"
        self.temporary.mkdir()

    def start(self, *words):
        return subprocess.Popen(
            [sys.executable, "-m", "sameloss", "check", "--out", self.out, *words],
            cwd=ROOT,
            env={**os.environ, "TMPDIR": str(self.temporary), "OPENBLAS_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # A shell starts a background job with SIGINT ignored, and children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def __call__(self, *words):
        process = self.start(*words)
        self.output = process.communicate(timeout=PATIENCE)[0]
        assert not list(self.temporary.iterdir())
        return process.returncode

    @property
    def run(self):
        return json.loads((self.out / "results.json").read_text())


@pytest.fixture
def check(tmp_path):
    return Checker(tmp_path)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def living(pids):
    return [pid for pid in map(int, pids.read_text().split()) if psutil.pid_exists(pid)]


def test_an_endless_trainer_passes_and_leaves_only_the_reports(check, tmp_path):
    pids = tmp_path / "pids"
    words = ["--stop-at", "9", "--stop-at", "5", "--", *TRAINER, "--dir={dir}", f"pids={pids}"]
    assert check(*words) == 0, check.output
    curves = check.run["results"][0]["curves"]
    spans = [(curve["steps"][0], curve["steps"][-1]) for curve in curves]
    assert spans == [(1, 14), (4, 14), (8, 14)]
    assert {path.name for path in check.out.iterdir()} == {"results.json", "report.html", "junit"}
    assert len(pids.read_text().split()) == 6
    assert not living(pids)


@pytest.mark.slow
def test_a_failure_keeps_its_folders_and_the_next_check_does_not_resume_from_them(check):
    assert check("--", *TRAINER, "no_velocity") == 1
    result = check.run["results"][0]
    assert "at step 5: loss" in result["message"]
    assert result["repeat"].startswith("sameloss check -- ")
    assert (Path(result["folder"]) / "dirs/resumed/checkpoint.json").exists()
    assert check("--", *TRAINER, "first=0", "steps=9") == 0, check.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "quirk", "advice"),
    [
        ([], "never_loads", "began again from step 1"),
        (["--stop-at", "2"], "first=0", "Try a later stop, such as --stop-at 4"),
        (["--timeout", "3"], "never_saves", "go further with --timeout"),
    ],
)
def test_it_says_when_it_cannot_tell(check, options, quirk, advice):
    assert check(*options, "--", *TRAINER, quirk) == 3
    assert advice in check.output
    assert check.run["results"][0]["status"] == "skip"


def test_the_printed_command_keeps_an_argument_of_several_lines(check):
    assert check("--", *TRAINER, "no_velocity", "note=one\n  two") == 1
    line = check.output.partition("Repeat:")[2].splitlines()[0]
    shown = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, text=True)
    assert shown.stdout.split("\0")[-2] == "note=one\n  two"


def test_a_trainer_that_ignores_its_folder_gets_no_verdict(check, tmp_path):
    assert check("--steps", "9", "--", *TRAINER, f"--dir={tmp_path}") == 3
    assert "{dir}" in check.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quirks", "said"),
    [
        (["load_fails"], "the checkpoint has no <key> 'model'"),
        (["no_probe", "steps=9"], "never called the probe"),
        (["steps=3"], "ended at step 3, before --stop-at 6"),
        (["no_loss"], "no loss at step 1, on any rank"),
        (["epoch=3"], "step 0 came after step 2"),
    ],
)
def test_a_command_that_does_not_do_its_part_is_status_2(check, quirks, said):
    assert check("--stop-at", "6", "--", *TRAINER, *quirks) == 2
    assert said in check.output
    assert check.run["results"][0]["status"] == "error"


@pytest.mark.slow
def test_tensors_saved_elsewhere_end_the_wait_for_a_save(check, tmp_path):
    assert check("--", *TRAINER, "never_saves", f"exports={tmp_path}/weights.npy") == 3
    assert f"has saved to {tmp_path}/weights.npy, which is not in {{dir}}" in check.output


@pytest.mark.slow
def test_batches_from_no_seed_are_not_those_of_the_run_that_saved(check):
    assert check("--", *TRAINER, "unseeded") == 1
    assert check.run["results"][0]["lost"] == ["data"]


@pytest.mark.slow
def test_a_stop_does_not_wait_for_ever_for_a_rank_that_never_calls_the_probe(check):
    assert check("--", "env", "RANK=0", "WORLD_SIZE=2", *TRAINER, "steps=9") == 3
    assert "Only 1 of 2 ranks" in check.output


@pytest.mark.slow
def test_a_save_of_one_small_write_is_caught_half_done(check):
    assert check("--kill-during-save", "--", *TRAINER) == 1
    assert "after step 7, just after checkpoint.json was emptied" in check.output


def test_a_save_behind_a_link_is_caught_half_done(check, tmp_path):
    assert check("--thorough", "--steps", "14", "--", *TRAINER, f"link={tmp_path}") == 1
    assert "just after scratch/checkpoint.json was emptied" in check.output


@pytest.mark.slow
def test_a_log_in_the_folder_is_no_save(check):
    assert check("--kill-during-save", "--", *TRAINER, "drafts", "logs") == 0, check.output
    assert "just after draft was created" in check.output
    assert "progress.txt" not in check.output


def test_a_hang_ends_at_the_timeout(check):
    assert check("--timeout", "0.5", "--", *TRAINER, "hang") == 2
    assert "within 0.5 s" in check.output
    assert check.run["results"][0]["status"] == "timeout"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_check_that_is_ended(check, tmp_path, ending):
    pids = tmp_path / "pids"
    process = check.start("--", *TRAINER, f"pids={pids}", "hang")
    eventually(lambda: pids.exists() and len(pids.read_text().split()) == 2)
    process.send_signal(ending)
    process.communicate(timeout=PATIENCE)
    eventually(lambda: not living(pids) and not list(check.temporary.iterdir()))
    if ending == signal.SIGINT:
        assert (process.returncode, check.run["unfinished"]) == (1, ["check.resume"])


@pytest.mark.slow
def test_two_trainers_are_compared_whichever_number_they_start_from(check):
    assert check("--against", shlex.join([*TRAINER, "first=0"]), "--", *TRAINER) == 0
    assert "128 times float32's epsilon" in check.output
    assert "rests on the losses alone" in check.output
    assert check("--same-start", "--against", shlex.join(TRAINER), "--", *TRAINER) == 3
    assert "--same-start cannot copy" in check.output
    other = shlex.join([*TRAINER, "rate=0.1001"])
    assert check("--against", other, "--", *TRAINER) == 1
    assert "at step 2" in check.output
    assert check("--against", other, "--rtol", "0.01", "--", *TRAINER) == 0


def test_the_other_command_is_the_one_that_resumes(check):
    assert check("--resume-with", shlex.join([*TRAINER, "no_velocity"]), "--", *TRAINER) == 1


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "give the command"),
        (["--", "no-such-trainer"], "cannot find a program"),
        (["--", "SEED=1", "python"], "no shell"),
        (["--stop-at", "-1", "--", "true"], "--stop-at must"),
        (["--steps", "6", "--", "true"], "--steps must be 7 or more"),
        (["--rtol", "nan", "--", "true"], "--rtol must"),
        (["--timeout", "0", "--", "true"], "--timeout must"),
        (["--against", "true 'a", "--", "true"], "no closing quotation"),
        (["--resume-with", "", "--", "true"], "needs a command"),
        (["--signal", "KILL", "--", "true"], "--signal must be one of TERM"),
        (["--ignore", "*", "--", "true"], "--ignore needs a name"),
        (["--against", "true", "--same-start", "--losses-only", "--", "true"], "cannot go with"),
        (["--against", "true", "--thorough", "--", "true"], "stops no command"),
        (["--against", "true", "--stop-at", "3", "--", "true"], "stops no command"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(tmp_path, words, said):
    parser = argparse.ArgumentParser()
    command.configure(parser)
    with pytest.raises(UsageError, match=said):
        command.main(parser.parse_args(["--out", str(tmp_path / "out"), *words]))
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_paddle_trainer_that_never_seeds_python_is_started_only_twice(check):
    pytest.importorskip("paddle")
    trainer = [sys.executable, "benchmarks/check.py", "--train", "paddle", "{dir}", "1", "99"]
    assert check("--", *trainer) == 0, check.output
    labels = [curve["label"] for curve in check.run["results"][0]["curves"]]
    assert labels == ["uninterrupted", "resumed"]
