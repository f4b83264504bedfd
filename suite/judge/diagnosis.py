"""Finds which state a resume lost.

The state just after a load is compared with the state just before its save. No step lies in
between, so what differs there is a cause and never a consequence. If all of it was restored, the
cause is inferred from the first step that differs.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from sameloss.common.recording.history import History, Snapshot, Step
from sameloss.common.recording.state import display_name, kind_of, tensor_shapes
from sameloss.common.referee.bounds import Bounded
from sameloss.common.spec.phase import Load, Phase, Save
from sameloss.common.state.keys import Kind
from sameloss.common.wording import abridged
from sameloss.suite.judge.mismatches import same_rate
from sameloss.suite.judge.tensors import Comparison, compare_snapshot, exactly
from sameloss.suite.judge.verdict import Verdict

# Each in the order in which a verdict names them.
SAVED = (Kind.PARAMETERS, Kind.OPTIMIZER, Kind.SCHEDULER, Kind.RNG, Kind.DATA, Kind.SCALER)
INPUTS_OF_A_STEP = (Kind.DATA, Kind.SCHEDULER, Kind.RNG, Kind.SCALER, Kind.OPTIMIZER)


def check_checkpoints(phase: Phase, histories: Mapping[Phase, History]) -> Verdict:
    """Find the first save that changes the state, or the first load that does not restore it."""
    verdict, history = Verdict(), histories[phase]
    saves = {s.tag: s for earlier in phase.chain[:-1] for s in histories[earlier].at("saving")}
    savers = {tag: p for p in phase.chain for tag in saves_by_tag(p, histories[p])}
    loads = iter(action for action in phase.actions if isinstance(action, Load))
    for index, snapshot in enumerate(history.snapshots):
        if snapshot.moment == "saving":
            saves[snapshot.tag] = snapshot
        elif snapshot.moment == "saved":
            _name(verdict, snapshot, _settled(saves[snapshot.tag]), "Changed by saving:", "saving")
        elif snapshot.moment == "loaded":
            weights_only = next(loads).weights_only
            if snapshot.tag not in saves:
                continue  # a checkpoint from outside this scenario
            expected = _settled(saves[snapshot.tag])
            # What this phase freezes has no optimizer state here, and averages are not weights.
            saver = savers.get(snapshot.tag, phase)
            for key in tensor_shapes(saver.recipe).keys() - _kept(phase, saver, weights_only):
                expected.pop(key, None)
            if weights_only:
                weights = {
                    key: expected[key] for key in expected if kind_of(key) is Kind.PARAMETERS
                }
                expected = exactly(history.snapshots[index - 1]) | weights
            _name(verdict, snapshot, expected, "Not restored:", "loading")
        if verdict.problems:
            return verdict
    _check_extra(phase, histories, verdict)
    return verdict


def _settled(snapshot: Snapshot) -> dict[str, Bounded]:
    """The state to compare with. Copies that differed before a save are not the save's fault."""
    return {k: each for k, each in exactly(snapshot).items() if k not in snapshot.disagreements}


def _kept(phase: Phase, saver: Phase, weights_only: bool) -> set[str]:
    """The keys of the saver's tensors that the phase must get back."""
    recipe = replace(saver.recipe, trained=phase.recipe.trained)
    return set(tensor_shapes(replace(recipe, average=None) if weights_only else recipe))


def infer_lost(pairs: Iterable[tuple[Step, Step]]) -> Verdict:
    """Infer the lost state from the first (actual, expected) steps whose inputs differ."""
    for step, right in pairs:
        signs = {
            kind_of(key): f"{display_name(key)} is {value}, expected {right.fingerprints[key]}"
            for key, value in reversed(step.fingerprints.items())
            if right.fingerprints.get(key, value) != value
        }
        if step.samples != right.samples:
            signs[Kind.DATA] = f"the samples are {[*step.samples]}, expected {[*right.samples]}"
        if not same_rate(step, right):
            signs[Kind.SCHEDULER] = f"the learning rate is {step.rate!r}, expected {right.rate!r}"
        if lost := [kind for kind in INPUTS_OF_A_STEP if kind in signs]:
            said = "Not restored: {}. It looks right after loading, but at step {} {}."
            problems = [said.format(kind, step.number, signs[kind]) for kind in lost]
            return Verdict(problems, [kind.value for kind in lost])
    return Verdict()


def _name(
    verdict: Verdict, snapshot: Snapshot, expected: dict[str, Bounded], label: str, event: str
) -> None:
    by_kind: dict[Kind | None, list[Comparison]] = {}
    for each in compare_snapshot(snapshot, expected):
        by_kind.setdefault(kind_of(each.difference.key), []).append(each)
    for kind in filter(by_kind.get, SAVED):
        verdict.lost.append(kind.value)
        verdict.differences += [each.difference for each in by_kind[kind]]
        shown = abridged(by_kind[kind], joint=", and")
        verdict.problems.append(f"{label} {kind}. After {event} at step {snapshot.step}, {shown}.")
    if verdict.lost and event == "loading" and (kept := {*map(kind_of, expected)} - {*by_kind}):
        verdict.problems.append(f"{'Restored:':<14}{', '.join(k for k in SAVED if k in kept)}")


def saves_by_tag(phase: Phase, history: History) -> dict[str, Save]:
    """The saves that this phase got to, by the name of the checkpoint."""
    requests = (action for action in phase.actions if isinstance(action, Save))
    saves = zip(requests, history.saves, strict=False)
    return {request.tag or f"step-{step}": request for request, step in saves}


def _check_extra(phase: Phase, histories: Mapping[Phase, History], verdict: Verdict) -> None:
    saved = {
        tag: dict(request.extra)
        for saver in phase.chain
        for tag, request in saves_by_tag(saver, histories[saver]).items()
    }
    for load in histories[phase].loads:
        if load.tag in saved and load.extra != saved[load.tag]:
            names = sorted({name for name, _ in load.extra.items() ^ saved[load.tag].items()})
            verdict.problems.append(
                f"The user's own {', '.join(names)} did not come back unchanged."
            )
