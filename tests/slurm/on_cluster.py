"""Real jobs on the cluster that scripts/test_slurm.sh starts. Plain pytest passes this name by."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CLUSTER = Path(os.environ["SLURM_CONF"]).parent
LOCAL = CLUSTER / "local"  # each node has its own


def slurm(*command):
    return subprocess.check_output(list(map(str, command)), text=True, timeout=900).strip()


def eventually(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def written(name):
    eventually(lambda: Path(name).exists() or Path("status").exists())
    return Path(name).read_text()


def results(out="out"):
    return json.loads(Path(out, "results.json").read_text())["results"]


def leftovers():
    """The processes of this test's run, on either node."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("PART_OF_RUN") == os.getcwd():
                found.append(process)
    return found


def assert_nothing_left():
    with suppress(AssertionError):
        eventually(lambda: not leftovers(), 60)
    assert [process.as_dict(["cmdline", "ppid", "status"]) for process in leftovers()] == []


@contextmanager
def stopped(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


@pytest.fixture(autouse=True)
def submitter(tmp_path, monkeypatch):
    folder = tmp_path / "shared folder"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(HERE)]))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(LOCAL))
    yield
    slurm("scancel", "--me")
    for log in folder.glob("slurm-*.out"):
        print(log.read_text())
    eventually(lambda: not slurm("squeue", "--noheader"))


def submit(framework, function, *options, layout="1_2_1", shape=(), within=()):
    """The job stays on after the run, so that it is not Slurm that cleans up."""
    run = [*within, sys.executable, "-m", "on_nodes", framework, function, layout, *options]
    script = f'PART_OF_RUN="$(pwd -P)" {shlex.join(map(str, run))}'
    script += "; echo $? >.status; mv .status status; sleep 900"
    slurm("sbatch", "--nodes=2", "--no-kill", *shape, "--wrap", script)


def finish(node_was_lost=False):
    """The run's exit status, once it is shown to have left nothing."""
    status = int(written("status"))
    assert_nothing_left()
    if not node_was_lost:  # whose step stays on Slurm's books until the job ends
        eventually(lambda: "sameloss" not in slurm("squeue", "--steps", "--format=%j").split(), 60)
    assert not list(Path().glob("out/sameloss-*"))
    return status


def verdict(out="out", node_was_lost=False):
    status = finish(node_was_lost)
    (result,) = results(out)
    assert status == (result["status"] != "pass")
    return result["status"], result["message"]


def second_node():
    """Once both ranks are at work: their step, and the second node's slurmstepd."""
    written("node1")
    step, pid = written("node2").split()
    return step, psutil.Process(int(pid)).parent().parent()


def test_the_cluster_has_no_way_out():
    assert {name for name, device in psutil.net_if_stats().items() if device.isup} <= {
        "lo",
        "lo:cluster",
    }


def test_the_example_resumes_both_frameworks_as_a_job_array(command):
    cases = ["-k", "TestPipeline.test_new_processes"]
    job = slurm(
        "sbatch", "--parsable", "--wait", "--array=1-2", ROOT / "examples/sameloss.sbatch", *cases
    )
    parts = sorted(Path(f"results-{job}").iterdir())
    assert [len(results(part)) for part in parts] == [1, 1]
    assert command("report", *parts, "--out", "merged")[0] == 0
    assert {result["id"].split(".")[0]: result["status"] for result in results("merged")} == {
        "torch_cases": "pass",
        "paddle_cases": "pass",
    }


@pytest.mark.parametrize(
    ("framework", "shape", "within"),
    [
        ("torch", ["--ntasks-per-node=1", "--cpus-per-task=3", "--export=NONE,PYTHONPATH"], []),
        (
            "paddle",
            ["--ntasks=3", "--mem=2000", "--gpus-per-node=1"],
            ["srun", "--nodes=1", "--ntasks=1"],
        ),
    ],
)
def test_ranks_meet_across_nodes_whatever_the_jobs_own_shape(framework, shape, within):
    submit(framework, "assert_spread", layout="1_4_1", shape=shape, within=within)
    assert verdict() == ("pass", "")


