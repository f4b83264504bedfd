"""Lines up the calls of layers in one step of the original and of the port."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sameloss.suite.check.against.pairing import Pairing, around, last_word
from sameloss.suite.check.probe.trace import Event, Trace

NAME, WORD, KIND, PARENT = MARKS = ("name", "last word of the name", "class", "word in its parent")


@dataclass(eq=False)
class Call:
    layer: str
    number: int  # among this layer's calls in the step
    parent: Call | None
    enters: Event
    leaves: Event
    span: tuple[int, int]  # of its events

    @property
    def key(self) -> tuple[str, int]:
        return self.layer, self.number


class CallPair(NamedTuple):
    original: Call
    port: Call
    is_guess: bool  # of layers without tensors: it counts only if their inputs agree


def calls_of(trace: Trace) -> list[Call]:
    """The calls that ended, in the order in which they did."""
    found: list[Call] = []
    running: list[Call] = []
    counts = Counter[str]()
    for index, event in enumerate(trace.events):
        if not event.leaves:
            counts[event.layer] += 1
            parent = running[-1] if running else None
            running.append(Call(event.layer, counts[event.layer], parent, event, event, (index, 0)))
            continue
        while running and running[-1].layer != event.layer:  # a call that raised
            running.pop()
        if running:
            found.append(call := running.pop())
            call.leaves, call.span = event, (call.span[0], index)
    return found


def paired_calls(original: Trace, port: Trace, pairing: Pairing) -> list[CallPair]:
    """Pair the two sides' calls. Those of paired layers that hold tensors go by their number. Any
    other goes by the last of those before it, and by its layer's name or class; or else by the
    call around it and its name there."""
    ours, theirs = calls_of(original), calls_of(port)
    counts = [Counter(call.layer for call in side) for side in (ours, theirs)]
    holders = _holders(original)
    same = {
        a: b for a, b in pairing.layers.items() if a in holders and counts[0][a] == counts[1][b]
    }
    by_key = {call.key: call for call in theirs}
    sure = {a: by_key[k] for a in ours if (k := (same.get(a.layer, "?"), a.number)) in by_key}
    found = [CallPair(a, b, False) for a, b in sure.items()]
    anchors = [{call: index for index, call in enumerate(side)} for side in (sure, sure.values())]
    for by in MARKS:
        taken = {call for each in found for call in each[:2]}
        others = dict(_placed(port, theirs, anchors[1], taken, by))
        for place, call in _placed(original, ours, anchors[0], taken, by):
            found += [CallPair(call, others[place], True)] if place in others else []
    return sorted(found, key=lambda each: each.original.span[1])


def _holders(trace: Trace) -> set[str]:
    """The layers with a tensor in them or below them."""
    return {layer for tensor in trace.tensors.values() for layer in around(tensor.layer)}


def _placed(
    trace: Trace, calls: list[Call], anchors: dict[Call, int], taken: set[Call], by: str
) -> Iterator[tuple[Hashable, Call]]:
    anchor, counts, holders = -1, Counter[Hashable](), _holders(trace)
    for call in calls:
        anchor = anchors.get(call, anchor)
        if call not in taken and call.layer not in holders:
            word = last_word(call.layer)
            marks = {NAME: call.layer, KIND: trace.layers[call.layer].kind.lower()}
            at = (call.parent and anchors.get(call.parent)) if by == PARENT else anchor
            is_leaf = call.span[1] == call.span[0] + 1
            if by == NAME or (is_leaf and at is not None and (by == KIND or not word.isdecimal())):
                counts[place := (at, marks.get(by, word))] += 1
                yield (place, counts[place]), call
