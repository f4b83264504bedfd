"""The verdict as a pure function, above all on the ways to a false pass."""

import math
from dataclasses import replace

import pytest

from sameloss.common.errors import UsageError
from sameloss.common.state.keys import Key, Kind, Role
from sameloss.common.state.regions import Region
from sameloss.suite.check.against.losses import judge_losses
from sameloss.suite.check.probe.log import (
    BATCH,
    ELEMENTS,
    INPUT,
    PROBE,
    RATES,
    SCALE,
    Entry,
    ProbePlan,
    ShardSums,
    Writer,
)
from sameloss.suite.check.recording import Form, Recording, Save, Saved, Step
from sameloss.suite.check.repeatability import unusable
from sameloss.suite.check.request import Request
from sameloss.suite.check.resume import judging
from sameloss.suite.check.resume.facts import gather
from sameloss.suite.check.resume.link import Link
from sameloss.suite.check.runner.controller import Controller
from sameloss.suite.check.runner.schedule import Schedule
from sameloss.suite.check.verdict import CANNOT_TELL, FAIL, PASS

WEIGHT, MOMENT = Key(Role.PARAMETER, "w"), Key(Role.SLOT, "w", "exp_avg")
COUNT, EPOCH = Key(Role.UPDATE_COUNT, "step count"), Key(Role.SCHEDULER_COUNTER, "last_epoch")
DRAWN, IDLE, SELDOM = (Key(Role.GLOBAL_GENERATOR, name) for name in ("Torch", "NumPy", "Python"))
GROWTH = Key(Role.SCALER_COUNTER, "growth_tracker")
MOVING = (WEIGHT, MOMENT, COUNT, BATCH, ELEMENTS, RATES, EPOCH, DRAWN, GROWTH)


def recording(steps, ranks=(0,), types=(), layout="", **fields):
    """As the probe alone records it, with no hooks to show how a step began."""
    entries = {}
    for step in steps:
        drawn = [DRAWN, SELDOM] if step.number == 3 else [DRAWN]
        entry = Entry(step.number, [step.loss], list(types), after=step.end, drawn=drawn)
        entry.shards = {WEIGHT: [ShardSums(None, layout, 1, 0, 0, 0)]}
        entries[step.number] = dict.fromkeys(ranks, entry)
    return Recording("a run", entries, **fields)


def life(first=1, last=11, **fields):
    def state(n):
        return dict.fromkeys(MOVING, str(n)) | {IDLE: "0", SELDOM: str(n > 2), SCALE: "8"}

    return recording([Step(n, 3 - n / 10, {}, state(n)) for n in range(first, last + 1)], **fields)


def each_step(run, change):
    layout = run.first[0].shards[WEIGHT][0].dtype
    kept = {"types": run.first[0].types, "layout": layout, "halted": run.halted}
    return recording(map(change, run.steps), **kept)


def spoilt(run, *keys, since=0, gap=0.0, lag=0, mark="7777"):
    """These marks differ from step `since` on, and the loss from `lag` steps later."""

    def change(step):
        end = step.end | dict.fromkeys(keys if step.number >= since else (), mark)
        off = step.number >= max(since, run.numbers[0]) + lag
        return step._replace(loss=step.loss + gap if off else step.loss, end=end)

    return each_step(run, change)


def only(run, *keys):
    return each_step(run, lambda step: step._replace(end={key: step.end[key] for key in keys}))


def judge(resumed, reference=None, twin=None, stop=6, **options):
    reference, request = reference or life(), Request(("train",), **options)
    is_other = bool(request.resume_with)
    link = Link(reference, reference, [reference.up_to(stop)], resumed, is_other, twin)
    facts = gather(request, link)
    return judging.judge(request, [facts])


def judge_against(original, twin, port):
    return judge_losses(Request(("train",)), original, twin, port, "it is a test")


def passes(verdict):
    return verdict.status == PASS


def fails(verdict, said=""):
    return verdict.status == FAIL and said in verdict.message


def cannot_tell(verdict, said):
    return verdict.status == CANNOT_TELL and said in verdict.message


