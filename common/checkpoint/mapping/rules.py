"""The rules of a mapping, which say by name which tensors belong together."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint.mapping import patterns
from sameloss.common.checkpoint.mapping.patterns import EXPERT
from sameloss.common.checkpoint.mapping.storage import Storage
from sameloss.common.errors import require

TRANSPOSE, GROUPS = ".T", "groups"
MAX_EXPERTS = 1 << 16

Side = Literal["own", "stored"]
T = TypeVar("T")


@dataclass(frozen=True)
class Match:
    """Says that the model's tensors `own`, joined by rows, are the stored tensors `stored`.

    If one side is `stacked`, that holds for each expert. The other lists them one after another.
    """

    own: tuple[str, ...]
    stored: tuple[str, ...]
    shares: tuple[int, ...] = (1,)  # of the rows, for each of an expert's stored tensors
    transposed: bool = False  # the model's tensors are transposed first
    groups: int = 1  # each tensor is cut into so many runs of rows, and the runs take turns
    stacked: Side | None = None  # whose first axis counts the experts
    experts: int = 1

    @property
    def only_renames(self) -> bool:
        return self == Match(self.own[:1], self.stored[:1])

    @property
    def keeps_the_layer(self) -> bool:
        """Whether only the path to its layer changes. One with a new name may be of a new kind."""
        own, stored = (names[0].split(".")[-2:] for names in (self.own, self.stored))
        return self.only_renames and own == stored

    def names_of(self, expert: int) -> tuple[Sequence[str], Sequence[str]]:
        """The tensors on each side that have values of this expert."""
        own = self.of_expert(self.own, expert, "own")
        return own, self.of_expert(self.stored, expert, "stored")

    def of_expert(self, items: Sequence[T], expert: int, side: Side) -> Sequence[T]:
        """Pick an expert's share of a list that has an item for each tensor of that side."""
        count = len(items) // self.experts
        return items if self.stacked == side else items[expert * count : (expert + 1) * count]


class Rules:
    """A user's mapping. The first rule that matches a name decides it."""

    def __init__(self, mapping: Mapping[Any, Any], storage: Storage | None = None) -> None:
        rules, self.storage = dict(mapping), storage or Storage()
        self._unwanted = patterns.listed(rules.pop(None)) if None in rules else ()
        self._rules = [_Rule(own, stored) for own, stored in rules.items()]
        # A generated table has a rule for each name, so those are looked up and not tried in turn.
        self._plain: dict[str, int] = {}
        self._general = []
        for number, rule in enumerate(self._rules):
            if patterns.placeholders(rule.own[0]):
                self._general.append(number)
            else:
                self._plain |= {name: number for name in rule.own if name not in self._plain}

    def leaves_out(self, stored_name: str) -> bool:
        return any(patterns.fit(each, stored_name) is not None for each in self._unwanted)

    def without_renaming(self) -> "Rules":
        """The rules for a model that has the stored names already."""
        return Rules({None: self._unwanted} if self._unwanted else {}, self.storage)

    def apply(self, shapes: Mapping[str, Shape]) -> tuple[list[Match], list[str]]:
        """Return the matches of the model's tensors, and the problems. No rule means no change."""
        # The names that a rule fits with the same text in its placeholders belong together.
        together: dict[object, tuple[_Rule | None, dict[str, str], dict[str, int]]] = {}
        for name in shapes:
            own = [self._plain[name]] if name in self._plain else []
            rules = (self._rules[number] for number in heapq.merge(own, self._general))
            fits = ((rule, rule.fit(name)) for rule in rules)
            rule, values = next(((r, v) for r, v in fits if v is not None), (None, {"": name}))
            expert = int(values.pop(EXPERT, 0))
            key = rule, frozenset(values.items())
            together.setdefault(key, (rule, values, {}))[2][name] = expert
        matches, problems = [], []
        for rule, values, names in together.values():
            match = rule.match(values, names, shapes) if rule else Match((*names,), (*names,))
            lacking = [name for name in match.own if match.stored and name not in names]
            problems += [
                f"{name} is to be joined into {match.stored[0]}, but the model lacks it "
                "or an earlier rule takes it"
                for name in lacking
            ]
            if match.stored and not lacking:
                matches.append(match)
        used = {rule for rule, _, _ in together.values()}
        unused = (rule for rule in self._rules if rule not in used)
        return matches, problems + [f"the rule for {r.own[0]} applies to no tensor" for r in unused]


class _Rule:
    def __init__(self, own: object, stored: object) -> None:
        self.own, self.groups = patterns.listed(own), 1
        if isinstance(stored, Mapping):
            self.groups = stored.get(GROUPS, 1)
            stored = {name: share for name, share in stored.items() if name != GROUPS}
        names = () if stored is None else patterns.listed(stored)
        self.shares = tuple(stored.values()) if isinstance(stored, Mapping) else (1,) * len(names)
        self.stored = tuple(name.removesuffix(TRANSPOSE) for name in names)
        marks = {name.endswith(TRANSPOSE) for name in names}
        self.transposed = True in marks
        where = f"in the mapping's rule for {self.own[0]}"
        require(len(marks) <= 1, f"{where}, all names or none must end in {TRANSPOSE}")
        require(
            all(type(share) is int and share > 0 for share in (*self.shares, self.groups)),
            f"{where}, the shares of the rows and the groups must be whole numbers from 1 up",
        )
        require(
            self.groups == 1 or len(self.own) + len(self.stored) > 2,
            f"{where}, groups need several tensors on one side",
        )
        known = patterns.placeholders(self.own[0])
        for pattern in self.own:
            same = set(patterns.compiled(pattern)[0]) == known
            require(same, f"{where}, {pattern} has other placeholders")
        used = [patterns.placeholders(pattern) for pattern in self.stored]
        for pattern, own_keys in zip(self.stored, used, strict=True):
            require(own_keys <= known | {EXPERT}, f"{where}, {pattern} has other placeholders")
        by_expert = {EXPERT in each for each in used}
        require(
            by_expert <= {False} or (by_expert == {True} and EXPERT not in known),
            f"{where}, {{{EXPERT}}} must be in all names of one side, and in none of the other",
        )
        self.stacked: Side | None = None
        if EXPERT in known.union(*used):
            self.stacked = "stored" if EXPERT in known else "own"

    def fit(self, name: str) -> dict[str, str] | None:
        fits = (patterns.fit(pattern, name) for pattern in self.own)
        return next((values for values in fits if values is not None), None)

    def match(
        self, values: Mapping[str, str], names: Mapping[str, int], shapes: Mapping[str, Shape]
    ) -> Match:
        """`names` are those that fit with these `values`, each with its expert's number."""
        first = next(iter(names))
        experts = sum(shapes[first][:1]) if self.stacked == "own" else 1 + max(names.values())
        require(
            0 < experts <= MAX_EXPERTS,
            f"in the mapping, {first} cannot be a stack of {experts:,} experts",
        )

        def filled(side: tuple[str, ...], is_by_expert: bool) -> tuple[str, ...]:
            numbers = map(str, range(experts if is_by_expert else 1))
            return tuple(patterns.fill(p, {**values, EXPERT: n}) for n in numbers for p in side)

        own = filled(self.own, self.stacked == "stored")
        stored = filled(self.stored, self.stacked == "own")
        return Match(own, stored, self.shares, self.transposed, self.groups, self.stacked, experts)
