"""Reads what the ranks of a traced run have left in its folder."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.dtypes import EPSILONS, recast
from sameloss.common.state.locating import locate
from sameloss.suite.check.probe import store, trace
from sameloss.suite.check.probe.trace import RankFacts, Report, Tensor, Trace, TracePlan
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.runner import merging


def write_plan(folder: Path, plan: TracePlan) -> None:
    trace.write(folder / trace.PLAN, replace(plan, original=None))


def with_traces(run: Recording, folder: Path, plan: TracePlan) -> Recording:
    """Add the traces of the whole model to the run's recording."""
    traces: list[Trace] = []
    evaluation = None
    for index in range(plan.first, plan.first + plan.steps):
        if not (reports := _reports(folder, index)):
            break
        if obstacle := _obstacle(reports):
            traces += [] if traces else [Trace(obstacle=obstacle)]
            break
        if not traces:
            stages = merging.stages_of(reports)
            prefixes = plan.prefixes or merging.prefixes_of(reports, stages)
        if plan.links or not any(prefixes):
            reports = merging.without_idle(reports, stages)
        if not traces:
            names = [{} for _ in reports] if plan.links else merging.names_of(reports, prefixes)
            firsts = reports
        traces.append(merging.merged(reports, stages, prefixes, names))
    if traces and not traces[0].obstacle:
        if reports := _reports(folder, trace.EVALUATION):
            whole = [_is_whole(*each, traces[0]) for each in zip(firsts, names, strict=True)]
            evaluation = _evaluation(reports, whole, stages, prefixes, names)
        if plan.original:
            _find_starts(traces[0], plan.original)
    return replace(run, traces=tuple(traces), evaluation=evaluation, rates=_rates(folder))


def _reports(folder: Path, what: int | str) -> list[Report]:
    files = folder.glob(trace.report_file(folder, what, "*").name)
    return sorted(map(trace.read, files), key=lambda each: each.rank)


def _obstacle(reports: list[Report]) -> str:
    if obstacle := next((each.trace.obstacle for each in reports if each.trace.obstacle), ""):
        return obstacle
    world = reports[0].world
    is_whole = [each.rank for each in reports] == list(range(world))
    return "" if is_whole else f"shows its model on only {len(reports)} of {world} ranks"


def _is_whole(report: Report, names: dict[str, str], model: Trace) -> bool:
    """Whether that rank holds all of each tensor."""
    held = (each for each in report.pieces if each.moment == trace.BEFORE and each.share == 1)
    return model.before.keys() <= {names.get(each.name, each.name) for each in held}


def _evaluation(
    reports: list[Report],
    are_whole: list[bool],
    stages: list[int],
    prefixes: list[str],
    names: merging.Names,
) -> Trace:
    """Merge the first evaluation. Ranks that hold the whole model may make it alone."""
    first = min((each.trace for each in reports), key=lambda each: each.index)
    made, world = {r.rank: r for r in reports if r.trace.index == first.index}, len(are_whole)
    if len(made) < world and not all(are_whole[rank] for rank in made):
        return Trace(obstacle=f"shows it on only {len(made)} of {world} ranks, which hold shards")
    idle = Trace(first.framework, index=first.index, ranks=[RankFacts()])
    filled = [made.get(rank) or Report(idle, rank, world) for rank in range(world)]
    return merging.merged(filled, stages, prefixes, names)


def _find_starts(port: Trace, original: Trace) -> None:
    """Note where the original has the starting values of each of the port's tensors."""
    sources = {
        name: each for name, each in original.tensors.items() if each.files and not each.is_idle
    }
    tensors = {name: each for name, each in port.tensors.items() if each.files and not each.is_idle}
    types = {each.dtype for each in (*sources.values(), *tensors.values())}
    coarsest = next(each for each in EPSILONS if each in types or each == "float32")
    by_size: dict[int, list[str]] = defaultdict(list)
    for name, source in sources.items():
        by_size[math.prod(source.shape)].append(name)
    sketches = {
        size: np.stack([original.before[n] for n in each]) for size, each in by_size.items()
    }
    for name, tensor in tensors.items():
        if (size := math.prod(tensor.shape)) in sketches:
            gaps = np.linalg.norm(sketches[size] - port.before[name], axis=1)
            near = gaps <= EPSILONS[coarsest] * np.linalg.norm(port.before[name])
            tensor.equals = [each for each, equal in zip(by_size[size], near, strict=True) if equal]
    unknown = {n: partial(_read, each, coarsest) for n, each in tensors.items() if not each.equals}
    readers = {name: partial(_read, each, coarsest) for name, each in sources.items()}
    for name, blocks in locate(unknown, readers).items():
        tensors[name].blocks = blocks


def _read(tensor: Tensor, dtype: str) -> Array:
    """Read its starting values, as far as both sides have their digits."""
    values = store.take(map(Path, tensor.files), tensor.shape)
    assert values is not None
    return recast(recast(values, values.dtype.name, dtype), dtype, "float32")


def _rates(folder: Path) -> dict[int, list[float]]:
    """Collect the rates of all updates and ranks, by the index of the step."""
    rates: dict[int, set[float]] = defaultdict(set)
    unfinished = set()
    for file in folder.glob(f"{trace.RATES}-*"):
        counts = Counter[int]()
        for index, used in map(json.loads, file.read_text().split("\n")[:-1]):
            rates[index].update(used)
            counts[index] += 1
        # The run may end before a second optimizer's update.
        if counts and counts[max(counts)] < max(counts.values()):
            unfinished.add(max(counts))
    return {index: sorted(rates[index]) for index in sorted(rates.keys() - unfinished)}
