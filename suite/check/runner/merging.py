"""Merges the ranks' reports of one step into a trace of the whole model."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from sameloss.common.state.columns import pooled
from sameloss.common.state.sketches import sketch
from sameloss.suite.check.probe import trace
from sameloss.suite.check.probe.trace import CallTree, Event, Piece, Replica, Report, Trace, Value

ROUNDING = 1e-9  # of a sum of sketches, or of shares
MOST_TIED = (
    2  # of the tensors that several stages train, such as the tables of tokens and positions
)

Held = tuple[int, Piece]  # with its rank
Names = Sequence[dict[str, str]]  # the whole model's names for each rank's, where they differ


def stages_of(reports: Sequence[Report]) -> list[int]:
    """Tell each rank's stage of a pipeline from where the ranks with a loss lie among all."""
    last = [each.rank for each in reports if each.trace.ranks[0].losses]
    if not last or len(reports) % len(last):
        return [0] * len(reports)
    stride = next((at for at, rank in enumerate(last) if rank != last[0] + at), len(last))
    return [each.rank // stride % (len(reports) // len(last)) for each in reports]


def prefixes_of(reports: Sequence[Report], stages: Sequence[int]) -> list[str]:
    """Stages that were built by hand may use the same names for different layers."""
    starts: dict[str, dict[int, tuple[str, bytes]]] = defaultdict(dict)
    for report, stage in zip(reports, stages, strict=True):
        trained = set(report.trained)
        for piece in report.pieces:
            if piece.moment == trace.BEFORE and piece.name in trained:
                starts[piece.name].setdefault(stage, (piece.cover, piece.sketch.tobytes()))
    shared = [set(each.values()) for each in starts.values() if len(each) > 1]
    clash = len(shared) > MOST_TIED or any(len(dict(each)) < len(each) for each in shared)
    callers: dict[str, set[int]] = defaultdict(set)
    for report, stage in zip(reports, stages, strict=True):
        for layer in _called(report.calls):
            callers[layer].add(stage)
    # Layers that are numbered across the stages are never called in two of them.
    clash |= any(
        len(each) > 1 and name.split(".")[-1].isdecimal() for name, each in callers.items()
    )
    return [f"stage {stage}: " if clash else "" for stage in stages]


def without_idle(reports: Sequence[Report], stages: Sequence[int]) -> list[Report]:
    """A stage may also build other stages' layers, and leave their weights as they are."""
    users: dict[str, set[int]] = defaultdict(set)
    for report, stage in zip(reports, stages, strict=True):
        for name in report.trained:
            users[name].add(stage)
    found = []
    for report, stage in zip(reports, stages, strict=True):
        idle = {name for name, using in users.items() if stage not in using}
        tensors = {n: t for n, t in report.trace.tensors.items() if t.first_name not in idle}
        pieces = [piece for piece in report.pieces if piece.name not in idle]
        found.append(replace(report, trace=replace(report.trace, tensors=tensors), pieces=pieces))
    return found


def names_of(reports: Sequence[Report], prefixes: Sequence[str]) -> Names:
    """Tell apart the tensors that have one name and different starting values, as the shards of a
    split by hand do. A constant one, such as a new bias, follows the others of its layer."""
    names = [{n: p + n for n in r.trace.tensors} for r, p in zip(reports, prefixes, strict=True)]
    marks: dict[tuple[int, str], object] = {}
    of_layer: dict[tuple[int, str], list[int]] = defaultdict(list)
    starts = _by_name(reports, names)[trace.BEFORE]
    for held in starts.values():
        kinds: list[tuple[list[int], Replica]] = []
        for copy in _copies(held):
            replica, (rank, piece) = _replica(copy), copy[0]
            tensor = reports[rank].trace.tensors[piece.name]
            same = (shape == tensor.shape and _is_same(replica, each) for shape, each in kinds)
            kind = next((at for at, is_same in enumerate(same) if is_same), len(kinds))
            kinds += [(tensor.shape, replica)] if kind == len(kinds) else []
            for rank in replica.ranks:
                marks[rank, piece.name] = kind
                of_layer[rank, tensor.layer].append(kind)
    for name, held in starts.items():
        firsts: dict[object, int] = {}
        for rank, piece in held:
            layer = of_layer[rank, reports[rank].trace.tensors[piece.name].layer]
            mark = marks.get((rank, piece.name), 0), piece.is_constant and max(layer, default=0)
            names[rank][piece.name] = f"{name} (rank {firsts.setdefault(mark, rank)})"
        for rank, piece in held if len(firsts) == 1 else ():
            names[rank][piece.name] = name
    return names


def merged(
    reports: Sequence[Report], stages: Sequence[int], prefixes: Sequence[str], names: Names
) -> Trace:
    steps = [each.trace for each in reports]
    whole = Trace(steps[0].framework, index=steps[0].index, passes=max(s.passes for s in steps))
    whole.unwatched = next((each.unwatched for each in steps if each.unwatched), "")
    whole.types = sorted({dtype for each in steps for dtype in each.types})
    whole.strays = sorted({name for each in steps for name in each.strays})
    whole.is_stepped = any(each.is_stepped for each in steps)
    whole.is_complete = all(each.is_complete for each in steps)
    for rank, (step, prefix, own) in enumerate(zip(steps, prefixes, names, strict=True)):
        whole.ranks.append(replace(step.ranks[0], stage=stages[rank], prefix=prefix))
        for name, layer in step.layers.items():
            whole.layers.setdefault(prefix + name, replace(layer, ranks=[])).ranks.append(rank)
        used = {*reports[rank].trained, *_called(reports[rank].calls)}
        for name, tensor in step.tensors.items():
            is_idle = (
                any(stages)
                and tensor.is_trained
                and used.isdisjoint((tensor.first_name, tensor.layer))
            )
            first = own[tensor.first_name]
            tied = prefix + name + first.removeprefix(prefix + tensor.first_name)
            named = replace(
                tensor, layer=prefix + tensor.layer, name=prefix + name, first_name=first
            )
            entry = whole.tensors.setdefault(tied, replace(named, ranks=[], is_idle=True))
            entry.is_idle &= is_idle
            entry.ranks.append(rank)
        whole.rules |= {own.get(name, name): rule for name, rule in step.rules.items()}
        whole.gradients |= dict.fromkeys(own.get(name, name) for name in step.gradients)
    _add_sketches(whole, _by_name(reports, names))
    trees = [
        ((stage, prefix + tree.layer, number), prefix, tree)
        for report, stage, prefix in zip(reports, stages, prefixes, strict=True)
        for number, tree in _numbered(report.calls)
    ]
    whole.events = list(_events(trees))
    whole.draws = max(each.draws for each in steps)
    return whole


def _by_name(reports: Sequence[Report], names: Names) -> dict[str, dict[str, list[Held]]]:
    found: dict[str, dict[str, list[Held]]] = {each: defaultdict(list) for each in trace.MOMENTS}
    for report, own in zip(reports, names, strict=True):
        for piece in report.pieces:
            found[piece.moment][own.get(piece.name, piece.name)].append((report.rank, piece))
    return found


def _add_sketches(whole: Trace, moments: dict[str, dict[str, list[Held]]]) -> None:
    for moment, tensors in moments.items():
        for name, held in tensors.items():
            copies = _copies(held)
            replicas = list(map(_replica, copies))
            getattr(whole, moment)[name] = replicas[0].sketch
            if not all(_is_same(each, replicas[0]) for each in replicas[1:]):
                whole.replicas.setdefault(moment, {})[name] = replicas
            whole.norm = math.hypot(whole.norm, *(piece.norm for _, piece in copies[0]))
            for rank, piece in held:
                whole.ranks[rank].norm = math.hypot(whole.ranks[rank].norm, piece.norm)
            if moment == trace.BEFORE and (tensor := whole.tensors.get(name)):
                tensor.is_constant = all(piece.is_constant for _, piece in held)
                tensor.files = [piece.file for _, piece in copies[0] if piece.file]


def _copies(held: Sequence[Held]) -> list[list[Held]]:
    """Sort the pieces into whole copies of their tensor. If only some of them have replicas, the
    first copy's other pieces fill the later copies."""
    copies: list[dict[str, Held]] = []
    totals: list[float] = []
    for each in held:
        piece = each[1]
        fits = (
            at
            for at, copy in enumerate(copies)
            if piece.cover not in copy and totals[at] + piece.share <= 1 + ROUNDING
        )
        if (at := next(fits, len(copies))) == len(copies):
            copies.append({})
            totals.append(0.0)
        copies[at][piece.cover] = each
        totals[at] += piece.share
    filled = (
        copy if total >= 1 - ROUNDING else copies[0] | copy
        for copy, total in zip(copies, totals, strict=True)
    )
    listed = (list(copy.values()) for copy in filled)
    return [copy for copy in listed if sum(piece.share for _, piece in copy) <= 1 + ROUNDING]


def _replica(copy: Sequence[Held]) -> Replica:
    return Replica(sorted({rank for rank, _ in copy}), np.sum([p.sketch for _, p in copy], 0))


def _is_same(ours: Replica, theirs: Replica) -> bool:
    a, b = ours.sketch, theirs.sketch
    return a.shape == b.shape and (
        a.tobytes() == b.tobytes() or bool(np.linalg.norm(a - b) <= ROUNDING * np.linalg.norm(a))
    )


def _called(trees: Sequence[CallTree]) -> Iterator[str]:
    for tree in trees:
        yield tree.layer
        yield from _called(tree.children)


def _numbered(trees: Sequence[CallTree]) -> Iterator[tuple[int, CallTree]]:
    counts = Counter[str]()
    for tree in trees:
        counts[tree.layer] += 1
        yield counts[tree.layer], tree


def _events(trees: Sequence[tuple[object, str, CallTree]]) -> Iterator[Event]:
    """List the events of calls side by side. The ranks' calls that have the same key are one."""
    same: dict[object, list[tuple[str, CallTree]]] = defaultdict(list)
    for key, prefix, tree in trees:
        same[key].append((prefix, tree))
    for calls in sorted(same.values(), key=lambda calls: calls[0][1].started):
        inside = [
            ((child.layer, number), prefix, child)
            for prefix, tree in calls
            for number, child in _numbered(tree.children)
        ]
        name = calls[0][0] + calls[0][1].layer
        ends = [
            replace(events[0], layer=name, values=_values(events))
            for events in zip(*(tree.events for _, tree in calls), strict=False)
        ]
        yield from (*ends[:1], *_events(inside), *ends[1:])


def _values(events: Sequence[Event]) -> list[Value]:
    """A rank may have no rows for a layer, as for an expert."""
    found = []
    for values in zip(*(each.values for each in events if each.values), strict=False):
        if columns := [each for value in values for each in value.columns]:
            if len({each.width for each in columns}) > 1:
                break
            found.append(replace(values[0], sketch=sketch(pooled(columns).flat), columns=columns))
        else:
            found.append(values[0])
    return found
