"""FSDP1 joins each unit's parameters into one flat tensor, and gives each rank a range of it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from sameloss.common.state.keys import Key, Role
from sameloss.common.state.regions import Region
from sameloss.common.state.wrappers import plain_name
from sameloss.suite.live.protocol import Part, Placing
from sameloss.torch_cases.backend.live.adapters.classes import is_from


def place(placing: Placing) -> None:
    for model, layers in placing.models:
        for path, handle in handles(layers):
            flat = handle.flat_param
            parts = list(parts_of(flat, path, model))
            # In a pass, the flat parameter and the layers' views of it are gathered copies.
            shard = getattr(flat, "_local_shard", flat)
            homes = (*flat._param_infos, *flat._shared_param_infos)
            views = [home.module._parameters.get(home.param_name) for home in homes]
            placing.substitute([flat, *views], shard, parts)
            if flat._params is None:
                _place_parameter(placing, flat, parts, shard.numel())
                continue
            placing.parts.update({id(parameter): [] for parameter in flat._params})
            for part in parts:
                _place_parameter(placing, part.owner, [replace(part, start=0)], part.size)


def handles(layers: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the path of each unit that has parameters, and what manages them."""
    for path, layer in layers.items():
        if is_from(type(layer), "torch.distributed", "FullyShardedDataParallel") and layer._handle:
            yield path, layer._handle


def parts_of(flat: Any, path: str, model: str = "") -> Iterator[Part]:
    """Yield what this rank's shard holds. With `use_orig_params`, each has an owner of its own."""
    for index, share in enumerate(flat._shard_param_infos):
        if share.in_shard:
            home, shape = flat._param_infos[index], tuple(flat._shapes[index])
            name = plain_name(f"{path}.{home.module_name}", home.param_name)
            is_split = flat._param_extensions[index] is not None  # by TP, before FSDP came
            whole = Part(
                Key(Role.PARAMETER, name, model=model),
                None if is_split else Region.all_of(shape),
                shape,
                flat if flat._params is None else flat._params[index],
                home.module,
                count=math.prod(shape),
            )
            yield whole.run(
                share.intra_param_start_idx, share.numel_in_shard, share.offset_in_shard
            )


def _place_parameter(placing: Placing, parameter: Any, parts: list[Part], size: Any) -> None:
    placing.parts[id(parameter)] = parts
    if (gradient := parameter.grad) is not None:  # under `no_sync` it is not yet a shard
        placing.parts[id(gradient)] = parts if gradient.numel() == size else []