@pytest.mark.parametrize("first", [2, 5, 7])
def test_any_checkpoint_up_to_the_stop_will_do(first):
    verdict = judge(life(first))
    assert (verdict.status, verdict.notes) == (PASS, ())
    assert verdict.gaps[0].steps == tuple(range(first, 12))


@pytest.mark.parametrize("first", [0, 1])
def test_starting_over_is_no_pass(first):
    assert cannot_tell(judge(life(first), life(first)), "started over")


def test_starting_over_on_the_second_resume_is_no_pass():
    request, link = Request(("train",)), Link(life(), life(5), [life(1, 6), life(5, 9)], life())
    assert cannot_tell(judging.judge(request, [gather(request, link)]), "by step 9")


def test_a_fresh_start_with_no_seed_has_not_lost_its_place():
    fresh, again = (spoilt(life(), WEIGHT, gap=gap) for gap in (0.01, 0.02))
    assert cannot_tell(judge(fresh, twin=again), "started over")


def test_a_step_that_counts_from_the_resume_gets_advice():
    assert cannot_tell(
        judge(each_step(life(5), lambda step: step._replace(number=step.number - 4))),
        "has the loss of step 5",
    )


def test_loading_the_weights_but_not_the_step_fails():
    assert judge(spoilt(life(), WEIGHT, gap=0.01)).lost == ("data",)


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
    assert fails(judge(resumed), said)


def test_nothing_left_to_compare_is_no_pass():
    assert cannot_tell(
        judge(life(7, 6, halted=False), life(1, 6, halted=False)), "Nothing follows step 6"
    )


def test_one_loss_alone_says_nothing_of_the_update():
    assert passes(judge(life(7, 7), life(1, 7)))
    assert cannot_tell(judge(only(life(7, 7)), only(life(1, 7))), "Only step 7")


@pytest.mark.parametrize("gap", [math.nan, math.inf])
def test_losses_that_are_not_finite_are_no_reference(gap):
    assert unusable(spoilt(life(), since=9, gap=gap)).name == "loss_not_finite"


def test_a_constant_loss_is_no_reference():
    run = each_step(only(life()), lambda step: step._replace(loss=0.0))
    assert unusable(run).name == "loss_constant"


def test_a_rank_that_is_missing_after_the_resume_is_no_pass():
    assert cannot_tell(judge(life(5, world=2), life(ranks=(0, 1), world=2)), "--resume-with")


def test_ranks_that_never_call_the_probe_allow_only_a_verdict_on_the_losses():
    assert cannot_tell(judge(life(5, world=2), life(world=2)), "Only 1 of 2 ranks")
    assert passes(judge(life(5, world=2), life(world=2), losses_only=True))


def test_a_generator_that_nothing_draws_from_is_no_failure():
    verdict = judge(spoilt(life(5), IDLE))
    assert (verdict.status, verdict.notes) == (PASS, ())


@pytest.mark.parametrize("key", [EPOCH, GROWTH])
def test_state_that_may_tell_later_passes_only_if_the_training_has_ended(key):
    assert cannot_tell(judge(spoilt(life(5), key)), "may tell later")
    assert passes(judge(spoilt(life(5, halted=False), key), life(halted=False)))


@pytest.mark.parametrize(
    ("keys", "lag", "lost"),
    [
        ((BATCH, MOMENT), 0, ["data"]),
        ((BATCH, DRAWN, MOMENT), 0, ["data", "rng"]),
        ((DRAWN, MOMENT), 0, ["rng"]),
        ((IDLE, MOMENT), 0, ["parameters"]),
        ((MOMENT, COUNT), 0, ["parameters", "optimizer"]),
        ((MOMENT, COUNT, DRAWN), 1, ["optimizer"]),
        ((MOMENT, RATES), 1, ["optimizer"]),
        ((RATES, EPOCH), 1, ["scheduler"]),
        ((), 1, []),
        ((SCALE, MOMENT), 1, ["scaler"]),
    ],
)
def test_with_no_hooks_the_cause_is_read_from_the_state_after_the_step(keys, lag, lost):
    assert judge(spoilt(life(5), WEIGHT, *keys, gap=0.1, lag=lag)).lost == tuple(lost)


