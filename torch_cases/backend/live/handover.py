"""Which of Torch's objects `save_portable` and `load_portable` take, and how they are split."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from sameloss.common.arrays import Array
from sameloss.common.errors import require
from sameloss.suite.live.instances import instances
from sameloss.suite.live.protocol import Adapter, Part
from sameloss.torch_cases.backend.live import models, tensors
from sameloss.torch_cases.backend.live.access import access as access
from sameloss.torch_cases.backend.live.adapters import dtensor, fsdp2, pipelining
from sameloss.torch_cases.backend.live.adapters.classes import is_from

ADAPTERS: Sequence[Adapter] = [dtensor.place]
MEGATRON_AXES = ("tensor", "pipeline", "expert")
# Under these names, DeepSpeed's optimizers list the parameters of which they step on copies.
COPIED_GROUPS = ("bit16_groups", "bf16_groups", "fp16_groups")


def chunks(model: Any) -> list[Any]:
    if isinstance(model, nn.Module):
        return [model]
    if is_from(type(model), pipelining.PACKAGE, "_PipelineSchedule"):
        return [stage.submod for stage in getattr(model, "_stages", None) or [model._stage]]
    return [model.submod] if pipelining.is_wrapper(type(model)) else []


def is_split(model: Any, optimizers: Sequence[Any]) -> bool:
    if not isinstance(model, nn.Module):  # a stage or a schedule
        return True
    layers = list(model.modules())  # Megatron's DDP has a list in place of `buffers()`
    held = (tensor for layer in layers for _, _, tensor in models.own_tensors(layer))
    return any(map(dtensor.is_dtensor, held)) or any(fsdp2.groups(layers))


def prepare(layers: Sequence[Any], optimizers: Sequence[Any]) -> list[Any]:
    for layer in layers:
        library = _other_sharding(layer)
        require(not library, f"the model is sharded by {library}, which a hand-over does not carry")
        if is_from(type(layer), "torch.distributed", "FSDPModule"):
            layer.reshard()  # after a forward pass, it may still have the gathered parameters
    return []


def stages(chunks: Sequence[Any]) -> set[tuple[int, int]]:
    """A stage's module looks like a whole model. Only the stage knows it, so this finds those."""
    if pipelining.PACKAGE not in sys.modules:  # noqa: TID251 (never import a new one)
        return set()
    own = {id(layer) for chunk in chunks for layer in chunk.modules()}
    return {
        (stage.stage_index, stage.num_stages)
        for stage in instances(torch.distributed.pipelining.stage._PipelineStageBase)
        if hasattr(stage, "submod") and not own.isdisjoint(map(id, stage.submod.modules()))
    }


def obstacle(part: Part) -> str | None:
    tensor = part.owner
    if part.region is None:
        return "is sharded in an unknown way, or is a term of a sum"
    return tensors.obstacle(tensor._local_tensor if dtensor.is_dtensor(tensor) else tensor)


def has_extra_state(layer: Any) -> bool:
    is_defined = getattr(type(layer), "get_extra_state", None) is not nn.Module.get_extra_state
    return is_defined and layer.get_extra_state() is not None


def overwriter(layers: Sequence[Any], optimizers: Sequence[Any]) -> str | None:
    if not (base := sys.modules.get("deepspeed.runtime.base_optimizer")):  # noqa: TID251 (as above)
        return None
    own = {id(each) for layer in layers for each in layer._parameters.values()}
    for wrapper in instances(base.DeepSpeedOptimizer):
        groups = (group for name in COPIED_GROUPS for group in vars(wrapper).get(name, ()))
        if any(id(each) in own for group in groups for each in group):
            return (
                "the master weights of DeepSpeed's ZeRO or mixed precision: "
                "load before deepspeed.initialize"
            )
    return None


def rounded(values: Array, like: Any) -> Array:
    raise TypeError("Torch's optimizers keep no master weights")


def _other_sharding(layer: Any) -> str | None:
    """These libraries split plain tensors, which would pass for whole ones."""
    kind, own = type(layer), [each for each in layer._parameters.values() if each is not None]
    if is_from(kind, "torch.distributed", "FullyShardedDataParallel"):
        return "FSDP1"
    if is_from(kind, "megatron.core"):
        config = getattr(layer, "config", None)
        sizes = (getattr(config, f"{axis}_model_parallel_size", 1) for axis in MEGATRON_AXES)
        return "Megatron" if max(sizes) > 1 else None
    if is_from(kind, "deepspeed", "PipelineModule") and layer.num_stages > 1:
        return "DeepSpeed's pipeline"
    if any(hasattr(each, "ds_tensor") for each in own):
        return "DeepSpeed's ZeRO 3"
    marks = [vars(each) for each in own if not dtensor.is_dtensor(each)]
    if any(each.get("tensor_model_parallel") or each.get("allreduce") is False for each in marks):
        return f"the tensor or expert parallelism of {kind.__name__}"
    return None
