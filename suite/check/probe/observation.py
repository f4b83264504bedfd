"""Turns a trainer's objects into fingerprints, one kind of state at a time."""

import dataclasses
import random
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from sameloss.common.errors import UsageError
from sameloss.common.state.dtypes import dtype_of
from sameloss.common.state.fingerprints import bits_of, digest
from sameloss.common.state.keys import Key, Role
from sameloss.common.state.wrappers import plain_name
from sameloss.common.wording import abridged
from sameloss.suite.check.probe.inventory import Inventory
from sameloss.suite.check.probe.log import RATES, SCALE, State
from sameloss.suite.check.probe.values import Values
from sameloss.suite.live.pieces import spread
from sameloss.suite.live.protocol import OptimizerState
from sameloss.suite.live.reader import Reader

SAMPLED_TENSORS, SAMPLED_VALUES = 64, 8
_SCALER_KEYS = {
    "scale": SCALE,
    **{
        n: Key(Role.SCALER_COUNTER, n.lstrip("_"))
        for n in ("_growth_tracker", "incr_count", "decr_count")
    },
}


class Weight(NamedTuple):
    """A parameter or a buffer."""

    key: Key
    reader: Reader
    tensor: Any

    @property
    def is_buffer(self) -> bool:
        return self.key.role is not Role.PARAMETER

    @property
    def is_trained(self) -> bool:
        return (
            not self.key.model
            and not self.is_buffer
            and self.reader.tensors.needs_gradient(self.tensor)
        )


