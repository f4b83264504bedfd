"""A scenario's verdict, from the histories of its phases."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from sameloss.common.arrays import Tensors
from sameloss.common.recording.history import History, Pass, Snapshot, Step
from sameloss.common.recording.state import display_name, kind_of, parameter_key, tensor_shapes
from sameloss.common.referee.bounds import Referee, referee_for
from sameloss.common.referee.routes import Routes
from sameloss.common.spec.phase import Call, FillDisk, Load, Phase, Train
from sameloss.common.spec.recipe import Recipe
from sameloss.common.spec.scenario import (
    Check,
    Close,
    Identical,
    MatchesReferee,
    ResumesFrom,
    Scenario,
)
from sameloss.common.state.distances import MULTIPLE
from sameloss.common.state.keys import Kind
from sameloss.common.wording import abridged
from sameloss.suite.judge.diagnosis import check_checkpoints, infer_lost, saves_by_tag
from sameloss.suite.judge.libraries import ignored_setting, referee_from
from sameloss.suite.judge.mismatches import Mismatches
from sameloss.suite.judge.standards import AnotherRun, Spread, Standard, TheReferee
from sameloss.suite.judge.verdict import Verdict
from sameloss.suite.judge.wrong_loss import likely_cause

Histories = Mapping[Phase, History]
# Gives the framework's classes that a phase must run, keyed as in `History.facts`.
Classes = Callable[[Phase], dict[str, str]]


def judge(scenario: Scenario, histories: Histories, classes: Classes) -> Verdict:
    """Report the first problem and its diagnosis. Later problems would only be consequences."""
    verdict = Verdict()
    resume_checks = {
        check.actual: check for check in scenario.checks if isinstance(check, ResumesFrom)
    }
    problems = [
        problem
        for phase in scenario.phases
        if not histories[phase].is_archived
        for problem in _unsound(phase, histories[phase], resume_checks.get(phase), classes)
    ]
    inferred, cause = Verdict(), list[str]()
    for check in _comparable(scenario, histories, verdict):
        if isinstance(check, ResumesFrom):
            problems += _resumes_from(check, histories[check.actual])
        elif isinstance(check, Identical | Close | MatchesReferee):
            mismatches = Mismatches(_standard(check, histories, verdict), verdict)
            found = list(_compare(check, histories, mismatches))
            if found and not problems:
                with_tensors = (each for each in mismatches.found if each.differences)
                first = min(with_tensors, key=lambda each: each.order, default=None)
                verdict.differences = list(first.differences) if first else []
                inferred = infer_lost(_suspects(mismatches))
                if not isinstance(check, Identical):
                    cause = likely_cause(
                        check.actual, histories, lambda phase: _referee(phase, histories).referee
                    )
            problems += found
    problems += [problem for phase in scenario.phases for problem in _drift(histories[phase])]
    verdict.problems = [*verdict.problems, *problems][:1] + cause

    diagnoses = (check_checkpoints(phase, histories) for phase in scenario.phases)
    if diagnosis := next((each for each in diagnoses if each.problems), None):
        verdict.problems += diagnosis.problems
        verdict.lost, verdict.differences = diagnosis.lost, diagnosis.differences
    else:
        verdict.problems += inferred.problems
        verdict.lost = inferred.lost
    return verdict


def _comparable(scenario: Scenario, histories: Histories, verdict: Verdict) -> Iterator[Check]:
    """Two runs that route a token differently cannot stay close, so each meets the referee."""
    for check in scenario.checks:
        if isinstance(check, Close):
            ours, theirs = (_routes(phase, histories) for phase in (check.actual, check.expected))
            shared = ours.keys() & theirs.keys()
            if len({Routes({key: each[key] for key in shared}) for each in (ours, theirs)}) > 1:
                verdict.notes.append(
                    "The two runs route a token differently, so each is compared with the referee."
                )
                yield from (MatchesReferee(check.expected), MatchesReferee(check.actual))
                continue
        yield check


def _standard(
    check: Identical | Close | MatchesReferee, histories: Histories, verdict: Verdict
) -> Standard:
    if isinstance(check, MatchesReferee):
        return _referee(check.actual, histories)
    expected = histories[check.expected]
    bounds: Standard | None = None
    if isinstance(check, Close):
        bounds = _referee(check.actual, histories)
    elif expected.twin and (spread := Spread(expected, expected.twin)).loss:
        bounds = spread
        referee, last = _own_referee(check.actual, histories), expected.steps[-1]
        if spread.loss > (rounding := float(referee.truth(last.number).loss.bound)):
            verdict.problems.append(
                f"Two identical runs differ by {spread.loss:.2g} in the loss, which is more than "
                f"rounding explains ({rounding:.2g})."
            )
        verdict.notes.append(
            f"This device does not repeat itself: two identical runs differ by {spread.loss:.2g} "
            f"in the loss, so the bound is {MULTIPLE} times their spread."
        )
    uninterrupted = check.actual.after and not check.expected.after
    name = "the uninterrupted run" if uninterrupted else f"the run in {check.expected.label}"
    if check.expected == check.actual:
        name = "its own first pass"
    return AnotherRun(name, [histories[phase] for phase in check.expected.chain], bounds)


def _own_referee(phase: Phase, histories: Histories) -> Referee:
    """The referee of a run that keeps to this phase's recipe from the start."""
    if phase.publisher:
        return referee_from(phase.recipe, histories[phase.publisher])
    return referee_for(_refereed(phase.recipe))