@pytest.mark.parametrize("lag", [0, 1])
def test_no_cause_is_guessed_from_losses_alone(lag):
    verdict = judge(only(spoilt(life(5), gap=0.1, lag=lag)), only(life()))
    assert verdict.lost == ()
    assert "give the probe" in verdict.message


def test_rounding_noise_is_judged_against_the_spread_of_two_resumes():
    def noisy(run, keys=(BATCH, COUNT)):
        reference, run = only(life(), *keys), only(run, *keys)
        return judge(run, reference, twin=spoilt(run, gap=4e-6))

    assert cannot_tell(noisy(spoilt(life(5), WEIGHT), MOVING), "no tensor was compared")
    verdict = noisy(spoilt(life(5), gap=5e-5))
    assert passes(verdict)
    assert "rounding noise" in verdict.notes[0]
    assert fails(noisy(spoilt(life(5), WEIGHT, gap=1e-4, lag=1)))
    assert noisy(spoilt(life(5), COUNT)).lost == ("optimizer",)


def test_two_resumes_that_part_at_once_are_no_noise():
    resumed, twin = (only(spoilt(life(5), gap=gap)) for gap in (0.01, 0.02))
    assert cannot_tell(judge(resumed, only(life()), twin), "no generator in sight")


def test_a_later_batch_from_no_seed_is_no_noise():
    resumed, twin = (spoilt(life(5), BATCH, since=8, gap=gap, mark=str(gap)) for gap in (0.1, 0.2))
    assert judge(resumed, twin=twin).lost == ("data",)


def test_noise_that_grows_ends_the_comparison_of_losses():
    resumed = spoilt(spoilt(only(life(5)), gap=1e-6), since=9, gap=0.1)
    verdict = judge(resumed, only(life()), twin=spoilt(only(life(5)), since=9, gap=0.2))
    assert passes(verdict) and verdict.gaps[0].steps == (5, 6, 7, 8)
    assert "after step 8, so no later loss was compared" in verdict.notes[1]


def test_a_saved_tensor_that_each_resume_makes_anew_is_lost():
    def saving(run, *sample):
        entry = Saved(Form.TENSOR, str(sample), sample=sample)
        return replace(run, saves=(Save(8, ("last",), {"last": {"shadow": entry}}),))

    right = saving(life(), 1.0, 2.0)
    assert judge(saving(life(5), 3.0, 0.5), right, saving(life(5), -1.0, 1.0)).lost == ("extra",)
    assert passes(judge(saving(life(5), 3.0), saving(life(), 1.0), saving(life(5), 4.0)))  # a time


def test_a_restart_that_nothing_can_be_compared_with_is_no_pass():
    request, stopped = Request(("train",), losses_only=True), only(spoilt(life(1, 6), gap=0.1))
    link = Link(only(life()), only(life()), [stopped], only(spoilt(life(7), gap=0.5)))
    assert cannot_tell(judging.judge(request, [gather(request, link)]), "nothing shows")


def test_an_unseeded_generator_does_not_loosen_the_check():
    resumed = spoilt(life(5), MOMENT)
    assert judge(resumed, twin=spoilt(resumed, IDLE)).lost == ("optimizer",)


@pytest.mark.parametrize(
    ("kind", "gap"), [("float64", 1e-14), ("float32", 1e-5), ("bfloat16", 0.01)]
)
def test_another_command_is_judged_within_its_types_rounding(kind, gap):
    types = frozenset([kind, "float64"])
    reference, resumed = (only(life(n, types=types, layout=n), *MOVING) for n in (1, 5))
    near, far = (spoilt(resumed, WEIGHT, BATCH, gap=each) for each in (gap, 10 * gap))
    options = {"reference": reference, "resume_with": ("other",)}
    assert cannot_tell(judge(near, **options), "no tensor was compared")
    options["losses_only"] = True
    verdict = judge(near, **options)
    assert passes(verdict)
    assert f"{kind}'s epsilon" in verdict.notes[0]
    assert fails(judge(far, **options))
    assert passes(judge(far, **options, rtol=10 * gap))


