"""The output folder: nothing of the user's is lost, and nothing stale or cut is left as green.

Most of these run with a stand-in for Torch that is missing or broken, so no rank starts.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from sameloss.common.errors import UsageError
from sameloss.suite.report import case_folders
from sameloss.suite.report.outputs import write_reports
from sameloss.suite.report.reading import read_run
from sameloss.suite.results import Result, Run
from sameloss.suite.run import catalogue
from sameloss.suite.run.runner import Runner

ROOT = Path(__file__).parents[2]
CLASS = "torch_cases.test_pipeline.TestPipeline"
CASE = f"{CLASS}.test_live_objects"
RUN = ("run", "-k", CASE)
TRAINER = (sys.executable, ROOT / "tests/trainers/numpy_only.py")
CHECK = ("check", "--out", "out", "--", *TRAINER)
GREEN = Run({"sameloss": "0.1.0"}, [Result(CASE, "pass")])


@pytest.fixture(autouse=True)
def without_torch(tmp_path, tmp_path_factory, monkeypatch):
    """Every Python that starts from here on finds no Torch."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{ROOT}")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def out():
    """As a green run left it."""
    write_reports(GREEN, Path("out"))
    return Path("out")


def contents(folder):
    return {p: p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def put(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


def assert_red(folder, headline):
    assert read_run(folder).exit_status == 1
    assert f"<h1>{headline}</h1>" in (folder / "report.html").read_text("utf-8")
    xml = [path.read_text() for path in folder.glob("junit/*.xml")]
    assert xml
    assert all("<error" in text or "<failure" in text for text in xml)
    assert not list(folder.rglob("*.draft"))


def sameloss(*words, prelude="", **options):
    """The real command in a process of its own, after `prelude`."""
    code = f"import os, signal, sys\n{prelude}\nfrom sameloss.suite.cli.main import main\n"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(
        [sys.executable, "-c", f"{code}sys.exit(main())", *map(str, words)],
        text=True,
        timeout=600,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


def test_a_skip_can_be_red_everywhere_and_after_a_merge(command):
    assert command(*RUN, "--out", "plain")[1].endswith("0 passed, 0 failed, 1 skipped\n")
    status, output, _ = command(*RUN, "--fail-on-skip", "--out", "strict")
    assert (status, output.splitlines()[-1]) == (1, "0 passed, 1 failed, 0 skipped")
    assert command("report", "plain", "strict", "--out", "merged")[0] == 1
    for folder in map(Path, ("strict", "merged")):
        assert_red(folder, "The case failed")
        (result,) = read_run(folder).results
        assert "torch is not installed" in result.message
        assert result.repeat.endswith("--fail-on-skip")


def test_an_expectation_accepts_only_the_skip_that_it_names(command):
    entry = f'format = 1\n[[expectation]]\ncase = "{CASE}"\nstatus = "fail"\nreason = "Known."\n'
    for message, status in (("torch is not installed", 0), ("needs a GPU", 1)):
        path = put("known.toml", f'{entry}message = "{message}"')
        assert command(*RUN, "--fail-on-skip", "--expectations", path)[0] == status


def test_a_fault_that_was_not_planted_can_be_red(command):
    assert command("selftest", "-k", "torch.data_starts_over", "--fail-on-skip")[0] == 1
    assert {result.status for result in read_run(Path("results")).results} == {"fail"}


@pytest.mark.parametrize("link", [False, True])
@pytest.mark.parametrize(
    "name", ["results.json", "report.html", "junit", f"junit/TEST-{CLASS}.xml", CASE]
)
def test_what_is_in_the_way_is_refused(command, out, name, link):
    mine = Path("mine", name)
    mine.parent.mkdir(parents=True)
    (out / CASE).mkdir()
    # Even a link to what sameloss wrote is the user's.
    mine.symlink_to((out / name).absolute()) if link else mine.write_text('{"results": []}')
    before = contents(".")
    for words in [RUN] if name == CASE else [RUN, ("report", out)]:
        status, _, error = command(*words, "--out", "mine")
        assert (status, f"did not write {mine}: choose another --out" in error) == (2, True)
    assert contents(".") == before


@pytest.mark.parametrize("name", ["results", "results/results.json"])
def test_the_default_folder_gives_way_and_says_so(command, name):
    mine = put(name)
    for _ in range(2):
        _, output, error = command(*RUN)
        assert "so the results go to results-2" in error
        assert "Report: results-2/report.html" in output
    assert mine.read_text() == "mine"


def test_unrelated_files_stay_and_an_earlier_releases_go(command):
    old = Path(shutil.copytree(ROOT / "tests/released/out-1", "old"))
    names = ["notes", ".results.json.new", "junit/TEST-mine.xml", "check.resume/notes"]
    mine = [put(old / name) for name in names]
    earlier = put(old / "check.resume/1-uninterrupted/output.log")
    Path("out").symlink_to(old)
    assert command(*CHECK)[0] == 0
    assert [path.read_text() for path in mine] == ["mine"] * len(mine)
    assert not earlier.exists()
    assert sorted(os.listdir(old / "junit")) == ["TEST-check.xml", "TEST-mine.xml"]


def test_the_kept_files_of_every_layout_count_as_ours(out):
    for label in {phase.label for case in catalogue.all_cases() for phase in case.scenario.phases}:
        (out / CASE / f"1-{label.replace(' ', '-')}").mkdir(parents=True)
    case_folders.record(out / CASE)
    case_folders.clear(out / CASE)
    assert not (out / CASE).exists()


def test_a_file_among_those_that_a_check_kept_is_not_deleted(command):
    assert command(*CHECK, "no_velocity")[0] == 1
    mine = put("out/check.resume/dirs/resumed/notes")
    status, _, error = command(*CHECK)
    assert (status, f"did not write {mine}" in error, mine.exists()) == (2, True, True)


def striking(event, ending, again=""):
    """The process signals itself at an audit event, and with `again` at all that follow."""
    return f"""
struck = []
def strike(event, arguments):
    if not struck and {event}:
        struck.append(True)
        signal.raise_signal(signal.{ending})
    elif struck and {again or False}:
        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.raise_signal(each)
sys.addaudithook(strike)
"""


STARTS = "event in ('subprocess.Popen', 'os.fork')"
TIDIES = "event in ('open', 'os.rename', 'os.kill', 'os.remove', 'shutil.rmtree')"


@pytest.mark.slow_except("run")
@pytest.mark.parametrize("words", [(*RUN, "--out", "out"), CHECK], ids=["run", "check"])
def test_a_killed_run_reads_as_unfinished(command, out, monkeypatch, tmp_path, words):
    shutil.copytree(out, "before")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert sameloss(*words, prelude=striking(STARTS, "SIGKILL")).returncode == -9
    assert_red(out, "The run is incomplete")
    status, output, _ = command("diff", "before", out)
    assert (status, output.splitlines()[-1].split(":")[0]) == (1, "Regression")
    assert not Path("summary").exists()
    command(*words)
    assert Path("summary").read_text().count("## ") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "moment"),
    [
        ((*RUN, "--out", "out"), STARTS),
        (CHECK, "event == 'os.scandir' and 'check.resume' in str(arguments)"),
    ],
    ids=["run", "check"],
)
def test_repeated_signals_cut_nothing_short(out, monkeypatch, tmp_path, words, moment):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary")
    done = sameloss(*words, prelude=striking(moment, "SIGTERM", TIDIES))
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert_red(out, "The run is incomplete")
    assert "incomplete" in Path("summary").read_text()  # which is written last
    assert not list(scratch.iterdir())


def test_a_first_signal_does_not_cut_the_writing_short(out):
    prelude = striking("event == 'os.rename' and 'merged' in str(arguments)", "SIGINT", TIDIES)
    sameloss("report", out, "--out", "merged", prelude=prelude)
    assert read_run(Path("merged")).results == GREEN.results


@pytest.mark.parametrize("error", [UsageError("cannot fork"), OSError(11, "cannot fork")])
def test_an_error_in_mid_run_leaves_the_folder_red(command, out, monkeypatch, error):
    def run(*_):
        yield Result(CASE, "pass")
        raise error

    monkeypatch.setattr(Runner, "run", run)
    status, _, said = command("run", "-k", CLASS, "--out", out)
    assert (status, "cannot fork" in said) == (2, True)
    assert_red(out, "The run is incomplete")
    assert len(read_run(out).results) == 1


def limited(size):
    """Larger files cannot be written, which fills no disk."""
    return f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"


@pytest.mark.slow
def test_without_room_for_the_last_page_the_verdict_is_still_told(out):
    done = sameloss(*CHECK, prelude=limited(1 << 20))
    assert (done.returncode, "\nPASS\n" in done.stdout) == (2, True)
    assert done.stderr == "sameloss: cannot write out/report.html: File too large\n"
    assert_red(out, "The run is incomplete")


@pytest.mark.parametrize("words", [RUN, ("report", "before")], ids=["run", "report"])
def test_without_any_room_no_earlier_green_stays(out, words):
    shutil.copytree(out, "before")
    done = sameloss(*words, "--out", out, prelude=limited(4096))
    assert (done.returncode, " passed, 0 failed, " in done.stdout) == (2, True)
    assert "cannot write out/report.html: File too large" in done.stderr
    assert not contents(out)


def test_without_room_a_run_that_is_drawn_again_is_not_lost(out):
    before = contents(out)
    assert sameloss("report", out, "--out", out, prelude=limited(4096)).returncode == 2
    assert contents(out) == before


@pytest.mark.slow
def test_files_that_cannot_be_kept_cost_no_verdict(command, out, monkeypatch):
    def copy(source, target, real=shutil.copyfile, **options):
        real(source, target, **options)
        if Path(target).is_relative_to(out):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", copy)
    status, output, error = command("reshard", *["paddle:1_1_1"] * 2, "--keep", "--out", out)
    assert (status, output.splitlines()[-1]) == (2, "1 passed, 0 failed, 0 skipped")
    assert error.endswith("_to_paddle_1_1_1: No space left on device\n")
    assert not list(out.glob("reshard.*"))


@pytest.mark.slow
def test_a_check_that_fails_on_a_full_disk_says_so(command, monkeypatch):
    full = SimpleNamespace(f_files=0, f_blocks=1 << 20, f_frsize=4096, f_bavail=0, f_bfree=0)
    monkeypatch.setattr(os, "statvfs", lambda _: full)
    status, _, error = command(*CHECK, "load_fails")
    assert (status, "No space is left on the device of out/check.resume" in error) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams_change_no_verdict(out, closing):
    for words, status in ((["report", out, "--out", "again"], 0), (["diff", out, "absent"], 2)):
        line = ["sh", "-c", f'"$@" {closing}', "sh", sys.executable, "-m", "sameloss", *words]
        done = subprocess.run(line, capture_output=True, text=True, timeout=600)
        assert done.returncode == status
        assert "Traceback" not in done.stderr
        assert "sameloss:" not in done.stdout
    assert json.loads(Path("again/results.json").read_text())["results"]


def test_a_reader_that_leaves_changes_no_verdict_of_diff(out):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = sameloss("diff", out, out, stdout=pipe)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("module", ["argparse", "numpy"])
def test_ctrl_c_during_the_imports_gives_no_traceback(module):
    moment = f"event == 'import' and arguments[0] == '{module}'"
    done = sameloss(*RUN, prelude=striking(moment, "SIGINT"))
    assert (done.returncode, done.stderr) == (1, "sameloss: interrupted\n")
