"""The objects that hold a trainer's state: those that were found, seen in use, or given."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sameloss.common.errors import UsageError
from sameloss.suite.check.probe.object_search import Found
from sameloss.suite.live.holdings import Holdings
from sameloss.suite.live.reader import Reader

_WANTED = {
    "model": "Torch module, pipeline stage or Paddle layer",
    "optimizer": "Torch or Paddle optimizer",
    "scheduler": "scheduler with a state_dict()",
    "scaler": "scaler with a state_dict()",
}


class Inventory:
    """A trainer's objects, each once, whatever wraps it and however many variables hold it."""

    def __init__(self, readers: Sequence[Reader], found: Iterable[Found] = ()) -> None:
        self.readers = readers
        self.optimizers: list[tuple[Reader, Any]] = []
        self.schedulers: list[Any] = []
        self.scalers: list[Any] = []
        self.wrappers: list[Any] = []
        self.generators: dict[str, Any] = {}
        self._models: list[tuple[str, Reader, dict[str, Any]]] = []  # each with its layers
        self._layers: set[int] = set()
        self._updated: dict[tuple[int, int], bool] = {}
        self._main = 0  # the id of the first layer that was called
        for each in found:
            self.add(*each)

    def add(self, role: str, name: str, value: Any) -> bool:
        """Add the value if it is an object of that role, and return whether it is."""
        if role == "model":
            return self._add_model(name, value)
        if role == "optimizer":
            held = [(r, each) for r in self.readers for each in r.optimizers.inside(value)]
            self.optimizers += [h for h in held if all(h[1] is not o for _, o in self.optimizers)]
            return bool(held)
        if role == "wrapper":
            self.wrappers.append(value)
            self.add("optimizer", name, value)
            return True
        if role == "generator":
            if not self._is_global(value):
                self.generators.setdefault(name, value)
            return True
        same_role = self.schedulers if role == "scheduler" else self.scalers
        is_one = hasattr(value, "state_dict")
        if is_one and all(value is not each for each in same_role):
            same_role.append(value)
        return is_one

    def give(self, role: str, given: Any) -> None:
        """Add an argument of the probe: one object, or any container of them."""
        if isinstance(given, list | tuple | Mapping):
            for each in given.values() if isinstance(given, Mapping) else given:
                self.give(role, each)
        elif given is not None and not self.add(role, type(given).__name__, given):
            raise UsageError(
                f"probe.step: {role} must be a {_WANTED[role]}, not a {type(given).__name__}"
            )

    def called(self, layer: Any) -> None:
        self._main = self._main or id(layer)
        self._add_model(type(layer).__name__, layer)

    def models(self) -> Iterator[tuple[str, Reader, dict[str, Any]]]:
        """Yield each model's variable, its reader and its layers. The main one's variable is "".

        It comes first: of those that an optimizer updates, the first to be called."""
        ordered = sorted(
            self._models,
            key=lambda m: (not self._is_updated(m[2]), self._main not in map(id, m[2].values())),
        )
        for index, (name, reader, layers) in enumerate(ordered):
            yield name if index else "", reader, layers

    def holdings(self) -> list[Holdings]:
        """Place this rank's tensors as they are now, for each framework that has any."""
        models = list(self.models())
        found = (
            Holdings(
                reader,
                [(name, layers) for name, own, layers in models if own is reader],
                [each for own, each in self.optimizers if own is reader],
                [each for each in self.wrappers if reader.models.role(type(each))],
            )
            for reader in self.readers
        )
        return [each for each in found if each.models or each.optimizers]

    def is_stray(self, layer: Any) -> bool:
        """Whether it could learn, but another model does: it is a copy for a dry run, say."""
        owner = next((m for m in self._models if id(layer) in map(id, m[2].values())), None)
        if not any(self._is_updated(layers) for _, _, layers in self._models):
            return False
        if owner is None or self._is_updated(owner[2]):
            return owner is None
        _, reader, layers = owner
        return any(map(reader.tensors.needs_gradient, _tensors(reader, layers)))

    def described(self) -> list[str]:
        names = {id(layers): name for name, _, layers in self._models}
        words = []
        for _, _, layers in self.models():
            name, kind = names[id(layers)], type(layers[""]).__name__
            words.append(f"the model {kind}" if name == kind else f"the model `{name}` ({kind})")
        others = [*(each for _, each in self.optimizers), *self.schedulers, *self.scalers]
        words += [type(each).__name__ for each in others]
        return words + [f"the generator `{name}`" for name in self.generators]

    def _is_updated(self, layers: dict[str, Any]) -> bool:
        key = id(layers[""]), len(self.optimizers)
        if key not in self._updated:
            held = {
                id(p) for r, each in self.optimizers for p in r.optimizers.state(each).parameters
            }
            reader = next(m[1] for m in self._models if m[2] is layers)
            self._updated[key] = any(id(tensor) in held for tensor in _tensors(reader, layers))
        return self._updated[key]

    def _add_model(self, name: str, value: Any) -> bool:
        if id(value) in self._layers:
            return True
        for reader in self.readers:
            if (layers := reader.models.layers(value)) is None:
                continue
            inside = set(map(id, layers.values()))
            has_tensors = any(map(reader.models.own_tensors, layers.values()))
            if id(layers[""]) not in self._layers and has_tensors:
                self._models = [each for each in self._models if id(each[2][""]) not in inside]
                name += "'" * sum(each[0].rstrip("'") == name for each in self._models)
                self._models.append((name, reader, layers))
                self._layers |= inside
            return True
        return False

    def _is_global(self, generator: Any) -> bool:
        own = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
        return generator in own or any(
            reader.process.is_global(generator) for reader in self.readers
        )


def _tensors(reader: Reader, layers: dict[str, Any]) -> Iterator[Any]:
    return (tensor for each in layers.values() for _, _, tensor in reader.models.own_tensors(each))
