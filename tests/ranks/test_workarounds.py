"""A green result says what it rests on: workarounds, and what the CPU bridge stands in for."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from sameloss import Identical, Layout, Load, Phase, Recipe, Save, Scenario, Schedule, Train
from sameloss.common.spec.phase import Call
from sameloss.common.spec.scenario import Case, Holds
from sameloss.suite.backend import FRAMEWORKS, backend_for
from sameloss.suite.explore.building import scenario_of
from sameloss.suite.results import Result
from sameloss.suite.run import expectations_file
from sameloss.suite.run.catalogue import select
from sameloss.suite.run.expectations import reconcile
from sameloss.suite.scenarios.patterns import DEMANDING

ROOT = Path(__file__).parents[2]


def ours(framework, name):
    (case,) = select([f"*{name}"], framework=framework)
    return case


def saves_again(framework, layout, recipe):
    first = Phase(layout, recipe, [Train(1), Save(), Train(1)])
    second = Phase(layout, recipe, [Load(), Train(1), Save()], after=first)
    return Case("again", Scenario("again", [Identical(second, first)]).bound(framework))


def calling(function, layout, *arguments):
    phase = Phase(layout, Recipe(), [Call(f"in_ranks:{function}", arguments)], framework="paddle")
    return Case(function, Scenario(function, [Holds(phase)]))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_workarounds_are_in_one_file_and_each_has_its_known_failure(framework):
    asked = {
        (path.name, name)
        for path in ROOT.glob(f"{framework}_cases/**/*.py")
        for name in re.findall(r'\buse\("(\w+)"\)', path.read_text())
    }
    names = backend_for(framework).workarounds
    assert asked == {("workarounds.py", name) for name in names}
    known, page = {each.case for each in expectations_file.load()}, ROOT / "docs/workarounds.md"
    for name in names:
        assert f"{framework}_cases.test_known.TestKnown.test_{name}" in known
        assert f"| `{name}` |" in page.read_text()


PIECEWISE = replace(DEMANDING, schedule=Schedule("piecewise"))
V_SHAPED = Layout(pp=2, schedule="dualpipe_v")
COMPILED_QWEN2 = {"framework": "torch", "family": "qwen2", "tp": 2, "dp": 2, "compile": True}
# A case that needs each workaround, and what it says without.
NEEDED = {
    "foreach_takes_plain_and_distributed_tensors": (
        ours("torch", "Implementations.test_foreach"),
        "got mixed",
    ),
    "milestones_come_back_as_numbers": (
        saves_again("torch", Layout(), PIECEWISE),
        "duplicated flatten key",
    ),
    "compiled_block_passes_its_gradient": (
        Case("compiled", scenario_of("compiled", COMPILED_QWEN2)),
        "leaves the referee",
    ),
    "context_parallel_runs_on_cpu": (ours("torch", "Sequence.test_context_parallel"), "strategy"),
    "ddp_resumes_on_three_ranks": (ours("torch", "test_three_replicas"), "must be identical"),
    "resumed_loader_draws_nothing": (ours("torch", "Loader.test_mid_epoch"), "rng"),
    "zero_describes_its_state": (ours("torch", "TestSharded.test_zero"), "not been consolidated"),
    "background_save_takes_a_snapshot": (
        ours("paddle", "TestCrash.test_background_save"),
        "Not restored: parameters",
    ),
    "clip_counts_tied_weights_once": (ours("paddle", "Parity.test_two_stages"), "in the update"),
    "clip_spans_parameter_groups": (ours("paddle", "Parity.test_one_process"), "in the update"),
    "dualpipe_v_saves": (saves_again("paddle", V_SHAPED, Recipe()), "'PipelineLayer' object has"),
    "every_optimizer_describes_its_state": (
        ours("paddle", "TestOptimizers.test_adam"),
        "no attribute 'sharded_state_dict'",
    ),
    "flex_load_fills_a_fresh_optimizer": (
        ours("paddle", "TestResume.test_one_process"),
        "Not restored: optimizer",
    ),
    "frozen_norm_passes_its_gradient": (ours("paddle", "Finetune.test_lora"), "in the gradient"),
    "overlap_sums_tied_gradients": (
        ours("paddle", "overlap_with_a_large_table"),
        "embed.weight",
    ),
    "lamb_takes_whole_norms": (ours("paddle", "test_lamb_tp2_to_tp4"), "leaves the uninterrupted"),
    "one_stage_averages_gradients": (
        ours("paddle", "Parity.test_data_parallel"),
        "in the gradient",
    ),
    "one_process_loads_a_distributed_tensor": (
        ours("paddle", "test_stage1_to_one_rank"),
        "Not restored: parameters",
    ),
    "stage3_restores_a_small_parameter": (
        ours("paddle", "TestSharded.test_stage3"),
        "Not restored: optimizer",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NEEDED)
def test_a_case_lists_the_workaround_without_which_it_is_red(runner, name):
    case, complaint = NEEDED[name]
    result = runner.result(case)
    assert (result.status, name in result.workarounds) == ("pass", True)
    without = runner.result(replace(case, plant=f"in_ranks:leave_off {name}"))
    assert (without.red, complaint in without.message) == (True, True), without.message


@pytest.mark.slow
def test_a_case_that_needs_none_lists_none(runner):
    for case in (ours("torch", "TestResume.test_mid_epoch"), ours("paddle", "Pipeline.test_new*")):
        assert runner.result(case).workarounds == ()


def test_a_phase_that_is_killed_keeps_its_list(runner):
    result = runner.result(ours("paddle", "test_background_killed_while_writing"))
    assert "background_save_takes_a_snapshot" in result.workarounds


@pytest.mark.slow
def test_no_workarounds_shows_the_framework_as_it_is(command, tmp_path):
    line = ("run", "-k", "torch*test_before_first_step", "--no-workarounds", "--out", tmp_path)
    status, output, _ = command(*line)
    assert (status, "Changed by saving: optimizer" in output) == (1, True)
    assert "Not worked around: reading_state_takes_no_step." in output
    run = json.loads((tmp_path / "results.json").read_text())
    (result,) = run["results"]
    assert (run["environment"]["workarounds"], result["workarounds"]) == ("off", [])
    assert result["repeat"].endswith(" --no-workarounds")


@pytest.mark.parametrize(
    ("name", "told"), [("lamb_takes_whole_norms", True), ("cosine_from_last_epoch", False)]
)
def test_a_fixed_bug_says_that_its_workaround_can_go(name, told):
    case = ours("paddle", name)
    result = reconcile(expectations_file.load(), case, Result(case.id, "pass"), {"paddle": "3.4"})
    assert (result.status, "workaround can go" in result.explanation) == ("fixed", told)


def test_the_result_says_what_a_cpu_does_not_prove(runner):
    def unproven(*case):
        return " ".join(runner.result(ours(*case)).unproven)

    assert "order of work on streams" in unproven("paddle", "TestParity.test_two_stages")
    assert "copies between host and device" in unproven("paddle", "TestSharded.test_stage2")
    assert "background save's copy" in unproven("torch", "TestCrash.test_background_save")
    assert unproven("paddle", "TestParity.test_one_process") == ""


@pytest.mark.parametrize(("waits_first", "status"), [(1, "pass"), (0, "error")])
def test_the_bridge_does_not_hide_a_buffer_that_is_reused(runner, waits_first, status):
    result = runner.result(calling("overwrite_a_tensor_in_flight", Layout(pp=2), waits_first))
    assert result.status == status, result.message
    assert waits_first or "overwritten before its send was waited for" in result.message


@pytest.mark.parametrize("layout", [Layout(), Layout(dp=2, sharding="stage3")])
def test_the_bridge_takes_no_snapshot_for_a_save(runner, layout):
    assert runner.result(calling("assert_cpu_copies_nothing", layout)).status == "pass"
