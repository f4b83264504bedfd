"""FSDP2 gives a layer gathered copies of its parameters, and may leave them there after a pass."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from sameloss.suite.live.protocol import Placing
from sameloss.torch_cases.backend.live.adapters.classes import is_from


def place(placing: Placing) -> None:
    for group in groups(layer for _, layers in placing.models for layer in layers.values()):
        for each in group.fsdp_params:
            home, shard = each._module_info, each.sharded_param
            gathered = home.module._parameters.get(home.param_name)
            # Before the first pass, a load may have put in a parameter that FSDP has yet to see.
            if each.sharded_state.name != "SHARDED" and id(gathered) in placing.weights:
                parts = [replace(part, owner=shard) for part in placing.parts[id(gathered)]]
                placing.substitute([gathered], shard, parts)


def groups(layers: Iterable[Any]) -> Iterator[Any]:
    """Yield the groups of parameters that are gathered together."""
    for layer in layers:
        if is_from(type(layer), "torch.distributed", "FSDPModule"):
            state = layer._get_fsdp_state()
            # Older versions of Torch have at most one.
            several = getattr(state, "_fsdp_param_groups", None)
            yield from filter(None, [state._fsdp_param_group] if several is None else several)
