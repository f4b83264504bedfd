"""Makes a baseline from the runs of `--record`."""

from collections.abc import Sequence
from dataclasses import replace

from sameloss.suite.check.against.whole_run import WholeRun
from sameloss.suite.check.baseline import contents, environments, hashes
from sameloss.suite.check.baseline.contents import Activation, Baseline, Summary
from sameloss.suite.check.baseline.folding import packed
from sameloss.suite.check.baseline.measuring import Bounds
from sameloss.suite.check.probe.trace import AFTER, BEFORE, CLIPPED, GRADIENTS, Tensor, Trace
from sameloss.suite.check.recording import Ranks, Recording

DIGITS = 3  # of a bound


def baseline_of(run: WholeRun, mirrored: Recording, repeat: Recording) -> Baseline:
    """`run` compares the original with itself, and `mirrored` is the second coarse run."""
    original = run.original
    traces = zip(*(r.traces for r in (original, run.fine, run.coarse, mirrored)), strict=False)
    bounds = [Bounds(ours, fine, coarse, run.rounding) for ours, fine, *coarse in traces]
    first = original.traces[0]
    model = contents.Model(
        first.framework,
        first.unwatched,
        {n: contents.Layer(x.kind, x.site, x.code, x.settings) for n, x in first.layers.items()},
        {name: _tensor(each) for name, each in first.tensors.items()},
        {name: _summary(first, BEFORE, name, bounds[0].start(name)) for name in first.before},
        [_traced(*each) for each in zip(bounds, original.entries.values(), strict=False)],
    )
    steps = _steps(original, [run, replace(run, coarse=mirrored)])
    is_repeatable, end = (
        hashes.of_steps(original) == hashes.of_steps(repeat),
        hashes.of_end(original),
    )
    return Baseline(environments.of(original), run.rounding.dtype, is_repeatable, steps, end, model)


def _tensor(tensor: Tensor) -> contents.Tensor:
    return contents.Tensor(*(getattr(tensor, name) for name in contents.Tensor.__struct_fields__))


def _steps(original: Recording, runs: Sequence[WholeRun]) -> list[contents.Step]:
    steps, batches, are_rates_fixed = [], hashes.of_batches(original), True
    for index, (start, loss) in enumerate(hashes.of_steps(original)):
        number, rates = original.numbers[index], original.rates.get(index)
        places = [run.losses[number] for run in runs if number in run.losses]
        bound = max(place.bound for place in places) if len(places) == len(runs) else None
        are_rates_fixed &= all(run.coarse.rates.get(index) == rates for run in runs)
        rates = rates if are_rates_fixed else None
        steps.append(contents.Step(number, loss, _short(bound), rates, batches[index], start))
    return steps


def _traced(bounds: Bounds, ranks: Ranks) -> contents.Traced:
    trace = bounds.original
    events = []
    for index, event in enumerate(trace.events):
        values = [
            Activation(v.shape, v.is_float, packed(v.sketch), _short(bounds.activation(index, at)))
            for at, v in enumerate(event.values)
        ]
        events.append(contents.Event(event.layer, event.leaves, event.draws, values))
    gradients, clipped = (
        {name: _summary(trace, at, name, bounds.gradient(at, name)) for name in trace.gradients}
        for at in (GRADIENTS, CLIPPED)
    )
    return contents.Traced(
        events,
        gradients,
        clipped,
        {name: _summary(trace, AFTER, name, bounds.after(name)) for name in trace.after},
        trace.rules,
        [contents.Rank(each.stage, each.losses, each.labels, each.norm) for each in trace.ranks],
        trace.passes,
        trace.norm,
        trace.is_stepped,
        trace.is_complete,
        trace.draws,
        hashes.of_generators(ranks) if trace.draws else "",
    )


def _summary(trace: Trace, moment: str, name: str, bound: float | None) -> Summary:
    sketch, replicas = getattr(trace, moment).get(name), trace.replicas.get(moment, {}).get(name)
    sums = None if sketch is None else packed(sketch)
    return Summary(sums, _short(bound), [(r.ranks, packed(r.sketch)) for r in replicas or ()])


def _short(bound: float | None) -> float | None:
    return bound and float(f"{bound:.{DIGITS}g}")
