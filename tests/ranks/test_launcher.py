"""Ranks that go wrong, runners that are killed, and launchers that must agree."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from ranks.launching import TWO, calling, eventually, marked

from sameloss import Layout, Load, Phase, Save, Scenario, Train
from sameloss.common.recording.journal import read_history
from sameloss.common.spec.phase import Call, Kill
from sameloss.common.spec.scenario import Case, Identical
from sameloss.suite.backend.context import RankContext
from sameloss.suite.launch import node
from sameloss.suite.launch.warm_handle import RANK_ENVIRONMENT
from sameloss.suite.report.reading import read_run
from sameloss.suite.run.catalogue import select
from sameloss.suite.run.runner import Runner
from sameloss.suite.scenarios.patterns import DEMANDING
from sameloss.suite.settings import Settings


@pytest.mark.parametrize("framework", ["torch", "paddle"])
@pytest.mark.parametrize(
    ("how", "status", "told"),
    [
        ("raise", "error", "On stage 1, rank 1: RuntimeError: the <second> rank gives up"),
        ("segfault", "crash", "stage 1, rank 1 was killed by SIGSEGV"),
        ("exit", "error", "stage 1, rank 1 exited with status 0"),
    ],
)
def test_one_rank_takes_its_waiting_peer_with_it(runner, framework, how, status, told):
    result = runner.result(calling("misbehave", how, framework=framework))
    assert result.status == status  # and so not a timeout
    assert told in result.message


def test_the_death_is_reported_and_not_the_peer_that_trips_over_it(runner):
    result = runner.result(calling("die_in_a_collective"))
    assert result.status == "crash"
    assert "rank 1 was killed by SIGKILL" in result.message


@pytest.mark.slow
def test_a_hang_gives_every_ranks_stack(runner):
    result = runner.result(replace(calling("misbehave", "hang"), timeout=8))
    assert result.status == "timeout"
    assert result.message.count("in wait_for_ever") == 2
    assert "Stage 1, rank 1:" in result.message


def test_an_api_that_is_not_there_is_a_skip_that_names_it(runner):
    result = runner.result(calling("misbehave", "raise", needs=("torch.distributed.no_such_api",)))
    assert (result.status, result.message.split()[0]) == ("skip", "torch.distributed.no_such_api")


@pytest.mark.parametrize(("framework", "other"), [("torch", "paddle"), ("paddle", "torch")])
def test_ranks_keep_to_loopback_and_to_their_own_framework(runner, framework, other):
    before = (Train(1), Save(), Load(), Call("in_ranks:assert_not_imported", (other,)))
    result = runner.result(calling("assert_only_loopback", framework=framework, before=before))
    assert (result.status, result.message) == ("pass", "")


REHEARSAL = """
import os, sys, {0}
from sameloss.{0}_cases.backend.training.trainer import rehearse

if sys.argv[1:]:
    rehearse()
layer = {0}.nn.Linear(2, 2)
print(len(os.listdir("/proc/self/task")), os.listdir("/proc/self/fd"))
print({0}.distributed.is_initialized(), layer.weight.name, layer.weight.tolist())
"""


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "seed"), [("torch", "manual_seed"), ("paddle", "seed")])
def test_a_rehearsal_leaves_no_thread_group_name_or_draw_behind(framework, seed):
    code = f"import {framework}; {framework}.{seed}(1)" + REHEARSAL.format(framework)
    plain, rehearsed = (
        subprocess.check_output(
            [sys.executable, "-c", code, *arguments], env=os.environ | RANK_ENVIRONMENT, text=True
        )
        for arguments in ([], ["rehearse"])
    )
    assert rehearsed == plain
    assert plain.startswith("1 ")


@pytest.mark.slow_except("paddle-1_2_1")
@pytest.mark.parametrize(
    ("framework", "layout"), [("torch", TWO), ("torch", Layout(dp=2)), ("paddle", TWO)], ids=str
)
def test_fork_and_stock_give_identical_histories(runner, tmp_path, framework, layout):
    phase = Phase(layout, DEMANDING, (Train(2), Save(), Train(2), Load(), Train(2)))
    scenario = Scenario("same", [Identical(phase, phase)]).bound(framework)
    case = Case(f"{framework}.{layout}", scenario)
    with Runner(Settings(device="cpu", launcher="stock"), [framework], tmp_path, True) as stock:
        results = [runner.result(case), stock.result(case)]
    assert [(result.status, result.message) for result in results] == [("pass", "")] * 2
    forked, launched = (
        read_history(next((out / case.id).glob("1-*")), layout) for out in (runner.out, tmp_path)
    )
    assert forked.steps == launched.steps
    assert len(forked.snapshots) == len(launched.snapshots) > 0
    for ours, theirs in zip(forked.snapshots, launched.snapshots, strict=True):
        assert {k: v.tobytes() for k, v in ours.tensors.items()} == {
            k: v.tobytes() for k, v in theirs.tensors.items()
        }


HANGING_RUN = """
import sys
from sameloss.suite.run import catalogue
from sameloss.suite.cli.main import main
from ranks.launching import calling