def _referee(phase: Phase, histories: Histories) -> TheReferee:
    if phase.publisher:
        return TheReferee(_own_referee(phase, histories))
    # A phase that only evaluates loaded weights has them from the recipes that trained them.
    lineage = _lineage(phase, histories, weights_too=not phase.has(Train))
    recipes = [(step, _refereed(each.recipe)) for step, each in lineage]
    if len(lineage) > len(_lineage(phase, histories)):
        recipes[-1] = recipes[-1][0], replace(recipes[-2][1], data=phase.recipe.data)
    (_, first), *changes = recipes
    return TheReferee(referee_for(first, changes, Routes(_routes(phase, histories))))


def _refereed(recipe: Recipe) -> Recipe:
    """The nearest recipe that the referee can train. Its bounds tell how large rounding is."""
    return recipe.without_dropout().without_quantization()


def _routes(phase: Phase, histories: Histories) -> dict[Pass, Tensors]:
    """The routes that tokens took on the way to this phase's state."""
    routes: dict[Pass, Tensors] = {}
    for step, each in _lineage(phase, histories, weights_too=True):
        routes = {key: routes[key] for key in routes if key.step <= step} | histories[each].routes
    return routes


def _lineage(
    phase: Phase, histories: Histories, weights_too: bool = False
) -> list[tuple[int, Phase]]:
    """The phases that led to this phase's state, each with the step from which it trained.

    A load of the weights alone starts a new line, unless `weights_too`.
    """
    load = next((a for a in phase.actions if isinstance(a, Load)), None)
    goes_on = phase.resumes and load and (weights_too or not load.weights_only)
    loads = histories[phase].loads if goes_on else []
    for previous in phase.chain[-2::-1] if loads else ():
        if loads[0].tag in saves_by_tag(previous, histories[previous]):
            return [*_lineage(previous, histories, weights_too), (loads[0].step, phase)]
    return [(0, phase)]


def _compare(
    check: Identical | Close | MatchesReferee, histories: Histories, mismatches: Mismatches
) -> Iterator[str]:
    standard = mismatches.standard.name
    for followed in check.actual.chain:
        if isinstance(check, MatchesReferee):  # each phase of the chain may have its own recipe
            mismatches.standard = _referee(followed, histories)
        mismatches.compared = 0  # so that the test below counts only the last phase
        mismatches.follow(followed, histories[followed])
        first = mismatches.first()
        if first and isinstance(check, MatchesReferee):
            yield (
                f"{followed.label.capitalize()} leaves the referee at step {first.step}, first in "
                f"{first.part}: {first.text}.{ignored_setting(followed, histories)}"
            )
        elif first:
            first = mismatches.first("the forward pass") or first
            who = "The resumed run" if histories[followed].loads else "The run"
            yield f"{who} ({followed.label}) leaves {standard} at step {first.step}: {first.text}."
        if first:
            return
    if not mismatches.compared:
        yield f"{check.actual.label} recorded nothing that could be compared with {standard}."
    elif not isinstance(check, MatchesReferee) and check.actual.has(Train):
        ours, theirs = (histories[phase].steps for phase in (check.actual, check.expected))
        ends = [steps[-1].number if steps else 0 for steps in (ours, theirs)]
        if ends[0] != ends[1]:
            yield f"The run ends at step {ends[0]}, and {standard} at step {ends[1]}."


def _suspects(mismatches: Mismatches) -> list[tuple[Step, Step]]:
    """The steps between a load and the first mismatch. Later differences follow from it."""
    first = mismatches.first()
    return [
        (step, right)
        for step, right in mismatches.pairs
        if step.loads and first and step.number <= first.step
    ]


