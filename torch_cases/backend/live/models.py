"""Lists the layers, tensors and settings of Torch's models."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.parametrize import ParametrizationList

from sameloss.common.state.keys import Role
from sameloss.common.state.wrappers import LAYER_WRAPPERS
from sameloss.suite.live.protocol import LayerKind, ModelTensor, Settings
from sameloss.torch_cases.backend.live import hook_states, precision
from sameloss.torch_cases.backend.live.adapters import deepspeed, megatron, pipelining

LAYER = nn.Module
NEUTRAL = {"eps": "epsilon", "variance_epsilon": "epsilon", "dim": "axis"}


def role(kind: type) -> str | None:
    if issubclass(kind, torch.Tensor):
        return "plain"
    if issubclass(kind, torch.nn.Module):
        return "model"
    if issubclass(kind, torch.optim.Optimizer):
        return "optimizer"
    if issubclass(kind, torch.amp.GradScaler):
        return "scaler"
    if issubclass(kind, torch.Generator):
        return "generator"
    if any(library.is_wrapper(kind) for library in (deepspeed, megatron, pipelining)):
        return "wrapper"
    # By their methods, since DeepSpeed's schedulers have no base class of Torch's.
    is_scheduler = all(hasattr(kind, name) for name in ("step", "state_dict", "get_last_lr"))
    return "scheduler" if is_scheduler else None


def layers(model: Any) -> dict[str, Any] | None:
    if not isinstance(model, torch.nn.Module):
        model = getattr(model, "submod", None)  # a pipeline stage
    return dict(model.named_modules()) if isinstance(model, torch.nn.Module) else None


def children(layer: Any) -> Mapping[str, Any]:
    return dict(layer._modules.items())  # `named_children` skips a shared module


def wrapped(layer: Any) -> Any:
    is_replica = isinstance(layer, nn.DataParallel | nn.parallel.DistributedDataParallel)
    names = ("module",) if is_replica else LAYER_WRAPPERS
    return next((layer._modules[name] for name in names if name in layer._modules), None)


def own_tensors(layer: Any) -> list[tuple[str, Role, Any]]:
    found = [(name, Role.PARAMETER, tensor) for name, tensor in layer._parameters.items()]
    unsaved = getattr(layer, "_non_persistent_buffers_set", ())
    for name, buffer in layer._buffers.items():
        found.append((name, Role.UNSAVED_BUFFER if name in unsaved else Role.BUFFER, buffer))
    return [each for each in found if each[2] is not None]


def neutral(layer: Any, name: str, tensor: Any) -> ModelTensor:
    shape = () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
    transposed = name == "weight" and _stores_in_out(layer)
    shape = shape[::-1] if transposed else shape
    return ModelTensor(name, layer, tensor, shape, transposed, name in layer._buffers)


def kind_of(entry: ModelTensor) -> LayerKind | None:
    if entry.transposed or isinstance(entry.layer, nn.Linear | nn.MultiheadAttention):
        return LayerKind.LINEAR
    if isinstance(entry.layer, nn.Embedding | nn.EmbeddingBag):
        return LayerKind.EMBEDDING
    return LayerKind.RESHAPED if isinstance(entry.layer, nn.LayerNorm | nn.Bilinear) else None


def fused_names(entry: ModelTensor) -> list[str]:
    own = entry.name.rpartition(".")[2]
    prefix = entry.name.removesuffix(own)
    if isinstance(entry.layer, nn.MultiheadAttention):
        if own.startswith("in_proj_"):
            return [f"{prefix}{each}_proj.{own.removeprefix('in_proj_')}" for each in "qkv"]
        return [prefix + own.replace("_proj_", "_proj.")]
    if isinstance(entry.layer, ParametrizationList) and isinstance(entry.layer[0], _WeightNorm):
        layer, _, weight = prefix.rstrip(".").rpartition("parametrizations.")
        return [
            f"{layer}{weight}_{'g' if own == 'original0' else 'v'}"
        ]  # as `weight_norm` had them
    return [] if own == "num_batches_tracked" else [entry.name]


def settings(layer: Any) -> Settings:
    found = {NEUTRAL.get(k, k): v for k, v in vars(layer).items() if not k.startswith("_")}
    if isinstance(layer, nn.GELU):
        found["approximate"] = layer.approximate == "tanh"
    return found


computes_in = precision.computes_in
hook_state = hook_states.hook_state


def is_stage(model: Any) -> bool:
    return False  # a stage's module is an ordinary one


def is_compiled(model: Any) -> bool:
    return any(
        isinstance(each, torch.jit.ScriptModule)
        or "_orig_mod" in each._modules
        or each._compiled_call_impl is not None
        for each in model.modules()
    )


def _stores_in_out(layer: Any) -> bool:
    """Transformers' `Conv1D`, as in GPT-2, is a linear layer with Paddle's orientation."""
    return any(
        each.__name__ == "Conv1D" and each.__module__.startswith("transformers.")
        for each in type(layer).__mro__
    )
