"""`sameloss run FILE.py`, and `--bisect` under a real `git bisect run`."""

import json
import os
import re
import subprocess
import sys

import pytest
from helpers import ROOT

from sameloss import Call, Damage, Kill
from sameloss.common.errors import UsageError
from sameloss.suite.cli import bisection
from sameloss.suite.results import Result, Run

(EXAMPLE,) = (
    block
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/scenarios.md").read_text(), re.S)
    if "Call(" in block
)
AVERAGES = """
from sameloss import Call, Holds, Phase, Recipe, Scenario, ScenarioTest


def averages(context):
    import library

    assert library.mean([1, 3]) == 2


class TestLibrary(ScenarioTest):
    framework = "torch"
    scenarios = [Scenario("averages", [Holds(Phase("1_1_1", Recipe(), [Call(averages)]))])]
"""


def test_the_example_runs_from_another_folder_with_no_path(python, tmp_path):
    """Its ranks get none of the runner's libraries, as in an interpreter of the framework's own."""
    (folder := tmp_path / "my work").mkdir()
    (folder / "my cases.py").write_text("\ufeff" + EXAMPLE, newline="\r\n")
    (tmp_path / "my cases.py").write_text("raise SystemExit('an older copy')")
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'torch' in sys.orig_argv: sys.modules.update(parameterized=None, rich=None)"
    )
    arguments = ("-m", "sameloss", "run", "--device=cpu", "my work/my cases.py")
    done = python(*arguments, cwd=tmp_path, PYTHONPATH=f"{tmp_path}:{ROOT}")
    assert done.stdout.endswith("2 passed, 0 failed, 0 skipped\n"), done.stdout + done.stderr
    results = json.loads((tmp_path / "results/results.json").read_text())["results"]
    assert results[0]["id"] == "my cases.TestMine.test_survives_a_kill"
    assert results[0]["repeat"].startswith("sameloss run 'my work/my cases.py' -k ")


@pytest.mark.parametrize(
    ("name", "text", "told", "under_bisect"),
    [
        ("empty.py", "", "empty.py has no case", 128),
        ("broken.py", "\nx = (", "broken.py:2: SyntaxError", 128),
        ("raises.py", "\n\nundefined", "raises.py:3: NameError", 128),
        ("exits.py", "raise SystemExit(0)", "exits.py:1: SystemExit", 128),
        ("lacks.py", "import no_such_build", "lacks.py:1: ModuleNotFoundError", 125),
        ("typo.py", "from sameloss import Kill\nKill('soon')", "typo.py:2: Kill.at must be", 128),
        ("json.py", "", "has the name of another module", 128),
        ("notes.txt", "", "must end in .py", 128),
        ("absent.py", None, "absent.py is not there", 128),
    ],
)
def test_a_file_that_cannot_be_used_gets_one_line(
    command, monkeypatch, tmp_path, name, text, told, under_bisect
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    if text is not None:
        (tmp_path / name).write_text(text)
    status, _, said = command("run", name)
    assert (status, told in said, said.count("\n")) == (2, True, 1), said
    assert command("run", name, "--bisect")[0] == under_bisect
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    "mistake",
    [lambda: Call(lambda _: 0), lambda: Call("name"), lambda: Damage("x"), lambda: Kill("")],
)
def test_an_action_that_no_rank_could_take_is_refused_at_once(mistake):
    with pytest.raises(UsageError):
        mistake()


@pytest.mark.parametrize(
    ("results", "status"),
    [
        ([("pass", ""), ("fixed", "")], 0),
        ([("pass", ""), ("known", "")], 1),
        ([("skip", ""), ("crash", "")], 1),
        ([("error", "On stage 0, rank 0: KeyError: 1")], 1),
        ([("pass", ""), ("skip", "")], 125),
        ([("error", "it fails to import")], 125),
        ([("error", "Phase 1: The machine ran short: of space")], 125),
    ],
)
def test_each_outcome_has_the_status_that_git_wants(results, status):
    run = Run({}, [Result(str(n), each, message=text) for n, (each, text) in enumerate(results)])
    assert bisection.status_of(run, {"it fails to import"}) == status


def test_a_mistyped_option_stops_the_bisection(command):
    assert command("run", "--bisect", "--teir", "quick")[0] == 128
    assert command("run", "--bisect", "-k", "no_such_case")[0] == 128


@pytest.mark.slow
def test_git_bisect_finds_a_planted_commit_past_one_that_does_not_import(tmp_path):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run(
            ["git", *identity, *words],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    right, wrong = "def mean(x): return sum(x) / len(x)", "def mean(x): return sum(x)"
    git("init")
    for number, text in enumerate([right, right, "def mean(", right, wrong, wrong]):
        (tmp_path / "library.py").write_text(f"{text}\n# {number}\n")
        git("add", "library.py")
        git("commit", "-m", f"change {number}")
    (tmp_path / "my_cases.py").write_text(AVERAGES)
    git("bisect", "start", "HEAD", "HEAD~5")
    said = git("bisect", "run", sys.executable, "-m", "sameloss", "run", "--bisect", "my_cases.py")
    assert re.search(r"is the first bad commit\n(.*\n)+ +change 4\n", said), said
    assert "For git bisect: untestable" in said
    assert "assert library.mean([1, 3]) == 2" in said
