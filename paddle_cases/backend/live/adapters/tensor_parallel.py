"""Fleet's tensor-parallel layers, which mark each weight with the axis that they have split."""

from dataclasses import replace
from typing import Any

import paddle
from paddle.distributed.fleet.base import topology

from sameloss.common.state.regions import Region
from sameloss.suite.live.protocol import Part, Placing


def place(placing: Placing) -> None:
    if paddle.distributed.get_world_size() < 2:
        return
    runs: dict[int, int | None] = {}
    for _, layers in placing.models:
        for layer in layers.values():
            runs |= _fused_runs(layer)
    for parts in placing.parts.values():
        parts[:] = [_placed(part, runs.get(id(part.layer), 1)) for part in parts]


def _placed(part: Part, runs: int | None) -> Part:
    marks = vars(part.owner)
    if marks.get("no_sync") or marks.get("expert"):  # each rank has experts of its own
        return replace(part, region=None)
    if not getattr(part.owner, "is_distributed", False) or part.owner.is_dist():
        return part
    if "split_axis" not in marks or (group := _group(part.layer)) is None:
        return replace(part, region=None)
    if group.nranks < 2:
        return part
    axis, shape = marks["split_axis"] % len(part.shape), list(part.shape)
    shape[axis] *= group.nranks
    if runs is None:
        return replace(part, region=None, shape=tuple(shape))
    divided = [runs, shape[axis] // runs] if runs > 1 else [shape[axis]]
    whole = Region.all_of([*shape[:axis], *divided, *shape[axis + 1 :]])
    region = whole.chunk(axis + len(divided) - 1, group.rank, group.nranks)
    return replace(part, region=region, shape=tuple(shape))


def _group(layer: Any) -> Any:
    own, grid = vars(layer).get("model_parallel_group"), topology._HYBRID_PARALLEL_GROUP
    return grid.get_model_parallel_group() if own is None and grid else own


def _fused_runs(layer: Any) -> dict[int, int | None]:
    """Find a child of paddleformers' whose columns are several runs, such as the gate and up.

    Each rank has a piece of each run. None stands for runs of unequal lengths, whose pieces make no
    box. Most families group their fused QKV by key head, so that a rank's columns are one run.
    """
    settings = vars(layer)
    if settings.get("fuse_up_gate") and "gate_up_proj_name" in settings:
        return {id(layer._sub_layers.get(layer.gate_up_proj_name)): 2}
    if type(layer).__name__ == "Phi3Attention":
        return {id(layer.qkv_proj): 3 if layer.num_key_value_groups == 1 else None}
    return {}
