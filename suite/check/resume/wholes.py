"""Compares two runs' tensors as wholes, when their ranks and shards do not line up.

The fingerprints of placed shards add up to that of the whole tensor, which is then compared bit for
bit. Where nothing places the shards, or the names differ, a tensor must at least have the same
values in some order.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from sameloss.common.state.fingerprints import MODULUS
from sameloss.common.state.keys import Key, Role
from sameloss.common.state.regions import covers
from sameloss.common.state.slots import ACCUMULATORS, POWERS, TORCH_SLOTS
from sameloss.suite.check.probe.log import Entry, Sampled, ShardSums
from sameloss.suite.check.recording import ALL_RANKS, Ranks
from sameloss.suite.live.protocol import MASTER

_SLOTS = {own: slot for names in (ACCUMULATORS, TORCH_SLOTS) for slot, own in names.items()}


class Bag(NamedTuple):
    """Some values, in no order."""

    total: int  # of their hashes
    nonzero: int
    size: int


@dataclass
class Whole:
    """One tensor, from the shards of all ranks. Equal replicas count once."""

    shards: dict[ShardSums, int] = field(default_factory=dict)  # each with a rank that has it

    @cached_property
    def has_conflict(self) -> bool:
        """Whether two ranks have other values for one region, as in a split by hand."""
        regions = [shard.region for shard in self.shards if shard.region]
        return len(set(regions)) < len(regions)

    @cached_property
    def size(self) -> int | None:
        """How many elements the shards say that the whole has, if they fill it."""
        regions = [shard.region for shard in self.shards if shard.region]
        is_filled = len(regions) == len(self.shards) and covers(regions)
        return math.prod(regions[0].whole) if is_filled else None

    @cached_property
    def fingerprint(self) -> int | None:
        if self.size is None or self.has_conflict:
            return None
        return sum(shard.fingerprint for shard in self.shards) % MODULUS

    @cached_property
    def bags(self) -> list[Bag]:
        """One for the whole tensor, or else one for each shard that may be a tensor by itself."""
        bags = [Bag(shard.unordered, shard.nonzero, shard.size) for shard in self.shards]
        return bags if self.has_conflict else [_joined(bags)]

    @property
    def dtype(self) -> str:
        return next(iter(self.shards)).dtype


class Apart(NamedTuple):
    is_resumed: bool  # or else they differ in the run that saved
    ranks: list[int]  # two whose copies differ


@dataclass
class Matching:
    """What became of each tensor of the run that saved. The keys have no rank."""

    same: list[Key] = field(default_factory=list)  # bit for bit
    unordered: list[Key] = field(default_factory=list)  # the same values; no order was compared
    reordered: list[Key] = field(default_factory=list)  # the same values in another order
    lost: list[Key] = field(default_factory=list)
    missing: list[Key] = field(default_factory=list)  # the lost slots that the resume lacks
    apart: dict[Key, Apart] = field(default_factory=dict)  # the lost whose replicas differ
    other_type: list[Key] = field(default_factory=list)


def line_up(ours: Ranks, theirs: Ranks) -> bool:
    """Whether each rank has the same parts of the same parameters in both runs."""

    def weights(entry: Entry) -> dict[Key, list[object]]:
        main = (key for key in entry.shards if key.role is Role.PARAMETER and not key.model)
        return {key: [(s.region, s.size, s.dtype) for s in entry.shards[key]] for key in main}

    def slots(entry: Entry, other: Entry) -> dict[Key, list[object]]:
        shared = (key for key in entry.shards if key.role is Role.SLOT and key in other.shards)
        return {key: [shard.region for shard in entry.shards[key]] for key in shared}

    def keepers(ranks: Ranks) -> dict[Key, set[int]]:
        found = defaultdict(set)
        for rank, entry in ranks.items():
            for key in (key for key in entry.shards if key.role is Role.SLOT):
                found[key].add(rank)
        return found

    if ours.keys() != theirs.keys():
        return False
    a, b = keepers(ours), keepers(theirs)
    return all(a[key] == b[key] for key in a.keys() & b.keys()) and all(
        weights(ours[r]) == weights(theirs[r])
        and slots(ours[r], theirs[r]) == slots(theirs[r], ours[r])
        and ours[r].frameworks == theirs[r].frameworks
        for r in ours
    )


def merged(ranks: Ranks, following: Ranks | None = None) -> dict[Key, Whole]:
    """Join the ranks' shards as a step begins. A master that equals its parameter is left out.

    A rank may lack a slot because another rank keeps it. The `following` step shows if not."""
    found: dict[Key, Whole] = defaultdict(Whole)
    for rank, entry in ranks.items():
        start, stages = entry.before | next(iter(entry.micro_batches), {}), _stages(entry)
        for key in (key for key in entry.shards if key in start):
            for shard in entry.shards[key]:
                found[_renamed(key, stages)].shards.setdefault(shard, rank)
    for rank, entry in (following or {}).items():
        stages = _stages(entry)
        for key in entry.shards.keys() - ranks[rank].shards.keys():
            if (
                key.role is Role.SLOT
                and key.slot != MASTER
                and (whole := found.get(_renamed(key, stages)))
            ):
                for shard in entry.shards[key]:  # the first update has started it from zeros
                    whole.shards[shard._replace(fingerprint=0, unordered=0, nonzero=0)] = rank

    def is_a_copy(key: Key) -> bool:
        weight = found.get(key._replace(role=Role.PARAMETER, slot=""))
        return key.slot == MASTER and bool(weight and _same_values(weight.bags, found[key].bags))

    return {key: whole for key, whole in found.items() if not is_a_copy(key)}


def sampled(ranks: Ranks) -> Sampled:
    """Join the ranks' samples, under the keys of `merged`."""
    found: Sampled = defaultdict(dict)
    for entry in ranks.values():
        stages = _stages(entry)
        for key, values in entry.sampled.items():
            found[_renamed(key, stages)] |= values
    return found