def test_a_hooks_state_in_another_layout_is_no_pass():
    def seen(run, layout):
        for number, ranks in run.entries.items():
            sums = ShardSums(Region.all_of([layout]), "float32", layout, number, number, 1)
            ranks[0].before, ranks[0].shards = {WEIGHT: str(number)}, {WEIGHT: [sums]}
            ranks[0].micro_batches = [hooks]
        return run

    hooks = {}
    options = {"reference": seen(only(life()), 1), "resume_with": ("other",)}
    assert passes(judge(seen(only(life(5)), 2), **options))
    hooks[Key(Role.HOOK, "residual")] = "1"
    options["reference"] = seen(only(life()), 1)
    assert cannot_tell(judge(seen(only(life(5)), 2), **options), "each rank has its own residual")


def test_a_loose_bound_does_not_hide_a_lost_optimizer():
    resumed = spoilt(life(5, layout="other"), COUNT)
    assert judge(resumed, resume_with=("other",), rtol=0.5).lost == ("optimizer",)


@pytest.mark.parametrize("key", [SELDOM, DRAWN])
@pytest.mark.parametrize("halted", [True, False])
def test_a_generator_that_training_draws_from_never_passes(key, halted):
    verdict = judge(spoilt(life(5, halted=halted), key), life(halted=halted))
    assert cannot_tell(verdict, "which the training draws from")


def test_a_nan_hides_no_saved_tensor():
    def saving(run, mark):
        entry = Saved(Form.TENSOR, mark, sample=(float("nan"),))
        return replace(run, saves=(Save(8, ("last",), {"last": {"shadow": entry}}),))

    assert judge(saving(life(5), "b"), saving(life(), "a")).lost == ("extra",)


@pytest.mark.parametrize(
    ("name", "mark", "is_a_copy"),
    [("augment", "a", False), ("rng", "0", True), ("NumPy_state.1", "a", True)],
)
def test_an_idle_generator_speaks_only_for_a_saved_copy_of_itself(name, mark, is_a_copy):
    def saving(run, mark):
        entry = Saved(Form.TENSOR, mark, Kind.RNG)
        return replace(run, saves=(Save(8, ("last",), {"last": {name: entry}}),))

    verdict = judge(saving(spoilt(life(5), IDLE), "b"), saving(life(), mark))
    assert passes(verdict) if is_a_copy else cannot_tell(verdict, "a saved generator differs")


def test_an_input_that_only_one_run_shows_is_no_difference():
    """A run that has just started makes eager steps, where the other replays a CUDA graph."""
    assert passes(judge(spoilt(life(5), INPUT)))


def test_against_names_what_parts_the_two():
    verdict = judge_against(life(), life(), spoilt(life(), ELEMENTS, since=4, gap=0.1))
    assert "at step 4" in verdict.message
    assert verdict.lost == ("data",)


def test_against_fails_a_trainer_that_ends_early():
    assert "makes step 9" in judge_against(life(), life(), life(1, 8, halted=False)).message


def write(folder, rank, losses):
    for step, loss in enumerate(losses, 1):
        entry = Entry(step, [] if loss is None else [loss], after={DRAWN: str(rank)})
        Writer(ProbePlan(folder), PROBE, rank, 3).write(entry)


def read(folder):
    return Controller(ProbePlan(folder, PROBE), folder, Schedule.until(9)).recording("a run", True)


def test_a_steps_loss_is_the_mean_over_the_ranks_that_have_one(tmp_path):
    for rank, loss in enumerate([None, 1.0, 2.0]):
        write(tmp_path, rank, [loss])
    (step,) = read(tmp_path).steps
    assert (step.loss, step.end[DRAWN._replace(rank=2)]) == (1.5, "2")


def test_a_rank_that_misses_a_step_is_an_error(tmp_path):
    write(tmp_path, 0, [1.0, 2.0])
    write(tmp_path, 1, [1.0])
    with pytest.raises(UsageError, match="step 2, but not on rank 1"):
        read(tmp_path)
