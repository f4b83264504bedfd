"""Links each tensor on each of the port's ranks to the original's tensors that it has a part of.

The evidence counts in this order: a mapping, the starting values, the names, and the order of use.
Each rank then summarises its tensors as the original has them, so the two sides line up.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from sameloss.common.checkpoint.mapping.rules import Match, Rules
from sameloss.common.errors import require
from sameloss.common.state.blocks import area
from sameloss.suite.check.against import arrangements, pairing
from sameloss.suite.check.against.arrangements import Claim, Guess
from sameloss.suite.check.against.pairing import Pairing, first_names, owner
from sameloss.suite.check.probe.trace import Link, Tensor, Trace


@dataclass
class Side:
    """How the ranks of one command name their tensors in a trace."""

    links: list[dict[str, list[Link]]]
    tensors: dict[str, Tensor]


@dataclass
class Linking:
    original: Side
    port: Side
    pairing: Pairing
    lacking: list[str]  # the port's trained tensors for which the original has none


def link(original: Trace, port: Trace, rules: Rules, same_start: bool, guess: Guess) -> Linking:
    """Link two outlines. Raises UsageError if the rules do not fit them."""
    search = _Search(original, port)
    search.by_rules(rules)
    # Weights that will be replaced may be equal by chance: one seed draws them in another order.
    if is_alike := not same_start or (len(original.ranks + port.ranks) > 2 and search.is_alike()):
        search.by_equal_values()
        search.by_blocks()
    search.by_name()
    if not is_alike:
        search.by_blocks(are_whole=True)
    search.by_guess(guess)
    ordered = search.by_order()
    search.by_equal_values(may_repeat=True)

    pairs = [(claim.source, claim.port) for claim in search.claims]
    found = Pairing(layers=pairing.layers_of(original, port, pairs), by_order=ordered)
    theirs = _ports_side(original, port, search.claims, found)
    for side, trace in enumerate((original, port)):
        taken = {trace.tensors[each[side]].first_name for each in pairs}
        found.unpaired[side].extend(name for name in first_names(trace) if name not in taken)
    ours = Side([{} for _ in original.ranks], original.tensors)
    for name in first_names(original):
        source = "" if name in found.unpaired[0] else name
        _add(ours, original, name, Link(name, source, original.tensors[name].shape))
    for name in found.unpaired[1]:
        _add(theirs, port, name, Link(name, "", port.tensors[name].shape))
    lacking = (
        n for n in found.unpaired[1] if port.tensors[n].is_trained and not port.tensors[n].is_idle
    )
    return Linking(ours, theirs, found, [name for name in lacking if name not in search.left_out])


class _Search:
    def __init__(self, original: Trace, port: Trace) -> None:
        self.original, self.port = original, port
        self.claims: list[Claim] = []
        self.left_out: set[str] = set()
        # What is not linked yet, under all the names of tied tensors.
        self._ours, self._theirs = (
            dict.fromkeys(name for name, each in trace.tensors.items() if not each.is_idle)
            for trace in (original, port)
        )
        self._layers = defaultdict(list)  # the port's tensors
        for name in port.tensors:
            self._layers[owner(name)].append(name)
        self._ties = defaultdict(list)  # the original's names for each tensor
        for name, tensor in original.tensors.items():
            self._ties[tensor.first_name].append(name)

    def by_rules(self, rules: Rules) -> None:
        matches, problems = rules.apply({n: (*self.port.tensors[n].shape,) for n in self._theirs})
        require(not problems, "; ".join(problems))
        self.left_out = self._theirs.keys() - {name for each in matches for name in each.own}
        for name in self.left_out:
            del self._theirs[name]
        for name in list(filter(rules.leaves_out, self._ours)):
            del self._ours[name]
        for match in matches:
            if match != Match(match.own[:1], match.own[:1]):
                self._take(arrangements.mapped(self.original, self.port, match))

    def is_alike(self) -> bool:
        """Whether each side has all the other's starting values."""
        tensors = [
            self.port.tensors[name] for name in self._theirs if self.port.tensors[name].files
        ]
        whole = {name for tensor in tensors for name in tensor.equals}
        blocks = self._covered(name for name, t in self.port.tensors.items() if t.blocks)
        lacking = {n for n in self._ours if self.original.tensors[n].files} - whole - blocks
        return not lacking and all(tensor.equals or tensor.blocks for tensor in tensors)

    def by_equal_values(self, may_repeat: bool = False) -> None:
        """Layers may start as copies of each other. Then only the same name says which is which.
        And a second copy in the port is likelier to be wrongly loaded than to be meant."""
        for name in list(self._theirs):
            tensor = self.port.tensors[name]
            equals = self.port.tensors[tensor.first_name].equals
            named = [each for each in equals if self.original.tensors[each].name == tensor.name]
            if name in self._theirs and len(equals := named or equals) == 1:
                free = [each for each in self._ties[equals[0]] if each in self._ours]
                if free or may_repeat:
                    source = name if name in free else next(iter(free), equals[0])
                    self._take([Claim(name, source)], leads=True)

    def by_blocks(self, are_whole: bool = False) -> None:
        """Take the blocks that were found. With `are_whole`, only those that fill their sources."""
        covered = self._covered(self._theirs) & self._ours.keys()
        for name in sorted(self._theirs, key=lambda name: -len(self.port.tensors[name].shape)):
            blocks = self.port.tensors[name].blocks
            if name in self._theirs and not (are_whole and {b.source for b in blocks} - covered):
                self._take(arrangements.of_blocks(name, blocks), leads=True)

    def by_name(self) -> None:
        pairs = pairing.by_name(self.original, self.port, list(self.original.tensors), self._left())
        self._take([Claim(theirs, ours) for ours, theirs in pairs if self._is_free(ours, theirs)])

    def by_guess(self, guess: Guess) -> None:
        sides = self.original, self.port
        pairs = pairing.by_name(*sides, list(self._ours), self._left(), arrangements.is_chunk)
        self._take([claim for each in pairs for claim in arrangements.chunks(*sides, *each, guess)])
        self._take(arrangements.fused(*sides, list(self._ours), self._left(), guess), leads=True)

    def by_order(self) -> int:
        """Return how many that pairs. Replicas that start differently are paired together."""
        variants = defaultdict(list)
        for name in self._theirs:
            variants[self.port.tensors[name].name].append(name)
        firsts = [names[0] for names in variants.values()]
        pairs = list(pairing.by_order(self.original, self.port, list(self._ours), firsts))
        self._take(
            Claim(each, ours)
            for ours, one in pairs
            for each in variants[self.port.tensors[one].name]
        )
        return len(pairing.by_first_names(self.original, self.port, pairs))

    def _take(self, claims: Iterable[Claim], leads: bool = False) -> None:
        """With `leads`, each matrix takes the vectors of its layer along."""
        found = list(claims)
        for weight in list(found) if leads else ():
            tensor = self.port.tensors[weight.port]
            for name in self._layers[owner(weight.port)] if len(tensor.shape) > 1 else ():
                other = self.port.tensors[name]
                is_vector = len(other.shape) == 1 and set(other.ranks) <= set(tensor.ranks)
                if name in self._theirs and is_vector and not (other.equals and not weight.blocks):
                    found += arrangements.following(self.original, self.port, name, weight)
        for claim in found:
            self._ours.pop(claim.source, None)
            self._theirs.pop(claim.port, None)
        self.claims += found

    def _left(self) -> list[str]:
        return list(self._theirs)

    def _is_free(self, ours: str, theirs: str) -> bool:
        """A replica that starts differently has the source of the others of its name."""
        name = self.port.tensors[theirs].name
        users = (self.port.tensors[c.port].name for c in self.claims if c.source == ours)
        return ours in self._ours or name in users

    def _covered(self, names: Iterable[str]) -> set[str]:
        blocks = defaultdict(list)
        for block in (block for name in names for block in self.port.tensors[name].blocks):
            blocks[block.source].append(block)
        sizes = {name: math.prod(self.original.tensors[name].shape) for name in blocks}
        return {name for name, own in blocks.items() if area(own) >= sizes[name]}


