"""Turns a baseline back into a recording, which the judge of `--against` takes as the original."""

from dataclasses import replace

from msgspec.structs import asdict

from sameloss.suite.check.baseline.contents import Baseline, Model, Summary, Traced
from sameloss.suite.check.baseline.folding import unpacked
from sameloss.suite.check.probe.log import Entry
from sameloss.suite.check.probe.trace import (
    AFTER,
    BEFORE,
    CLIPPED,
    GRADIENTS,
    Event,
    Layer,
    RankFacts,
    Replica,
    Tensor,
    Trace,
    Value,
)
from sameloss.suite.check.recording import Recording

LABEL = "baseline"


def recording_of(baseline: Baseline) -> Recording:
    model, steps = baseline.model, baseline.steps
    starts = [model.start, *(step.after for step in model.steps)]
    outline = _outline(model)
    return Recording(
        LABEL,
        {step.number: {0: Entry(step.number, [step.loss])} for step in steps},
        world=len(model.steps[0].ranks),
        traces=tuple(_trace(outline, at, each, starts[at]) for at, each in enumerate(model.steps)),
        rates={index: step.rates for index, step in enumerate(steps) if step.rates is not None},
    )


def _outline(model: Model) -> Trace:
    layers = {name: Layer(**asdict(each)) for name, each in model.layers.items()}
    tensors = {name: Tensor(**asdict(each)) for name, each in model.tensors.items()}
    return Trace(model.framework, unwatched=model.unwatched, layers=layers, tensors=tensors)


def _trace(outline: Trace, index: int, step: Traced, start: dict[str, Summary]) -> Trace:
    events = []
    for event in step.events:
        values = [Value(each.shape, each.is_float, unpacked(each.sums)) for each in event.values]
        events.append(Event(event.layer, event.leaves, event.draws, values))
    trace = replace(
        outline,
        index=index,
        events=events,
        draws=step.draws,
        passes=step.passes,
        rules=step.rules,
        is_stepped=step.is_stepped,
        is_complete=step.is_complete,
        replicas={},
        norm=step.norm,
        ranks=[
            RankFacts(r.stage, losses=r.losses, labels=r.labels, norm=r.norm) for r in step.ranks
        ],
    )
    after = {name: each for name, each in step.after.items() if name in start}
    moments = {BEFORE: start, GRADIENTS: step.gradients, CLIPPED: step.clipped, AFTER: after}
    for moment, summaries in moments.items():
        setattr(trace, moment, {n: unpacked(s.sums) for n, s in summaries.items() if s.sums})
        trace.replicas[moment] = {
            name: [Replica(ranks, unpacked(sums)) for ranks, sums in summary.replicas]
            for name, summary in summaries.items()
            if summary.replicas
        }
    trace.gradients = dict.fromkeys(step.gradients) | trace.gradients
    return trace
