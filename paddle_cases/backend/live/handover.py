"""Which of Paddle's objects `save_portable` and `load_portable` take, and how they are split."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import nn

from sameloss.common.arrays import Array
from sameloss.common.errors import require
from sameloss.paddle_cases.backend.live import models, tensors
from sameloss.paddle_cases.backend.live.access import access as access
from sameloss.paddle_cases.backend.live.adapters import pipeline, sharding, tensor_parallel
from sameloss.paddle_cases.backend.live.optimizers import chain, unwrap
from sameloss.suite.live.instances import instances
from sameloss.suite.live.protocol import Adapter, Part

ADAPTERS: Sequence[Adapter] = (
    partial(pipeline.place, keeps_untied=True),
    tensor_parallel.place,
    sharding.stage1,
    sharding.stage1_v2,
    sharding.stage2,
    sharding.stage3,
)
# Under these, the state lies in buffers of the sharder's own, or is still on its way after a step.
OPTIONS = {
    "offload": "offload",
    "_offload": "offload",
    "_broadcast_overlap": "a broadcast that overlaps the next pass",
    "_all_gather_overlap_forward": "an all-gather that overlaps the next pass",
}
PARAMETER_LISTS = ("_origin_parameter_list", "_parameter_list", "_local_params")  # of sharders


def chunks(model: Any) -> list[Any]:
    return [model] if isinstance(model, nn.Layer) else []


def is_split(model: Any, optimizers: Sequence[Any]) -> bool:
    layers = model.sublayers(include_self=True)
    return (
        any(models.is_stage(each) or isinstance(each, models.STAGE3) for each in layers)
        or any(getattr(each, "is_distributed", False) for each in model.parameters())
        or bool(_sharders(layers, optimizers))
    )


def prepare(layers: Sequence[Any], optimizers: Sequence[Any]) -> list[Any]:
    sharders, every = _sharders(layers, optimizers), _all_sharders(layers)
    # The state is split, but the caller may be alone, so no collective can gather it.
    hidden = set(map(id, map(unwrap, optimizers))) - set(map(id, map(unwrap, sharders)))
    for each in every:
        require(
            id(unwrap(each)) not in hidden or paddle.distributed.get_world_size() == 1,
            f"the optimizer is sharded by {type(each).__name__}: on every rank, pass the one that "
            "fleet.distributed_optimizer or group_sharded_parallel returned",
        )
    slicers = [layer for layer in layers if isinstance(layer, models.STAGE3)]
    own = (each for layer in layers for each in layer._parameters.values())
    require(
        slicers or not any(hasattr(each, "fw_storage") for each in own),
        "the model is sharded by stage 3: pass the one that group_sharded_parallel returned",
    )
    for each in (*sharders, *every, *slicers):
        settings = vars(each)
        options = [words for name, words in OPTIONS.items() if settings.get(name)]
        if settings.get("tensor_fusion") and settings.get("fuse_optimizer"):
            options.append("tensor_fusion and fuse_optimizer")
        require(
            not options,
            f"a hand-over does not carry {type(each).__name__} with {' or '.join(options)}",
        )
    for each in (*sharders, *slicers):
        if isinstance(each, models.STAGE1_V2):
            _fill_slices(each)
        elif isinstance(each, models.STAGE3):
            _release(each)
    return sharders


def stages(chunks: Sequence[Any]) -> set[tuple[int, int]]:
    layers = (layer for chunk in chunks for layer in chunk.sublayers(include_self=True))
    return {(each._stage_id, each._num_stages) for each in layers if models.is_stage(each)}


def obstacle(part: Part) -> str | None:
    tensor, region = part.owner, part.region
    if tensor.is_dist():
        return "is sharded by auto-parallel, which a hand-over does not carry"
    if region is None or (getattr(tensor, "is_distributed", False) and region.box == region.whole):
        return "is sharded in an unknown way, as experts and a QKV of unequal runs are"
    if hasattr(tensor, "fw_storage"):
        return None
    if not tensor.is_dense():
        return "is sparse"
    return None if tensor._is_initialized() or 0 in tensor.shape else "has no values yet"


def has_extra_state(layer: Any) -> bool:
    return False  # Paddle's layers have no such thing


def overwriter(layers: Sequence[Any], optimizers: Sequence[Any]) -> str | None:
    held = [layer._optim for layer in layers if isinstance(layer, models.STAGE3)]
    inner = () if optimizers else filter(None, map(unwrap, (*held, *_all_sharders(layers))))
    if any(getattr(each, "_multi_precision", False) and each._master_weights for each in inner):
        return (
            "the optimizer's master weights: "
            "pass the optimizer too, or load before you shard the model"
        )
    return None


def rounded(values: Array, like: Any) -> Array:
    return tensors.read(paddle.to_tensor(np.array(values, order="C")).astype(like.dtype))


def _sharders(layers: Sequence[Any], optimizers: Sequence[Any]) -> list[Any]:
    """Stage 2's model knows its sharders, so the user may pass the optimizer inside one."""
    inner = {id(unwrap(each)) for each in optimizers}
    known = [each for layer in layers for each in vars(layer).get("_sharding_optimizers", ())]
    wrappers = (wrapper for each in (*optimizers, *known) for wrapper in chain(each))
    return [w for w in wrappers if isinstance(w, models.SHARDERS) and id(unwrap(w)) in inner]


def _all_sharders(layers: Sequence[Any]) -> list[Any]:
    """All that shard the optimizers of these layers, whether or not the user has passed them."""
    own = {id(each) for layer in layers for each in layer._parameters.values()}
    return [
        sharder
        for sharder in instances(*models.SHARDERS)
        if any(id(p) in own for name in PARAMETER_LISTS for p in vars(sharder).get(name) or ())
    ]


def _fill_slices(sharder: Any) -> None:
    """V2's slices have no memory or shape until its first step gives them that."""
    sharder._collect_comm_buffers()
    for buffer in sharder._comm_buffer_list:
        for name, view in buffer._sharding_param_grad_view.items():
            if view._param_begin < view._param_end and view._param._is_initialized():
                view.fill_slice_param(sharder._slice_params[name])


def _release(sharder: Any) -> None:
    """A pass may leave gathered copies behind, from which stage 3 would cut its slices anew."""
    gathered = sharder._task_flow.full_param
    for parameter in sharder._layer.parameters():
        if hasattr(parameter, "fw_storage") and parameter.name in gathered:
            whole, task = gathered.pop(parameter.name)
            if task is not None:
                task.wait()
            if parameter.fw_storage is None:
                own = sharder._param2buffer[parameter.name][sharder._rank]
                parameter.fw_storage = whole._slice(*own).detach().clone()
            parameter._clear_data()
            parameter.status, parameter.use_count = "part", 0
