"""Real ranks on the stand-ins for hardware: the plug-in devices, and CUDA's defaults."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from sameloss import Layout, Load, Phase, Save, Scenario, Train
from sameloss.common.spec.phase import Call
from sameloss.common.spec.scenario import Case, Identical
from sameloss.suite.report.reading import read_run
from sameloss.suite.run.catalogue import select
from sameloss.suite.run.runner import Runner
from sameloss.suite.scenarios.patterns import DEMANDING
from sameloss.suite.settings import Settings

BOTH = ("torch", "paddle")
COLLECTIVES = {"torch": "testccl", "paddle": "xccl"}


def resume(runner, framework, folder):
    """The result of a two-stage resume, and what each of its ranks noted."""
    folder.mkdir()
    note = Call("in_ranks:note_where", (str(folder),))
    first = Phase(Layout(pp=2), DEMANDING, [Train(1), Save(), Train(1), note])
    second = Phase(Layout(pp=2), DEMANDING, [Load(), Train(1), note], after=first)
    scenario = Scenario("resume", [Identical(second, first)]).bound(framework)
    result = runner.result(Case(f"{framework}.resume", scenario))
    assert result.status == "pass", result.explanation
    return result, [json.loads(path.read_text()) for path in folder.iterdir()]


@pytest.mark.slow
@pytest.mark.parametrize(("driver", "forks"), [("", True), ("thread", False), ("silent", False)])
def test_ranks_are_forked_only_where_no_driver_has_started(stand_in, tmp_path, driver, forks):
    stand_in("testdevice", TESTDEVICE_COUNT="2", TESTDEVICE_DRIVER=driver)
    with Runner(Settings(), BOTH, None) as runner:
        for framework in BOTH:
            assert runner.installations[framework].findings.forks == forks
            result, noted = resume(runner, framework, tmp_path / framework)
            processes, indices, host_ids = map(set, zip(*noted, strict=True))
            assert (result.device, result.transport) == ("testdevice", COLLECTIVES[framework])
            # The uninterrupted run twice, and the resume.
            assert (len(processes), indices, host_ids) == (6, {0, 1}, {None})


@pytest.mark.slow
def test_ranks_that_share_a_device_are_hosts_of_their_own_to_nccl(stand_in, tmp_path):
    stand_in("testdevice", TESTDEVICE_COUNT="1")
    with Runner(Settings(share_devices=True), BOTH, None) as runner:
        for framework in BOTH:
            result, noted = resume(runner, framework, tmp_path / framework)
            _, indices, host_ids = map(set, zip(*noted, strict=True))
            assert (indices, len(host_ids)) == ({0}, 2)
            assert result.transport == f"{COLLECTIVES[framework]} on shared devices"
            assert result.notes == ("2 ranks shared 1 testdevice device.",)


@pytest.mark.slow
def test_the_stock_launchers_start_ranks_on_devices(stand_in, tmp_path):
    stand_in("testdevice", TESTDEVICE_COUNT="2")
    with Runner(Settings(launcher="stock"), BOTH, None) as runner:
        for framework in BOTH:
            _, noted = resume(runner, framework, tmp_path / framework)
            assert {index for _, index, _ in noted} == {0, 1}


@pytest.mark.slow
def test_an_archive_from_the_cpu_and_ddp_run_on_a_device(stand_in, command, tmp_path):
    stand_in("testdevice", TESTDEVICE_COUNT="4")
    replay = ("replay", Path(__file__).parents[1] / "released" / "archive-1", "-k", "pipeline")
    for arguments in (replay, ("run", "-k", "test_ddp_to_four_ranks")):
        status, output, _ = command(*arguments, "--out", tmp_path)
        assert status == 0, output
        (result,) = read_run(tmp_path).results
        assert (result.status, result.device) == ("pass", "testdevice")


def test_check_reads_the_state_and_the_generator_of_a_device(stand_in, command, tmp_path):
    stand_in("testdevice")  # its sitecustomize must still run, or there is no device
    trainer = [sys.executable, Path(__file__).parents[1] / "trainers/on_a_device.py", "{dir}"]
    status, output, _ = command("check", "--out", tmp_path, "--", *trainer, "rng", "optimizer")
    assert (status, read_run(tmp_path).results[0].lost) == (1, ("rng", "optimizer")), output
    assert "testdevice:1's generator differs at the resume" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lost", "name"), [("global", "Paddle testdevice:1"), ("tracker", "fleet's heads:1")]
)
def test_check_reads_paddles_generators_on_the_device_in_use(
    stand_in, command, tmp_path, lost, name
):
    stand_in("testdevice")
    trainer = [
        sys.executable,
        Path(__file__).parents[1] / "trainers/paddle_on_a_device.py",
        "{dir}",
    ]
    status, output, _ = command("check", "--out", tmp_path, "--", *trainer, lost)
    assert (status, read_run(tmp_path).results[0].lost) == (1, ("rng",)), output
    assert f"{name}'s generator differs at the resume" in output


@pytest.mark.slow
@pytest.mark.parametrize("framework", BOTH)
def test_summaries_are_made_on_the_device_and_equal_numpys(stand_in, python, framework):
    stand_in("testdevice")
    script = Path(__file__).parents[1] / "trainers/summaries_on_a_device.py"
    done = python(script, framework, "testdevice:1", "testdevice:2")
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("framework", BOTH)
def test_check_sends_less_than_1_mb_a_step_to_the_host(stand_in, command, tmp_path, framework):
    stand_in("testdevice")
    script, log = Path(__file__).parents[1] / "trainers/counted.py", tmp_path / "bytes.log"
    trainer = [sys.executable, script, framework, "{dir}", log]
    status, output, _ = command("check", "--out", tmp_path / "results", "--", *trainer)
    assert status == 0, output
    sent = list(map(int, log.read_text().split()))
    assert 0 < min(sent) <= max(sent) < 10**6, sent


@pytest.mark.slow
def test_a_graphs_warm_up_is_no_step_and_its_replay_has_a_start(stand_in, command, tmp_path):
    stand_in("testdevice")
    trainer = [sys.executable, Path(__file__).parents[1] / "trainers/replayed.py", "{dir}"]
    status, output, _ = command("check", "--out", tmp_path, "--", *trainer)
    assert (status, "Compared at the resume" in output) == (0, True), output
    status, output, _ = command("check", "--out", tmp_path, "--", *trainer, "forgets")
    assert (status, "Not restored: optimizer" in output) == (1, True), output


@pytest.mark.slow
def test_the_generator_of_an_idle_device_is_not_read(stand_in, python):
    stand_in("testdevice")
    for framework, use, names in (
        ("torch", "torch.ones(1).to('testdevice:2')", "Torch, testdevice:2"),
        ("paddle", "paddle.to_tensor([1], place='testdevice:2')", "Paddle, Paddle testdevice:2"),
    ):
        imports = f"import {framework}; from sameloss.{framework}_cases.backend.live import process"
        done = python("-c", f"{imports}; kept = {use}; print(*process.generators(), sep=', ')")
        assert done.stdout == f"{names}\n", done.stderr


@pytest.mark.slow
def test_with_too_few_devices_a_run_uses_both_and_names_the_flag(stand_in, command, tmp_path):
    stand_in("testdevice", TESTDEVICE_COUNT="1")
    names = [f"_cases.test_parity.TestParity.test_{each}" for each in ("one_process", "two_stages")]
    status, output, _ = command("run", "-k", names[0], "-k", names[1], "--out", tmp_path)
    assert status == 0, output
    assert "Too few devices for 2 cases: --share-devices" in output
    assert "GPU" not in output
    assert {(each.device, each.transport) for each in read_run(tmp_path).results} == {
        ("testdevice", "testccl"),
        ("testdevice", "xccl"),
        ("cpu", "gloo"),
        ("cpu", "gloo with the CPU bridge"),
    }


@pytest.mark.slow
def test_doctor_names_the_device_and_another_kind_is_refused(stand_in, command, tmp_path):
    stand_in("testdevice")
    status, output, _ = command("doctor")
    assert status == 0
    assert "16 testdevice devices (16 x test device in host memory) over testccl" in output
    assert re.search(r"paddle \S+: 16 testdevice devices .* over xccl", output)
    status, _, error = command("run", "--device", "npu", "--out", tmp_path)
    assert (status, "The kinds found are: cpu, testdevice." in error) == (2, True)


@pytest.mark.slow
def test_bf16_skips_on_a_plug_in_that_paddle_does_not_list(stand_in, monkeypatch):
    stand_in("testdevice")
    monkeypatch.delenv("PYTHONPATH")  # and with it the test device's entries on those lists
    with Runner(Settings(), ["paddle"], None) as runner:
        result = runner.result(select(["*TestPrecision.test_bf16"], framework="paddle")[0])
    assert result.status == "skip"
    assert "paddle.amp allows no bf16 on testdevice" in result.message


def assert_red(runner, case, plant, complaint):
    planted = runner.result(replace(case, plant=f"in_ranks:{plant}"))
    assert planted.red
    assert re.search(complaint, planted.message), planted.message


def assert_green_until(runner, pattern, plant, complaint):
    (case,) = select([pattern])
    result = runner.result(case)
    assert result.status == "pass", result.explanation
    assert_red(runner, case, plant, complaint)
    return result


def quick(pattern):
    """`scripts/check.sh` shows that the quick tier is green under each stand-in."""
    (case,) = select([pattern], "quick", "paddle")
    return case


@pytest.mark.slow
def test_cudas_defaults_break_only_a_torch_trainer_that_ignores_them(stand_in):
    stand_in("cuda-defaults")
    with Runner(Settings(device="cpu"), ["torch"], None) as runner:
        assert_green_until(
            runner, "torch*Parity.test_tensor_parallel", "keep_groups_mixed", "got mixed"
        )
        name, pattern = "ring_attention_takes_any_length", "torch*Sequence.test_context_parallel"
        result = assert_green_until(runner, pattern, f"leave_off {name}", r"of tensor . \(32\)")
        assert name in result.workarounds


@pytest.mark.slow
def test_cudas_defaults_break_only_a_paddle_trainer_that_ignores_them(stand_in):
    stand_in("cuda-defaults")
    with Runner(Settings(device="cpu"), ["paddle"], None) as runner:
        assert_green_until(
            runner, "paddle*Sharded.test_stage1", "leave_reduce_avg_on", "(?i)reduce"
        )
        name, pattern = "linear_leaves_gradients_partial", "paddle*AutoParallel.test_stage2"
        result = assert_green_until(runner, pattern, f"leave_off {name}", "gradients over no axis")
        assert name in result.workarounds
        assert_red(runner, quick("test_one_process"), "refuse_linear_v2", "linear_v2")
        assert_red(runner, quick("expert_parallel"), "leave_fused_buffers_shared", "_share_cuda")


@pytest.mark.slow
def test_fleet_averages_in_the_test_devices_collectives(stand_in):
    stand_in("testdevice", TESTDEVICE_COUNT="2")
    with Runner(Settings(device="testdevice"), ["paddle"], None) as runner:
        assert_red(runner, quick("expert_parallel"), "sum_for_an_average", "in the gradient")


@pytest.mark.slow
def test_the_bridge_of_check_stays_off_on_a_device(stand_in, python, tmp_path):
    stand_in("testdevice", TESTDEVICE_COUNT="1")
    code = (
        "import os, pathlib, paddle; from sameloss.paddle_cases.backend import BACKEND\n"
        "before = paddle.CUDAPlace, dict(os.environ)\n"
        f"assert BACKEND.bridge(pathlib.Path({str(tmp_path)!r})) == ''\n"
        "assert before == (paddle.CUDAPlace, dict(os.environ)) and paddle.get_device() != 'cpu'"
    )
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
