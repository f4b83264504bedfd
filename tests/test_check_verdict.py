"""The verdict as a pure function, above all on the ways to a false pass."""

import math
from dataclasses import replace

import pytest

from sameloss.common.errors import UsageError
from sameloss.common.recording.history import Step
from sameloss.suite.check.compare.against import judge_against
from sameloss.suite.check.compare.resume import judge_resume
from sameloss.suite.check.compare.tolerance import CannotTell
from sameloss.suite.check.probe.log import PROBE, Entry, ProbePlan, Writer
from sameloss.suite.check.probe.state_keys import name_of
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.runner.controller import Controller, Schedule

WEIGHT, MOMENT, COUNT = "parameters/w@0", "optimizer/w/exp_avg@0", "optimizer/step count@0"
BATCH, ELEMENTS, RATE = "data/batch@0", "data/elements@0", "scheduler/rate@0"
EPOCH, DRAWN, IDLE = "scheduler/last_epoch@0", "rng/Torch@0", "rng/NumPy@0"
SCALE, GROWTH, SELDOM = "scaler/scale@0", "scaler/growth_tracker@0", "rng/Python@0"
MOVING = (WEIGHT, MOMENT, COUNT, BATCH, ELEMENTS, RATE, EPOCH, DRAWN, GROWTH)


def recording(steps, ranks=(0,), types=(), shapes="", **fields):
    """As the probe alone records it, with no hooks to show how a step began."""
    entries = {}
    for step in steps:
        state = {name_of(key): value for key, value in step.fingerprints.items()}
        entry = Entry(step.number, [step.loss], step.rate, list(types), state, shapes=shapes)
        entry.drawn = [name_of(DRAWN), *[name_of(SELDOM)] * (step.number == 3)]
        entries[step.number] = dict.fromkeys(ranks, entry)
    return Recording("a run", entries, **fields)


def life(first=1, last=11, **fields):
    steps = []
    for n in range(first, last + 1):
        fingerprints = dict.fromkeys(MOVING, str(n)) | {IDLE: "0", SELDOM: str(n > 2), SCALE: "8"}
        steps.append(Step(n, 3 - n / 10, 1 / (n + 1), fingerprints=fingerprints))
    return recording(steps, **fields)


def each_step(run, change):
    kept = {"types": run.types, "shapes": run.first[0].shapes, "halted": run.halted}
    return recording(map(change, run.steps), **kept)


def spoilt(run, *keys, since=0, gap=0.0, lag=0, mark="7777"):
    """These marks differ from step `since` on, and the loss from `lag` steps later."""

    def change(step):
        fingerprints = step.fingerprints | dict.fromkeys(keys if step.number >= since else (), mark)
        off = step.number >= max(since, run.numbers[0]) + lag
        return replace(step, loss=step.loss + gap if off else step.loss, fingerprints=fingerprints)

    return each_step(run, change)


def only(run, *keys):
    def change(step):
        rate = step.rate if RATE in keys else None
        return replace(step, rate=rate, fingerprints={key: step.fingerprints[key] for key in keys})

    return each_step(run, change)


def judge(resumed, reference=None, twin=None, stop=6, **options):
    reference = reference or life()
    interrupted = replace(reference.up_to(stop), halted=True)
    return judge_resume(reference, twin or reference, [interrupted, resumed], **options)


@pytest.mark.parametrize("first", [2, 5, 7])
def test_any_checkpoint_up_to_the_stop_will_do(first):
    verdict = judge(life(first))
    assert (verdict.problems, verdict.notes) == ([], [])
    assert verdict.gaps[0].steps == tuple(range(first, 12))


@pytest.mark.parametrize("first", [0, 1])
def test_starting_over_is_no_pass(first):
    with pytest.raises(CannotTell, match="started over"):
        judge(life(first), life(first))


def test_starting_over_on_the_second_resume_is_no_pass():
    with pytest.raises(CannotTell, match="Killed at step 9"):
        judge_resume(life(), life(), [life(1, 6), life(5, 9), life()])


