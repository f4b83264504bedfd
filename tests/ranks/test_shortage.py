"""A machine that runs out of processes, open files or space: the run ends, and says of what."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from ranks.launching import eventually, marked

from sameloss import Layout, Phase, Save
from sameloss.common.spec.phase import FillDisk
from sameloss.suite.launch import pool, shortage
from sameloss.suite.launch.plan import Outcome
from sameloss.suite.scenarios.patterns import DEMANDING

TESTS = Path(__file__).parents[1]
RUN = ("reshard", "paddle:1_2_1", "paddle:1_1_1", "--device", "cpu")
CHECK = ("check", "--", sys.executable, TESTS / "trainers/numpy_only.py")
PROCESSES = "cannot start another process or thread: `ulimit -u` is "
# It mounts a small file system on TMPDIR, where only this command sees it, and lists what is left.
SMALL = 'mount -t tmpfs -o "$0" small "$TMPDIR" || exit; "$@"; s=$?; ls -A "$TMPDIR" >left; exit $s'


@pytest.fixture
def short(tmp_path):
    """Runs a command that must fail without a traceback and leave nothing, and gives its output."""
    temporary = tmp_path / "temporary"
    temporary.mkdir()

    def run(words, scarce=None, within=()):
        variables = {"TMPDIR": str(temporary), "MARK": str(tmp_path), "OPENBLAS_NUM_THREADS": "1"}
        if scarce:
            path = f"{TESTS / 'scarcity'}{os.pathsep}{os.environ['PYTHONPATH']}"
            variables |= {"SCARCE": scarce, "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run(
            [*within, sys.executable, "-m", "sameloss", *words],
            cwd=tmp_path,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=200,
        )
        assert done.returncode in (1, 2), done.stdout
        assert "Traceback" not in done.stdout.replace("C++ Traceback", "")  # that is Paddle's
        eventually(lambda: not marked(str(tmp_path)), 60)
        assert not list(temporary.iterdir())
        return done.stdout

    return run


def require(command, reason):
    try:
        subprocess.run(command, cwd=TESTS / "scarcity", check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(reason)


@pytest.fixture(scope="module")
def limited_processes():
    code = (
        "import os, runpy; runpy.run_path('sitecustomize.py')['lower']('NPROC')\n"
        "try: os.fork()\nexcept BlockingIOError: pass\nelse: os._exit(1)"
    )
    require([sys.executable, "-c", code], "this sandbox does not enforce `ulimit -u`")


@pytest.fixture
def small_disk(tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    require([*unshare, "mount", "-t", "tmpfs", "small", tmp_path], "this user may not mount")
    yield lambda options: [*unshare, "sh", "-c", SMALL, options]
    assert not (tmp_path / "left").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "moment"),
    [
        (RUN, "subprocess.Popen warm_handle.py:__init__"),
        (RUN, "thread warm_handle.py:__init__"),
        (RUN, "thread pool.py:_work"),  # a phase that ends starts the next
        (RUN, "os.fork warm.py:main"),
        (RUN, "os.fork warm.py:serve"),
        (RUN, "os.fork supervisor.py:_start"),
        (RUN, "open rank.py:run_rank"),  # for its watchdog
        (RUN, "open rank.py:_run"),  # for the framework's threads
        (CHECK, "os.fork command.py:run"),
        (CHECK, "os.fork command.py:_supervise"),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else value,
)
def test_too_few_processes(limited_processes, short, words, moment):
    assert PROCESSES in short(words, f"NPROC {moment}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "scarce", "said"),
    [
        (RUN, "NOFILE open supervisor.py:__init__", "too many open files: `ulimit -n` is "),
        (RUN, "NOFILE open journal.py:record", "too many open files: `ulimit -n` is "),
        (RUN, "FSIZE open journal.py:record", "temporary (TMPDIR) is too large: `ulimit -f`"),
        (CHECK, "NOFILE open command.py:_supervise", "too many open files: `ulimit -n` is "),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else value[:6],
)
def test_limits_on_files(short, words, scarce, said):
    assert said in short(words, scarce)


@pytest.mark.slow
def test_a_limit_that_paddle_meets_without_a_word_is_named_too(short):
    said = short(RUN, within=["sh", "-c", 'ulimit -n 16; exec "$@"', "sh"])
    assert "too many open files: `ulimit -n` is 16" in said


def test_a_low_limit_is_pointed_out_beside_any_failure(short):
    said = short((*RUN, "--timeout=0.01"), within=["sh", "-c", 'ulimit -n 200; exec "$@"', "sh"])
    assert "`ulimit -n` is only 200, which may be the cause" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "options"), [(RUN, "size=8k"), (RUN, "size=600k"), (CHECK, "nr_inodes=2")]
)
def test_a_full_temporary_folder(short, small_disk, tmp_path, words, options):
    said = f"no space is left in {tmp_path / 'temporary'} (TMPDIR)"
    assert said in short(words, within=small_disk(options))


@pytest.mark.parametrize("really_full", [False, True])
def test_a_disk_that_is_really_full_is_not_the_one_that_a_case_plans(
    monkeypatch, tmp_path, really_full
):
    monkeypatch.setattr(shortage, "is_full", lambda _: really_full)
    (tmp_path / "rank-0.log").write_text("OSError: [Errno 28] No space left on device")
    ran = pool.PhaseResult(
        Phase(Layout(), DEMANDING, (FillDisk(), Save())), tmp_path, Outcome("error")
    )
    assert pool._with_shortage_named(ran).as_planned != really_full