def _resumes_from(check: ResumesFrom, history: History) -> Iterator[str]:
    def choice(step: int | None) -> str:
        return "refuse" if step is None else f"take the checkpoint of step {step}"

    if not history.loads:
        yield f"{check.actual.label} never loaded."
        return
    load = history.loads[-1]
    step, damage = load.step if load.tag else None, "; ".join(load.damage)
    if step != check.step:
        yield f"The load chose to {choice(step)}, but should {choice(check.step)}. {damage}".strip()
    elif check.damage not in damage:
        yield f"The load did not name the damage ({check.damage}): it said {damage or 'nothing'}."


def _unsound(
    phase: Phase, history: History, resumes: ResumesFrom | None, classes: Classes
) -> Iterator[str]:
    """Yield each way in which the phase did not do what its scenario asked for."""
    yield from history.complaints
    if history.strays:
        strays = abridged(sorted(history.strays))
        yield f"In {phase.label}, from_pretrained did not load {strays} from the checkpoint."
    may_refuse = resumes and resumes.step is None
    for load in history.loads:
        if load.tag is None and not may_refuse:
            yield f"The load found no whole checkpoint: {'; '.join(load.damage)}."
        elif load.damage and not (resumes and resumes.damage):
            yield f"The load had to fall back to {load.tag}: {'; '.join(load.damage)}."
    if may_refuse or phase.is_killed or phase.has(FillDisk):
        return
    steps = sum(action.steps for action in phase.actions if isinstance(action, Train))
    calls = sum(isinstance(action, Call) for action in phase.actions)
    if (len(history.steps), history.calls) != (steps, calls):
        done = f"{len(history.steps)} of {steps} steps and {history.calls} of {calls} calls"
        yield f"{phase.label} recorded {done}."
    if not phase.trains:
        return
    layout, asked = phase.layout, classes(phase)
    # A run that falls back to fp32 is well within the bounds of a coarser type.
    if history.steps and phase.recipe.precision != "fp32":
        asked["precision"] = phase.recipe.precision
    if history.steps and phase.recipe.float8:
        asked["matrix product"] = f"{phase.recipe.float8} float8"
    if history.steps and phase.recipe.optimizer.state_bits == 8:
        asked["optimizer"] = "one with 8-bit state"
    implementation = phase.recipe.optimizer.implementation
    if implementation != "default" and any(step.gradient_norm for step in history.steps):
        asked["optimizer implementation"] = implementation
    if history.steps and phase.recipe.recompute:
        asked["backward pass"] = "one that recomputes"
    if history.steps and phase.recipe.compile:
        asked["forward pass"] = "a compiled one"
    if history.steps and layout.sequence_parts > 1:
        parts = layout.cp * (layout.tp if layout.sp else 1)
        asked["length between blocks"] = str(phase.recipe.model.length // parts)
    if history.steps and phase.recipe.loss_parallel and layout.tp > 1:
        asked["loss"] = "a vocabulary-parallel one"
    for fact, wanted in asked.items():
        if history.facts.get(fact) != wanted:
            yield f"The {fact} that ran is {history.facts.get(fact)}, not {wanted}."
    for snapshot in history.at("end"):
        for key in sorted(tensor_shapes(phase.recipe).keys() - snapshot.tensors.keys()):
            yield f"No rank of {phase.label} holds all of {display_name(key)}."
        # The numbers would show neither of these.
        if layout.sharding not in (None, "ddp") and _replicas_hold_all(snapshot):
            yield f"In {phase.label}, every replica holds all of the optimizer's state."
        if layout.ep > 1 and _a_rank_holds_all_experts(phase.recipe, snapshot):
            yield f"In {phase.label}, one rank holds all of the experts."


def _replicas_hold_all(snapshot: Snapshot) -> bool:
    holders: dict[object, set[int]] = {}
    for key, held in snapshot.shards.items():
        for rank, (_, region, values) in held if kind_of(key) is Kind.OPTIMIZER else ():
            if values.ndim and values.size:
                holders.setdefault((key, region), set()).add(
                    snapshot.layout.coordinates(rank)["dp"]
                )
    return bool(holders) and all(len(each) == snapshot.layout.dp for each in holders.values())


def _a_rank_holds_all_experts(recipe: Recipe, snapshot: Snapshot) -> bool:
    keys = (parameter_key(name) for name, row in recipe.parameters.items() if row.is_expert)
    regions = (shard.region for key in keys for _, shard in snapshot.shards.get(key, ()))
    return any(region.box == region.whole for region in regions)


def _drift(history: History) -> Iterator[str]:
    for snapshot in history.snapshots:
        for text in snapshot.disagreements.values():
            yield f"At step {snapshot.step}, {text}."
