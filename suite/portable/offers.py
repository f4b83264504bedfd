"""What one rank has of each tensor that is to be stored. The values stay where they are."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.formats import slicing
from sameloss.common.checkpoint.formats.contents import StoredShard, StoredTensor
from sameloss.common.optimizers.rule import STEP
from sameloss.common.recording import state
from sameloss.common.state.dtypes import dtype_of
from sameloss.common.state.regions import Region
from sameloss.suite.portable import shards
from sameloss.suite.portable.links import CARRIED_COUNTS, COUNT, MEAN, Link, LinkedModel
from sameloss.suite.portable.outline import WholeTensor
from sameloss.suite.portable.planning import Offer, Task, mismatch

STATISTICS = MEAN, "running_var", COUNT  # a batch norm's, which each rank takes of its own batches
Live = list[tuple[Any, Region]]  # this rank's shards of one tensor


class Offers:
    def __init__(self, linked: LinkedModel) -> None:
        self._linked = linked
        self.tensors: dict[str, StoredTensor] = {}  # their shards are boxes, and may overlap
        self.uneven: set[str] = set()  # the keys whose replicas may differ
        self.steps: set[int] = set()
        self._copies: tuple[object, dict[int, Array]] = None, {}
        for link in linked.links:
            self._add_weights(link)
            self._add_state(link)
        for name, layers in linked.counts_to_carry():
            self.uneven.add(key := state.parameter_key(name))
            for layer in filter(CARRIED_COUNTS.__contains__, layers):
                self._add_array(key, CARRIED_COUNTS[layer])

    def listed(self) -> dict[str, Offer]:
        return {
            key: Offer(t.dtype, t.shape, [(s.region.offset, s.region.box) for s in t.shards])
            for key, t in self.tensors.items()
        }

    def taken(self, tasks: Iterable[Task]) -> dict[str, StoredTensor]:
        """Return the tensors with only those boxes."""
        found: dict[str, list[StoredShard]] = {key: [] for key in self.tensors}
        for task in tasks:
            (shard,) = self._box(task).shards
            region = Region(self.tensors[task.key].shape, *task.box)
            found[task.key].append(replace(shard, region=region))
        return {key: replace(self.tensors[key], shards=tuple(own)) for key, own in found.items()}

    def digests(self, tasks: Iterable[Task]) -> list[bytes]:
        return [self._box(task).digest() for task in tasks]

    def digest(self) -> str:
        """One digest of all that has to be the same in a replica of the whole model."""
        summed = hashlib.sha256()
        for key, tensor in self.tensors.items():
            summed.update(repr((key, tensor.dtype, tensor.shape)).encode())
            summed.update(b"" if key in self.uneven else tensor.digest())
        return summed.hexdigest()

    def _box(self, task: Task) -> StoredTensor:
        tensor = self.tensors[task.key]
        return slicing.sliced(replace(tensor, shards=(tensor.shards[task.source],)), *task.box)

    def _add_weights(self, link: Link) -> None:
        keys = [state.parameter_key(names[0]) for names in link.names]
        if all(each.is_buffer and each.name.endswith(STATISTICS) for each in link.parts):
            self.uneven.update(keys)
        self._add(keys, link, [list(self._most_exact(part)) for part in link.parts])

    def _most_exact(self, part: WholeTensor) -> Iterator[tuple[Any, Region]]:
        for each in self._linked.held(part):
            if not part.has_master and each.part.region:
                yield each.part.owner, each.part.region
            elif (at := each.stepped) and (master := at.optimizer.master(at.parameter)) is not None:
                yield master, at.region

    def _add_state(self, link: Link) -> None:
        stepped = [[e.stepped for e in self._linked.held(p) if e.stepped] for p in link.parts]
        slots = {id(at): at.optimizer.slots(at.parameter) for at in chain(*stepped)}
        progress = {
            (tuple(slots[id(at)]), at.optimizer.steps(at.parameter) if slots[id(at)] else None)
            for at in chain(*stepped)
        }
        if len(progress) > 1 or len({part.is_trained for part in link.parts}) > 1:
            how = "cannot be joined: they" if link.parts[1:] else "has copies that"
            self._linked.problems.append(f"{link.label} {how} were not trained alike")
            return
        for slot_names, steps in progress:
            for slot in slot_names:
                keys = [state.optimizer_key(names[0], slot) for names in link.names]
                live = [[(slots[id(at)][slot], at.region) for at in own] for own in stepped]
                self._add(keys, link, live)
            for names in link.names if steps is not None else ():
                self._add_array(state.optimizer_key(names[0], STEP), np.array(steps, np.int64))
            self.steps |= set() if steps is None else {steps}

    def _add(self, keys: Sequence[str], link: Link, live: Sequence[Live]) -> None:
        dtypes = {dtype_of(tensor) for tensor, _ in chain(*live)}
        if len(dtypes) > 1:
            self._linked.problems.append(f"{link.label} cannot be joined: their types differ")
        elif dtypes:
            pairs = zip(link.parts, live, strict=True)
            own = [self._neutral(keys, part, min(dtypes), each) for part, each in pairs]
            for key, tensor in zip(keys, link.arrangement.to_stored(own), strict=True):
                self._offer(key, tensor)

    def _neutral(self, group: object, part: WholeTensor, dtype: str, live: Live) -> StoredTensor:
        own = (
            shards.as_neutral(part, dtype, region, partial(self._read, group, tensor))
            for tensor, region in live
        )
        return StoredTensor(dtype, part.shape, tuple(s for each in own for s in each.shards))

    def _add_array(self, key: str, values: Array) -> None:
        self._offer(key, slicing.computed(values.dtype.name, values.shape, lambda: values))

    def _offer(self, key: str, tensor: StoredTensor) -> None:
        known = self.tensors.get(key, replace(tensor, shards=()))
        if (known.dtype, known.shape) != (tensor.dtype, tensor.shape):
            self._linked.problems.append(mismatch(key))
        else:
            self.tensors[key] = replace(known, shards=(*known.shards, *slicing.boxes(tensor)))

    def _read(self, group: object, tensor: Any) -> Array:
        """Keep the copies for one group of stored tensors, whose slices are read in a row."""
        if self._copies[0] is not group:
            self._copies = group, {}
        copies, tensors = self._copies[1], self._linked.reader.tensors
        if id(tensor) not in copies:
            (local,) = tensors.local_parts(tensor)
            copies[id(tensor)] = tensors.read(local)
        return copies[id(tensor)]
