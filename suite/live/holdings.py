"""Which part of each whole tensor one rank holds: of the weights, gradients and optimizers' state.

At first every tensor counts as whole, under its model's own name. Then each of the framework's
adapters corrects that for the tensors of its library.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sameloss.common.state.keys import Key, Role
from sameloss.common.state.regions import Region
from sameloss.common.state.wrappers import plain_name
from sameloss.suite.live.protocol import MASTER, OptimizerState, Part, Placing
from sameloss.suite.live.reader import Reader


class Held(NamedTuple):
    """Some values of one whole tensor, on this rank."""

    key: Key
    region: Region | None  # None if nothing says where they lie
    values: Any  # a dense tensor that shares the live one's memory, in the order of the region
    part: Part


@dataclass
class Holdings:
    """One framework's share of a rank's state, at one moment."""

    reader: Reader
    models: Sequence[tuple[str, dict[str, Any]]]  # each one's variable, and its layers by name
    optimizers: Sequence[Any] = ()  # the framework's own
    wrappers: Sequence[Any] = ()  # the libraries' objects that shard those
    states: list[OptimizerState] = field(init=False)

    def __post_init__(self) -> None:
        self.states = [self.reader.optimizers.state(each) for each in self.optimizers]
        self._tensors: dict[int, Any] = {}  # of the models
        self._parts: dict[int, list[Part]] = {}
        for model, layers in self.models:
            for path, layer in layers.items():
                for name, role, tensor in self.reader.models.own_tensors(layer):
                    if id(tensor) not in self._tensors:  # a tied one keeps its first name
                        key = Key(role, plain_name(path, name), model=model)
                        self._add(tensor, key, layer)
                        self._tensors[id(tensor)] = tensor
        placing = Placing(self.models, self.optimizers, self.states, self.wrappers, self._parts)
        for adapter in self.reader.adapters:
            adapter(placing)
        self._name_the_rest()

    def weights(self, *roles: Role) -> Iterator[Held]:
        """Yield the tensors of those roles, with any parameter that only an optimizer has."""
        for tensor in (*self._tensors.values(), *self._strays):
            parts = [part for part in self._parts[id(tensor)] if part.key.role in roles]
            yield from self._cut(tensor, parts)

    def accumulated(self) -> Iterator[Held]:
        """Yield the gradients that the models' parameters have."""
        return self._gradients(list(self._tensors.values()))

    def gradients(self) -> Iterator[Held]:
        """Yield the gradients that the optimizers step on. In an update, they are reduced."""
        return self._gradients(list({id(p): p for s in self.states for p in s.parameters}.values()))

    def slots(self) -> Iterator[Held]:
        """Yield the optimizers' tensors. A master copy is a slot of its parameter."""
        taken: set[tuple[Key, Region | None]] = set()
        for state in self.states:
            found = [held for p in state.parameters for held in self._masters(p)]
            for parameter, slot, value in state.slots:
                if self.reader.tensors.is_tensor(value):
                    found += self._slot(parameter, slot, value)
            for held in found:
                while (held.key, held.region) in taken:  # two optimizers share the parameter
                    held = held._replace(key=held.key._replace(slot=f"{held.key.slot}'"))
                yield held
            taken |= {(held.key, held.region) for held in found}

    def parts(self, tensor: Any) -> list[Part]:
        """List what a model's or an optimizer's tensor holds."""
        return self._parts[id(tensor)]

    def _add(self, tensor: Any, key: Key, layer: Any) -> None:
        shape = self.reader.tensors.shape(tensor)
        self._parts[id(tensor)] = [Part(key, Region.all_of(shape), shape, tensor, layer)]

    def _name_the_rest(self) -> None:
        """Number the optimizers' parameters that belong to no model."""
        self._strays = []
        for number, state in enumerate(self.states):
            for index, parameter in enumerate(state.parameters):
                if id(parameter) not in self._parts:
                    name = f"parameter {number}.{index}" if number else f"parameter {index}"
                    self._add(parameter, Key(Role.PARAMETER, name), None)
                    self._strays.append(parameter)

    def _masters(self, parameter: Any) -> Iterator[Held]:
        return self._cut(parameter, [p for p in self.parts(parameter) if p.key.slot == MASTER])

    def _gradients(self, tensors: Sequence[Any]) -> Iterator[Held]:
        for tensor in tensors:
            if (gradient := self.reader.gradient(tensor)) is not None:
                parts = self._like(tensor, gradient)
                yield from self._cut(gradient, _renamed(parts, role=Role.GRADIENT, slot=""))

    def _slot(self, parameter: Any, slot: str, value: Any) -> Iterator[Held]:
        parts = _renamed(self._like(parameter, value), role=Role.SLOT, slot=slot)
        return self._cut(value, parts)

    def _like(self, tensor: Any, other: Any) -> list[Part]:
        """Return the parts of a tensor's gradient or slot. Most lie as the tensor's own do."""
        parts = self._parts[id(tensor)]
        if id(other) in self._parts:
            return self._parts[id(other)]
        if (sizes := self._sizes(other)) == self._sizes(tensor):
            return parts
        if sizes == [1]:  # such as a power of beta
            return [replace(p, region=Region.all_of([1]), shape=(1,), start=0) for p in parts]
        return [replace(part, region=None) for part in parts[:1]]

    def _sizes(self, tensor: Any) -> list[int]:
        return [math.prod(each.shape) for each in self.reader.tensors.local_parts(tensor)]

    def _cut(self, tensor: Any, parts: Sequence[Part]) -> Iterator[Held]:
        local = list(self.reader.tensors.local_parts(tensor)) if parts else []
        size = math.prod(local[0].shape) if len(local) == 1 else -1  # sparse ones have several
        for part in parts:
            if part.region is None or part.start + part.region.size > size:
                yield from (Held(part.key, None, each, part) for each in local)
            elif part.region.size == size:
                yield Held(part.key, part.region, local[0], part)
            elif part.region.size:
                values = local[0].reshape([-1])[part.start : part.start + part.region.size]
                yield Held(part.key, part.region, values, part)


def _renamed(parts: Sequence[Part], **fields: Any) -> list[Part]:
    return [replace(part, key=part.key._replace(**fields)) for part in parts]
