"""DeepSpeed's optimizers step on flat master copies, and ZeRO gives each rank a range of those."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sameloss.common.state.keys import Key
from sameloss.common.state.regions import Region
from sameloss.suite.live.protocol import Part, Placing
from sameloss.torch_cases.backend.live.adapters.classes import is_from

# A master copy, and what it copies: each part has the place at which it starts in the copy.
Master = tuple[Any, list[Part]]


def is_wrapper(kind: type) -> bool:
    return is_from(kind, "deepspeed", "DeepSpeedOptimizer")


def place(placing: Placing) -> None:
    for layer in (layer for _, layers in placing.models for layer in layers.values()):
        if is_from(type(layer), "deepspeed", "PipelineModule"):
            placing.drop(_of_other_stages(placing, layer))
    for parameter in list(placing.weights.values()):
        if getattr(parameter, "ds_tensor", None) is not None:
            _place_partition(placing, parameter)
    for wrapper in placing.wrappers:
        if not is_wrapper(type(wrapper)):
            continue
        masters = list(_masters(placing, wrapper))
        for master, parts in masters:
            placing.parts[id(master)] = [part.as_master() for part in parts]
        for optimizer, state in zip(placing.optimizers, placing.states, strict=True):
            if optimizer is wrapper.optimizer:  # ZeRO shows it one master copy at a time
                listed = (*(master for master, _ in masters), *state.parameters)
                state.parameters = list({id(each): each for each in listed}.values())


def _of_other_stages(placing: Placing, stage: Any) -> Iterator[Key]:
    """A stage keeps all the layers that it was given. Its copies of the others' never learn."""
    own = set(map(id, stage.modules()))
    given = (each for each in stage._layer_specs if hasattr(each, "modules"))
    for layer in (layer for each in given for layer in each.modules() if id(layer) not in own):
        for tensor in (*layer._parameters.values(), *layer._buffers.values()):
            yield from (p.key for p in placing.parts.get(id(tensor), ()) if id(p.layer) not in own)


def _place_partition(placing: Placing, parameter: Any) -> None:
    """Stage 3 keeps an equal share of each parameter on each rank. The last ones are padded."""
    shape, size = tuple(parameter.ds_shape), parameter.ds_tensor.ds_numel
    first = size * parameter.ds_process_group.rank()
    count = max(0, min(size, math.prod(shape) - first))
    (part,) = placing.parts[id(parameter)]
    is_split = part.region is None or part.region.box != part.region.whole
    whole = replace(part, region=None if is_split else Region.all_of(shape), shape=shape)
    parts = [whole.run(first, count)] if count else []
    placing.substitute([parameter], parameter.ds_tensor, parts)
    placing.parts[id(parameter)] = []  # it and its gradient have values only during a pass


def _masters(placing: Placing, wrapper: Any) -> Iterator[Master]:
    held = vars(wrapper)
    if "fp32_partitioned_groups_flat" in held:  # stage 3
        for master, group in zip(
            held["fp32_partitioned_groups_flat"], held["fp16_groups"], strict=True
        ):
            shards = [each.ds_tensor for each in group]
            yield master, placing.joined(shards, [each.ds_numel for each in shards])
    elif "single_partition_of_fp32_groups" in held:  # stages 1 and 2
        yield from _ranges(placing, held["single_partition_of_fp32_groups"], held["bit16_groups"])
    elif "fp32_groups_flat_partition" in held:  # stage 1, with float32 gradients for bfloat16
        yield from _ranges(placing, held["fp32_groups_flat_partition"], held["bf16_groups"])
    elif "fp32_groups_flat" in held:  # no ZeRO, with a fused optimizer
        for master, group in zip(held["fp32_groups_flat"], held["fp16_groups"], strict=True):
            yield master, placing.joined(group, [each.numel() for each in group])
    elif "fp32_groups" in held:  # no ZeRO, with any other
        for masters, group in zip(held["fp32_groups"], held["fp16_groups"], strict=True):
            for master, parameter in zip(masters, group, strict=True):
                if id(parameter) in placing.parts:
                    yield master, placing.parts[id(parameter)]


def _ranges(placing: Placing, masters: list[Any], groups: list[list[Any]]) -> Iterator[Master]:
    for master, group in zip(masters, groups, strict=True):
        parts = []
        for parameter in group:
            if (mapping := parameter._hp_mapping) is not None:
                taken, start = mapping.lp_fragment_address, mapping.hp_fragment_address.start
                own = placing.parts.get(id(parameter), ())
                parts += [part.run(taken.start, taken.numel, start) for part in own]
        yield master, parts
