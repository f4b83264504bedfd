"""Summarises the tensors of a trainer's models and optimizers, on the device that has them."""

import math
from collections.abc import Callable, Collection, Iterable

from sameloss.common.state.dtypes import dtype_of
from sameloss.common.state.fingerprints import MODULUS
from sameloss.common.state.keys import Key, Role
from sameloss.common.state.regions import Region
from sameloss.suite.check.probe.log import Sampled, ShardSums, State
from sameloss.suite.check.probe.values import SAMPLED_VALUES
from sameloss.suite.live import summaries
from sameloss.suite.live.holdings import Held, Holdings
from sameloss.suite.live.protocol import MASTER

Choice = Callable[[Holdings], Iterable[Held]]


class TensorState:
    """One rank's tensors at one moment. `shards` gets the sums that place each in its whole."""

    def __init__(
        self, holdings: list[Holdings], shards: dict[Key, list[ShardSums]] | None = None
    ) -> None:
        self._holdings, self._shards = holdings, shards

    def updated(self, known: Collection[Key] = ()) -> State:
        """Fingerprint the parameters and the optimizers' tensors, apart from the known ones."""
        return self._marks(
            lambda each: (
                held
                for held in (*each.weights(Role.PARAMETER), *each.slots())
                if held.key not in known
            )
        )

    def buffers(self) -> State:
        return self._marks(lambda each: each.weights(Role.BUFFER, Role.UNSAVED_BUFFER))

    def gradients(self) -> State:
        """Fingerprint those that are being accumulated. Zeros are the same as none."""
        marks = TensorState(self._holdings)._marks(Holdings.accumulated)
        return {key: mark for key, mark in marks.items() if not mark.startswith("0 ")}

    def stale_gradients(self, updating: Collection[int]) -> list[Key]:
        """List those that an update of these parameters, given by their ids, does not use."""
        used, stale = set(), []
        for holdings in self._holdings:
            stepped = (p for state in holdings.states for p in state.parameters)
            used |= {id(p.owner) for t in stepped if id(t) in updating for p in holdings.parts(t)}
            stale += [
                h.key for h in holdings.weights(Role.PARAMETER) if id(h.part.owner) not in used
            ]
        return [key._replace(role=Role.GRADIENT) for key in stale] if used else []

    def cache_shapes(self) -> dict[Key, list[int]]:
        unsaved = (held for each in self._holdings for held in each.weights(Role.UNSAVED_BUFFER))
        return {held.key: list(held.part.shape) for held in unsaved}

    def weight_types(self) -> set[str]:
        return {dtype_of(held.values) for each in self._holdings for held in _trained(each)}

    def sampled_weights(self) -> Sampled:
        """Read a few values of each trained parameter, or of its master if it has one."""

        def unrounded(holdings: Holdings) -> list[Held]:
            masters = [
                held._replace(key=held.key._replace(role=Role.PARAMETER, slot=""))
                for held in holdings.slots(only=MASTER)
            ]
            return masters or list(_trained(holdings))

        return self._sampled(unrounded)

    def sampled_gradients(self) -> Sampled:
        return self._sampled(Holdings.gradients)

    def _sampled(self, choose: Choice) -> Sampled:
        found: Sampled = {}
        for holdings in self._holdings:
            chosen = list(choose(holdings))
            shards = [(held.values, _region(held)) for held in chosen]
            read = summaries.samples(holdings.reader.tensors, shards, SAMPLED_VALUES)
            for held, values in zip(chosen, read, strict=True):
                # In another layout, the places of a shard that nothing places would be others.
                is_comparable = held.region or self._shards is None
                found.setdefault(held.key, {}).update(values if is_comparable else {})
        return found

    def _marks(self, choose: Choice) -> State:
        sums: dict[Key, tuple[int, int]] = {}
        for holdings in self._holdings:
            chosen = list(choose(holdings))
            shards = [(held.values, _region(held)) for held in chosen]
            marks = summaries.fingerprints(holdings.reader.tensors, shards)
            for held, (_, region), mark in zip(chosen, shards, marks, strict=True):
                total, size = sums.get(held.key, (0, 0))
                sums[held.key] = (total + mark) % MODULUS, size + region.size
            if self._shards is not None:
                self._place(self._shards, holdings, chosen, marks)
        return {key: f"{total:x} {size}" for key, (total, size) in sums.items()}

    @staticmethod
    def _place(
        shards: dict[Key, list[ShardSums]], holdings: Holdings, chosen: list[Held], marks: list[int]
    ) -> None:
        placed: dict[Key, list[ShardSums]] = {}
        unordered = summaries.unordered(holdings.reader.tensors, [held.values for held in chosen])
        for held, mark, (total, nonzero) in zip(chosen, marks, unordered, strict=True):
            size, dtype = math.prod(held.values.shape), dtype_of(held.values)
            sums = ShardSums(held.region, dtype, size, mark, total, nonzero)
            placed.setdefault(held.key, []).append(sums)
        shards |= {key: each for key, each in placed.items() if key not in shards}


def _trained(holdings: Holdings) -> Iterable[Held]:
    needs_gradient = holdings.reader.tensors.needs_gradient
    return (held for held in holdings.weights(Role.PARAMETER) if needs_gradient(held.part.owner))


def _region(held: Held) -> Region:
    return held.region or Region.all_of(held.values.shape)
