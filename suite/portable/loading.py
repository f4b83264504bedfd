"""`load_portable`: checks a portable model against a user's model, and only then assigns it."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sameloss.common.arrays import Array
from sameloss.common.checkpoint import portable_model
from sameloss.common.checkpoint.conversion.saved_model import SavedModel
from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.checkpoint.mapping.files import Given
from sameloss.common.checkpoint.tensorfile import CODES
from sameloss.common.errors import CheckpointError
from sameloss.common.optimizers.rule import STEP
from sameloss.common.state.dtypes import is_exact, recast
from sameloss.common.state.regions import Region
from sameloss.suite.portable import shards
from sameloss.suite.portable.links import CARRIED_COUNTS, COUNT, Link, LinkedModel
from sameloss.suite.portable.local import LocalTensor
from sameloss.suite.portable.outline import WholeTensor
from sameloss.suite.portable.resolving import resolve


def load_portable(
    folder: str | os.PathLike[str],
    model: Any,
    optimizer: Any = None,
    *,
    mapping: Given = None,
) -> None:
    """Load what `save_portable` wrote, in either framework, into this model and its optimizer.

    If either is sharded, call this on every rank. `mapping` turns the model's names into the stored
    ones. All that does not fit is listed in one ValueError, before anything is changed. See
    docs/porting.md.
    """
    linked = LinkedModel(model, optimizer, mapping)
    share = linked.ranks.scattered(lambda: portable_model.copy_of(Path(folder)), _shares)
    load = _Load(linked)
    linked.ranks.each(lambda: load.read(Path(folder), share))
    linked.ranks.each(load.check)
    linked.require_no_problems(f"{folder} does not fit the model, so nothing was loaded")
    linked.ranks.each(load.assign)


def _shares(copies: Sequence[tuple[str | None, object]]) -> list[slice]:
    """Divide the files of each copy of the folder among the ranks that see it, to verify them."""
    ranks: dict[object, list[int]] = defaultdict(list)
    for rank, (identity, copy) in enumerate(copies):
        if identity != copies[0][0]:
            raise CheckpointError(f"ranks 0 and {rank} see different saves in their folders")
        ranks[copy].append(rank)
    shares = {r: slice(at, None, len(own)) for own in ranks.values() for at, r in enumerate(own)}
    return [shares[rank] for rank in range(len(copies))]


class _Load:
    """Names, shapes and types are judged for the whole model. Only this rank's values are read."""

    def __init__(self, linked: LinkedModel) -> None:
        self.linked, self.problems, self.optimizer = linked, linked.problems, linked.optimizer
        self.sources: list[tuple[Link, list[str]]] = []  # each link, with the stored names it takes
        self.users: dict[str, list[Link]] = defaultdict(list)  # of each stored name

    def read(self, folder: Path, share: slice) -> None:
        self.saved = saved = SavedModel.of(*portable_model.read(folder, share))
        self.problems += resolve(saved, self.linked)
        self.weights, self.slots = saved.weights, defaultdict(dict, saved.slots)

    def check(self) -> None:
        linked = self.linked
        if self.optimizer and self.optimizer != self.saved.optimizer:
            self.problems.append(
                f"the optimizer is {self.optimizer}, "
                f"but the state is of {self.saved.optimizer or 'no optimizer'}"
            )
            self.optimizer = None
        if keeper := linked.reader.handover.overwriter(
            linked.local.layers, linked.given.optimizers
        ):
            self.problems.append(f"the next step would overwrite the weights with {keeper}")
        for link in linked.links:
            names = [self._find(link, each) for each in link.names]
            if all(names):
                self.sources.append((link, names))
                weights = [self.weights[name] for name in names]
                if self._check_tensors(link, names, weights, list(map(_weight_type, link.parts))):
                    self._check_state(link, names)
        taken = self.users.keys() | {name for name, _ in linked.counts_to_carry()}
        taken |= {self.saved.first_name(n) for n in self.weights if linked.rules.leaves_out(n)}
        for name, tensor in self.weights.items():
            if name not in self.saved.tied and name not in taken:
                self.problems.append(f"left over: {name} {list(tensor.shape)}")

    def assign(self) -> None:
        for link, names in self.sources:
            self._assign_weights(link, names)
            if self.optimizer:
                self._assign_state(link, names)
        for name, layers in self.linked.counts_to_carry():
            for layer in layers:
                CARRIED_COUNTS.pop(layer, None)
                if name in self.weights:
                    CARRIED_COUNTS[layer] = self.weights[name].read()

    def _find(self, link: Link, names: Sequence[str]) -> str:
        """The stored name of a tensor that has these names, or "". Any one of a tie will do."""
        found = list(dict.fromkeys(self.saved.first_name(n) for n in names if n in self.weights))
        if not found:
            # Only Torch counts batches, and only for a momentum of None.
            if names[0].rpartition(".")[2] != COUNT and not link.parts[0].obstacle:
                own = f", for {link.label}" if link.label != names[0] else ""
                self.problems.append(f"missing: {names[0]}{own}")
            return ""
        if not all(self._are_copies(found[0], other) for other in found[1:]):
            self.problems.append(f"tied in the model, but stored apart: {', '.join(found)}")
        for name in found:
            self.problems += [
                f"stored tied, but apart in the model: {user.label}, {link.label}"
                for user in self.users[name]
                if user is not link and user.shares_a_chunk(link)
            ]
            self.users[name].append(link)
        return found[0]

    def _are_copies(self, *names: str) -> bool:
        """Whether two have the same bits and state, as a Torch pipeline's tied weights do."""
        one, other = ({"": self.weights[name], **self.slots[name]} for name in names)
        keys = list(one)[self.linked.ranks.rank :: self.linked.ranks.size]
        return one.keys() == other.keys() and all(one[k].has_same_bits(other[k]) for k in keys)

    def _check_tensors(
        self,
        link: Link,
        labels: Sequence[str],
        stored: Sequence[StoredTensor],
        types: Sequence[str],
    ) -> bool:
        """Whether the stored tensors fit the link's parts, which have these `types`."""
        before = len(self.problems)
        for label, tensor, shape in zip(labels, stored, link.shapes, strict=True):
            if tensor.shape != shape:
                self.problems.append(
                    f"another shape: {label} is {list(tensor.shape)}, "
                    f"but {link.label} needs {list(shape)}"
                )
            elif tensor.dtype != stored[0].dtype:
                self.problems.append(f"{', '.join(labels)} cannot be joined: their types differ")
        old = stored[0].dtype
        if len(self.problems) == before and (others := (set(types) & CODES.keys()) - {old}):
            wanted = {part.name: new for part, new in zip(link.parts, types, strict=True)}
            for part, neutral, each in self._local(link, stored):
                new, region = wanted[part.name], each.part.region
                if new in others and region and not _fits(neutral, part, region, new):
                    self.problems.append(
                        f"another type: {', '.join(labels)} is {old}, "
                        f"and {new} would lose bits of it"
                    )
        return len(self.problems) == before

    def _check_state(self, link: Link, names: Sequence[str]) -> None:
        if not self.optimizer or self.saved.numbering:  # then that is a problem already
            return
        if any(part.is_trained for part in link.parts):
            self.problems += [
                f"missing: the optimizer's state of {name}, which was not being trained"
                for name in names
                if name not in self.saved.trained
            ]
        progress = {(frozenset(self.slots[n]) - {STEP}, self._steps(n)) for n in names}
        if len(progress) > 1:
            self.problems.append(
                f"{', '.join(names)} cannot be joined: they were not trained alike"
            )
            return
        ((stored, _),) = progress
        if not stored:  # it has had no gradient yet
            return
        if not all(part.is_held for part in link.parts):
            self.problems.append(f"left over: the state of {link.label}, which the optimizer lacks")
            return
        types = [part.slot_types for part in link.parts]
        for slot in sorted(stored.union(*types)):
            labels = [f"{slot} of {name}" for name in names]
            if slot not in stored:
                self.problems.append(f"missing: {labels[0]}")
            elif not all(slot in each for each in types):
                self.problems.append(f"left over: {labels[0]}")
            else:
                tensors = [self.slots[name][slot] for name in names]
                self._check_tensors(link, labels, tensors, [each[slot] for each in types])

    def _local(
        self, link: Link, stored: Iterable[StoredTensor]
    ) -> Iterator[tuple[WholeTensor, StoredTensor, LocalTensor]]:
        """Yield each of this rank's shards, after its whole tensor and that one's stored values."""
        if any(map(self.linked.held, link.parts)):
            neutral = link.arrangement.from_stored([shards.in_slabs(each) for each in stored])
            for part, values in zip(link.parts, neutral, strict=True):
                yield from ((part, values, each) for each in self.linked.held(part))

    def _assign_weights(self, link: Link, names: Sequence[str]) -> None:
        reader = self.linked.reader
        for part, neutral, each in self._local(link, [self.weights[name] for name in names]):
            if (region := each.part.region) and region.size:
                values = _values(neutral, part, region, _weight_type(part))
                if _has_master(part):
                    values = reader.handover.rounded(values, each.part.owner)
                reader.fill(each.part.owner, values)
            if (at := each.stepped) and _has_master(part):
                values = _values(neutral, part, at.region, _weight_type(part))
                at.optimizer.restore_master(at.parameter, values)

    def _assign_state(self, link: Link, names: Sequence[str]) -> None:
        neutral: dict[int, dict[str, StoredTensor]] = defaultdict(dict)
        for slot in (each for each in self.slots[names[0]] if each != STEP):
            for _, tensor, each in self._local(link, [self.slots[name][slot] for name in names]):
                neutral[id(each)][slot] = tensor
        for part in link.parts:
            for each in self.linked.held(part):
                if at := each.stepped:
                    slots = {
                        slot: _values(tensor, part, at.region, part.slot_types[slot])
                        for slot, tensor in neutral[id(each)].items()
                    }
                    at.optimizer.restore(at.parameter, slots, self._steps(names[0]))

    def _steps(self, name: str) -> int | None:
        return int(self.slots[name][STEP].read()) if STEP in self.slots[name] else None


def _has_master(part: WholeTensor) -> bool:
    """A frozen parameter gets no new master, which would triple its memory."""
    return part.wants_master and (part.is_trained or part.has_master)


def _weight_type(part: WholeTensor) -> str:
    return "float32" if _has_master(part) else part.dtype


def _values(neutral: StoredTensor, part: WholeTensor, region: Region, dtype: str) -> Array:
    return recast(shards.cut(neutral, part, region), neutral.dtype, dtype)


def _fits(neutral: StoredTensor, part: WholeTensor, region: Region, dtype: str) -> bool:
    return is_exact(shards.cut(neutral, part, region), neutral.dtype, dtype)
