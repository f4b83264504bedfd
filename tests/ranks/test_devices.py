"""Which device a case gets, and which devices a phase gets. Planning for a GPU needs none."""

import threading
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sameloss import Layout, MatchesReferee, Phase, Recipe, Scenario, Train
from sameloss.common.errors import UsageError
from sameloss.common.spec.scenario import Case
from sameloss.suite.backend import FRAMEWORK_OF, backend_for
from sameloss.suite.cli import drivers
from sameloss.suite.launch.allotment import allot, capacity
from sameloss.suite.launch.availability import Findings
from sameloss.suite.launch.plan import LaunchPlan, Outcome
from sameloss.suite.launch.pool import PhaseRequest, Pool
from sameloss.suite.run.catalogue import all_cases, select
from sameloss.suite.run.placement import Placement
from sameloss.suite.run.runner import Runner
from sameloss.suite.settings import Settings


def gpus(count, gibibytes=80):
    sort = backend_for("torch").devices["cuda"]
    return [replace(sort, index=n, name="H100", memory=gibibytes << 30) for n in range(count)]


def installation(devices, start=None):
    findings = Findings("1.0", gpu_build=True, devices=devices)
    warm = SimpleNamespace(findings=findings, start=start)
    return SimpleNamespace(
        findings=findings, devices=devices, warm_process=lambda _: warm, hang_up=int, wait=int
    )


@pytest.fixture
def box(monkeypatch):
    """Makes a runner whose frameworks report those devices, on a machine with much memory."""
    memory = SimpleNamespace(total=1 << 40, available=1 << 40)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    monkeypatch.setattr("sameloss.suite.launch.memory.free", lambda: memory.available)
    runners = []

    def make(devices, **settings):
        runners.append(runner := Runner(Settings(**settings), [], None))
        runner.installations.update(dict.fromkeys(FRAMEWORK_OF, installation(devices)))
        runner.require_what_was_asked_for()
        return runner

    yield make
    for runner in runners:
        runner.close()


def case(pattern):
    return select([pattern], framework="paddle")[0]


TWO, FOUR = case("TestParity.test_two_stages"), case("TestParity.test_four_stages")


def test_a_case_runs_on_gpus_when_there_are_enough(box):
    assert box(gpus(2)).place(TWO) == ("gpu", ())
    assert box(gpus(2)).place(case("TestPrecision.test_bf16")) == ("gpu", ())
    assert box(gpus(2)).sharing_hint([TWO]) is None


def test_with_too_few_it_runs_on_cpu_and_says_so_or_skips_with_the_count(box):
    shortage = "it needs 4 GPUs, and paddle sees 2"
    assert box(gpus(2)).place(FOUR) == ("cpu", (f"Ran on CPU: {shortage}.",))
    skipped = box(gpus(2), device="gpu").place(FOUR)
    assert (skipped.status, skipped.message) == ("skip", shortage)
    assert "for 1 case: --share-devices" in box(gpus(2)).sharing_hint([TWO, FOUR])


def test_one_shared_gpu_takes_every_case(box):
    runner = box(gpus(1), share_devices=True)
    plans = [runner.place(each) for each in all_cases()]
    others = [plan for plan in plans if not isinstance(plan, Placement) or plan.device != "gpu"]
    assert {plan.message for plan in others} == {
        "paddle.nn has no linear layer that trains in float8",
        "paddle.optimizer has no AdamW with 8-bit state",
        "paddle.optimizer has no Muon",
        "Torch's ring attention takes no attention bias, so no ALiBi, mask or packing",
    }
    assert runner.place(FOUR).notes == ("4 ranks shared 1 GPU.",)


def test_a_small_gpu_takes_only_the_ranks_that_fit(box):
    placement = box(gpus(1, gibibytes=3), share_devices=True).place(FOUR)
    assert placement == ("cpu", ("Ran on CPU: it has 4 ranks, and only 3 fit on 1 GPU.",))


def test_a_kind_that_no_framework_sees_is_refused_with_those_found(box):
    with pytest.raises(UsageError, match=r"no framework sees a GPU\. The kinds found are: cpu\."):
        box([], device="gpu")
    with pytest.raises(UsageError, match=r"--device npu, .* The kinds found are: cpu, gpu\."):
        box(gpus(1), device="npu")


@pytest.mark.parametrize("spelling", ["CUDA", "rocm"])
def test_other_words_for_a_gpu_are_corrected(command, spelling):
    status, _, error = command("run", "--device", spelling)
    assert (status, error.strip().endswith(f"write gpu for {spelling.lower()}")) == (2, True)