class Observation:
    """The state of one rank at one moment."""

    def __init__(self, objects: Inventory) -> None:
        self._objects, self._values = objects, Values(objects.readers)

    def parameters(self) -> State:
        return self._fingerprints([each for each in self._weights if not each.is_buffer])

    def buffers(self) -> State:
        return self._fingerprints([each for each in self._of_models if each.is_buffer])

    def cache_shapes(self) -> dict[Key, list[int]]:
        unsaved = (each for each in self._of_models if each.key.role is Role.UNSAVED_BUFFER)
        return {each.key: list(each.tensor.shape) for each in unsaved}

    def gradients(self) -> State:
        """Fingerprint those that are being accumulated. Zeros are the same as none."""
        found = {}
        for key, reader, tensor in self._of_models:
            gradient = reader.gradient(tensor)
            if any(bits_of(piece).any() for piece in self._values.arrays(gradient)):
                found[key._replace(role=Role.GRADIENT)] = self._values.fingerprint(gradient)
        return found

    def stale_gradients(self, updating: Any) -> list[Key]:
        """List those that this update does not use, as that of a GAN's other half."""
        readers = self._objects.readers
        held = (r.optimizers.state(each) for r in readers for each in r.optimizers.inside(updating))
        used = {id(parameter) for each in held for parameter in each.parameters}
        stale = [
            w.key._replace(role=Role.GRADIENT) for w in self._of_models if id(w.tensor) not in used
        ]
        return stale if len(stale) < len(self._of_models) else []  # it updates copies

    def modes(self) -> State:
        found = {}
        for model, reader, layers in self._objects.models():
            named = {plain_name(name): layer for name, layer in layers.items()}  # no wrappers
            resting = [name or "the top" for name, layer in named.items() if not layer.training]
            mode = "eval" if len(resting) == len(named) else f"eval in {_listed(resting)}"
            found[Key(Role.MODE, "mode", model=model)] = mode if resting else "train"
            frozen = [
                weight.key.name
                for weight in _weights_of(model, reader, layers)
                if not weight.is_buffer and not reader.tensors.needs_gradient(weight.tensor)
            ]
            found[Key(Role.FROZEN, "frozen parameters", model=model)] = _listed(frozen) or "empty"
        return found

    def optimizers(self) -> State:
        owners = {id(each.tensor): each.key for each in self._weights}
        found: State = {}
        counts: dict[str, set[str]] = {}
        for held in self._optimizers:
            for parameter, slot, value in held.slots:
                key = owners[id(parameter)]._replace(role=Role.SLOT, slot=slot)
                while key in found:  # two optimizers share the parameter
                    key = key._replace(slot=f"{key.slot}'")
                if value is not None:
                    found[key] = self._values.fingerprint(value)
            for name, values in held.counts.items():
                counts.setdefault(name, set()).update(values)
        found |= {Key(Role.UPDATE_COUNT, n): ", ".join(sorted(v)) for n, v in counts.items() if v}
        if settings := [sorted(g.items()) for held in self._optimizers for g in held.settings]:
            found[Key(Role.SETTINGS, "configuration")] = self._values.fingerprint(settings)
        return found

    def schedulers(self) -> State:
        found = {}
        for index, scheduler in enumerate(self._objects.schedulers):
            prefix = f"{index}." if index else ""
            for name, value in dict(scheduler.state_dict()).items():
                # Skip private counters: they differ in a scheduler that was correctly rebuilt.
                if _is_number(value) and not name.startswith("_") and "lr" not in name:
                    found[Key(Role.SCHEDULER_COUNTER, prefix + name)] = f"{float(value):.10g}"
        if self._rates:
            found[RATES] = ", ".join(map(str, dict.fromkeys(self._rates)))
        return found

    def scalers(self) -> State:
        return {
            _SCALER_KEYS[name]: f"{np.ravel(value)[0]:.10g}"
            for scaler in self._objects.scalers
            for name, value in dict(scaler.state_dict()).items()
            if name in _SCALER_KEYS
        }

    def generators(self) -> State:
        marks = {"NumPy": self._values.fingerprint(np.random.get_state(legacy=False))}
        marks["Python"] = digest(repr(random.getstate()).encode())
        for reader in self._objects.readers:
            marks |= {name: digest(state) for name, state in reader.process.generators().items()}
        found = {Key(Role.GLOBAL_GENERATOR, name): mark for name, mark in marks.items()}
        for name, generator in self._objects.generators.items():
            found[Key(Role.OWN_GENERATOR, name)] = str(self._values.generator(generator))
        return found

    def extra(self, given: Any) -> tuple[State, dict[Key, list[float]]]:
        """Return the fingerprints of the probe's `extra`, and samples of its values."""
        found, samples = {}, {}
        named = given if isinstance(given, Mapping) else {} if given is None else {"extra": given}
        for top, whole in named.items():
            for name, value in self._parts(str(top), whole):
                if generator := self._values.generator(value):
                    if all(value is not each for each in self._objects.generators.values()):
                        found[Key(Role.OWN_GENERATOR, name)] = generator
                else:
                    found[key := Key(Role.EXTRA, name)] = self._values.fingerprint(value)
                    samples[key] = self._values.sample(value, SAMPLED_VALUES)
        return found, samples

    def sample(self, gradients: bool) -> list[float]:
        trained = [each for each in self._of_models if each.is_trained]
        chosen = trained[spread(len(trained), SAMPLED_TENSORS)]
        tensors = (
            each.reader.gradient(each.tensor) if gradients else each.tensor for each in chosen
        )
        return [x for tensor in tensors for x in self._values.sample(tensor, SAMPLED_VALUES)]

    @property
    def types(self) -> set[str]:
        return {dtype_of(each.tensor) for each in self._weights if each.is_trained}

    @property
    def layout(self) -> str:
        """A digest that is the same in two commands if their tensors line up."""
        described = [
            (key, dtype_of(tensor), [(*p.shape,) for p in reader.tensors.local_parts(tensor)])
            for key, reader, tensor in self._weights
            if key.role is not Role.UNSAVED_BUFFER and not key.model
        ]
        return digest(repr(described).encode())

    @cached_property
    def _rates(self) -> list[float]:
        rates = [rate for held in self._optimizers for rate in held.rates]
        for scheduler in [] if rates else self._objects.schedulers:
            if hasattr(scheduler, "last_lr"):
                rates.append(float(scheduler.last_lr))
            elif hasattr(scheduler, "get_last_lr"):
                rates += map(float, scheduler.get_last_lr())
        # A scheduler that is rebuilt at a step rounds differently from one that ran up to it.
        return [float(f"{rate:.10g}") for rate in rates]

    @cached_property
    def _optimizers(self) -> list[OptimizerState]:
        return [reader.optimizers.state(each) for reader, each in self._objects.optimizers]

    @cached_property
    def _of_models(self) -> list[Weight]:
        weights: dict[int, Weight] = {}
        for model in self._objects.models():
            for weight in _weights_of(*model):
                weights.setdefault(id(weight.tensor), weight)
        return list(weights.values())

    @cached_property
    def _weights(self) -> list[Weight]:
        """With those that only an optimizer has, such as master copies."""
        weights = {id(each.tensor): each for each in self._of_models}
        readers = (reader for reader, _ in self._objects.optimizers)
        for number, (reader, held) in enumerate(zip(readers, self._optimizers, strict=True)):
            for index, parameter in enumerate(held.parameters):
                name = f"parameter {number}.{index}" if number else f"parameter {index}"
                weights.setdefault(
                    id(parameter), Weight(Key(Role.PARAMETER, name), reader, parameter)
                )
        return list(weights.values())

    def _fingerprints(self, weights: list[Weight]) -> State:
        return {key: self._values.fingerprint(tensor) for key, _, tensor in weights}

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping):
            for key, item in value.items():
                yield from self._parts(f"{name}.{key}", item)
        elif isinstance(value, set | frozenset):
            yield name, sorted(map(repr, value))
        elif isinstance(value, list | tuple | deque):
            if all(isinstance(item, Real | str) for item in value):
                yield name, np.array(value)
            else:
                yield from self._parts(name, dict(enumerate(value)))
        elif hasattr(value, "state_dict"):
            yield from self._parts(name, value.state_dict())
        elif dataclasses.is_dataclass(value):
            fields = dataclasses.fields(value)
            yield from self._parts(name, {each.name: getattr(value, each.name) for each in fields})
        elif (
            isinstance(value, np.ndarray | np.generic | Real | str | bytes | None)
            or self._values.reader(value)
            or self._values.generator(value)
        ):
            yield name, value
        else:
            raise UsageError(
                f"probe.step: extra's {name} must be a tensor, a plain value, a generator or an "
                f"object with a state_dict(), not a {type(value).__name__}"
            )


def _weights_of(model: str, reader: Reader, layers: dict[str, Any]) -> Iterator[Weight]:
    for path, layer in layers.items():
        for name, role, tensor in reader.models.own_tensors(layer):
            yield Weight(Key(role, plain_name(path, name), model=model), reader, tensor)


def _listed(names: list[str]) -> str:
    if len(names) < 3:
        return " and ".join(names)
    return f"{abridged(names)} ({digest(repr(names).encode())[:6]})"


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
