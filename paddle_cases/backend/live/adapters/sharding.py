"""Sharding stages 1 to 3, under which a rank steps on only some parameters, or on slices."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from sameloss.paddle_cases.backend.live import models, optimizers
from sameloss.suite.live.protocol import OptimizerState, Part, Placing


def stage1(placing: Placing) -> None:
    """With fused gradients but no fused update, the optimizer lists buffers that it never steps."""
    for sharder in _of_kind(placing.wrappers, models.STAGE1):
        if not (sharder.tensor_fusion and sharder.fuse_optimizer):
            _steps_on(placing, sharder, sharder._rank2params[sharder._sharding_rank])


def stage1_v2(placing: Placing) -> None:
    """The optimizer has a flat slice of each parameter. A slice of padding alone is no state."""
    for sharder in _of_kind(placing.wrappers, models.STAGE1_V2):
        ranges, slices = ranges_of(sharder), []
        for parameter in sharder._parameter_list:
            own = sharder._slice_params[parameter.name]
            if (whole := placing.parts.get(id(parameter))) is None:  # it belongs to no model
                slices.append(own)
            elif parts := _sliced(whole, *ranges.get(parameter.name, (0, 0))):
                placing.parts[id(own)] = parts
                slices.append(own)
        _place_slots(placing, _steps_on(placing, sharder, slices), placing.parts)


def stage2(placing: Placing) -> None:
    """The optimizer lists every parameter, but only its owner gets the reduced gradient."""
    for sharder in _of_kind(placing.wrappers, models.STAGE2):
        if not sharder.offload:  # then it lists one buffer on the host
            owners, every = sharder._param2rank, sharder._local_params
            _steps_on(placing, sharder, [p for p in every if owners.get(p.name) == sharder._rank])


def stage3(placing: Placing) -> None:
    """A large parameter is a flat slice in `fw_storage`, except while its layer runs.

    Its gradient is in `bw_storage`. Each pass makes both anew, so the optimizer's list is stale."""
    every = (layer for _, layers in placing.models for layer in layers.values())
    for sharder in _of_kind(every, models.STAGE3):
        inner = optimizers.unwrap(sharder._optim)
        names = {each.name.removeprefix("slice@") for each in optimizers.parameters(inner)}
        # A forward pass clears the slices in that list, and their names with them.
        names |= {each.name for each in sharder._ori_parameter_list if not isinstance(each, dict)}
        parameters, slices = sharder._layer.parameters(), {}
        for each in parameters:
            parts = placing.parts[id(each)]
            if ranges := sharder._param2buffer.get(each.name):
                parts = _sliced(parts, *ranges[sharder._rank])
            slices[id(each)] = parts
            if getattr(each, "fw_storage", None) is not None:
                placing.parts[id(each)] = parts
        by_name = {f"slice@{each.name}": slices[id(each)] for each in parameters}
        for listed in optimizers.parameters(inner):  # an update gets its gradients with these
            if listed.name in by_name:
                placing.parts[id(listed)] = by_name[listed.name]
        stepped = [each for each in parameters if each.name in names and slices[id(each)]]
        _place_slots(placing, _steps_on(placing, inner, stepped), slices)
        for each in stepped:
            if getattr(each, "bw_storage", None) is not None:
                placing.gradients[id(each)] = each.bw_storage
                placing.parts[id(each.bw_storage)] = slices[id(each)]


def ranges_of(sharder: Any) -> dict[str, tuple[int, int]]:
    """V2's range of each flattened parameter, by Paddle's name. It may reach into padding."""
    return {
        name: (int(view._param_begin - view._index), int(view._param_end - view._index))
        for buffer in sharder._comm_buffer_list
        for name, view in buffer._sharding_param_grad_view.items()
        if view._param_begin < view._param_end
    }


def without_padding(start: int, stop: int, size: int) -> tuple[int, int]:
    return min(start, size), min(stop, size)


def _sliced(parts: Sequence[Part], start: int, stop: int) -> list[Part]:
    found = []
    for part in parts:
        first, last = without_padding(start, stop, math.prod(part.owner.shape))
        if first < last:
            found.append(part.run(first, last - first))
    return found


def _of_kind(objects: Iterable[Any], kind: type) -> list[Any]:
    return list({id(each): each for each in objects if isinstance(each, kind)}.values())


def _steps_on(placing: Placing, sharder: Any, parameters: list[Any]) -> list[OptimizerState]:
    """Read the sharder's optimizer again, with these parameters. Return its state, if any."""
    inner = optimizers.unwrap(sharder)
    states = [s for s, own in zip(placing.states, placing.optimizers, strict=True) if own is inner]
    for state in states:
        vars(state).update(vars(optimizers.state_of(inner, parameters)))
    return states


def _place_slots(
    placing: Placing, states: Sequence[OptimizerState], slices: dict[int, list[Part]]
) -> None:
    """A slice may have no memory yet, or none any more, when its slots do."""
    for state in states:
        for parameter, _, value in state.slots:
            if id(parameter) in slices:
                placing.parts[id(value)] = slices[id(parameter)]
