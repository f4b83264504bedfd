"""Finds the tensors and layers of the port that stand for those of the original, by their names,
their shapes and their order."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from sameloss.suite.check.probe.trace import Tensor, Trace

CONTAINERS = ("", "Sequential")  # what is in them says nothing of where they begin and end

Pairs = list[tuple[str, str]]  # the original's name first


@dataclass
class Pairing:
    """The paired tensors and layers, the original's name first. Tensors go by their first names."""

    tensors: Pairs = field(default_factory=list)
    layers: dict[str, str] = field(default_factory=dict)
    by_order: int = 0  # how many of the tensors were paired by nothing but that and their shapes
    unpaired: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    # By the port's name, in words: how it holds what is not simply the original's tensor.
    arrangements: dict[str, str] = field(default_factory=dict)
    guessed: set[str] = field(default_factory=set)  # those that no value or mapping has shown


def pair(original: Trace, port: Trace) -> Pairing:
    """Pair whole tensors by name, and what is left by the order of execution and the shape."""
    named = by_name(original, port, list(original.tensors), list(port.tensors))
    left = (
        [name for name in trace.tensors if name not in taken]
        for trace, taken in zip((original, port), _sides(named), strict=True)
    )
    ordered = list(by_order(original, port, *left))
    tensors = by_first_names(original, port, named + ordered)
    extra = len(tensors) - len(by_first_names(original, port, named))
    found = Pairing(tensors, layers_of(original, port, named + ordered), extra)
    for side, (trace, taken) in enumerate(zip((original, port), _sides(tensors), strict=True)):
        found.unpaired[side].extend(name for name in first_names(trace) if name not in taken)
    return found


def first_names(trace: Trace) -> list[str]:
    return [name for name, each in trace.tensors.items() if name == each.first_name]


def by_first_names(original: Trace, port: Trace, pairs: Pairs) -> Pairs:
    firsts = ((original.tensors[a].first_name, port.tensors[b].first_name) for a, b in pairs)
    return list(dict.fromkeys(firsts))


def is_alike(ours: Tensor, theirs: Tensor) -> bool:
    """Whether they have one shape, but for axes of length 1, as the gain of a weight norm has."""
    return _shape(ours) == _shape(theirs)


def by_name(
    original: Trace,
    port: Trace,
    ours: Sequence[str],
    theirs: Sequence[str],
    fits: Callable[[Tensor, Tensor], bool] = is_alike,
) -> Pairs:
    is_trusted, named = _trust(original, port), defaultdict(list)
    for name in theirs:
        named[port.tensors[name].name].append(name)
    found = []
    for name in ours:
        tensor = original.tensors[name]
        others = named[tensor.name] if is_trusted(tensor.name) else []
        for other in [name] if name in others and name != tensor.name else others:
            found += [(name, other)] if fits(tensor, port.tensors[other]) else []
    return found


def by_order(
    original: Trace, port: Trace, ours: Sequence[str], theirs: Sequence[str]
) -> Iterator[tuple[str, str]]:
    traces, sides = (original, port), (by_layer(original, ours), by_layer(port, theirs))
    shapes = [
        [max((_shape(trace.tensors[name]) for name in names), key=len) for names in side]
        for trace, side in zip(traces, sides, strict=True)
    ]
    matcher = SequenceMatcher(None, shapes[0], shapes[1], autojunk=False)
    for a, b, count in matcher.get_matching_blocks():
        for own, others in zip(sides[0][a : a + count], sides[1][b : b + count], strict=True):
            for name in sorted(own, key=lambda n: last_word(n) not in map(last_word, others)):
                tensor = original.tensors[name]
                alike = [
                    other
                    for other in others
                    if is_alike(tensor, port.tensors[other])
                    and port.tensors[other].is_buffer == tensor.is_buffer
                ]
                if alike:
                    others.remove(best := min(alike, key=lambda n: last_word(n) != last_word(name)))
                    yield name, best


def by_layer(trace: Trace, names: Sequence[str]) -> list[list[str]]:
    """Group tensors by layer, in the order of the first calls. A layer that is never called, such
    as the last projection of Torch's attention, runs with its parent."""
    called: dict[str, int] = {}
    for index, event in enumerate(trace.events):
        called.setdefault(event.layer, index)

    def start(layer: str) -> int:
        return next((called[each] for each in around(layer) if each in called), len(trace.events))

    groups: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: start(trace.tensors[name].layer)):
        groups.setdefault(owner(name), []).append(name)
    return list(groups.values())


def layers_of(original: Trace, port: Trace, pairs: Pairs) -> dict[str, str]:
    """Pair layers that have the same tensors in them and below them: by name, then those whose own
    tensors are paired, and then those that are called or built alike."""
    held: list[dict[str, set[str]]] = [defaultdict(set), defaultdict(set)]
    sources = defaultdict(set)
    for ours, theirs in by_first_names(original, port, pairs):
        sources[0, ours].add(ours)
        sources[1, theirs].add(ours)
    for side, trace in enumerate((original, port)):
        for tensor in trace.tensors.values():
            for layer in around(tensor.layer):
                held[side][layer] |= sources[side, tensor.first_name]
    is_trusted = _trust(original, port)
    wanted = [(name, name) for name in original.layers if name in port.layers and is_trusted(name)]
    for ours, theirs in pairs:
        layers = original.tensors[ours].layer, port.tensors[theirs].layer
        # A part of a fused tensor belongs to a layer that does more than the other's.
        wanted += [layers] if layers == (owner(ours), owner(theirs)) else []
    alike: list[dict[object, list[str]]] = [defaultdict(list), defaultdict(list)]
    for side, trace in enumerate((original, port)):
        for name, built in trace.layers.items():
            for mark in (last_word(name), built.kind) if held[side][name] else ():
                is_plain = mark.isdecimal() or mark in CONTAINERS
                alike[side][frozenset(held[side][name]), mark] += [] if is_plain else [name]
    wanted += [(a, b) for key, names in alike[0].items() for a in names for b in alike[1][key]]
    found, taken = {}, Counter[str]()
    for ours, theirs in wanted:
        if held[0][ours] == held[1][theirs] and ours not in found and not taken[theirs]:
            found[ours], taken[theirs] = theirs, 1
    return found


def around(layer: str) -> Iterator[str]:
    """Yield the layer, and then each one that it is in."""
    yield layer
    while (above := owner(layer)) != layer:
        yield (layer := above)


def owner(name: str) -> str:
    model, colon, path = name.rpartition(": ")
    return model + colon + path.rpartition(".")[0]


def last_word(name: str) -> str:
    return name.rpartition(": ")[2].rpartition(".")[2]


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(length for length in tensor.shape if length != 1)


def _sides(pairs: Pairs) -> tuple[set[str], set[str]]:
    return {ours for ours, _ in pairs}, {theirs for _, theirs in pairs}


def _trust(original: Trace, port: Trace) -> Callable[[str], bool]:
    """In some lists of layers the same number may mean another layer, as when one side has a
    dropout more. Return a test for the names that are in no such list."""
    sides = [_numbers(trace.tensors) for trace in (original, port)]
    renumbered = {parent for parent, _ in sides[0] ^ sides[1]}
    return lambda name: not any(parent in renumbered for parent, _ in _numbers([name]))


def _numbers(names: Collection[str]) -> set[tuple[str, str]]:
    paths = (name.split(".") for name in names)
    return {(".".join(p[:at]), w) for p in paths for at, w in enumerate(p) if w.isdecimal()}
