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
from sameloss.common.recording import state
from sameloss.suite.backend.parts import OptimizerState, ProbeModule
from sameloss.suite.check.probe import state_keys
from sameloss.suite.check.probe.hashing import digest, spread
from sameloss.suite.check.probe.inventory import Inventory, plain_name
from sameloss.suite.check.probe.values import Values, type_of

Fingerprints = dict[str, str]
SAMPLED_TENSORS, SAMPLED_VALUES = 64, 8


class Weight(NamedTuple):
    name: str
    reader: ProbeModule
    tensor: Any

    @property
    def is_buffer(self) -> bool:
        return self.name.endswith((state_keys.BUFFER, state_keys.UNSAVED))

    @property
    def is_trained(self) -> bool:
        is_main = state_keys.OTHER_MODEL not in self.name
        return is_main and not self.is_buffer and self.reader.needs_gradient(self.tensor)


class Observation:
    """The state of one rank at one moment."""

    def __init__(self, objects: Inventory) -> None:
        self._objects, self._values = objects, Values(objects.readers)

    def parameters(self) -> Fingerprints:
        return self._fingerprints([each for each in self._weights if not each.is_buffer])

    def buffers(self) -> Fingerprints:
        return self._fingerprints([each for each in self._of_models if each.is_buffer])

    def gradients(self) -> Fingerprints:
        """Those that are being accumulated. Zeros are the same as none."""
        found = {}
        for name, reader, tensor in self._of_models:
            gradient = reader.gradient(tensor)
            if gradient is not None and any(part.any() for part in reader.arrays(gradient)):
                found[f"gradients/{name}"] = self._values.fingerprint(gradient)
        return found

    def stale_gradients(self, updating: Any) -> list[str]:
        """The keys of those that this update does not use, as that of a GAN's other half."""
        readers = self._objects.readers
        held = (r.optimizer(each) for r in readers for each in r.optimizers(updating))
        used = {id(parameter) for each in held for parameter in each.parameters}
        stale = [f"gradients/{w.name}" for w in self._of_models if id(w.tensor) not in used]
        return stale if len(stale) < len(self._of_models) else []  # it updates copies

    def modes(self) -> Fingerprints:
        found = {}
        for prefix, reader, layers in self._objects.models():
            named = {plain_name(name): layer for name, layer in layers.items()}  # no wrappers
            resting = [name or "the top" for name, layer in named.items() if not layer.training]
            mode = "eval" if len(resting) == len(named) else f"eval in {_listed(resting)}"
            found[f"mode/{prefix}{state_keys.MODE}"] = mode if resting else "train"
            frozen = [
                weight.name.removeprefix(prefix)
                for weight in _weights_of(prefix, reader, layers)
                if not weight.is_buffer and not reader.needs_gradient(weight.tensor)
            ]
            found[f"mode/{prefix}{state_keys.FROZEN}"] = _listed(frozen) or "empty"
        return found

    def optimizers(self) -> Fingerprints:
        names = {id(each.tensor): each.name for each in self._weights}
        found: Fingerprints = {}
        counts: dict[str, set[str]] = {}
        for held in self._optimizers:
            for parameter, slot, value in held.slots:
                key = state.optimizer_key(names[id(parameter)], slot)
                while key in found:  # two optimizers share the parameter
                    key += "'"
                if value is not None:
                    found[key] = self._values.fingerprint(value)
            for key, values in held.counts.items():
                counts.setdefault(key, set()).update(values)
        found |= {key: ", ".join(sorted(values)) for key, values in counts.items() if values}
        if settings := [sorted(g.items()) for held in self._optimizers for g in held.settings]:
            found[state_keys.SETTINGS] = self._values.fingerprint(settings)
        return found

    def schedulers(self) -> Fingerprints:
        found = {}
        for index, scheduler in enumerate(self._objects.schedulers):
            prefix = f"{index}." * bool(index)
            for name, value in dict(scheduler.state_dict()).items():
                # Skip private counters: they differ in a scheduler that was correctly rebuilt.
                if _is_number(value) and not name.startswith("_") and "lr" not in name:
                    found[f"scheduler/{prefix}{name}"] = f"{float(value):.10g}"
        if self.rates:
            found[state_keys.RATES] = ", ".join(map(str, dict.fromkeys(self.rates)))
        return found

    def scalers(self) -> Fingerprints:
        return {
            f"scaler/{name.lstrip('_')}": f"{np.ravel(value)[0]:.10g}"
            for scaler in self._objects.scalers
            for name, value in dict(scaler.state_dict()).items()
            if name in ("scale", "_growth_tracker", "incr_count", "decr_count")
        }

    def generators(self) -> Fingerprints:
        found = {"rng/NumPy": self._values.fingerprint(np.random.get_state(legacy=False))}
        states = {"Python": repr(random.getstate()).encode()}
        for reader in self._objects.readers:
            states |= reader.generators()
        found |= {f"rng/{name}": digest(value) for name, value in states.items()}
        for name, generator in self._objects.generators.items():
            found[f"rng/{name}{state_keys.OWN}"] = str(self._values.generator(generator))
        return found

    def extra(self, given: Any) -> tuple[Fingerprints, dict[str, list[float]]]:
        """The fingerprints of the probe's `extra`, and samples of its values."""
        found, samples = {}, {}
        named = given if isinstance(given, Mapping) else {} if given is None else {"extra": given}
        for top, whole in named.items():
            for name, value in self._parts(str(top), whole):
                if generator := self._values.generator(value):
                    if all(value is not each for each in self._objects.generators.values()):
                        found[f"rng/{name}{state_keys.OWN}"] = generator
                else:
                    found[f"extra/{name}"] = self._values.fingerprint(value)
                    samples[f"extra/{name}"] = self._values.sample(value, SAMPLED_VALUES)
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
        return {type_of(each.tensor) for each in self._weights if each.is_trained}

    @property
    def shapes(self) -> str:
        described = [
            (name, type_of(tensor), reader.local_shapes(tensor))
            for name, reader, tensor in self._weights
            if not state_keys.may_be_a_cache(state.parameter_key(name))
        ]
        return digest(repr(described).encode())

    @cached_property
    def rates(self) -> list[float]:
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
        return [reader.optimizer(each) for reader, each in self._objects.optimizers]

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
                name = f"parameter {f'{number}.' * bool(number)}{index}"
                weights.setdefault(id(parameter), Weight(name, reader, parameter))
        return list(weights.values())

    def _fingerprints(self, weights: list[Weight]) -> Fingerprints:
        found = {}
        for name, _, tensor in weights:
            shape = f"{'x'.join(map(str, tensor.shape))} " if state_keys.UNSAVED in name else ""
            found[state.parameter_key(name)] = shape + self._values.fingerprint(tensor)
        return found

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


def _weights_of(prefix: str, reader: ProbeModule, layers: dict[str, Any]) -> Iterator[Weight]:
    for path, layer in layers.items():
        for name, tensor in reader.tensors(layer).items():
            yield Weight(prefix + plain_name(path, name), reader, tensor)


def _listed(names: list[str]) -> str:
    if len(names) < 3:
        return " and ".join(names)
    return f"{names[0]} and {len(names) - 1} more ({digest(repr(names).encode())[:6]})"


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
