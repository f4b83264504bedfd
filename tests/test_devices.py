"""Which device a case gets, and which GPUs a phase gets. No GPU is needed to plan for one."""

import threading
from types import SimpleNamespace

import pytest

from sameloss import Layout, MatchesReferee, Phase, Recipe, Scenario, Train
from sameloss.common.errors import UsageError
from sameloss.suite.backend import backend_for
from sameloss.suite.catalogue import select
from sameloss.suite.launch.installation import Findings, Installation
from sameloss.suite.launch.job import Outcome
from sameloss.suite.launch.pool import Pool, Task
from sameloss.suite.runner import Runner
from sameloss.suite.scenario import Case
from sameloss.suite.settings import Settings


def installation(gpus, run=None):
    findings = Findings("1.0", gpu_build=True, gpus=("H100",) * len(gpus))
    return SimpleNamespace(findings=findings, gpu_ids=gpus, run=run, hang_up=int, wait=int)


def plan(device, gpus, pattern):
    with Runner(Settings(device=device), [], None) as runner:
        runner.installations["paddle"] = installation(list(map(str, range(gpus))))
        runner.require_what_was_asked_for()
        return runner.place(select([pattern], framework="paddle")[0])


def test_a_case_runs_on_gpus_when_there_are_enough():
    assert plan("auto", 2, "TestParity.test_two_stages") == ("gpu", ())
    assert plan("auto", 2, "TestPrecision.test_bf16") == ("gpu", ())


def test_with_too_few_it_runs_on_cpu_and_says_so_or_skips_with_the_count():
    device, (note,) = plan("auto", 2, "TestParity.test_four_stages")
    assert (device, note) == ("cpu", "Ran on CPU: it needs 4 GPUs, and paddle sees 2.")
    skipped = plan("gpu", 2, "TestParity.test_four_stages")
    assert (skipped.status, skipped.message) == ("skip", "it needs 4 GPUs, and paddle sees 2")


def test_asking_for_a_gpu_where_there_is_none_is_an_error():
    with pytest.raises(UsageError, match="no framework sees a GPU"):
        plan("gpu", 0, "TestParity")


@pytest.mark.parametrize(("visible", "ids"), [(None, ["0", "1"]), ("5, GPU-3f", ["5", "GPU-3f"])])
def test_cuda_visible_devices_is_honoured(monkeypatch, visible, ids):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert Installation.gpu_ids.fget(installation(ids)) == ids


def test_phases_run_side_by_side_on_disjoint_gpus_and_equal_ones_run_once(tmp_path):
    together, busy, seen = threading.Barrier(2, timeout=60), set(), []

    def run(job, folder):
        assert busy.isdisjoint(job.gpus)
        busy.update(job.gpus)
        seen.append(job.gpus)
        together.wait()
        busy.difference_update(job.gpus)
        return Outcome("done")

    four = installation(["4", "5", "6", "7"], run)
    pool = Pool(Settings(jobs=8), {"torch": four, "paddle": four}, tmp_path)
    phases = [
        Phase(Layout(pp=2), Recipe(), [Train(n)], framework=f)
        for n in (1, 2)
        for f in ("torch", "paddle")
    ]
    futures = [pool.submit(Task(phase, "gpu")) for phase in phases * 2]
    assert [future.result(120).outcome for future in futures] == [Outcome("done")] * 8
    assert sorted(seen) == [("4", "5"), ("4", "5"), ("6", "7"), ("6", "7")]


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