catalogue.all_cases = lambda: [calling("hang_with_a_daemon", sys.argv[1], framework="paddle")]
sys.exit(main(["run", "--launcher", sys.argv[2], "--out", "out"]))
"""


@pytest.mark.slow_except("9-fork-training")
@pytest.mark.parametrize(
    ("ending", "launcher", "moment"),
    [
        (signal.SIGINT, "fork", "training"),
        (signal.SIGTERM, "fork", "training"),
        (signal.SIGKILL, "fork", "training"),
        (signal.SIGKILL, "fork", "importing"),
        (signal.SIGKILL, "stock", "training"),
    ],
)
def test_nothing_outlives_the_runner(tmp_path, ending, launcher, moment):
    scratch = tmp_path / "scratch space"
    scratch.mkdir()
    process = subprocess.Popen(
        [sys.executable, "-c", HANGING_RUN, tmp_path, launcher],
        cwd=tmp_path,
        env={**os.environ, "MARK": str(tmp_path), "TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        if moment == "training":
            eventually(lambda: len(list(tmp_path.glob("hanging-*"))) == 2 or process.poll())
        else:
            eventually(lambda: len(marked(str(tmp_path))) > 2 or process.poll())
        assert process.poll() is None
        process.send_signal(ending)
        assert process.wait(120) == (-ending if ending == signal.SIGKILL else 1)
        eventually(lambda: not marked(str(tmp_path)), 60)
    finally:
        for leftover in marked(str(tmp_path)):
            leftover.kill()
    assert not list(scratch.iterdir())
    assert read_run(tmp_path / "out").unfinished


ATTENDED = """
import pathlib, types, in_ranks
from sameloss.suite.launch import node

place, here = types.SimpleNamespace(rank=0), pathlib.Path()
node.run_with_heartbeat(here, 0, lambda: in_ranks.hang_with_a_daemon(place, here), print)
"""


@pytest.mark.slow_except("0")
@pytest.mark.parametrize("attempt", range(6))  # a race, which one attempt in three would hit
def test_a_slurm_task_outlasts_a_suspension_and_cleans_up_under_many_signals(tmp_path, attempt):
    """A slurmstepd that is killed tells its task so once for each of its threads."""
    (tmp_path / "rendezvous").mkdir()
    environment = {**os.environ, **RANK_ENVIRONMENT, "MARK": str(tmp_path)}
    task = subprocess.Popen([sys.executable, "-c", ATTENDED], cwd=tmp_path, env=environment)
    try:
        eventually(lambda: (tmp_path / "hanging-0").exists() or task.poll())
        for sent in (signal.SIGSTOP, signal.SIGCONT):
            task.send_signal(sent)
            time.sleep(0.2)
        assert task.poll() is None
        deadline = time.monotonic() + 60
        while task.poll() is None and time.monotonic() < deadline:
            task.terminate()
        assert not marked(str(tmp_path))
    finally:
        for leftover in marked(str(tmp_path)):
            leftover.kill()


def test_the_work_of_a_killed_rank_counts_towards_the_floor(runner):
    phase = Phase(Layout(), DEMANDING, (Train(2), Kill()))
    runner.result(Case("killed", Scenario("killed", [Identical(phase, phase)]).bound("torch")))
    history = read_history(next(runner.out.glob("killed/1-*")), Layout())
    assert len(history.steps) == 2
    assert history.setup_seconds > 0
    assert history.work_seconds > 0


@pytest.mark.slow
def test_two_runs_at_once_do_not_collide(tmp_path):
    command = [
        sys.executable,
        "-m",
        "sameloss",
        "run",
        "--framework",
        "paddle",
        "-k",
        "TestPipeline",
    ]
    runs = [
        subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) for _ in "ab"
    ]
    outputs = [run.communicate(timeout=600)[0] for run in runs]
    assert [output.splitlines()[-1] for output in outputs] == ["2 passed, 0 failed, 0 skipped"] * 2
    assert sorted(path.parent.name for path in tmp_path.glob("*/results.json")) == [
        "results",
        "results-2",
    ]


def test_a_kill_in_a_background_save_leaves_no_shared_memory(runner):
    before = set(os.listdir("/dev/shm"))
    (case,) = select(["*paddle_cases*background_killed_while_writing"])
    assert runner.result(case).status == "pass"
    # Another run on this machine may have some for a moment.
    eventually(lambda: not any("paddle_" in name for name in set(os.listdir("/dev/shm")) - before))


@pytest.mark.parametrize(("own", "told"), [({}, "=lo"), ({"NCCL_SOCKET_IFNAME": "ib"}, "ib")])
def test_across_hosts_nccl_gets_gloos_interface_unless_the_user_chose(
    monkeypatch, tmp_path, own, told
):
    variables = {"SLURM_STEP_NUM_NODES": "2", "SLURM_LAUNCH_NODE_IPADDR": "127.0.0.1", **own}
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr(node, "is_loopback", lambda _: False)
    (tmp_path / "rendezvous").mkdir()
    node.locate(RankContext(0, Layout(), tmp_path))
    assert (variables["GLOO_SOCKET_IFNAME"], variables["NCCL_SOCKET_IFNAME"]) == ("lo", told)