def test_a_step_that_counts_from_the_resume_gets_advice():
    with pytest.raises(CannotTell, match="has the loss of step 5"):
        judge(each_step(life(5), lambda step: replace(step, number=step.number - 4)))


def test_loading_the_weights_but_not_the_step_fails():
    assert judge(spoilt(life(), WEIGHT, gap=0.01)).lost == ["data"]


@pytest.mark.parametrize(
    ("resumed", "said"),
    [
        (life(8), "goes on at step 8"),
        (life(7, 6, halted=False), "made no step"),
        (life(5, 9, halted=False), "does not make step 10"),
        (life(5, 12), "makes step 12"),
        (recording(life(5, 7).steps + life(9).steps), "does not make step 8"),
        (spoilt(life(5), since=11, gap=math.nan), "at step 11: loss nan"),
        (spoilt(life(5), since=8, gap=1e-15), "at step 8"),
        (spoilt(life(5), MOMENT, since=11), "w exp_avg differs"),
    ],
)
def test_these_fail(resumed, said):
    assert said in judge(resumed).problems[0]


def test_nothing_left_to_compare_is_no_pass():
    with pytest.raises(CannotTell, match="Nothing follows step 6"):
        judge(life(7, 6, halted=False), life(1, 6, halted=False))


def test_one_loss_alone_says_nothing_of_the_update():
    assert not judge(life(7, 7), life(1, 7)).problems
    with pytest.raises(CannotTell, match="Only step 7"):
        judge(only(life(7, 7)), only(life(1, 7)))


@pytest.mark.parametrize("gap", [math.nan, math.inf])
def test_losses_that_are_not_finite_are_no_pass(gap):
    with pytest.raises(CannotTell, match="with no interruption"):
        judge(spoilt(life(5), since=9, gap=gap), spoilt(life(), since=9, gap=gap))


def test_a_constant_loss_is_no_pass():
    runs = (each_step(only(life(n)), lambda step: replace(step, loss=0.0)) for n in (5, 1))
    with pytest.raises(CannotTell, match="at every step"):
        judge(*runs)


def test_a_rank_that_is_missing_after_the_resume_is_no_pass():
    with pytest.raises(CannotTell, match="--resume-with"):
        judge(life(5, world=2), life(ranks=(0, 1), world=2))


def test_ranks_that_never_call_the_probe_allow_only_a_verdict_on_the_losses():
    with pytest.raises(CannotTell, match="Only 1 of 2 ranks"):
        judge(life(5, world=2), life(world=2))
    assert "Only 1 of 2" in judge(life(5, world=2), life(world=2), losses_only=True).notes[-1]


def test_a_generator_that_nothing_draws_from_is_no_failure():
    verdict = judge(spoilt(life(5), IDLE))
    assert not verdict.problems
    assert "Without effect" in verdict.notes[0]


@pytest.mark.parametrize("key", [EPOCH, GROWTH, SELDOM, DRAWN])
def test_state_that_may_tell_later_passes_only_if_the_training_has_ended(key):
    with pytest.raises(CannotTell, match="may tell later"):
        judge(spoilt(life(5), key))
    assert not judge(spoilt(life(5, halted=False), key), life(halted=False)).problems


@pytest.mark.parametrize(
    ("keys", "lag", "lost"),
    [
        ((BATCH, MOMENT), 0, ["data"]),
        ((BATCH, DRAWN, MOMENT), 0, ["data", "rng"]),
        ((DRAWN, MOMENT), 0, ["rng"]),
        ((IDLE, MOMENT), 0, ["parameters"]),
        ((MOMENT, COUNT), 0, ["parameters", "optimizer"]),
        ((MOMENT, COUNT, DRAWN), 1, ["optimizer"]),
        ((MOMENT, RATE), 1, ["optimizer"]),
        ((RATE, EPOCH), 1, ["scheduler"]),
        ((), 1, []),
        ((SCALE, MOMENT), 1, ["scaler"]),
    ],
)
def test_with_no_hooks_the_cause_is_read_from_the_state_after_the_step(keys, lag, lost):
    assert judge(spoilt(life(5), WEIGHT, *keys, gap=0.1, lag=lag)).lost == lost


