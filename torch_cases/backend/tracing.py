"""Shows `check --against` the calls and the settings of a user's Torch modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sameloss.suite.backend.porting import ModelTensor
from sameloss.suite.backend.tracing import Settings
from sameloss.torch_cases.backend.probe import is_capturing

NEUTRAL = {"eps": "epsilon", "variance_epsilon": "epsilon", "dim": "axis", "lr": "learning rate"}
RULES = ("lr", "eps", "momentum", "dampening", "nesterov", "amsgrad", "maximize")


def base_class() -> type:
    return nn.Module  # type: ignore[no-any-return]


def is_compiled(model: Any) -> bool:
    return any(
        isinstance(each, torch.jit.ScriptModule)
        or "_orig_mod" in each._modules
        or each._compiled_call_impl is not None
        for each in model.modules()
    )


def watch(layer: Any, enters: Callable[[Any], None], leaves: Callable[[Any], None]) -> list[Any]:
    def before(_: Any, args: Any, kwargs: Any) -> None:
        if not (torch.compiler.is_compiling() or is_capturing()):
            enters([*args, *kwargs.values()])

    def after(_: Any, __: Any, output: Any) -> None:
        if not (torch.compiler.is_compiling() or is_capturing()):
            leaves(output)

    return [
        layer.register_forward_pre_hook(before, with_kwargs=True),
        layer.register_forward_hook(after),
    ]


def parts(entry: ModelTensor) -> list[str]:
    own = entry.name.rpartition(".")[2]
    prefix = entry.name.removesuffix(own)
    if isinstance(entry.layer, nn.MultiheadAttention):
        if own.startswith("in_proj_"):
            return [f"{prefix}{each}_proj.{own.removeprefix('in_proj_')}" for each in "qkv"]
        return [prefix + own.replace("_proj_", "_proj.")]
    return [] if own == "num_batches_tracked" else [entry.name]


def is_dense(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    is_packed = tensor.is_quantized or (tensor.is_floating_point() and tensor.element_size() < 2)
    return is_plain and not (is_packed or tensor.is_nested or tensor.is_meta)


def settings(layer: Any) -> Settings:
    found = {NEUTRAL.get(k, k): v for k, v in vars(layer).items() if not k.startswith("_")}
    if isinstance(layer, nn.GELU):
        found["approximate"] = layer.approximate == "tanh"
    return found


def rules(optimizer: Any) -> dict[int, Settings]:
    found: dict[int, Settings] = {}
    for group in optimizer.param_groups:
        rule = {NEUTRAL.get(name, name): group[name] for name in RULES if name in group}
        rule |= dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
        is_apart = group.get("decoupled_weight_decay") or isinstance(optimizer, torch.optim.AdamW)
        decay = group.get("weight_decay", 0.0)
        rule["weight decay"] = decay if is_apart else 0.0
        rule["L2 penalty"] = 0.0 if is_apart else decay
        found |= {id(parameter): rule for parameter in group["params"]}
    return found
