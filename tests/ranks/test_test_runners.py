"""The results of scenarios that run under unittest, pytest and pytest-xdist.

The runner is a stand-in whose cases end as their names say, so no rank starts.
"""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sameloss.suite.report.outputs import write_reports
from sameloss.suite.report.reading import read_run
from sameloss.suite.results import Result, Run
from sameloss.suite.run.catalogue import select

TESTS = """
import os, signal, sys, unittest
from sameloss import Identical
from sameloss import Phase
from sameloss import Recipe
from sameloss import Scenario
from sameloss import ScenarioTest
from sameloss import Train
from sameloss.suite.results import Result
from sameloss.suite.run.runner import Runner

def storm(event, arguments):
    if event in ("open", "os.rename", "shutil.rmtree"):
        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.raise_signal(each)

def start(self, case):
    with open("started", "a") as file:
        print(case.id, file=file)

def result(self, case):
    how = case.id.rpartition("_")[2]
    if how == "SIGTERM":
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            sys.addaudithook(storm)
    if how == "SIGKILL":
        signal.raise_signal(signal.SIGKILL)
    return Result(case.id, how)

Runner._install, Runner.start, Runner.result = lambda *_: None, start, result
phase = Phase("1_1_1", Recipe(), [Train(1)])

class TestMine(ScenarioTest):
    framework = "torch"
    scenarios = [Scenario(name, [Identical(phase, phase)]) for name in os.environ["NAMES"].split()]
"""
OTHER = """
class TestOther(unittest.TestCase):
    def test_dies(self):
        signal.raise_signal(signal.SIGKILL)
"""
MARKED = """
def case(name, layout, tier, then=None):
    first = Phase(layout, Recipe(), [Train(1)])
    last = Phase("1_1_1", Recipe(), [Train(1)], first, then)
    return Scenario(name, [Identical(last, first)], tier)

class TestPaddle(ScenarioTest):
    framework = "paddle"
    scenarios = [
        case("chosen_pass", "2_1_1", "quick"),
        case("full_fail", "2_1_1", "full"),
        case("wide_fail", "2_2_1", "quick"),
        case("both_fail", "2_1_1", "quick", "torch"),
    ]

class TestTorch(ScenarioTest):
    framework = "torch"
    scenarios = [case("torch_fail", "2_1_1", "quick")]
"""
OUT, XDIST = Path("out"), ("pytest", "-n", "2", "-p", "xdist.plugin")


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """Starts from the folder of a green run."""
    monkeypatch.chdir(tmp_path)
    write_reports(Run({}, [Result("earlier.case", "pass")]), OUT)
    (tmp_path / "scratch").mkdir()

    def run(names, *words, text=TESTS, **variables):
        Path("test_mine.py").write_text(text)
        own = {"SAMELOSS_OUT": "out", "NAMES": names, "TMPDIR": str(tmp_path / "scratch")}
        own |= {"GITHUB_STEP_SUMMARY": "summary", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(
            [sys.executable, "-m", *words],
            env=os.environ | own | variables,
            capture_output=True,
            text=True,
            timeout=600,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    return run


def names(ids):
    return sorted(each.rpartition(".test_")[2] for each in ids)


@pytest.mark.slow_except("fail-1")
@pytest.mark.parametrize(("last", "status"), [("pass", 0), ("fail", 1)])
def test_workers_add_up_their_results_and_start_only_their_own_cases(drive, last, status):
    cases = ["a_pass", "b_pass", "c_pass", f"d_{last}"]
    done = drive(" ".join(cases), *XDIST)
    run = read_run(OUT)
    assert (done.returncode, run.exit_status, run.unfinished) == (status, status, []), done.stdout
    assert names(result.id for result in run.results) == cases
    assert names(Path("started").read_text().split()) == cases
    (junit,) = OUT.glob("junit/*")
    assert 'tests="4"' in junit.read_text()
    assert Path("summary").read_text().count("## ") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cases", "more"), [("a_pass b_SIGKILL c_pass", ""), ("a_pass", OTHER)], ids=["case", "other"]
)
def test_a_worker_that_dies_leaves_the_run_red(drive, cases, more):
    drive(cases, *XDIST, text=TESTS + more)
    run = read_run(OUT)
    assert any(name.startswith("sameloss.workers.") for name in run.unfinished)
    assert "earlier.case" not in [result.id for result in run.results]


@pytest.mark.slow
def test_a_killed_run_reads_as_unfinished(drive):
    assert drive("a_pass b_SIGKILL", "unittest").returncode == -9
    assert names(read_run(OUT).unfinished) == ["a_pass", "b_SIGKILL"]


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["unittest", "pytest"])
def test_repeated_signals_cut_nothing_short(drive, driver):
    assert drive("a_pass b_SIGTERM c_pass", driver).returncode
    run = read_run(OUT)
    assert (len(run.results), names(run.unfinished)) == (1, ["b_SIGTERM", "c_pass"])
    assert not list(Path("scratch").glob("sameloss-*"))