@pytest.mark.parametrize("lag", [0, 1])
def test_no_cause_is_guessed_from_losses_alone(lag):
    verdict = judge(only(spoilt(life(5), gap=0.1, lag=lag)), only(life()))
    assert verdict.lost == []
    assert "give the probe" in verdict.problems[-1]


def test_rounding_noise_is_judged_against_its_spread():
    twin = spoilt(life(), WEIGHT, MOMENT, gap=1e-6, mark="twin")
    verdict = judge(spoilt(life(5), WEIGHT, MOMENT, gap=5e-6), twin=twin)
    assert not verdict.problems
    assert "rounding noise" in verdict.notes[0]
    assert judge(spoilt(life(5), WEIGHT, gap=1e-4, lag=1), twin=twin).problems
    assert judge(spoilt(life(5), COUNT), twin=twin).lost == ["optimizer"]


def test_more_than_rounding_noise_allows_no_verdict():
    with pytest.raises(CannotTell, match="differ in Torch's generator"):
        judge(life(5), twin=spoilt(life(), DRAWN, gap=0.01))


def test_an_unseeded_generator_does_not_loosen_the_check():
    verdict = judge(spoilt(life(5), MOMENT), twin=spoilt(life(), IDLE))
    assert verdict.lost == ["optimizer"]


@pytest.mark.parametrize(
    ("kind", "gap"), [("float64", 1e-14), ("float32", 1e-5), ("bfloat16", 0.01)]
)
def test_another_command_is_judged_within_its_types_rounding(kind, gap):
    types = frozenset([kind, "float64"])
    reference, resumed = (only(life(n, types=types, shapes=n), *MOVING) for n in (1, 5))
    near, far = (spoilt(resumed, WEIGHT, BATCH, gap=each) for each in (gap, 10 * gap))
    options = {"reference": reference, "other_command": True}
    with pytest.raises(CannotTell, match="no tensor was compared"):
        judge(near, **options)
    options["losses_only"] = True
    verdict = judge(near, **options)
    assert not verdict.problems
    assert f"{kind}'s epsilon" in verdict.notes[0]
    assert judge(far, **options).problems
    assert not judge(far, **options, rtol=10 * gap).problems


def test_a_loose_bound_does_not_hide_a_lost_optimizer():
    resumed = spoilt(life(5, shapes="other"), COUNT)
    assert judge(resumed, other_command=True, rtol=0.5).lost == ["optimizer"]


def test_against_names_what_parts_the_two():
    verdict = judge_against(life(), life(), spoilt(life(), ELEMENTS, since=4, gap=0.1))
    assert "at step 4" in verdict.problems[0]
    assert verdict.lost == ["data"]


def test_against_fails_a_trainer_that_ends_early():
    assert "makes step 9" in judge_against(life(), life(), life(1, 8, halted=False)).problems[0]


def write(folder, rank, losses):
    for step, loss in enumerate(losses, 1):
        entry = Entry(step, [] if loss is None else [loss], fingerprints={"rng/Torch": str(rank)})
        Writer(ProbePlan(folder), PROBE, rank, 3).write(entry)


def read(folder):
    return Controller(ProbePlan(folder, PROBE), folder, Schedule(lambda *_: 9)).recording(
        "a run", True
    )


def test_a_steps_loss_is_the_mean_over_the_ranks_that_have_one(tmp_path):
    for rank, loss in enumerate([None, 1.0, 2.0]):
        write(tmp_path, rank, [loss])
    (step,) = read(tmp_path).steps
    assert (step.loss, step.fingerprints["rng/Torch@2"]) == (1.5, "2")


def test_a_rank_that_misses_a_step_is_an_error(tmp_path):
    write(tmp_path, 0, [1.0, 2.0])
    write(tmp_path, 1, [1.0])
    with pytest.raises(UsageError, match="step 2, but not on rank 1"):
        read(tmp_path)
