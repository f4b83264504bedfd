"""The checks, as pure functions. The histories come from the referee's own fp32 run."""

import math
from dataclasses import replace

import numpy as np
import pytest

from sameloss import Close, Identical, Layout, Load, MatchesReferee, Phase, Save, Scenario, Train
from sameloss.common.recording.history import History, Loading, Snapshot, Step
from sameloss.common.referee.network import NetworkTraining
from sameloss.common.spec.scenario import ResumesFrom
from sameloss.common.state.regions import Shard
from sameloss.suite.judge.checks import judge
from sameloss.suite.run.judging import classes_asked_for
from sameloss.suite.scenarios.patterns import REFEREED

FIRST = Phase(Layout(), REFEREED, (Train(2), Save(), Train(2)), framework="torch")
SECOND = Phase(Layout(), REFEREED, (Load(), Train(2)), FIRST, "torch")
WEIGHT, MOMENT = "parameters/blocks.1.up.weight", "optimizer/blocks.1.up.weight/exp_avg"


@pytest.fixture(scope="module")
def recorded():
    training, steps, states = NetworkTraining(REFEREED, "fp32"), [], {}
    for number in range(1, 5):
        done = training.step()
        norm = math.sqrt(sum(float(np.sum(g.astype(float) ** 2)) for g in done.gradients.values()))
        steps.append(Step(number, done.loss, done.rate, norm, done.samples))
        states[number] = training.state()
    return steps, states


@pytest.fixture
def histories(recorded):
    steps, states = recorded

    def snapshot(moment, step):
        shards = {key: [(0, Shard.whole(key, value.copy()))] for key, value in states[step].items()}
        return Snapshot(moment, step, Layout(), shards, "step-2")

    first = History(
        list(steps), [snapshot("saving", 2), snapshot("saved", 2), snapshot("end", 4)], [2]
    )
    resumed = [replace(step, loads=1) for step in steps[2:]]
    second = History(
        resumed, [snapshot("loaded", 2), snapshot("end", 4)], [], [Loading("step-2", 2)]
    )
    return {FIRST: first, SECOND: second}


def verdict_of(histories, *checks):
    return judge(
        Scenario("any", checks or [Identical(SECOND, FIRST)]), histories, classes_asked_for
    )


def values(history, moment, key):
    return history.at(moment)[0].shards[key][0][1].values


def change_step(history, index, **changes):
    history.steps[index] = replace(history.steps[index], **changes)


def test_a_faithful_resume_passes_every_check(histories):
    checks = Identical(SECOND, FIRST), Close(SECOND, FIRST), MatchesReferee(SECOND)
    verdict = verdict_of(histories, *checks, ResumesFrom(SECOND, 2))
    assert verdict.problems == []
    assert 0 < verdict.closest.ratio < 1


def test_one_bit_of_one_loss_fails_an_exact_check_but_not_a_bounded_one(histories):
    change_step(histories[SECOND], 1, loss=math.nextafter(histories[SECOND].steps[1].loss, 9))
    assert "at step 4: loss" in verdict_of(histories).problems[0]
    assert not verdict_of(histories, Close(SECOND, FIRST)).problems


@pytest.mark.parametrize("check", [Identical(SECOND, FIRST), MatchesReferee(SECOND)])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["loss", "state"])
def test_runs_that_agree_on_a_value_that_is_no_number_fail(histories, check, bad, where):
    for history in histories.values():
        if where == "loss":
            change_step(history, -1, loss=bad)
        else:
            values(history, "end", MOMENT)[3, 3] = bad
    assert verdict_of(histories, check).problems


def test_only_the_cause_is_named(histories):
    values(histories[SECOND], "loaded", MOMENT)[:] = 0
    values(histories[SECOND], "end", WEIGHT)[:] += 1e-3
    change_step(histories[SECOND], 1, loss=4.0)
    verdict = verdict_of(histories)
    assert verdict.lost == ["optimizer"]
    assert "at step 4: loss 4, expected" in verdict.problems[0]
    assert "blocks.1.up.weight exp_avg (stage 0, rank 0) is all zeros" in verdict.problems[1]
    assert verdict.problems[2] == "Restored:     parameters, scheduler, data"


