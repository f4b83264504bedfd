"""Turns the objects that the probe is given into a loss, learning rates and fingerprints."""

import dataclasses
import math
import random
import sys
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.errors import UsageError
from sameloss.common.recording import state
from sameloss.suite.backend import FRAMEWORKS, backend_for
from sameloss.suite.backend.parts import ProbeModule
from sameloss.suite.check.probe import state_keys
from sameloss.suite.check.probe.hashing import digest, fingerprint, pieces, unordered


class Observation:
    """Collects the state of one rank after one step."""

    def __init__(self) -> None:
        imported = filter(sys.modules.get, FRAMEWORKS)  # noqa: TID251 (never import a new one)
        self.readers = [backend_for(name).probe_module() for name in imported]
        self.fingerprints: dict[str, str] = {}
        self.rates: list[float] = []
        self.types: set[str] = set()  # the dtypes of the loss and the trained parameters
        self._names: dict[int, str] = {}

    def loss(self, loss: Any) -> float | None:
        """Return the loss, or the mean if there is one for each sample or micro-batch."""
        values: list[float] = []
        for leaf in _leaves(loss):
            try:
                reader = self._reader(leaf)
                values += reader.numbers(leaf) if reader else map(float, np.ravel(leaf))
            except (TypeError, ValueError):
                raise _not_a("loss", leaf, "number or a tensor") from None
            if hasattr(leaf, "dtype"):
                self._note_type(leaf)
        return sum(values) / len(values) if values else None

    def model(self, models: object) -> None:
        for prefix, model in _each(models):
            found = (reader.weights(model) for reader in self.readers)
            if (weights := next((each for each in found if each is not None), None)) is None:
                raise _not_a("model", model, "Torch module, pipeline stage or Paddle layer")
            for name, tensor in weights.items():
                self._weight(prefix + name, tensor)

    def optimizer(self, optimizers: object) -> None:
        counts: dict[str, set[str]] = {}
        settings = []
        for prefix, optimizer in _each(optimizers):
            if not (
                held := next(filter(None, (r.optimizer(optimizer) for r in self.readers)), None)
            ):
                raise _not_a("optimizer", optimizer, "Torch or Paddle optimizer")
            for index, parameter in enumerate(held.parameters):
                if id(parameter) not in self._names:  # a master copy, or no model was given
                    self._weight(f"parameter {prefix}{index}", parameter)
            for parameter, slot, value in held.slots:
                if value is not None:
                    key = state.optimizer_key(prefix + self._names[id(parameter)], slot)
                    self.fingerprints[key] = self._fingerprint(value)
            for key, values in held.counts.items():
                counts.setdefault(key, set()).update(values)
            self.rates += held.rates
            settings += [sorted(group.items()) for group in held.settings]
        self.fingerprints |= {
            key: ", ".join(sorted(values)) for key, values in counts.items() if values
        }
        if settings:
            self.fingerprints[state_keys.SETTINGS] = self._fingerprint(settings)

    def scheduler(self, schedulers: object) -> None:
        rates = []
        for prefix, scheduler in _each(schedulers):
            for name, value in _state_of("scheduler", scheduler).items():
                # Skip private counters: they differ in a scheduler that was correctly rebuilt.
                if _is_number(value) and not name.startswith("_") and "lr" not in name:
                    self.fingerprints[f"scheduler/{prefix}{name}"] = f"{float(value):.10g}"
            if not self.rates and hasattr(scheduler, "last_lr"):
                rates.append(float(scheduler.last_lr))
            elif not self.rates and hasattr(scheduler, "get_last_lr"):
                rates += map(float, scheduler.get_last_lr())
        self.rates += rates
        if self.rates:
            # A scheduler that is rebuilt at a step rounds differently from one that ran up to it.
            self.rates = [float(f"{rate:.10g}") for rate in self.rates]
            self.fingerprints[state_keys.RATES] = ", ".join(map(str, dict.fromkeys(self.rates)))

    def scaler(self, scalers: object) -> None:
        for _, scaler in _each(scalers):
            for name, value in _state_of("scaler", scaler).items():
                if name in ("scale", "_growth_tracker", "incr_count", "decr_count"):
                    self.fingerprints[f"scaler/{name.lstrip('_')}"] = f"{np.ravel(value)[0]:.10g}"

    def batch(self, batch: object) -> None:
        if batch is not None:
            self.fingerprints[state_keys.BATCH] = self._fingerprint(batch)
            self.fingerprints[state_keys.ELEMENTS] = str(
                sum(map(unordered, self._arrays(batch))) % 2**64
            )

    def generators(self) -> None:
        numpy = np.random.get_state(legacy=False)
        self.fingerprints["rng/NumPy"] = self._fingerprint(numpy)
        states = {"Python": repr(random.getstate()).encode()}
        for reader in self.readers:
            states |= reader.generators()
        self.fingerprints |= {f"rng/{name}": digest(value) for name, value in states.items()}

    def _weight(self, name: str, tensor: Any) -> None:
        self._names[id(tensor)] = name
        self.fingerprints[state.parameter_key(name)] = self._fingerprint(tensor)
        if not name.endswith(state_keys.BUFFER):
            self._note_type(tensor)

    def _note_type(self, tensor: Any) -> None:
        self.types.add(str(tensor.dtype).rpartition(".")[2])

    def _reader(self, value: object) -> ProbeModule | None:
        for reader in self.readers:
            if reader.is_tensor(value):
                return reader
        return None

    def _fingerprint(self, value: object) -> str:
        reader = self._reader(value)
        return fingerprint(reader.arrays(value) if reader else self._arrays(value))

    def _arrays(self, value: object) -> Iterator[Array]:
        for leaf in _leaves(value):
            if reader := self._reader(leaf):
                yield from reader.arrays(leaf)
            elif isinstance(leaf, np.ndarray | np.generic):
                for piece in pieces(np.asarray(leaf)):
                    width = math.gcd(piece.itemsize, 8)
                    yield np.ascontiguousarray(piece).reshape(-1).view(f"u{width}")
            elif isinstance(leaf, str | bytes | Real):  # another object's repr may be its address
                yield np.array([int(digest(repr(leaf).encode()), 16)], np.uint64)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        for item in value:
            yield from _leaves(item)
    elif value is not None:
        yield value


def _each(given: Any) -> list[tuple[str, Any]]:
    """Accept one object or a list of them, and return each with a prefix for its keys."""
    if isinstance(given, list | tuple):
        return [(f"{n}." * (len(given) > 1), x) for n, x in enumerate(given) if x is not None]
    return [] if given is None else [("", given)]


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _state_of(argument: str, given: Any) -> Mapping[str, Any]:
    if not hasattr(given, "state_dict"):
        raise _not_a(argument, given, f"{argument} with a state_dict()")
    return dict(given.state_dict())


def _not_a(argument: str, given: object, wanted: str) -> UsageError:
    return UsageError(f"probe.step: {argument} must be a {wanted}, not a {type(given).__name__}")