@pytest.mark.slow
@pytest.mark.parametrize("words", [("unittest", "-f"), ("pytest", "-x")])
def test_what_an_early_stop_left_out_is_unfinished(drive, words):
    drive("a_fail b_pass", *words)
    assert names(read_run(OUT).unfinished) == ["b_pass"]


@pytest.mark.slow
def test_what_is_deselected_is_neither_started_nor_missed(drive):
    assert drive("a_pass b_fail", "pytest", "-k", "a_pass").returncode == 0
    assert read_run(OUT).exit_status == 0
    assert names(set(Path("started").read_text().split())) == ["a_pass"]


@pytest.mark.slow_except("alone")
@pytest.mark.parametrize("words", [("pytest",), XDIST], ids=["alone", "xdist"])
def test_markers_select_what_is_started(drive, words):
    choice = ("--strict-markers", "-Werror", "-m", "quick and paddle and ranks(count=2)")
    done = drive("", *words, *choice, text=TESTS + MARKED)
    assert (done.returncode, read_run(OUT).unfinished) == (0, []), done.stdout
    assert names(set(Path("started").read_text().split())) == ["chosen_pass"]


@pytest.mark.slow
def test_markers_select_the_suites_cases_as_the_options_do(python):
    folders = ("paddle_cases", "suite", "torch_cases")
    done = python("-m", "pytest", "--collect-only", "-q", "-m", "quick and paddle", *folders)
    ids = re.findall(r"^(\w+)/(\w+)\.py::(\w+)::(\w+)$", done.stdout, re.MULTILINE)
    assert sorted(map(".".join, ids)) == sorted(c.id for c in select((), "quick", "paddle"))


def test_unittest_needs_no_pytest(drive):
    hide = "import sys; sys.modules['pytest'] = None\n"
    assert drive("a_pass", "unittest", text=hide + TESTS).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("words", [("unittest",), XDIST], ids=["unittest", "xdist"])
def test_what_the_test_runner_skips_is_not_missed(drive, words):
    skip = "TestMine.test_b_fail = unittest.skip('Not today.')(TestMine.test_b_fail)"
    assert drive("a_pass b_fail", *words, text=TESTS + skip).returncode == 0
    assert read_run(OUT).exit_status == 0


@pytest.mark.slow
@pytest.mark.parametrize("words", [("unittest",), XDIST], ids=["unittest", "xdist"])
def test_a_case_that_never_got_its_turn_is_missed(drive, words):
    set_up = "TestMine.setUp = lambda self: 1 / self.id().endswith('a_pass')"
    drive("a_pass b_pass", *words, text=TESTS + set_up)
    assert names(read_run(OUT).unfinished) == ["b_pass"]


def test_a_file_of_the_users_is_not_replaced(drive):
    (OUT / "report.html").write_text("mine")
    done = drive("a_pass", "unittest")
    assert (done.returncode, "did not write" in done.stderr) == (1, True)
    assert (OUT / "report.html").read_text() == "mine"


@pytest.mark.slow
def test_without_room_the_run_is_not_green(drive):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    done = drive("a_pass", "unittest", text=TESTS + limit, PYTHONDONTWRITEBYTECODE="1")
    assert (done.returncode, "report.html: File too large" in done.stderr) == (1, True)
    assert not (OUT / "results.json").exists()


def test_a_skip_can_fail_its_test(drive):
    hide = "import sys; sys.modules['torch'] = None"
    Path("sitecustomize.py").write_text(hide)
    path = f"{Path.cwd()}{os.pathsep}{os.environ['PYTHONPATH']}"
    case = "sameloss.torch_cases.test_pipeline"
    done = drive("", "unittest", case, SAMELOSS_FAIL_ON_SKIP="1", PYTHONPATH=path)
    assert "FAILED (failures=2)" in done.stderr
    assert read_run(OUT).exit_status == 1
