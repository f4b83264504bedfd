"""Scenarios that users write: mistyped names, and recipes that change at a resume."""

from dataclasses import replace

import pytest

from sameloss import (
    Data,
    Evaluate,
    Layout,
    Load,
    MatchesReferee,
    Optimizer,
    Phase,
    Save,
    Scenario,
    Train,
)
from sameloss.common.spec.recipe import Schedule
from sameloss.common.spec.scenario import Case
from sameloss.suite.run.catalogue import select
from sameloss.suite.scenarios.patterns import REFEREED


def refereed(phase, framework="torch"):
    return Case("mine", Scenario("mine", [MatchesReferee(phase)]).bound(framework))


@pytest.mark.parametrize(
    ("layout", "status", "told"),
    [
        (Layout(dp=2, sharding="FSDP_2"), "error", "no sharding 'FSDP_2': did you mean fsdp2?"),
        (Layout(pp=2, schedule="zigzag"), "error", "no schedule 'zigzag': choose from 1f1b,"),
        (Layout(dp=2, sharding="stage3"), "skip", "torch has no sharding 'stage3'"),
    ],
)
def test_a_name_that_no_framework_has_is_an_error(runner, layout, status, told):
    result = runner.result(refereed(Phase(layout, REFEREED, [Train(1)])))
    assert (result.status, told in result.message) == (status, True), result.message


def test_a_trainer_that_keeps_the_old_schedule_is_blamed_at_the_resume(runner):
    (case,) = select(["test_new_learning_rate"], framework="torch")
    result = runner.result(replace(case, plant="in_ranks:keep_the_old_schedule"))
    assert "resumed leaves the referee at step 3, first in the update: learning" in result.message


@pytest.mark.parametrize("framework", ["torch", "paddle"])
@pytest.mark.slow_except("paddle")
def test_the_referee_follows_the_checkpoint_that_was_loaded(runner, framework):
    """The third life goes back to the first one's checkpoint, past the second one's recipe."""
    slower = replace(REFEREED, schedule=Schedule(rate=1e-3))
    wider = replace(slower, data=Data(batch=12, micro_batch=4))
    first = Phase("1_1_1", REFEREED, [Train(1), Save("early"), Train(1), Save(), Train(1)])
    second = Phase("1_1_1", slower, [Load(), Train(1), Save()], after=first)
    for tag in (None, "early"):
        third = Phase("1_1_1", wider, [Load(tag), Train(2)], after=second)
        result = runner.result(refereed(third, framework))
        assert result.status == "pass", result.message


def test_a_change_that_the_referee_cannot_follow_is_named(runner):
    first = Phase("1_1_1", REFEREED, [Train(1), Save()])
    second = Phase(
        "1_1_1", replace(REFEREED, optimizer=Optimizer("sgd")), [Load(), Train(1)], first
    )
    result = runner.result(refereed(second, "paddle"))
    assert (result.status, "keeps other state" in result.message) == ("error", True), result.message


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "sharding"), [("paddle", "stage3"), ("torch", "fsdp2")])
def test_a_sharded_model_may_be_evaluated_just_before_a_save(runner, framework, sharding):
    layout = Layout(dp=2, sharding=sharding)
    first = Phase(layout, REFEREED, [Train(1), Evaluate(), Save()])
    second = Phase(layout, REFEREED, [Load(), Train(1), Evaluate()], after=first)
    result = runner.result(refereed(second, framework))
    assert result.status == "pass", result.message


def test_loaded_weights_are_those_of_the_recipe_that_trained_them(runner):
    first = Phase("1_1_1", REFEREED, [Train(1), Save()])
    frozen = replace(REFEREED, trained=["blocks.*"], optimizer=Optimizer("sgd"))
    result = runner.result(refereed(Phase("1_1_1", frozen, [Load(None, True), Evaluate()], first)))
    assert result.status == "pass", result.message
