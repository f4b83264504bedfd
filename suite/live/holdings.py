"""Which part of each whole tensor one rank holds: of the weights, gradients and optimizers' state.

At first every tensor counts as whole, under its model's own name. Then each of the framework's
adapters corrects that for the tensors of its library.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from sameloss.common.state.keys import Key, Role
from sameloss.common.state.regions import Region
from sameloss.common.state.wrappers import plain_name
from sameloss.suite.live import masters
from sameloss.suite.live.protocol import MASTER, UNNAMED, Gradients, OptimizerState, Part, Placing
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
        self._strays: list[Any] = []
        self._locals: dict[int, tuple[Any, list[Any]]] = {}  # with each tensor, to keep its id

    @cached_property
    def _own(self) -> list[tuple[str, str, Any, str, Role, Any]]:
        """The models' tensors, each after its model, and its layer's name and the layer."""
        layers = ((model, *each) for model, layers in self.models for each in layers.items())
        return [(*at, *own) for at in layers for own in self.reader.models.own_tensors(at[2])]

    @cached_property
    def _placing(self) -> Placing:
        """It takes time, and a step's start mostly has no buffers or gradients that need it."""
        placing = Placing(self.models, self.optimizers, self.states, self.wrappers, {})
        for model, path, layer, name, role, tensor in self._own:
            if id(tensor) not in placing.parts:  # a tied one keeps its first name
                key = Key(role, plain_name(path, name), model=model)
                placing.parts[id(tensor)] = [self._whole(tensor, key, layer)]
                placing.weights[id(tensor)] = tensor
        for adapter in self.reader.adapters:
            adapter(placing)
        return placing

    @cached_property
    def _parts(self) -> dict[int, list[Part]]:
        return self._placing.parts

    def weights(self, *roles: Role) -> Iterator[Held]:
        """Yield the tensors of those roles, with any parameter that only an optimizer has."""
        if Role.PARAMETER not in roles and not any(role in roles for *_, role, _ in self._own):
            return
        strays = self._name_strays() if Role.PARAMETER in roles else ()
        for tensor in (*self._placing.weights.values(), *strays):
            parts = [part for part in self._parts[id(tensor)] if part.key.role in roles]
            yield from self._cut(tensor, parts)

    def accumulated(self) -> Iterator[Held]:
        """Yield the gradients that the models' parameters have."""
        for owner in self._placing.owners():
            gradient = self._placing.gradients.get(id(owner), self.reader.gradient(owner))
            if gradient is not None:
                yield from self._like(owner, gradient, Role.GRADIENT)

    def gradients(self) -> Iterator[Held]:
        """Yield the gradients that the optimizers step on. In an update, they are reduced."""
        stepped = {id(p): p for state in self.placed_states() for p in state.parameters}
        for tensor in stepped.values():
            # An optimizer may step on a view of a parameter, which is given a gradient of its own.
            own = self.reader.gradient(tensor) if tensor.is_leaf else tensor.grad
            if (gradient := self._placing.gradients.get(id(tensor), own)) is not None:
                yield from self._like(tensor, gradient, Role.GRADIENT)

    def gradients_of(self, gradients: Gradients) -> Iterator[Held]:
        """Yield those gradients, which need not be the ones that their parameters have."""
        self._name_strays()
        for parameter, gradient in gradients:
            if gradient is not None and self._parts.get(id(parameter)):
                yield from self._like(parameter, gradient, Role.GRADIENT)

    def slots(self, only: str | None = None) -> Iterator[Held]:
        """Yield the optimizers' tensors, or `only` the masters. Those are slots too."""
        taken: set[tuple[Key, Region | None]] = set()
        for state in self.placed_states():
            found = [held for p in state.parameters for held in self._masters(p)]
            for parameter, slot, value in state.slots:
                if only in (None, slot) and self.reader.tensors.is_tensor(value):
                    found += self._like(parameter, value, Role.SLOT, slot)
            for held in found:
                while (held.key, held.region) in taken:  # two optimizers share the parameter
                    held = held._replace(key=held.key._replace(slot=f"{held.key.slot}'"))
                yield held
            taken |= {(held.key, held.region) for held in found}

    def placed_states(self) -> Sequence[OptimizerState]:
        """The optimizers' states, with only the parameters and slices that this rank steps on."""
        return self._placing.states

    def parts(self, tensor: Any) -> list[Part]:
        """List what a model's or an optimizer's tensor holds."""
        if not self._is_named(tensor):
            self._name_strays()
        return self._parts.get(id(tensor), [])

    def _name_strays(self) -> list[Any]:
        """Return the optimizers' parameters that are in no model. All but masters get a number.

        This reads values, so it waits until the optimizers' tensors are asked for."""
        strays: dict[int, tuple[str, Any]] = {}
        for number, state in enumerate(self.placed_states()):
            for index, parameter in enumerate(state.parameters):
                if not self._is_named(parameter):
                    name = f"parameter {number}.{index}" if number else f"parameter {index}"
                    strays.setdefault(id(parameter), (name, parameter))
        tensors = [tensor for _, tensor in strays.values()]
        copies = masters.find(self.reader, self._placing, tensors) if tensors else {}
        for name, tensor in strays.values():
            placed = self._parts.get(id(tensor), [self._whole(tensor, UNNAMED, None)])
            numbered = [replace(part, key=Key(Role.PARAMETER, name)) for part in placed]
            self._parts[id(tensor)] = copies.get(id(tensor), numbered)
        self._strays += tensors
        return self._strays

    def _is_named(self, tensor: Any) -> bool:
        parts = self._parts.get(id(tensor))
        return parts is not None and not (parts and parts[0].key == UNNAMED)

    def _whole(self, tensor: Any, key: Key, layer: Any) -> Part:
        shape = self.reader.tensors.shape(tensor)
        return Part(key, _all_of(shape), shape, tensor, layer)

    def _masters(self, parameter: Any) -> Iterator[Held]:
        return self._cut(parameter, [p for p in self.parts(parameter) if p.key.slot == MASTER])

    def _like(self, tensor: Any, other: Any, role: Role, slot: str = "") -> Iterator[Held]:
        """Cut a tensor's gradient or slot. Most lie as the tensor's own values do."""
        parts = self.parts(tensor)
        if (own := self._parts.get(id(other))) is not None:
            parts = [replace(p, key=parts[0].key) if p.key == UNNAMED else p for p in own]
        elif (sizes := self._sizes(other)) != self._sizes(tensor) or not other.shape:
            shape = self.reader.tensors.shape(other)
            is_whole = len(parts) == len(sizes) == 1 and parts[0].size == math.prod(parts[0].shape)
            if is_whole or sizes == [1]:  # such as a factor of Adafactor's, or a power of beta
                parts = [replace(p, region=_all_of(shape), shape=shape, start=0) for p in parts]
            else:
                parts = [replace(part, region=None, count=None) for part in parts[:1]]
        for key, region, values, part in self._cut(other, parts):
            yield Held(Key(role, key.name, slot, key.model), region, values, part)

    def _sizes(self, tensor: Any) -> list[int]:
        return [size for each in self._local(tensor) if (size := math.prod(each.shape))]

    def _local(self, tensor: Any) -> list[Any]:
        if id(tensor) not in self._locals:
            self._locals[id(tensor)] = tensor, list(self.reader.tensors.local_parts(tensor))
        return self._locals[id(tensor)][1]

    def _cut(self, tensor: Any, parts: Sequence[Part]) -> Iterator[Held]:
        local = self._local(tensor) if parts else []
        size = math.prod(local[0].shape) if len(local) == 1 else -1  # sparse ones have several
        for part in parts if size else ():
            if part.size is None or part.start + part.size > size:
                yield from (Held(part.key, None, each, part) for each in local)
            elif part.size == size:
                yield Held(part.key, part.region, local[0], part)
            elif part.size:
                values = local[0].reshape([-1])[part.start : part.start + part.size]
                yield Held(part.key, part.region, values, part)


_all_of = lru_cache(4096)(Region.all_of)  # a region remembers its size
