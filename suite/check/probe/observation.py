"""Turns a trainer's objects into fingerprints, one kind of state at a time."""

import dataclasses
import random
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from sameloss.common.errors import UsageError
from sameloss.common.state.fingerprints import digest
from sameloss.common.state.keys import Key, Role
from sameloss.common.state.wrappers import plain_name
from sameloss.common.wording import abridged
from sameloss.suite.check.probe.inventory import Inventory
from sameloss.suite.check.probe.log import RATES, SCALE, Sampled, ShardSums, State
from sameloss.suite.check.probe.tensor_state import TensorState
from sameloss.suite.check.probe.values import Values
from sameloss.suite.live.holdings import Holdings
from sameloss.suite.live.protocol import OptimizerState

MOST_NESTED = 4  # how deep a scheduler may be inside others
_SCALER_KEYS = {
    "scale": SCALE,
    **{
        n: Key(Role.SCALER_COUNTER, n.lstrip("_"))
        for n in ("_growth_tracker", "incr_count", "decr_count")
    },
}


class Observation:
    """The state of one rank at one moment. `shards` is as for a `TensorState`."""

    def __init__(
        self, objects: Inventory, shards: dict[Key, list[ShardSums]] | None = None
    ) -> None:
        self._objects, self._values, self._shards = objects, Values(objects.readers), shards

    @cached_property
    def tensors(self) -> TensorState:
        return TensorState(self._holdings, self._shards)

    @property
    def frameworks(self) -> list[str]:
        return [each.reader.framework for each in self._holdings]

    def modes(self) -> State:
        found = {}
        for model, reader, layers in self._objects.models():
            named = {plain_name(name): layer for name, layer in layers.items()}  # no wrappers
            resting = [name or "the top" for name, layer in named.items() if not layer.training]
            mode = "eval" if len(resting) == len(named) else f"eval in {_listed(resting)}"
            found[Key(Role.MODE, "mode", model=model)] = mode if resting else "train"
            frozen = [
                plain_name(path, name)
                for path, layer in layers.items()
                for name, role, tensor in reader.models.own_tensors(layer)
                if role is Role.PARAMETER and not reader.tensors.needs_gradient(tensor)
            ]
            found[Key(Role.FROZEN, "frozen parameters", model=model)] = _listed(frozen) or "empty"
        return found

    def hooks(self) -> State:
        """Fingerprint what the hooks that reduce gradients carry from step to step."""
        return {
            Key(Role.HOOK, name, model=model): self._values.fingerprint(value)
            for model, reader, layers in self._objects.models()
            for name, value in reader.models.hook_state(layers).items()
        }

    def optimizers(self) -> State:
        """Read their state apart from its tensors: counts, settings and plain values."""
        found: State = {}
        counts: dict[str, set[str]] = {}
        for holdings in self._holdings:
            for held in holdings.states:
                for parameter, slot, value in held.slots:
                    if value is not None and not holdings.reader.tensors.is_tensor(value):
                        for part in holdings.parts(parameter)[:1]:
                            key = part.key._replace(role=Role.SLOT, slot=slot)
                            found[key] = self._values.fingerprint(value)
                for name, values in held.counts().items():
                    counts.setdefault(name, set()).update(values)
        found |= {Key(Role.UPDATE_COUNT, n): ", ".join(sorted(v)) for n, v in counts.items() if v}
        if settings := [sorted(g.items()) for held in self._optimizers for g in held.settings]:
            found[Key(Role.SETTINGS, "configuration")] = self._values.fingerprint(settings)
        return found

    def hyperparameters(self) -> State:
        """List each setting's values, which do not depend on how a layout groups the parameters."""
        found: dict[str, set[str]] = {}
        for reader, optimizer in self._objects.optimizers:
            rules = {id(each): each for each in reader.optimizers.rules(optimizer).values()}
            for rule in rules.values():
                for name, value in rule.items():
                    if isinstance(value, Real) and name != "learning rate":
                        found.setdefault(name, set()).add(f"{float(value):.6g}")
        return {Key(Role.HYPERPARAMETER, n): ", ".join(sorted(each)) for n, each in found.items()}

    def schedulers(self) -> State:
        found = {}
        for index, scheduler in enumerate(self._objects.schedulers):
            for name, value in _counters(f"{index}." if index else "", scheduler, MOST_NESTED):
                found[Key(Role.SCHEDULER_COUNTER, name)] = f"{float(value):.10g}"
        if self._rates:
            found[RATES] = ", ".join(map(str, dict.fromkeys(self._rates)))
        return found

    def computes_in(self) -> set[str]:
        models = self._objects.models()
        return {name for _, reader, layers in models for name in reader.models.computes_in(layers)}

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

    def extra(self, given: Any) -> tuple[State, Sampled]:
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
                    samples[key] = self._values.sample(value)
        return found, samples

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
    def _holdings(self) -> list[Holdings]:
        return self._objects.holdings()

    @property
    def _optimizers(self) -> list[OptimizerState]:
        return [state for each in self._holdings for state in each.states]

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


def _counters(prefix: str, scheduler: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the numbers of a scheduler's state, and of the schedulers inside it."""
    for name, value in dict(scheduler.state_dict()).items():
        # Skip private counters: they differ in a scheduler that was correctly rebuilt.
        if _is_number(value) and not name.startswith("_") and "lr" not in name:
            yield prefix + name, value
    for name, held in getattr(scheduler, "__dict__", {}).items() if depth else ():
        members = enumerate(held) if isinstance(held, list | tuple) else [(None, held)]
        for index, inner in members:
            if hasattr(inner, "state_dict") and hasattr(inner, "last_epoch"):
                path = name if index is None else f"{name}.{index}"
                yield from _counters(f"{prefix}{path}.", inner, depth - 1)


def _listed(names: list[str]) -> str:
    if len(names) < 3:
        return " and ".join(names)
    return f"{abridged(names)} ({digest(repr(names).encode())[:6]})"


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
