"""`check` removes what the data loaders that it kills have made, and nothing of anyone else's."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from trainers.catalogue import Check
from trainers.live import Checker

from sameloss.suite.launch.leftovers import Leftovers

TRAINERS = Path(__file__).parents[1] / "trainers"
SHARED = Path("/dev/shm")
LOADER = """
import multiprocessing, multiprocessing.connection, os, sys
lock = multiprocessing.get_context("spawn").Lock()
listener = multiprocessing.connection.Listener()
tensor = f"/dev/shm/torch_{os.getpid()}_1_0"
open(tensor, "x").close()
for path in os.path.dirname(listener.address), f"/dev/shm/sem.{lock._semlock.name[1:]}", tensor:
    print(path, flush=True)
sys.stdin.read()
os.unlink(tensor)
"""


@pytest.mark.slow_except("paddle")
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_loaders_files_go_and_the_trainers_own_stay(tmp_path_factory, framework):
    work, temporary = tmp_path_factory.mktemp("w"), tmp_path_factory.mktemp("t")
    (temporary / "staged").write_text("2")
    trainer = ["python", str(TRAINERS / "with_workers.py"), framework, str(work / "made")]
    words = ["--stop-at", "6", "--", *trainer]
    with Checker(temporary) as checker:
        check = Check("workers", words, "pass", warm=framework)
        check.verify(checker.run(check, work)[0])
    made = (work / "made").read_text().splitlines()
    assert any("pymp-" in line for line in made) or framework == "paddle"
    left = [line for line in made if line.startswith("/") and os.path.exists(line)]
    pids = {line.removeprefix("pid ") for line in made if line.startswith("pid ")}
    assert left + [path for pid in pids for path in SHARED.glob(f"{framework}_{pid}_*")] == []
    kept = {path.name for path in temporary.iterdir()}
    assert kept == {"staged", "step-uninterrupted", "step-run"}


def test_another_programs_files_of_the_same_kinds_stay():
    def loader():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", LOADER]
        process = subprocess.Popen(command, start_new_session=True, **pipes)
        return process, [Path(process.stdout.readline().strip()) for _ in range(3)]

    leftovers = Leftovers()
    (ours, our_files), (theirs, their_files) = loader(), loader()
    with ours, theirs:
        leftovers.note([ours.pid])
        os.killpg(ours.pid, signal.SIGKILL)
        ours.wait()
        leftovers.remove()
        assert [path.exists() for path in our_files + their_files] == [False] * 3 + [True] * 3