GPU_STEPS = """
import subprocess, sys
from sameloss.suite.launch.slurm import step

task = "touch gpu-$SLURMD_NODENAME-$SLURM_LOCALID-sees-$CUDA_VISIBLE_DEVICES; sleep 900"
steps = [subprocess.Popen(step(int(n), "gpu", False, ["sh", "-c", task])) for n in sys.argv[1:]]
steps[0].wait()
open("status", "w")
"""


@pytest.mark.parametrize(
    ("worlds", "on_each_node"),
    [(["2", "2"], ["0-sees-0", "0-sees-1"]), (["4"], ["0-sees-0,1", "1-sees-0,1"])],
)
def test_ranks_see_the_gpus_of_their_own_step_and_no_others(worlds, on_each_node):
    shape = ["--nodes=2", "--gpus-per-node=2", "--cpus-per-task=4", "--mem=2000"]
    script = shlex.join(["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-c", GPU_STEPS, *worlds])
    slurm("sbatch", *shape, "--wrap", script)
    eventually(lambda: len(list(Path().glob("gpu-*"))) == 4 or Path("status").exists(), 60)
    given = sorted(path.name for path in Path().glob("gpu-*"))
    assert given == [f"gpu-node{node}-{each}" for node in (1, 2) for each in on_each_node]


def test_an_error_stays_an_error():
    submit("paddle", "give_up")
    status, message = verdict()
    assert status == "error"
    assert "rank 1: RuntimeError: the second rank gives up" in message


def test_a_killed_rank_is_named_and_not_its_peer():
    submit("torch", "lose_a_rank")
    status, message = verdict()
    assert status == "crash"
    assert "rank 1 was killed by SIGKILL" in message


def test_a_cancelled_step_is_a_crash():
    submit("torch", "keep_talking")
    slurm("scancel", second_node()[0])
    assert verdict()[0] == "crash"


def test_a_killed_slurmstepd_is_a_crash():
    submit("torch", "keep_talking")
    stepd = second_node()[1]
    assert stepd.name() == "slurmstepd"
    stepd.kill()
    assert verdict(node_was_lost=True)[0] == "crash"


def test_a_node_that_falls_silent_is_a_crash():
    """Stopped processes are to their peers as a node without power: no connection closes."""
    submit("torch", "keep_talking")
    stepd = second_node()[1]
    daemons = [psutil.Process(int((CLUSTER / "node2.pid").read_text())), stepd]
    # Slurm's own daemons wake last, so the tasks must notice for themselves that the run is gone.
    with stopped(daemons):
        with stopped(stepd.children(recursive=True)):
            written("status")
        assert_nothing_left()
    status, message = verdict(node_was_lost=True)
    assert status == "crash"
    assert "rank 1 is lost" in message


def test_a_hang_gives_the_stacks_of_both_nodes():
    submit("paddle", "hang", "--timeout", 45)
    status, message = verdict()
    assert status == "timeout"
    assert message.count(" in hang\n") == 2


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_nothing_outlives_the_runner(ending):
    submit("paddle", "hang")
    second_node()
    assert len(leftovers()) >= 8
    os.kill(int(written("runner")), ending)
    assert finish() == (1 if ending == signal.SIGTERM else 128 + ending)


def test_a_cancelled_job_still_writes_a_red_report():
    submit("paddle", "hang", within=["exec"])
    slurm("scancel", second_node()[0].partition(".")[0])
    eventually(lambda: not slurm("squeue", "--noheader"))
    run = json.loads(Path("out/results.json").read_text())
    assert run["unfinished"] == ["paddle.hang"] or run["results"][0]["status"] == "crash"
    assert not leftovers()
    assert not list(Path().glob("out/sameloss-*"))


def test_a_folder_that_one_node_cannot_see_is_an_error_that_says_so():
    submit("paddle", "hang", "--out", LOCAL / "out")
    status, message = verdict(LOCAL / "out")
    assert status == "error"
    assert "Every node must see the output folder" in message


def test_outside_an_allocation_it_says_how_to_get_one(command):
    status, _, error = command("run", "--launcher", "slurm", "--out", "out")
    assert status == 2
    assert error.count("\n") == 1
    assert "sbatch or salloc" in error