def _ports_side(original: Trace, port: Trace, claims: list[Claim], found: Pairing) -> Side:
    """Give a name to each copy that the port has of one of the original's tensors."""
    by_source: dict[str, dict[str, dict[Claim, None]]] = defaultdict(lambda: defaultdict(dict))
    sources = defaultdict(set)
    for claim in claims:
        held = port.tensors[port.tensors[claim.port].first_name]
        source = original.tensors[claim.source].first_name
        by_source[source][held.name][replace(claim, port=held.first_name, source=source)] = None
        sources[held.name].add(source)
    side = Side([{} for _ in port.ranks], dict(port.tensors))
    for source, holders in by_source.items():
        tensor = original.tensors[source]
        whole = {n: list(own) for n, own in holders.items() if _is_whole(list(own), tensor)}
        if parts := [name for name in holders if name not in whole]:
            whole[" + ".join(parts)] = [claim for name in parts for claim in holders[name]]
        for name, own in whole.items():
            label = f"{name} ({source})" if len(sources[name]) > 1 else name
            ranks = sorted({rank for claim in own for rank in port.tensors[claim.port].ranks})
            held = port.tensors[own[0].port]
            side.tensors[label] = replace(held, shape=tensor.shape, first_name=label, ranks=ranks)
            found.tensors.append((source, label))
            if words := arrangements.described(own, tensor):
                found.arrangements[label] = words
            if any(claim.is_guess for claim in own):
                found.guessed.add(label)
            for claim in own:
                joined = Link(label, source, tensor.shape, list(claim.blocks))
                _add(side, port, claim.port, joined, claim.ranks)
    return side


def _is_whole(claims: list[Claim], source: Tensor) -> bool:
    blocks = [block for claim in claims for block in claim.blocks]
    return not all(claim.blocks for claim in claims) or area(blocks) >= math.prod(source.shape)


def _add(side: Side, trace: Trace, name: str, new: Link, ranks: Iterable[int] = ()) -> None:
    tensor = trace.tensors[name]
    for rank in ranks or tensor.ranks:
        own = tensor.name.removeprefix(trace.ranks[rank].prefix)
        side.links[rank].setdefault(own, []).append(new)