def match(ours: Ranks, theirs: Ranks, following: Ranks | None = None) -> Matching:
    """Compare the tensors with which a resumed run starts with those of the run that saved."""
    actual, expected, found = merged(ours, following), merged(theirs), Matching()
    if _frameworks(ours) != _frameworks(theirs):
        actual, expected = _neutral(actual), _neutral(expected)
    models = {key.model for key in actual} & {key.model for key in expected}
    names = [{key for key in side if key.role is Role.PARAMETER} for side in (actual, expected)]
    # A stage may number its layers from 0, so one name may stand for two tensors.
    same_names = all(key.model not in models for key in names[0] ^ names[1])
    left: tuple[list[Key], list[Key]] = [], []
    for key in expected | actual:
        a, b = actual.get(key), expected.get(key)
        weight = key._replace(role=Role.PARAMETER, slot="")
        if (
            weight in actual
            and weight in expected
            and actual[weight].dtype != expected[weight].dtype
        ):
            found.other_type.append(key)
        elif a and b and (outcome := _by_name(found, key, a, b, same_names)) is not None:
            outcome.append(key)
        elif (a and b) or not _may_be_unseen(key, models):
            for side, whole in zip(left, (a, b), strict=True):
                side += [key] if whole else []
    _by_values(found, left, actual, expected)
    slots = (key for key in found.lost if key._replace(role=Role.PARAMETER, slot="") in actual)
    found.missing = [key for key in slots if key not in actual]
    return found