@given(st.integers(1, 8), st.booleans(), st.lists(st.integers(1, 12), max_size=12))
def test_no_device_is_overfilled_or_shared_without_need(count, share, worlds):
    devices, taken = gpus(count, gibibytes=5), []
    for world in worlds:
        chosen = allot(devices, taken, world, share)
        assert chosen or taken or world > count * capacity(devices[0], share)
        if chosen:
            assert (len(chosen), len(set(chosen))) == (world, min(world, count))
            taken += chosen
    assert max(map(taken.count, devices)) <= (5 if share else 1)


def test_phases_run_side_by_side_on_disjoint_gpus_and_equal_ones_run_once(tmp_path):
    together, busy, seen = threading.Barrier(2, timeout=60), set(), []

    def start(folder):
        indices = tuple(device.index for device in LaunchPlan.read(folder).devices)
        assert busy.isdisjoint(indices)
        busy.update(indices)
        seen.append(indices)
        together.wait()
        busy.difference_update(indices)
        (over := Future()).set_result(Outcome("done"))
        return over

    four = installation(gpus(4), start)
    pool = Pool(Settings(jobs=8), {"torch": four, "paddle": four}, tmp_path)
    phases = [
        Phase(Layout(pp=2), Recipe(), [Train(n)], framework=f)
        for n in (1, 2)
        for f in ("torch", "paddle")
    ]
    futures = [pool.submit(PhaseRequest(phase, "gpu")) for phase in phases * 2]
    assert [future.result(120).outcome for future in futures] == [Outcome("done")] * 8
    assert sorted(seen) == [(0, 1), (0, 1), (2, 3), (2, 3)]


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({}, 3),
        ({"ROCR_VISIBLE_DEVICES": "0,2"}, 2),
        ({"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0,1"}, 1),
        ({"CUDA_VISIBLE_DEVICES": ""}, 0),
    ],
)
def test_amd_gpus_are_counted_without_nvidia_smi(monkeypatch, tmp_path, variables, count):
    for node, gpu_id in enumerate([0, 4101, 4102, 4103]):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "gpu_id").write_text(f"{gpu_id}\n")
    monkeypatch.setattr(drivers, "AMD_NODES", tmp_path)
    monkeypatch.setattr("os.environ", {"PATH": str(tmp_path), **variables})
    assert drivers.visible_gpus() == count


@pytest.fixture
def run_in_bf16(runner, monkeypatch):
    monkeypatch.setattr(backend_for("paddle"), "cpu_precisions", ("fp32", "bf16"))

    def run(framework, plant):
        phase = Phase(Layout(), Recipe(precision="bf16").without_dropout(), (Train(1),))
        scenario = Scenario(plant, [MatchesReferee(phase)]).bound(framework)
        return runner.result(Case(f"{framework}.{plant}", scenario, plant=f"in_ranks:{plant}"))

    return run


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_bf16_case_that_runs_in_fp32_fails(run_in_bf16, framework):
    result = run_in_bf16(framework, "stay_in_fp32")
    assert (result.status, result.message) == ("fail", "The precision that ran is fp32, not bf16.")


def test_a_gpu_that_lacks_the_type_gives_a_skip(run_in_bf16):
    result = run_in_bf16("paddle", "have_a_v100")
    assert result.status == "skip"
    assert result.message == "Paddle's bf16 needs compute capability 8.0, and this GPU has 7.0"


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_foreach_case_that_runs_the_loop_fails(runner, framework):
    (foreach,) = select(["*TestImplementations.test_foreach"], framework=framework)
    result = runner.result(replace(foreach, plant="in_ranks:always_loop"))
    assert result.status == "fail"
    assert "The optimizer implementation that ran is loop, not foreach." in result.message


@pytest.mark.slow
def test_a_result_lists_a_workaround_only_where_it_was_needed(runner):
    listed = {
        name: runner.result(select([f"torch*TestImplementations.test_{name}"])[0]).workarounds
        for name in ("foreach", "loop")
    }
    assert listed == {"foreach": ("foreach_takes_plain_and_distributed_tensors",), "loop": ()}


@pytest.mark.slow
def test_to_static_keeps_its_backend_where_there_is_cinn(runner):
    result = runner.result(replace(case("test_eager_to_compiled"), plant="in_ranks:refuse_cinn"))
    assert result.status == "pass", result.message
    assert any("CINN" in each for each in result.unproven)
