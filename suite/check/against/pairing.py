"""Finds the tensors and layers of the port that stand for those of the original."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from sameloss.suite.check.probe.trace import Trace


@dataclass
class Pairing:
    """The paired tensors and layers, the original's name first. Tensors go by their first names."""

    tensors: list[tuple[str, str]] = field(default_factory=list)
    layers: dict[str, str] = field(default_factory=dict)
    by_order: int = 0  # how many of the tensors were not paired by name
    unpaired: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))


def pair(original: Trace, port: Trace) -> Pairing:
    """Pair by name, and what is left by the order of execution and the shape."""
    renumbered = _renumbered(original.tensors, port.tensors)

    def is_trusted(name: str) -> bool:
        return not any(parent in renumbered for parent, _ in _numbers(name))

    named = [
        (name, name)
        for name, tensor in original.tensors.items()
        if name in port.tensors and tensor.shape == port.tensors[name].shape and is_trusted(name)
    ]
    ordered = list(_by_order(original, port, _by_first_names(original, port, named)))
    found = Pairing(_by_first_names(original, port, named + ordered), by_order=len(ordered))
    found.layers = {name: name for name in original.layers if name in port.layers}
    found.layers = {name: name for name in found.layers if is_trusted(name)}
    for ours, theirs in ordered:
        layers = original.tensors[ours].layer, port.tensors[theirs].layer
        # A part of a fused tensor belongs to a layer that does more than the other's.
        if layers == (_owner(ours), _owner(theirs)):
            found.layers = {a: b for a, b in found.layers.items() if b != layers[1]}
            found.layers[layers[0]] = layers[1]
    for side, trace in enumerate((original, port)):
        found.unpaired[side].extend(_left(trace, {each[side] for each in found.tensors}))
    return found


def _by_first_names(
    original: Trace, port: Trace, pairs: list[tuple[str, str]]
) -> list[tuple[str, str]]:
    firsts = ((original.tensors[a].first_name, port.tensors[b].first_name) for a, b in pairs)
    return list(dict.fromkeys(firsts))


def _left(trace: Trace, paired: Collection[str]) -> list[str]:
    return [n for n, each in trace.tensors.items() if n == each.first_name and n not in paired]


def _renumbered(ours: Collection[str], theirs: Collection[str]) -> set[str]:
    """The lists of layers in which the same number may mean another layer, as when one side has a
    dropout more."""
    sides = [{each for name in names for each in _numbers(name)} for names in (ours, theirs)]
    return {parent for parent, _ in sides[0] ^ sides[1]}


def _numbers(name: str) -> Iterator[tuple[str, str]]:
    words = name.split(".")
    return ((".".join(words[:at]), word) for at, word in enumerate(words) if word.isdecimal())


def _by_order(
    original: Trace, port: Trace, paired: list[tuple[str, str]]
) -> Iterator[tuple[str, str]]:
    traces = (original, port)
    sides = [_by_layer(t, _left(t, {p[side] for p in paired})) for side, t in enumerate(traces)]
    shapes = [
        [tuple(trace.tensors[names[0]].shape) for names in side]
        for trace, side in zip(traces, sides, strict=True)
    ]
    for a, b, count in SequenceMatcher(
        None, shapes[0], shapes[1], autojunk=False
    ).get_matching_blocks():
        for ours, theirs in zip(sides[0][a : a + count], sides[1][b : b + count], strict=True):
            for name in sorted(ours, key=lambda n: _last(n) not in map(_last, theirs)):
                tensor = original.tensors[name]
                alike = [
                    other
                    for other in theirs
                    if port.tensors[other].shape == tensor.shape
                    and port.tensors[other].is_buffer == tensor.is_buffer
                ]
                if alike:
                    theirs.remove(best := min(alike, key=lambda n: _last(n) != _last(name)))
                    yield name, best


def _by_layer(trace: Trace, names: list[str]) -> list[list[str]]:
    """Group tensors by layer, in the order of the first calls. A layer that is never called, such
    as the last projection of Torch's attention, runs with its parent."""
    called: dict[str, int] = {}
    for index, event in enumerate(trace.events):
        called.setdefault(event.layer, index)

    def start(layer: str) -> int:
        while layer and layer not in called:
            layer = _owner(layer)
        return called.get(layer, len(trace.events))

    groups: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: start(trace.tensors[name].layer)):
        groups.setdefault(_owner(name), []).append(name)
    return list(groups.values())


def _owner(name: str) -> str:
    model, colon, path = name.rpartition(": ")
    return model + colon + path.rpartition(".")[0]


def _last(name: str) -> str:
    return name.rpartition(".")[2]
