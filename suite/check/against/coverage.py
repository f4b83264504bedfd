"""Says what the comparison of a port covered, and what it left out."""

from collections.abc import Sequence

from sameloss.common.state.distances import distance
from sameloss.common.wording import abridged
from sameloss.suite.check.against import places
from sameloss.suite.check.against.calls import calls_of
from sameloss.suite.check.against.patterns import SIDES
from sameloss.suite.check.against.places import Place, TracedStep
from sameloss.suite.check.against.whole_run import WholeRun
from sameloss.suite.check.ignoring import RATE
from sameloss.suite.check.messages import span
from sameloss.suite.check.probe.trace import Trace
from sameloss.suite.results import Difference

WIDE = 0.1  # of a value: a pass mentions bounds above it
POOLED = (
    "The two split the batch or the model, so modules were compared by the largest, smallest and "
    "mean value of each feature."
)
UNRELATED = "Losses were not compared: the two spread them differently over ranks or micro-batches."
COUNTED = {
    places.START: "starting weights",
    places.INPUT: "modules' inputs",
    places.OUTPUT: "modules' outputs",
    places.GRADIENT: "gradients",
    places.UPDATE: "updates",
    places.BUFFER: "buffers",
}


def covered(
    agreeing: list[Place],
    closest: Difference | None,
    steps: Sequence[TracedStep],
    run: WholeRun,
    reached: int,
    evaluation: TracedStep | None,
) -> list[str]:
    """Say what a pass rests on. `reached` is the last step that was traced."""
    numbers, judged = run.original.numbers, [p for p in agreeing if not p.is_noise]
    counts = {text: len({p.names for p in judged if p.stage == s}) for s, text in COUNTED.items()}
    traced = span(range(numbers[0], numbers[0] + len(steps)))
    lines = ["The port agrees with the original."]
    if closest:
        lines[0] += (
            f" Nearest to its bound, at {closest.ratio:.0%} of it, is the {closest.key} in step "
            f"{closest.step}."
        )
    compared = ", ".join(f"{text} ({count})" for text, count in counts.items() if count)
    lines.append(f"Compared in {traced}: {compared}.")
    if steps[0].is_pooled:
        lines.append(POOLED)
    if evaluation:
        after = numbers[0] + evaluation.original.index
        lines.append(f"Compared in the evaluation after step {after}: modules' inputs and outputs.")
    are_related = not any(place.differs for place in run.losses.values())
    if not are_related:
        also = f" Step {reached} was compared layer by layer instead."
        lines.append(UNRELATED + (also if reached >= numbers[0] + len(steps) else ""))
    every = {
        "losses": are_related and numbers[-1] in run.losses,
        "batches": run.batches_apart() is not None and not run.is_ignored.word(places.BATCH),
        "learning rates": all(each.rates for each in (run.original, run.port, run.coarse))
        and not run.is_ignored.word(RATE),
    }
    if names := [name for name, is_compared in every.items() if is_compared]:
        lines.append(f"Compared in {span(numbers)}: {', '.join(names)}.")
    last = len(numbers) - 1
    if every["learning rates"] and not (last in run.original.rates and last in run.port.rates):
        lines.append(f"The learning rates of step {numbers[-1]} were not compared.")
    if run.batches_apart() is None:
        lines.append("Later batches were not compared: the two store or report them differently.")
    if are_related and run.losses and not every["losses"]:
        lines.append(
            f"Losses were compared in {span(list(run.losses))}. After that, rounding alone moves "
            "the original's too far."
        )
    for stage in (places.GRADIENT, places.UPDATE):
        tight = {p.names for p in judged if p.stage == stage and p.bound <= WIDE * p.size}
        if wide := {p.names for p in judged if p.stage == stage} - tight:
            count = f"{len(wide)} of the {COUNTED[stage]}"
            lines.append(f"Rounding leaves {count} a bound above {WIDE:.0%}.")
    told = {(p.stage, p.names) for p in judged}
    noise = (p for p in agreeing if (p.stage, p.names) not in told)
    if keys := list(dict.fromkeys(p.difference(0).key for p in noise)):
        lines.append(f"No larger than their rounding, so not judged: {abridged(keys, 2)}.")
    return lines + _unpaired_calls(steps[0])


