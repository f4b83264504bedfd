"""Real cases go red, and name the state, when it is not restored. `selftest` plants the rest."""

from dataclasses import replace

import pytest

from sameloss.suite.results import Result
from sameloss.suite.run.catalogue import select
from sameloss.suite.selftest.faults import KINDS
from sameloss.suite.selftest.trials import trials

TRIALS = {trial.id: trial for trial in trials("full")}


@pytest.mark.parametrize("framework", ["torch", "paddle"])
@pytest.mark.parametrize(
    ("fault", "lost"),
    [
        ("optimizer_silently_empty", "optimizer"),
        ("scheduler_not_restored", "scheduler"),
        ("generator_not_restored", "rng"),
        ("data_starts_over", "data"),
    ],
)
def test_a_resume_that_loses_state_is_red(runner, framework, fault, lost):
    result = runner.result(TRIALS[f"{framework}.{fault}"].planted(0))
    assert (result.status, result.lost) == ("fail", (lost,))
    assert "leaves the uninterrupted run at step" in result.message
    assert f"Not restored: {lost}." in result.message
    assert "(stage 0, rank 0)" in result.message


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["scales_of_8_bit_state_not_restored", "float8_silently_off"])
def test_low_precision_that_is_lost_or_off_is_red(runner, fault):
    pytest.importorskip("torchao")
    trial = TRIALS[f"torch.{fault}"]
    assert trial.judged(runner.result(trial.planted(0))).status == "pass"


@pytest.mark.slow_except("paddle")
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_mean_of_means_is_red_and_named(runner, framework):
    result = runner.result(TRIALS[f"{framework}.mean_of_means_by_micro_batch"].planted(0))
    assert (result.status, result.lost) == ("fail", ())
    assert "Likely cause: a mean of means over the micro-batches." in result.message


def test_a_fault_whose_own_code_breaks_does_not_count_as_caught(runner):
    trial = TRIALS["torch.gelu_of_the_other_kind"]
    unplanted = replace(trial.planted(0), plant="sameloss.torch_cases.backend.faults:no_such_fault")
    assert trial.judged(runner.result(unplanted)).status == "fail"
    raised = Result(
        "x", "error", message="TypeError\n(in hook, /sameloss/torch_cases/backend/faults.py:3)"
    )
    assert trial.judged(raised).status == "fail"


def test_a_machine_that_ran_short_catches_nothing():
    short = Result("x", "error", message="Phase 1: The machine ran short: too many open files")
    assert not TRIALS["torch.distributed.checkpoint.save"].caught(short)


def test_the_selftest_is_red_for_a_miss_or_a_wrong_name():
    trial = TRIALS["torch.data_starts_over"]
    assert trial.judged(Result("x", "fail", lost=("data",))).status == "pass"
    assert trial.judged(Result("x", "fail", lost=("data", "rng"))).status == "fail"
    assert trial.judged(Result("x", "pass")).status == "fail"


@pytest.mark.parametrize(
    ("status", "message", "caught"),
    [
        ("timeout", 'did not end within 30 s.\n  File "generation.py", line 24 in greedy\n', True),
        ("error", "[gloo/transport/tcp/unbound_buffer.cc:133] TIMEOUT self_rank = -1", True),
        ("timeout", "did not end within 30 s.\n  had not started, or did not answer", False),
        ("error", "TypeError: anyone() takes 2 arguments", False),
        ("crash", "was killed by SIGABRT.\n  File generation.py, line 24 in greedy\n", False),
    ],
)
def test_only_a_hang_catches_the_fault_that_hangs(status, message, caught):
    trial = TRIALS["torch.ranks_stop_generating_alone"]
    assert trial.caught(Result("x", status, message=message)) == caught


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "paddle.nn.Layer.sharded_state_dict",
        "paddle.optimizer.AdamW.sharded_state_dict",
        "paddle.distributed.fleet.utils.recompute",
        "torch.utils.checkpoint.checkpoint",
        "torch.distributed.checkpoint.async_save",
    ],
)
def test_nothing_of_ours_stands_in_for_a_broken_function(runner, name):
    assert TRIALS[name].caught(runner.result(TRIALS[name].planted(0)))


@pytest.mark.slow_except("missing_shard")
@pytest.mark.parametrize("trouble", ["truncated_shard", "missing_shard", "killed_save"])
def test_a_loader_that_swallows_its_errors_is_red(runner, trouble):
    (case,) = select([f"*TestOwnLoader.test_dcp_{trouble}"])
    result = runner.result(replace(case, plant="in_ranks:swallow_errors_in_loading"))
    assert (result.status, "with no error" in result.message) == ("fail", True)


def test_the_quick_tier_has_every_kind():
    assert len(KINDS) == 25
    assert {trial.kind for trial in trials("quick")} == set(KINDS)