def test_lost_state_fails_even_before_it_reaches_a_loss(histories):
    values(histories[SECOND], "loaded", MOMENT)[0, 0] *= 1.000001
    assert verdict_of(histories).lost == ["optimizer"]


@pytest.mark.parametrize(
    ("change", "lost"), [({"samples": (1,)}, "data"), ({"rate": 1.0}, "scheduler")]
)
def test_state_that_no_snapshot_shows_is_told_from_the_steps(histories, change, lost):
    change_step(histories[SECOND], 0, **change)
    assert verdict_of(histories).lost == [lost]


def test_a_save_that_changes_the_run_fails(histories):
    values(histories[FIRST], "saved", "optimizer/embed.weight/step")[...] += 1
    assert "Changed by saving: optimizer" in verdict_of(histories).problems[0]


def test_starting_over_is_no_resume(histories):
    histories[SECOND].steps = [replace(step, loads=1) for step in histories[FIRST].steps[:2]]
    assert "ends at step 2" in verdict_of(histories).problems[0]


def test_a_comparison_of_nothing_fails(histories):
    assert "recorded nothing" in verdict_of(histories, Identical(FIRST, FIRST)).problems[0]
    histories[SECOND].steps.clear()
    assert "0 of 2 steps" in verdict_of(histories).problems[0]


def test_state_that_both_runs_lack_fails(histories):
    for history in histories.values():
        for snapshot in history.snapshots:
            del snapshot.shards[MOMENT]
    assert "No rank" in verdict_of(histories).problems[0]


def test_another_schedule_than_the_one_asked_for_fails(histories):
    piped = replace(FIRST, layout=Layout(pp=2, schedule="gpipe"))
    history = replace(histories[FIRST], facts={"schedule": "Schedule1F1B"})
    assert "not ScheduleGPipe" in verdict_of({piped: history}, MatchesReferee(piped)).problems[0]


def test_the_users_own_files_must_come_back(histories):
    histories[SECOND].loads = [Loading("step-2", 2, extra={"tokenizer.json": "{}"})]
    assert "tokenizer.json did not come back" in verdict_of(histories).problems[0]


def test_logits_and_tokens_are_compared(histories):
    logits = np.zeros((8, 8, 67), np.float32)
    histories[FIRST].logits, histories[SECOND].logits = [(4, logits)], [(4, logits + 1e-9)]
    assert "held-out logits" in verdict_of(histories).problems[0]
    histories[SECOND].logits = []
    histories[FIRST].tokens, histories[SECOND].tokens = [(4, 0, [[1, 2]])], [(4, 0, [[1, 3]])]
    assert "prompt 0 gives [1, 3]" in verdict_of(histories).problems[0]


@pytest.mark.parametrize(
    ("noise", "off", "passes"), [(0, 1e-6, False), (1e-6, 2e-6, True), (1e-6, 1e-3, False)]
)
def test_a_device_that_cannot_repeat_itself_is_judged_by_its_spread(histories, noise, off, passes):
    noisy = [replace(step, loss=step.loss + noise) for step in histories[FIRST].steps]
    histories[FIRST].twin = replace(histories[FIRST], steps=noisy)
    change_step(histories[SECOND], 0, loss=histories[SECOND].steps[0].loss + off)
    verdict = verdict_of(histories)
    assert (not verdict.problems) == passes
    assert any("does not repeat itself" in note for note in verdict.notes) == bool(noise)


def test_a_spread_beyond_rounding_is_no_excuse(histories):
    noisy = [replace(step, loss=step.loss + 0.1) for step in histories[FIRST].steps]
    histories[FIRST].twin = replace(histories[FIRST], steps=noisy)
    assert "more than rounding explains" in verdict_of(histories).problems[0]


def test_damage_that_nobody_planted_fails_although_the_fallback_works(histories):
    histories[SECOND].loads = [Loading("step-2", 2, ("step-2.portable fails its checksum",))]
    assert "had to fall back" in verdict_of(histories).problems[0]
    assert not verdict_of(histories, ResumesFrom(SECOND, 2, "its checksum")).problems


def test_what_differs_after_the_first_departure_is_not_blamed(histories):
    change_step(histories[SECOND], 0, loss=4.0)
    change_step(histories[SECOND], 1, rate=1.0)
    verdict = verdict_of(histories)
    assert (len(verdict.problems), verdict.lost) == (1, [])