def doubt(agreeing: Sequence[Place], steps: Sequence[TracedStep], run: WholeRun) -> list[str]:
    """Say why the places that agree are too few for a pass, if they are."""
    if min(len(run.original.steps), len(run.port.steps)) < 2:
        return ["Only one step could be compared. Raise --steps."]
    if side := unseen_gradients(steps[0].original, steps[0].port):
        return [
            f"All that was compared agrees, but the {side}'s reduced gradients went unseen: on "
            "several ranks, an optimizer must step on the model's parameters or a library's shards."
        ]
    if names := [name for step in steps for name in step.unshared]:
        return [
            "All that was compared agrees, but the original's replicas step on different gradients "
            f"of {abridged(names, 4)}, as in local SGD. So neither those updates nor the later "
            "steps were compared."
        ]
    strays = dict.fromkeys(n for step in steps for n in (*step.original.strays, *step.port.strays))
    if names := [name for name in strays if not run.is_ignored(name)]:
        return [
            f"All that was compared agrees, but an optimizer also trains {abridged(names, 4)}, "
            "outside the model's modules.",
            f"Put such tensors in a module, or leave them out, as with --ignore '{names[0]}'.",
        ]
    ended = (step for step in steps if step.original.after and step.port.after)
    changed = dict.fromkeys(name for step in ended for name in _changed_and_unpaired(step))
    if names := [name for name in changed if not run.is_ignored(name)]:
        return [
            f"All that was compared agrees, but training also changes {abridged(names, 4)}.",
            "Give such tensors the same names and shapes on both sides, or leave them out with "
            "--ignore.",
        ]
    for stage in (places.GRADIENT, places.UPDATE):
        if not any(place.stage == stage and place.size > place.bound for place in agreeing):
            return [
                f"All that was compared agrees, but no {stage} is larger than its rounding.",
                "Raise the learning rate, or shorten the warm-up, in both commands.",
            ]
    return []


def unseen_gradients(*traces: Trace) -> str:
    """Name the side on whose ranks no optimizer shows when the gradients are reduced, if any."""
    sides = zip(SIDES, traces, strict=True)
    return next((side for side, each in sides if each.ranks[1:] and not each.is_stepped), "")


def left_out(step: TracedStep) -> list[str]:
    """What could not be paired or watched."""
    pairing, notes = step.pairing, []
    if pairing.by_order:
        notes.append(
            f"Of {len(pairing.tensors)} tensors, {pairing.by_order} were paired by the order of "
            "execution and their shapes."
        )
    for side, trace, unpaired in zip(
        SIDES, (step.original, step.port), pairing.unpaired, strict=True
    ):
        if names := [
            f"{name} {trace.tensors[name].shape}"
            for name in unpaired
            if not trace.tensors[name].is_idle
        ]:
            notes.append(f"Not compared, of the {side}'s tensors: {abridged(names, 4)}.")
        if trace.unwatched:
            notes.append(f"The {side} {trace.unwatched}, so some or all calls went unseen.")
    if guessed := dict.fromkeys(step.port.tensors[name].name for name in sorted(pairing.guessed)):
        is_grouped = any("blocks" in pairing.arrangements.get(n, "") for n in pairing.guessed)
        notes.append(
            f"The arrangement of {abridged(list(guessed), 2)} was taken from the shapes"
            f"{', with grouping by head' if is_grouped else ''}."
        )
    has_buffers = any(each.is_buffer for each in step.original.tensors.values())
    if has_buffers and step.original.passes != step.port.passes:
        notes.append(
            f"A step has {step.original.passes} backward passes in the original and "
            f"{step.port.passes} in the port, so no buffer was compared."
        )
    updated = {place.names for place in step.updates()}
    parameters = [n for n in pairing.tensors if not step.original.tensors[n[0]].is_buffer]
    names = [each[0] for each in parameters if each not in updated and each[0] not in step.unshared]
    if updated and names:
        notes.append(f"Not compared, with a sparse or unseen gradient: {abridged(names, 4)}.")
    return notes


def _unpaired_calls(step: TracedStep) -> list[str]:
    outputs = [each for each in step.forward() if each.stage == places.OUTPUT and not each.differs]
    lines = []
    for index, trace in enumerate((step.original, step.port) if step.calls else ()):
        seen = {each.names[index] for each in outputs}
        called = dict.fromkeys(call.layer for call in calls_of(trace))
        if names := [name.rstrip(": ") or "the model" for name in called if name not in seen]:
            lines.append(f"Not compared, of the {SIDES[index]}'s modules: {abridged(names, 4)}.")
    return lines


def _changed_and_unpaired(step: TracedStep) -> list[str]:
    """The tensors that this step changes on either side, and that were not compared."""
    updated = (place.names for place in step.updates())
    compared = {
        (a, b) for a, b in updated if a in step.original.gradients and b in step.port.gradients
    }
    compared |= {place.names for place in step.buffers()}
    found = []
    for side, trace in enumerate((step.original, step.port)):
        seen = {names[side] for names in compared}
        changed = (n for n, end in trace.after.items() if distance(trace.before.get(n), end))
        found += [name for name in changed if name not in seen]
    return found