def _by_name(found: Matching, key: Key, a: Whole, b: Whole, is_sure: bool) -> list[Key] | None:
    """Return the list in which a tensor belongs, or None if another name may have its values."""
    if a.fingerprint is not None and (a.fingerprint, a.size) == (b.fingerprint, b.size):
        return found.same
    is_alike = a.size is not None and a.size == b.size
    # Each rank has statistics of its own, and a checkpoint keeps one rank's.
    if key.role is Role.BUFFER and b.has_conflict and set(a.bags) <= set(b.bags):
        return found.same
    if is_sure and is_alike and a.has_conflict != b.has_conflict:
        found.apart[key] = Apart(a.has_conflict, _ranks_apart(a if a.has_conflict else b))
        return found.lost
    if _same_values(a.bags, b.bags):
        return found.reordered if is_alike and not a.has_conflict else found.unordered
    return found.lost if is_sure else None


def _by_values(
    found: Matching, left: tuple[list[Key], list[Key]], *sides: dict[Key, Whole]
) -> None:
    """Look for the values of the other tensors under any name: one by one, and then together."""

    def sort(key: Key) -> tuple[Role, str]:
        return key.role, key.slot

    everywhere = [{(sort(k), bag) for k, w in side.items() for bag in w.bags} for side in sides]
    unmatched: dict[tuple[Role, str], tuple[dict[Bag, Key], ...]] = defaultdict(lambda: ({}, {}))
    for index, keys in enumerate(left):
        for key in keys:
            for bag in sides[index][key].bags:
                if (sort(key), bag) not in everywhere[1 - index]:
                    unmatched[sort(key)][index][bag] = key
    for ours, theirs in unmatched.values():
        if not _same_values(ours, theirs):
            found.lost += dict.fromkeys((theirs or ours).values())
    lost = set(found.lost)
    found.unordered += [key for key in left[1] if key not in lost]


def _same_values(ours: Iterable[Bag], theirs: Iterable[Bag]) -> bool:
    """Equal shards have counted once, so it is enough that the values come equally often."""
    ours, theirs = list(ours), list(theirs)
    a, b = _joined(ours), _joined(theirs)
    if not a.nonzero or not b.nonzero:
        return a.nonzero == b.nonzero
    # Zeros add nothing to a hash, so a replica that is all zeros shows only in the size.
    if any(not bag.nonzero for bag in ours) and a.size > b.size:
        return False
    common = math.gcd(a.nonzero, b.nonzero)
    return (a.total * (b.nonzero // common) - b.total * (a.nonzero // common)) % MODULUS == 0


def _joined(bags: Iterable[Bag]) -> Bag:
    total, nonzero, size = map(sum, zip((0, 0, 0), *bags, strict=True))
    return Bag(total % MODULUS, nonzero, size)


def _ranks_apart(whole: Whole) -> list[int]:
    first: dict[object, int] = {}
    ranks = ((first.setdefault(shard.region, rank), rank) for shard, rank in whole.shards.items())
    return sorted(max(ranks, key=lambda pair: pair[0] != pair[1]))


def _may_be_unseen(key: Key, models: set[str]) -> bool:
    """A search may find a second model in one run only, and a cache is built when it is needed."""
    return key.model not in models or key.role is Role.UNSAVED_BUFFER


def _stages(entry: Entry) -> set[str]:
    """The variables of the trained models, if they are parts of one: no two share a name."""
    trained = [key for key in entry.sampled if key.role is Role.PARAMETER]
    is_one = len({key.name for key in trained}) == len(trained)
    return {key.model for key in trained} if is_one else set()


def _renamed(key: Key, stages: set[str]) -> Key:
    return key._replace(model="" if key.model in stages else key.model, rank=ALL_RANKS)


def _frameworks(ranks: Ranks) -> set[str]:
    return {name for entry in ranks.values() for name in entry.frameworks}


def _neutral(wholes: dict[Key, Whole]) -> dict[Key, Whole]:
    """Give slots the same names in both frameworks, and leave out the counts that one has."""

    def kept() -> Iterator[tuple[Key, Whole]]:
        for key, whole in wholes.items():
            if key.slot not in POWERS and not key.name.endswith("num_batches_tracked"):
                yield key._replace(slot=_SLOTS.get(key.slot, key.slot)), whole

    return dict(kept())
