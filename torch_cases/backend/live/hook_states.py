"""Lists what the hooks that reduce gradients keep from one step to the next."""

import zlib
from collections.abc import Iterator, Mapping
from numbers import Real
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from sameloss.common.state.wrappers import plain_name

MAX_DEPTH = 5
NO_STATE = (torch.nn.Module, torch.optim.Optimizer, type, FunctionType, MethodType, ModuleType)
# PowerSGD overwrites the first before it reads it, and only logs the others.
UNREAD = {
    "p_memory_dict",
    "total_numel_before_compression",
    "total_numel_after_compression",
    "next_stats_report",
}


def hook_state(layers: Mapping[str, Any]) -> dict[str, Any]:
    hooks: dict[int, tuple[Any, Any]] = {}  # FSDP1's units share one state
    for held in map(vars, layers.values()):
        own = held.get("_comm_hooks", [(held.get("_comm_hook"), held.get("_comm_hook_state"))])
        hooks |= {id(state): (hook, state) for hook, state in own if state is not None}
    if not hooks:
        return {}
    names = {
        id(parameter): plain_name(path, name)
        for path, layer in layers.items()
        for name, parameter in layer._parameters.items()
        if parameter is not None
    }
    found: dict[str, Any] = {}
    for hook, state in hooks.values():
        title = getattr(hook, "__name__", type(hook).__name__)
        for name, value in _leaves(title, state, names, MAX_DEPTH):
            while name in found:
                name += "'"
            found[name] = value
    return found


def _leaves(
    name: str, value: Any, parameters: Mapping[int, str], depth: int
) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor | Real):
        if id(value) not in parameters:
            yield name, value
    elif isinstance(value, np.random.RandomState):
        _, words, position, *_ = value.get_state()
        yield name, zlib.crc32(np.asarray(words).tobytes(), int(position))
    elif depth and not isinstance(value, NO_STATE):
        for index, (key, member) in enumerate(_members(value).items()):
            # Any other key would show an address, which changes with the process.
            label = key if isinstance(key, str | int) else parameters.get(id(key), index)
            yield from _leaves(f"{name}.{label}", member, parameters, depth - 1)


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, torch.distributed.ProcessGroup):
        return {}
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
    held = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return {k: v for k, v in (held | getattr(value, "__dict__", {})).items() if k not in UNREAD}
